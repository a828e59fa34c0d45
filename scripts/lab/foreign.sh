# shellcheck shell=bash
# Cross-compilation for a foreign guest (an arm64 test VM on an x86-64 host): a Debian arm64 root filesystem, and
# compilers that use it as their sysroot. Needs common.sh, arch.sh and debian.sh.

FOREIGN_PACKAGES=(base-files base-passwd bash dash coreutils sed grep mawk findutils diffutils tar gzip procps
    util-linux mount kmod sysvinit-utils e2fsprogs ncurses-base python3 sqlite3 tmux gcc libc6-dev libc6-dbg musl-dev)
FOREIGN_ROOT=$CACHE/root-arm64
FOREIGN_TARGET=aarch64-unknown-linux-gnu

# Unpacks the packages without configuring them, which needs neither root nor an emulator.
make_foreign_root() (
    set -e
    # shellcheck disable=SC2034 # for debian.sh
    KERNEL_SUITE=trixie APT_HOME=$FOREIGN_ROOT.part/apt APT_ARCH=$DEBIAN_ARCH
    root=$FOREIGN_ROOT.part/root
    rm -rf "$FOREIGN_ROOT.part"
    suite_update
    suite_apt apt-get install -y --download-only --no-install-recommends "${FOREIGN_PACKAGES[@]}" busybox-static
    for deb in "$APT_HOME"/cache/archives/*.deb; do dpkg-deb -x "$deb" "$root"; done
    # Create the files that the maintainer scripts would have created.
    cp "$root/usr/share/base-passwd/passwd.master" "$root/etc/passwd"
    cp "$root/usr/share/base-passwd/group.master" "$root/etc/group"
    ln -s mawk "$root/usr/bin/awk"
    ln -s gcc "$root/usr/bin/cc"
    echo "${FOREIGN_PACKAGES[*]}" >"$root/packages"
    rm -rf "$FOREIGN_ROOT"
    mv "$root" "$FOREIGN_ROOT"
    rm -rf "$FOREIGN_ROOT.part"
)

has_foreign_root() { grep -qsxF "${FOREIGN_PACKAGES[*]}" "$FOREIGN_ROOT/packages"; }

# Creates the root filesystem if necessary, and configures cargo to cross-compile against it.
use_foreign_root() {
    local tool
    for tool in clang-19 ld.lld-19 llvm-ar-19; do
        command -v $tool >/dev/null || die "$tool is not installed" "Run 'scripts/setup arm64'."
    done
    has_foreign_root || (
        lock foreign-root
        has_foreign_root || step "Unpacking Debian for arm64 in $FOREIGN_ROOT" make_foreign_root
    ) || exit
    use_rust_target $FOREIGN_TARGET
    local flags="--target=aarch64-linux-gnu --sysroot=$FOREIGN_ROOT"
    export CC_aarch64_unknown_linux_gnu=clang-19 AR_aarch64_unknown_linux_gnu=llvm-ar-19
    export CFLAGS_aarch64_unknown_linux_gnu=$flags
    export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=clang-19
    export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUSTFLAGS="-Clink-arg=${flags/ / -Clink-arg=} -Clink-arg=-fuse-ld=lld"
    export CARGO_BUILD_TARGET=$FOREIGN_TARGET
}

# Configures cargo to build for the guest, and sets BUILT to the directory that contains `debug` and `release`.
use_guest_target() {
    BUILT=${CARGO_TARGET_DIR:-$ROOT/target}
    if is_cross_arch; then
        use_foreign_root
        BUILT+=/$FOREIGN_TARGET
    fi
}

# Debian's cross gcc conflicts with gcc-multilib, so unpack it privately. Its binutils and libraries do not conflict.
unpack_cross_gcc() (
    set -e
    dest=$1 version=$2 gcc_dir=lib/gcc-cross/aarch64-linux-gnu/$2
    rm -rf "$dest.part"
    mkdir -p "$dest.part/usr/$gcc_dir"
    cd "$dest.part"
    apt-get -o APT::Sandbox::User= -o Acquire::Retries=3 download {cpp,gcc,g++}"-$version-aarch64-linux-gnu"
    for deb in *.deb; do dpkg-deb -x "$deb" . && rm "$deb"; done
    cp -asn "/usr/$gcc_dir/." "usr/$gcc_dir"
    ln -s /usr/aarch64-linux-gnu usr/
    ln -s /usr/bin/ld.{lld,mold} "usr/$gcc_dir"
    sed "s|/usr/[a-z]*/aarch64-linux-musl|$FOREIGN_ROOT&|g" \
        "$FOREIGN_ROOT/usr/lib/aarch64-linux-musl/musl-gcc.specs" >musl.specs
    mv "$dest.part" "$dest"
)

# Exports CC, CXX, MUSL_CC and GOARCH for the test programs of a foreign guest.
use_guest_gcc() {
    is_cross_arch || return 0
    local version dir
    version=$(gcc -dumpversion)
    dir=$FOREIGN_ROOT-gcc-$version
    [[ -d $dir ]] || step "Unpacking GCC for arm64" unpack_cross_gcc "$dir" "$version"
    # Enable pointer authentication, as distributions do.
    export CC="$dir/usr/bin/aarch64-linux-gnu-gcc-$version -mbranch-protection=standard"
    export CXX=${CC/gnu-gcc/gnu-g++} MUSL_CC="$CC -specs $dir/musl.specs" GOARCH=arm64
}
