# shellcheck shell=bash
# Where distributions keep what a Rust module needs, and what to tell a user who lacks it.
# The remedies are printed a line each. Needs common.sh.

# kernel_maker KDIR: ubuntu, fedora, arch or debian; nothing for any other kernel, such as a user's own.
# The kernel counts and not the system, which may be a derivative or run somebody else's kernel.
kernel_maker() {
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

# headers_remedy KDIR: for a folder such as /lib/modules/RELEASE/build that has no headers.
headers_remedy() {
    local modules=${1%/build}
    local release=${modules##*/}
    if [[ $1 != */modules/$release/build ]]; then
        echo "Set KDIR to a kernel's headers, or to the folder in which it was built."
    elif [[ -f $modules/pkgbase ]]; then
        echo "Run 'sudo pacman -S $(<"$modules/pkgbase")-headers'."
    elif [[ $release == *.fc[0-9]* ]]; then
        echo "Run 'sudo dnf install kernel-devel-$release'."
    elif [[ -e /etc/debian_version ]]; then
        echo "Run 'sudo apt install linux-headers-$release', or set KDIR to the folder in which it was built."
    else
        echo "Install the headers of Linux $release, or set KDIR to the folder in which it was built."
    fi
}

# packaged_metadata KDIR: the folder with the Rust metadata that came with the kernel, if there is one.
packaged_metadata() {
    local folder
    # Ubuntu has a package for it, and the headers' link to that dangles in its HWE kernels.
    for folder in "$1/rust" "${1%/*}/linux-lib-rust-$(kernel_release "$1")/rust"; do
        if [[ -e $folder/libkernel.rmeta ]]; then echo "$folder" && return; fi
    done
}

# metadata_remedy KDIR: for a kernel that came without metadata, and whose source we cannot fetch.
metadata_remedy() {
    local release
    release=$(kernel_release "$1")
    case $(kernel_maker "$1") in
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
        *) echo "Set KDIR to the folder in which the kernel was built, or SYSPROF_KERNEL_SOURCE to its source." ;;
    esac
}

# rustc_remedy KDIR: how to get the compiler that built the kernel. Its version says who built it in turn.
rustc_remedy() {
    local text version build
    text=$(kernel_option "$1" RUSTC_VERSION_TEXT)
    read -r _ version _ <<<"$text"
    build=${text##* } build=${build%)}
    case $(kernel_maker "$1"):$text in
        *'(Fedora '*)
            echo "Run 'sudo dnf install rust-$build'. If the archive has dropped that, upgrade the kernel," \
                "or fetch it with 'koji download-build --arch=$(uname -m) --arch=noarch rust-$build'."
            ;;
        *'(Arch Linux '*)
            echo "Upgrade the kernel and rust together, or install rust $build from /var/cache/pacman/pkg" \
                "or the Arch Linux Archive, with the llvm-libs of its time."
            ;;
        ubuntu:*)
            echo "Run 'sudo apt install rustc-${version%.*}'. If the archive has dropped that, upgrade the kernel."
            ;;
        debian:*'(built from a source tarball)')
            echo "Run 'sudo apt install rustc rust-src', from the kernel's suite. If that has moved on from" \
                "$version, upgrade the kernel, or fetch the old packages from Debian's snapshot archive."
            ;;
        *')'*'('* | *-nightly* | *-beta* | *-dev*)
            echo "Install that one, or upgrade the kernel to one that was built by the present compiler."
            ;;
        # The Rust project's own releases have nothing after the commit and its date.
        *) echo "Run 'rustup toolchain install $version --component rust-src'." ;;
    esac
}

# install_remedy KDIR DEBIAN FEDORA ARCH: the command that installs one of these lists of packages.
install_remedy() {
    case $(kernel_maker "$1") in
        fedora) echo "Run 'sudo dnf install $3'." ;;
        arch) echo "Run 'sudo pacman -S $4'." ;;
        debian | ubuntu) echo "Run 'sudo apt install $2'." ;;
        *) echo "On Debian: sudo apt install $2" ;;
    esac
}
