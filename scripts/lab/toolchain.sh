# shellcheck shell=bash
# What the kernel's Rust build needs beside rustc: bindgen, libclang and the library's source.

BINDGEN_VERSION=0.72.1

# Prints the folder with the source of `core` for the current rustc, fetching it if need be.
rust_library_source() {
    local version own fetched
    version=$(rustc --version | cut -d ' ' -f 2)
    own=$(rustc --print sysroot)/lib/rustlib/src/rust/library
    fetched=$CACHE/rust-src-$version/lib/rustlib/src/rust/library
    if [[ ! -d $own && ! -d $fetched ]]; then
        say "==> Fetching the source of Rust $version's library"
        timeout 120 rustup component add rust-src >/dev/null 2>&1 ||
            micromamba create -q -y --no-deps -p "$CACHE/rust-src-$version" \
                -c conda-forge "rust-src=$version" >&2 ||
            die "the source of Rust $version's library is missing" \
                "Run 'rustup component add rust-src', or set RUST_LIB_SRC to its 'library' folder."
    fi
    if [[ -d $fetched ]]; then echo "$fetched"; else echo "$own"; fi
}

# Exports the variables by which Kbuild finds these tools.
use_kernel_toolchain() {
    local folder
    if [[ -z ${LIBCLANG_PATH:-} ]]; then
        for folder in /usr/lib/llvm-*/lib; do
            if [[ -e $folder/libclang.so ]]; then export LIBCLANG_PATH=$folder; fi
        done
    fi
    if [[ ! -x $CACHE/tools/bin/bindgen ]]; then
        # A kernel's build runs it a few times, which does not repay the time to optimize it fully.
        step "Building bindgen $BINDGEN_VERSION (a minute)" env CARGO_PROFILE_RELEASE_OPT_LEVEL=1 \
            cargo install --locked --no-default-features --features runtime \
            --root "$CACHE/tools" "bindgen-cli@$BINDGEN_VERSION"
    fi
    export PATH=$CACHE/tools/bin:$PATH
    RUST_LIB_SRC=${RUST_LIB_SRC:-$(rust_library_source)} || exit
    export RUST_LIB_SRC
}

# require_kernel_tools FLAVOUR CONFIG..: ends with the remedy if the C tools for such a kernel are missing.
require_kernel_tools() {
    local flavour=$1 compiler missing major tools remedy="'make setup'"
    shift
    mapfile -t tools < <(kernel_tools "$@")
    missing=$(missing_tools "${tools[@]}" | paste -sd ' ')
    compiler=$(kernel_compiler "$@")
    # An unversioned clang stands in for clang-19 only if it is as new: an older one fails in Kconfig.
    if [[ $compiler == clang && -z ${LLVM:-} ]]; then
        major=$(clang -dumpversion 2>/dev/null | cut -d . -f 1) || true
        ((${major:-0} >= 19)) || missing="clang 19 or later"
    fi
    [[ $GUEST_ARCH != arm64 ]] || remedy="'scripts/setup arm64'"
    [[ -z $missing ]] || die "building the $flavour kernel needs $missing" \
        "On Debian, $remedy installs that. Elsewhere, install it and put it on PATH."
}
