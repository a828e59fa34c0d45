# shellcheck shell=bash
# Shared by the scripts: where things live, and how to report progress and failure.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
CACHE=${SYSPROF_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/sysprof-rs}
export ROOT CACHE

say() { printf '%s\n' "$*" >&2; }

# die MESSAGE [REMEDY..]
die() {
    say "error: $1"
    shift
    for line in "$@"; do say "  $line"; done
    exit "${FAILURE_STATUS:-1}"
}

# step TITLE COMMAND..: runs a long command quietly, with a sign of life every 20 seconds.
step() {
    local title=$1 log pid started=$SECONDS next=20
    shift
    log=$(mktemp)
    say "==> $title"
    "$@" >"$log" 2>&1 </dev/null &
    pid=$!
    while kill -0 "$pid" 2>/dev/null; do
        sleep 0.1
        if ((SECONDS - started >= next)); then
            say "    ${next}s: $(tail -n 1 "$log" | cut -c 1-90)"
            next=$((next + 20))
        fi
    done
    if ! wait "$pid"; then
        tail -n 40 "$log" >&2
        die "failed: $title" "The whole log is in $log"
    fi
    rm -f "$log"
}

# lock NAME: waits for other scripts that work on the same part of the cache. Held until exit.
lock() {
    local fd
    mkdir -p "$CACHE/locks"
    exec {fd}>"$CACHE/locks/$1"
    flock -n "$fd" || { say "==> Waiting for another build ($1)" && flock "$fd"; }
}

as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# A short, stable name for whatever is on standard input.
digest() { sha256sum | cut -c 1-10; }

# kernel_compiler CONFIG..: the C compiler for a kernel with this configuration, and for its modules.
kernel_compiler() {
    local version
    grep -qx CONFIG_CC_IS_CLANG=y "$@" || { echo gcc && return; }
    version=$(sed -n 's/^CONFIG_CLANG_VERSION=\([0-9]*\)[0-9]\{4\}$/\1/p' "$@")
    if command -v "clang-${version:-19}" >/dev/null; then echo "clang-${version:-19}"; else echo clang; fi
}
