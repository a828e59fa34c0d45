# shellcheck shell=bash
# Shared by all scripts: paths, progress and error reporting, and queries about a kernel build directory (KDIR).

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
CACHE=${SYSPROF_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/sysprof-rs}
export ROOT CACHE

# shellcheck disable=SC2034 # for the scripts that include this one
{
    # Kernel series (major.minor) that `make test-kernels` covers, oldest first.
    TESTED_SERIES=(6.18 7.0 7.2 7.3)
    # Series for which Debian ships headers, for `make test-stock`.
    STOCK_SERIES=(7.2 7.3)
    # Older kernels are missing Rust APIs that the module uses. Keep in sync with `sysprof-rs doctor`.
    OLDEST_SERIES=6.18
    # Debian packages needed to build the module, besides the kernel headers.
    MODULE_TOOLS=(make gcc libc6-dev rustc rust-src bindgen flex bison bc xz-utils kmod)
    WITHOUT_MODULE=("Without the module, 'sysprof-rs record -b perf' records with perf events instead."
        "To try the module in a guest, run 'make demo' or 'scripts/vm -- COMMAND'.")
}

say() { printf '%s\n' "$*" >&2; }

# die MESSAGE [REMEDY..]
die() {
    say "error: $1"
    shift
    for line in "$@"; do say "  $line"; done
    exit "${FAILURE_STATUS:-1}"
}

# step TITLE COMMAND..: runs a long command quietly, printing its last log line every 20 seconds.
step() {
    local title=$1 log pid started=$SECONDS next=20
    shift
    log=$(mktemp)
    say "==> $title"
    # Reset the traps: background commands ignore Ctrl-C by default.
    (trap - INT QUIT && "$@") >"$log" 2>&1 </dev/null &
    pid=$!
    while kill -0 "$pid" 2>/dev/null; do
        sleep 0.1
        if ((SECONDS - started >= next)); then
            say "    ${next}s: $(tail -n 1 "$log" | cut -c 1-90)"
            next=$((next + 20))
        fi
    done
    if ! wait "$pid"; then
        tail -n 40 "$log" >&2
        die "failed: $title" "The full log is in $log"
    fi
    rm -f "$log"
}

# lock NAME: locks one cache entry against other scripts until exit.
lock() {
    local fd
    mkdir -p "$CACHE/locks"
    exec {fd}>"$CACHE/locks/$1"
    flock -n "$fd" || { say "==> Waiting for another build ($1)" && flock "$fd"; }
}

as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# Prints a short hash of stdin.
digest() { sha256sum | cut -c 1-10; }

# kernel_compiler CONFIG..: prints the C compiler for a kernel with this configuration, and for its modules.
kernel_compiler() {
    local version name
    if ! grep -qx CONFIG_CC_IS_CLANG=y "$@"; then
        name=$(sed -n 's/^CONFIG_CC_VERSION_TEXT="\([^ ]*\) .*/\1/p' "$@")
        if command -v "$name" >/dev/null; then echo "$name"; else echo gcc; fi
        return
    fi
    version=$(sed -n 's/^CONFIG_CLANG_VERSION=\([0-9]*\)[0-9]\{4\}$/\1/p' "$@")
    if command -v "clang-${version:-19}" >/dev/null; then echo "clang-${version:-19}"; else echo clang; fi
}

# kernel_tools CONFIG..: prints the Kbuild toolchain variables for this configuration, one per line.
# With LTO the objects are bitcode, which only LLVM's linker and binutils can read.
kernel_tools() {
    local compiler suffix
    compiler=$(kernel_compiler "$@")
    if ! grep -qx CONFIG_LD_IS_LLD=y "$@"; then
        echo "CC=$compiler"
    elif ! grep -qx CONFIG_CC_IS_CLANG=y "$@"; then
        printf '%s\n' "CC=$compiler" LD=ld.lld
    else
        suffix=${compiler#clang}
        echo "LLVM=${LLVM:-${suffix:-1}}"
    fi
    if grep -qx CONFIG_CC_IS_CLANG=y "$@" && grep -qx CONFIG_AS_IS_GNU=y "$@"; then echo LLVM_IAS=0; fi
}

# missing_tools VARIABLE..: prints the programs in `kernel_tools` output that are not installed.
missing_tools() {
    local variable value program needed=() llvm=(clang ld.lld llvm-{ar,nm,objcopy})
    for variable; do
        value=${variable#*=}
        case $variable in
            CC=* | LD=*) needed+=("$value") ;;
            LLVM=*/) needed+=("${llvm[@]/#/$value}") ;;
            LLVM=-*) needed+=("${llvm[@]/%/$value}") ;;
            LLVM=*) needed+=("${llvm[@]}") ;;
        esac
    done
    for program in "${needed[@]}"; do command -v "$program" >/dev/null || echo "$program"; done
}

# kernel_option KDIR NAME: prints the value of CONFIG_NAME.
kernel_option() { sed -n "s/^CONFIG_$2=\"\?\([^\"]*\)\"\?$/\1/p" "$1/.config"; }

# kernel_release KDIR: prints that kernel's `uname -r`.
kernel_release() { sed -n 's/^#define UTS_RELEASE "\(.*\)"$/\1/p' "$1/include/generated/utsrelease.h"; }

# kernel_series KDIR: prints the major.minor version, such as 7.3.
kernel_series() { kernel_release "$1" | grep -Eo '^[0-9]+\.[0-9]+'; }

# refuse_if_too_old SERIES
refuse_if_too_old() {
    printf '%s\n' "$OLDEST_SERIES" "$1" | sort -CV ||
        die "the module needs Linux $OLDEST_SERIES or later, and this is $1" \
            "Boot a newer kernel; Debian 13 has them in trixie-backports." "${WITHOUT_MODULE[@]}"
}

# warn_if_untested SERIES
warn_if_untested() {
    [[ " ${TESTED_SERIES[*]} " == *" $1 "* ]] ||
        say "warning: the module is untested on Linux $1 (tested: ${TESTED_SERIES[*]}); continuing"
}

# find_tool NAME VERSION-TEXT: prints the path of the installed NAME whose --version output is VERSION-TEXT.
find_tool() {
    local path
    while read -r path; do
        if [[ $("$path" --version 2>/dev/null) == "$2" ]]; then echo "$path" && return; fi
    done < <(
        type -ap "$1"
        printf '%s\n' "/usr/bin/$1"{,-[0-9]*} "${RUSTUP_HOME:-$HOME/.rustup}"/toolchains/*/bin/"$1"
    )
    return 1
}

# use_rust_target TARGET: installs the Rust standard library for TARGET if it is missing.
use_rust_target() {
    [[ -d $(rustc --print target-libdir --target "$1") ]] || step "Installing rust-std for $1" rustup target add "$1"
}

# build_tests NAME: builds the integration test binary NAME and prints its path.
build_tests() {
    cargo test --locked --manifest-path "$ROOT/Cargo.toml" --workspace --test "$1" --no-run \
        --message-format json-render-diagnostics | sed -n 's/.*"executable":"\([^"]*\/'"$1"'-[0-9a-f]*\)".*/\1/p'
}

# Builds the examples too: otherwise cargo resolves other dependency features than for the tests, and builds twice.
build_debug() { cargo build --locked --quiet --manifest-path "$ROOT/Cargo.toml" --workspace --bins --examples; }
