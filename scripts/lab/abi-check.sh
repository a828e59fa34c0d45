# shellcheck shell=bash
# Runs `sysprof-rs abi-check` in a QEMU guest, for the scripts that test other kernel builds.
# Needs foreign.sh (cross-compilation for an arm64 guest).

# Makes scripts/vm give the guest a debug build of sysprof-rs, whose path is SYSPROF_READER.
use_debug_build() {
    use_guest_target
    build_debug
    export SYSPROF_READER=$BUILT/debug/sysprof-rs
}

# abi_check SETUP SKIPPED [scripts/vm OPTION..]: runs the commands SETUP to create /dev/sysprof-trace, then abi-check.
# Fails if a check fails, or if the skipped checks, apart from x86-only ones, differ from SKIPPED.
abi_check() {
    local disk=$ROOT/build/abi-check.img output status=0
    mkdir -p "$ROOT/build"
    truncate -s 64M "$disk"
    output=$("$ROOT/scripts/vm" --disk "$disk" "${@:3}" -- bash -ec "
        { $1; } >&2 || exit
        test -c /dev/sysprof-trace
        mkfs.ext2 -qF /dev/vda
        mount /dev/vda /mnt
        echo \"# Linux \$(uname -r)\"
        sysprof-rs abi-check --disruptive --scratch /mnt") || status=$?
    grep -v '^ok [0-9]* [^#]*$' <<<"$output"
    ((status == 0)) || die "abi-check failed"
    [[ $(awk '/# SKIP/ && !/only on x86-64/ { print $3 }' <<<"$output") == "$2" ]] ||
        die "the checks that abi-check skipped differ from the expected '$2'"
}
