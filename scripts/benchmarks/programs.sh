# shellcheck shell=bash
# Deterministic benchmark workloads that use the distribution's own binaries.

# Each *_job function stores a command in the array `job`. The arguments are python_job ROUNDS and sqlite_job ROWS.
python_job() {
    job=(/usr/bin/python3 -c '
import json, re, sys
orders = [{"number": n, "to": f"user{n * 37 % 1009}@host{n % 13}.example", "lines": [[n % 7, n / 3]] * 4}
          for n in range(20000)]
for _ in range(int(sys.argv[1])):
    text = json.dumps(orders)
    re.findall(r"(\w+)@(\w+)", text)
    sorted(json.loads(text), key=lambda order: (order["to"], -order["number"]))' "$1")
}

sqlite_job() {
    job=(sqlite3 :memory: "
        create table sales as select value as id, value * 613 % 9973 as shop, hex(value * 40503 % 1000003) as code
            from generate_series(1, $1);
        create index by_shop on sales(shop);
        create index by_code on sales(code);
        select count(*) from (select shop, min(code) from sales group by shop order by 2);")
}

# gcc_job UNITS: also writes the source files into the current directory.
gcc_job() {
    local unit
    job=(make -sB -j"$(nproc)" CC=gcc "CFLAGS=-O2 -I$HERE")
    for ((unit = 1; unit <= $1; unit++)); do
        awk -v seed="$unit" -v layers=5 -f "$HERE/varied-stacks.awk" >"unit$unit.c"
        job+=("unit$unit.o")
    done
}

# Builds two of this project's dependencies, so nothing is downloaded.
rust_job() {
    # shellcheck disable=SC2016 # the inner shell expands these
    job=(sh -c 'rm -rf "$1" && cd "$0" && cargo build -q --locked --release -p regex-lite -p rustc-demangle --target-dir "$1"'
        "$ROOT" "$PWD/target")
}

# Runs only rustc's front end, on a small crate, because the guest is slow.
rustc_job() {
    job=("$(rustc --print sysroot)/bin/rustc" --edition 2021 --crate-type lib --crate-name abi --emit metadata
        --cap-lints allow "$ROOT/shared-abi/src/lib.rs")
}

export job
