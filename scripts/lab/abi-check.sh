# shellcheck shell=bash
# Runs abi-check in a guest, for the tests of other kernels than the lab's own. Needs foreign.sh.

use_debug_reader() {
    use_guest_target
    build_debug
    export SYSPROF_READER=$BUILT/debug/sysprof-rs
}

# abi_check COMMANDS SKIPPED [scripts/vm OPTION..]: COMMANDS have to give the guest its device. Then
# no check may fail, and none but those named in SKIPPED may be skipped, beside x86's own.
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
        die "abi-check skipped other checks than '$2'"
}
