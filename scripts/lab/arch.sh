# shellcheck shell=bash
# Selects the test VM's architecture from SYSPROF_ARCH, and sets each tool's name for it. Needs common.sh.

case $(uname -m) in
    aarch64) HOST_ARCH=arm64 ;;
    *) HOST_ARCH=x86-64 ;;
esac

# use_arch NAME
# shellcheck disable=SC2034 # for the scripts that include this one
use_arch() {
    case $1 in
        x86-64 | x86_64 | amd64)
            GUEST_ARCH=x86-64 MACHINE=x86_64 DEBIAN_ARCH=amd64 KBUILD_ARCH=x86 KERNEL_IMAGE=arch/x86/boot/bzImage
            ;;
        arm64 | aarch64)
            GUEST_ARCH=arm64 MACHINE=aarch64 DEBIAN_ARCH=arm64 KBUILD_ARCH=arm64 KERNEL_IMAGE=arch/arm64/boot/Image
            ;;
        *) die "unsupported guest architecture '$1'" "Use x86-64 or arm64." ;;
    esac
    [[ $GUEST_ARCH == "$HOST_ARCH" || $GUEST_ARCH == arm64 ]] || die "an x86-64 guest needs an x86-64 host"
    export SYSPROF_ARCH=$GUEST_ARCH
}
use_arch "${SYSPROF_ARCH:-$HOST_ARCH}"

is_cross_arch() { [[ $GUEST_ARCH != "$HOST_ARCH" ]]; }
