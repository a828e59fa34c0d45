# shellcheck shell=bash
# Downloads packages from a Debian suite with a private apt configuration, leaving the system's untouched.

KERNEL_SUITE=${SYSPROF_KERNEL_SUITE:-trixie-backports}
APT_HOME=$CACHE/apt APT_ARCH=''

# Prints the URL of the host's Debian mirror.
debian_mirror() {
    local mirror=${DEBIAN_MIRROR:-}
    if [[ -z $mirror ]] && command -v apt-get >/dev/null; then
        # shellcheck disable=SC2016 # apt expands this, not the shell
        mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | head -n 1)
    fi
    [[ -n $mirror ]] || die "no Debian mirror found in the apt sources" \
        "Set DEBIAN_MIRROR to one, or SYSPROF_KERNEL_SOURCE to an unpacked Linux source tree."
    printf '%s\n' "${mirror%/}"
}

# suite_apt PROGRAM ARGUMENT..: runs apt-get or apt-cache with KERNEL_SUITE as the only source.
suite_apt() {
    local home=$APT_HOME
    "$1" -o "Dir::Etc::SourceList=$home/sources.list" -o Dir::Etc::SourceParts=- \
        -o "Dir::State::Lists=$home/lists" -o "Dir::State::status=$home/status" \
        -o "Dir::Cache=$home/cache" -o APT::Sandbox::User= -o Acquire::Retries=3 \
        ${APT_ARCH:+-o "APT::Architecture=$APT_ARCH" -o "APT::Architectures=$APT_ARCH"} "${@:2}"
}

suite_update() {
    local home=$APT_HOME mirror
    mirror=$(debian_mirror) || exit
    mkdir -p "$home/lists/partial" "$home/cache/archives/partial"
    : >"$home/status"
    printf '%s\n' deb{,-src}" [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $KERNEL_SUITE main" \
        >"$home/sources.list"
    suite_apt apt-get update
}

# suite_unpack DIRECTORY PACKAGE..
suite_unpack() (
    set -e
    dest=$1
    shift
    downloads=$(mktemp -d)
    trap 'rm -rf "$downloads"' EXIT
    mkdir -p "$dest"
    cd "$downloads"
    suite_apt apt-get download "$@"
    for deb in *.deb; do dpkg-deb -x "$deb" "$dest"; done
)

# fetch_kernel_source SERIES DIRECTORY
fetch_kernel_source() (
    set -e
    rm -rf "$2.part"
    suite_update
    mkdir -p "$2.part/tree"
    cd "$2.part"
    if suite_apt apt-cache pkgnames linux-source- | grep -xF "linux-source-$1"; then
        suite_unpack "$PWD" "linux-source-$1"
        archive=(usr/src/"linux-source-$1.tar.xz")
    else
        # For older series the suite has only the source package, whose tarball is without Debian's patches.
        version=$(suite_apt apt-cache showsrc --only-source linux |
            sed -n "s/^Version: \(${1/./\\.}[.-].*\)/\1/p" | sort -V | tail -n 1)
        [[ -n $version ]] || die "$KERNEL_SUITE has no source of Linux $1" "Set SYSPROF_KERNEL_SOURCE to a tree."
        suite_apt apt-get source --download-only --only-source "linux=$version"
        archive=(linux_*.orig.tar.xz)
    fi
    tar -C tree --strip-components 1 -I 'xz -T0' -xf "${archive[0]}"
    # Debian's last 6.18 predates Rust 1.95, which requires these 'static bounds.
    [[ $1 != 6.18 ]] || sed -i "s/\(_callback<T: \(Threaded\)\?Handler\)>/\1 + 'static>/" tree/rust/kernel/irq/request.rs
    mv tree "$2"
    rm -rf "$2.part"
)
