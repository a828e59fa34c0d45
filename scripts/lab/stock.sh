# shellcheck shell=bash
# Installs stock (unmodified Debian) kernels, with their headers and compilers, in a cached Debian chroot.
# Needs common.sh, arch.sh and debian.sh.

STOCK_ROOT=$CACHE/debian-${KERNEL_SUITE%%-*}

# in_chroot DIR USER:GROUP COMMAND..: runs COMMAND in the chroot DIR. The checkout ($ROOT) is bind-mounted at the same
# path, and is the working directory.
in_chroot() {
    # shellcheck disable=SC2016,SC2153 # the inner shell expands these, and common.sh sets ROOT
    as_root unshare --mount sh -ec '
        dir=$1 user=$2 checkout=$3
        shift 3
        mkdir -p "$dir$checkout"
        mount --rbind "$checkout" "$dir$checkout"
        mount --rbind /dev "$dir/dev"
        mount --rbind /proc "$dir/proc"
        exec chroot --userspec "$user" "$dir" env -i -C "$checkout" PATH=/usr/sbin:/usr/bin \
            HOME="/var/tmp/home-${user%:*}" DEBIAN_FRONTEND=noninteractive "$@"' sh "$1" "$2" "$ROOT" "${@:3}"
}

stock_apt() { in_chroot "$STOCK_ROOT" 0:0 apt-get -y --no-install-recommends -o Acquire::Retries=3 "$@"; }

create_chroot() (
    set -e
    mirror=$(debian_mirror)
    as_root rm -rf --one-file-system "$STOCK_ROOT"
    as_root debootstrap --variant=minbase "${KERNEL_SUITE%%-*}" "$STOCK_ROOT" "$mirror"
    echo "deb $mirror $KERNEL_SUITE main" | as_root tee -a "$STOCK_ROOT/etc/apt/sources.list"
    echo force-unsafe-io | as_root tee "$STOCK_ROOT/etc/dpkg/dpkg.cfg.d/unsafe-io"
    as_root cp /etc/hosts "$STOCK_ROOT/etc/"
    stock_apt update
    stock_apt install "${MODULE_TOOLS[@]}"
    as_root touch "$STOCK_ROOT/complete"
)

# install_stock_kernel SERIES: installs the newest release, without the package that would build an initramfs.
install_stock_kernel() (
    set -e
    stock_apt update
    release=$(in_chroot "$STOCK_ROOT" 0:0 apt-cache pkgnames "linux-binary-unsigned-$1." |
        sed -n 's/^linux-binary-unsigned-\([^-]*-'"$DEBIAN_ARCH"'\)$/\1/p' | sort -V | tail -n 1)
    [[ -n $release ]] || die "$KERNEL_SUITE has no Linux $1"
    stock_apt -t "$KERNEL_SUITE" install "linux-"{binary-unsigned,modules,headers}"-$release"
    stock_apt clean
    in_chroot "$STOCK_ROOT" 0:0 depmod "$release"
    echo "$release" | as_root tee "$STOCK_ROOT/release-$1"
)

# Prints the stock kernel's release, installing the kernel if necessary.
stock_release() (
    series=${SYSPROF_KERNEL_SERIES:-7.3}
    if [[ ! -e $STOCK_ROOT/release-$series ]]; then
        [[ -x /usr/sbin/debootstrap ]] || die "debootstrap is not installed" "Run 'scripts/setup stock'."
        lock stock
        as_root true || exit "${FAILURE_STATUS:-1}" # prompt for the sudo password before `step` redirects I/O
        [[ -e $STOCK_ROOT/complete ]] || step "Creating a Debian chroot in $STOCK_ROOT (4 minutes, once)" create_chroot
        [[ -e $STOCK_ROOT/release-$series ]] || step "Installing Debian's Linux $series" install_stock_kernel "$series"
    fi
    cat "$STOCK_ROOT/release-$series"
)

# in_cached_chroot COMMAND..: runs in the chroot as the calling user, so that build outputs belong to that user.
in_cached_chroot() { in_chroot "$STOCK_ROOT" "$(id -u):$(id -g)" "$@"; }

# copy_chroot: sets `work` to a temporary directory, and `chroot_copy` to a copy of the chroot inside it.
copy_chroot() {
    work=$(mktemp -d "$CACHE/packages.XXXXXX") chroot_copy=$work/debian
    chmod 755 "$work"
    trap 'as_root rm -rf --one-file-system "$work"' EXIT
    step "Copying the Debian chroot" as_root cp -a --reflink=auto "$STOCK_ROOT" "$chroot_copy"
}

# in_chroot_copy COMMAND..: runs as root in the copy made by copy_chroot.
in_chroot_copy() { in_chroot "$chroot_copy" 0:0 "$@"; }

# Prints the kernel header packages installed in the copy. DKMS builds for each of them.
installed_headers() { in_chroot_copy dpkg-query -W "linux-headers-*-$DEBIAN_ARCH" | cut -f 1; }

# stock_drivers RELEASE DIR: decompresses the modules that the guest needs into DIR, numbered in load order.
stock_drivers() {
    local path number=10
    mkdir -p "$2"
    while read -r path; do
        xz -dcf "$path" >"$2/$number.ko"
        number=$((number + 1))
    done < <(/sbin/modprobe -d "$STOCK_ROOT" -S "$1" -C /dev/null --show-depends \
        -a virtio_pci virtio_console 9pnet_virtio 9p overlay virtio_blk ext4 | awk '$1 == "insmod" && !seen[$2]++ { print $2 }')
}

# If SYSPROF_KERNEL_SERIES is too old for the module, prints the Debian release that ships it.
old_suite() {
    case ${SYSPROF_KERNEL_SERIES:-} in
        5.10) echo bullseye ;;
        6.1) echo bookworm ;;
    esac
}

unpack_old_kernel() (
    set -e
    # shellcheck disable=SC2034 # for debian.sh
    KERNEL_SUITE=$(old_suite) APT_HOME=$1.part/apt
    rm -rf "$1.part"
    suite_update
    package=$(suite_apt apt-cache depends "linux-image-$DEBIAN_ARCH" | sed -n 's/^ *Depends: //p')
    suite_unpack "$1.part/root" "$package"
    /sbin/depmod -b "$1.part/root" "${package#linux-image-}"
    mv "$1.part/root" "$1"
    rm -rf "$1.part"
)

# Prints the directory with old_suite's kernel and drivers, unpacking them if necessary.
old_kernel_root() (
    dir=$CACHE/stock-$SYSPROF_KERNEL_SERIES
    [[ -d $dir ]] || lock "${dir##*/}"
    [[ -d $dir ]] || step "Unpacking Debian's Linux $SYSPROF_KERNEL_SERIES" unpack_old_kernel "$dir"
    echo "$dir"
)
