# shellcheck shell=bash
# Shared by the benchmarks: the workloads, the peers, arithmetic and the table's rows.

. "$(dirname "${BASH_SOURCE[0]}")/../lab/common.sh"
HERE=$ROOT/scripts/benchmarks
# Holds the workloads, and a `perf-VERSION` for each perf that is to be had.
BUILT=$ROOT/build/bench
PERFS=("$BUILT"/perf-*)
export HERE BUILT PERFS

# calc FORMAT EXPRESSION
calc() { awk "BEGIN { printf \"$1\", $2 }"; }

# The kernel frees a profiler's rings some time after its end, which must not fall into a measurement.
settle() { sleep 5; }

# row CELL..
row() { printf '| %s ' "$@" && echo '|'; }

# heading CELL..
heading() { echo && row "$@" && printf '|---%.0s' "$@" && echo '|'; }

# verdict OURS THEIRS [MOST]: the ratio and the target, as two cells.
verdict() {
    calc '%.2fx | ' "$1 / $2"
    [[ -z ${3:-} ]] || printf '%sx' "$3"
}

# median COLUMN FILE
median() { cut -d ' ' -f "$1" "$2" | sort -g | awk '{ all[NR] = $1 } END { print all[int((NR + 1) / 2)] }'; }

# Of lines of a figure and a name, the one with the lowest figure.
lowest() { sort -g | sed -n 1p; }

# peer_name PATH: `perf 6.1` for `perf-6.1`.
peer_name() { basename "$1" | tr - ' '; }

# fact KEY CAPTURE: a number from the JSON report.
fact() { sysprof-rs report "$2" --format json --limit 0 | sed -n "s/^ *\"$1\": \([0-9.]*\),\$/\1/p"; }

# perf_samples PERF FILE
perf_samples() { "$1" report -i "$2" --stats 2>/dev/null | awk '/SAMPLE events/ && !seen++ { print $3 }'; }

# The flags of every `perf record`. Copying files into ~/.debug is not counted against it.
PERF_FLAGS=(-q -e cpu-clock --no-buildid-cache)
export PERF_FLAGS
