# shellcheck shell=bash
# Sets up the tools that a Rust kernel build needs besides rustc: bindgen, libclang and rust-src.

BINDGEN_VERSION=0.72.1

# Prints the standard library's source directory for the current rustc, fetching it if necessary.
rust_library_source() {
    local version installed fetched
    version=$(rustc --version | cut -d ' ' -f 2)
    installed=$(rustc --print sysroot)/lib/rustlib/src/rust/library
    fetched=$CACHE/rust-src-$version/lib/rustlib/src/rust/library
    if [[ ! -d $installed && ! -d $fetched ]]; then
        say "==> Fetching rust-src $version"
        timeout 120 rustup component add rust-src >/dev/null 2>&1 ||
            micromamba create -q -y --no-deps -p "$CACHE/rust-src-$version" \
                -c conda-forge "rust-src=$version" >&2 ||
            die "rust-src $version (the standard library's source) is missing" \
                "Run 'rustup component add rust-src', or set RUST_LIB_SRC to its 'library' directory."
    fi
    if [[ -d $fetched ]]; then echo "$fetched"; else echo "$installed"; fi
}

# Exports the variables that point Kbuild at these tools.
use_kernel_toolchain() {
    local dir
    if [[ -z ${LIBCLANG_PATH:-} ]]; then
        for dir in /usr/lib/llvm-*/lib; do
            if [[ -e $dir/libclang.so ]]; then export LIBCLANG_PATH=$dir; fi
        done
    fi
    if [[ ! -x $CACHE/tools/bin/bindgen ]]; then
        # A kernel build runs bindgen only a few times, so full optimisation is not worth the compile time.
        step "Building bindgen $BINDGEN_VERSION (a minute)" env CARGO_PROFILE_RELEASE_OPT_LEVEL=1 \
            cargo install --locked --no-default-features --features runtime \
            --root "$CACHE/tools" "bindgen-cli@$BINDGEN_VERSION"
    fi
    export PATH=$CACHE/tools/bin:$PATH
    RUST_LIB_SRC=${RUST_LIB_SRC:-$(rust_library_source)} || exit
    export RUST_LIB_SRC
}

# require_kernel_tools FLAVOUR CONFIG..: exits with installation advice if the kernel's C toolchain is missing.
require_kernel_tools() {
    local flavour=$1 compiler missing major tools remedy="'make setup'"
    shift
    mapfile -t tools < <(kernel_tools "$@")
    missing=$(missing_tools "${tools[@]}" | paste -sd ' ')
    compiler=$(kernel_compiler "$@")
    # Accept an unversioned clang only from version 19: older ones fail in Kconfig.
    if [[ $compiler == clang && -z ${LLVM:-} ]]; then
        major=$(clang -dumpversion 2>/dev/null | cut -d . -f 1) || true
        ((${major:-0} >= 19)) || missing="clang 19 or later"
    fi
    [[ $GUEST_ARCH != arm64 ]] || remedy="'scripts/setup arm64'"
    [[ -z $missing ]] || die "building the $flavour kernel needs $missing" \
        "On Debian, $remedy installs that. Elsewhere, install it and put it on PATH."
}
