# shellcheck shell=bash
# Shared by the benchmarks: paths, arithmetic and Markdown table output. A "baseline" is what a measurement is compared
# with, usually perf's result. A workload whose name ends in -nofp has no frame pointers.

. "$(dirname "${BASH_SOURCE[0]}")/../lab/common.sh"
HERE=$ROOT/scripts/benchmarks
# Contains the built workloads, and a `perf-VERSION` wrapper for each available perf.
BUILT=$ROOT/build/bench
PERFS=("$BUILT"/perf-*)
export HERE BUILT PERFS

# calc FORMAT EXPRESSION
calc() { awk "BEGIN { printf \"$1\", $2 }"; }

# Waits for the kernel's deferred freeing of the previous profiler's ring buffers, to keep it out of a measurement.
wait_for_ring_cleanup() { sleep 5; }

row() { printf '| %s ' "$@" && echo '|'; }

heading() { echo && row "$@" && printf '|---%.0s' "$@" && echo '|'; }

# ratio_cells SYSPROF BASELINE [MAX]: prints SYSPROF / BASELINE and the goal for that ratio as two table cells.
ratio_cells() {
    calc '%.2fx | ' "$1 / $2"
    [[ -z ${3:-} ]] || printf '%sx' "$3"
}

# median COLUMN FILE
median() { cut -d ' ' -f "$1" "$2" | sort -g | awk '{ all[NR] = $1 } END { print all[int((NR + 1) / 2)] }'; }

# Reads "NUMBER NAME" lines and prints the line with the lowest number.
lowest() { sort -g | sed -n 1p; }

# perf_name PATH: prints `perf 6.1` for `perf-6.1`.
perf_name() { basename "$1" | tr - ' '; }

# report_field KEY CAPTURE: prints a numeric field of the JSON report.
report_field() { sysprof-rs report "$2" --format json --limit 0 | sed -n "s/^ *\"$1\": \([0-9.]*\),\$/\1/p"; }

# perf_samples PERF FILE
perf_samples() { "$1" report -i "$2" --stats 2>/dev/null | awk '/SAMPLE events/ && !seen++ { print $3 }'; }

# Flags for every `perf record`. The build-ID cache is off, so that perf is not charged for copying to ~/.debug.
PERF_FLAGS=(-q -e cpu-clock --no-buildid-cache)
export PERF_FLAGS
