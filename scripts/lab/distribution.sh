# shellcheck shell=bash
# Detects a kernel's distribution, locates its Rust metadata, and prints distribution-specific advice (the *_remedy
# functions, one line per step) when a prerequisite of the module build is missing. Needs common.sh.

# kernel_distro KDIR: prints ubuntu, fedora, arch or debian, or nothing for any other kernel, such as a custom one.
# Checks the kernel rather than the OS, which may be a derivative or run another distribution's kernel.
kernel_distro() {
    if [[ $(kernel_option "$1" VERSION_SIGNATURE) == Ubuntu* ]]; then
        echo ubuntu
    elif [[ $(kernel_release "$1") == *.fc[0-9]* ]]; then
        echo fedora
    elif [[ -f $1/../pkgbase ]]; then
        echo arch
    elif dpkg-query -S "$1/.config" >/dev/null 2>&1; then
        echo debian
    fi
}

# headers_remedy KDIR: prints how to get the headers that are missing from KDIR, such as /lib/modules/RELEASE/build.
headers_remedy() {
    local modules=${1%/build}
    local release=${modules##*/}
    if [[ $1 != */modules/$release/build ]]; then
        echo "Set KDIR to a kernel's headers, or to its build directory."
    elif [[ -f $modules/pkgbase ]]; then
        echo "Run 'sudo pacman -S $(<"$modules/pkgbase")-headers'."
    elif [[ $release == *.fc[0-9]* ]]; then
        echo "Run 'sudo dnf install kernel-devel-$release'."
    elif [[ -e /etc/debian_version ]]; then
        echo "Run 'sudo apt install linux-headers-$release', or set KDIR to its build directory."
    else
        echo "Install the headers of Linux $release, or set KDIR to its build directory."
    fi
}

# packaged_metadata KDIR: prints the directory of the Rust metadata (*.rmeta) shipped with the kernel, if any.
packaged_metadata() {
    local dir
    # Ubuntu packages it separately, and in HWE kernels the symlink from the headers is dangling.
    for dir in "$1/rust" "${1%/*}/linux-lib-rust-$(kernel_release "$1")/rust"; do
        if [[ -e $dir/libkernel.rmeta ]]; then echo "$dir" && return; fi
    done
}

# metadata_remedy KDIR: prints how to get Rust metadata when the kernel's source cannot be fetched automatically.
metadata_remedy() {
    local release
    release=$(kernel_release "$1")
    case $(kernel_distro "$1") in
        ubuntu) echo "Run 'sudo apt install linux-lib-rust-$release'." ;;
        arch) echo "Arch keeps it in the headers: run 'sudo pacman -S $(<"$1/../pkgbase")-headers'." ;;
        fedora)
            cat <<RECIPE
It can be made from the kernel's source:
  sudo dnf install koji rpm-build rust rust-src bindgen-cli
  koji download-build --arch=src kernel-${release%.*}
  sudo dnf builddep kernel-${release%.*}.src.rpm
  rpm -i kernel-${release%.*}.src.rpm && rpmbuild -bp ~/rpmbuild/SPECS/kernel.spec
  export SYSPROF_KERNEL_SOURCE=\$(find ~/rpmbuild/BUILD -type d -name linux-$release)
  make -C "\$SYSPROF_KERNEL_SOURCE" mrproper
RECIPE
            ;;
        *) echo "Set KDIR to the kernel's build directory, or SYSPROF_KERNEL_SOURCE to its source." ;;
    esac
}

# rustc_remedy KDIR: prints how to get the rustc that built the kernel. The version string identifies its packager.
rustc_remedy() {
    local text version build
    text=$(kernel_option "$1" RUSTC_VERSION_TEXT)
    read -r _ version _ <<<"$text"
    build=${text##* } build=${build%)}
    case $(kernel_distro "$1"):$text in
        *'(Fedora '*)
            echo "Run 'sudo dnf install rust-$build'. If the archive has dropped that, upgrade the kernel," \
                "or fetch it with 'koji download-build --arch=$(uname -m) --arch=noarch rust-$build'."
            ;;
        *'(Arch Linux '*)
            echo "Upgrade the kernel and rust together, or install rust $build from /var/cache/pacman/pkg" \
                "or the Arch Linux Archive, with the matching llvm-libs."
            ;;
        ubuntu:*)
            echo "Run 'sudo apt install rustc-${version%.*}'. If the archive has dropped that, upgrade the kernel."
            ;;
        debian:*'(built from a source tarball)')
            echo "Run 'sudo apt install rustc rust-src', from the kernel's suite. If that has moved on from" \
                "$version, upgrade the kernel, or fetch the old packages from Debian's snapshot archive."
            ;;
        *')'*'('* | *-nightly* | *-beta* | *-dev*)
            echo "Install that rustc, or upgrade to a kernel built with the installed one."
            ;;
        # Official Rust releases have no suffix after the commit hash and date.
        *) echo "Run 'rustup toolchain install $version --component rust-src'." ;;
    esac
}

# install_remedy KDIR DEBIAN FEDORA ARCH: prints the install command for the matching distribution's package list.
install_remedy() {
    case $(kernel_distro "$1") in
        fedora) echo "Run 'sudo dnf install $3'." ;;
        arch) echo "Run 'sudo pacman -S $4'." ;;
        debian | ubuntu) echo "Run 'sudo apt install $2'." ;;
        *) echo "On Debian: sudo apt install $2" ;;
    esac
}
