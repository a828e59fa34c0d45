//! Tests that JIT code at a reused address is never given another function's symbol.

use std::fs;

use crate::support::Scratch;
use crate::support::recording::{CAPTURE, Stacks};
use crate::support::sync::{EVERY_FAULT, FAULTS};

/// Records `./app MODE` with `flags`, or under the agent if `flags` is `["agent"]`.
fn record(mode: &str, flags: &[&str]) -> Stacks {
    let scratch = Scratch::with_app("jit");
    let mut command = match flags {
        ["agent"] => scratch.agent(&format!("--every 1h -e page-faults -c 1 -- ./app {mode}")),
        ["-o", name] => {
            let flags = ["-qb", crate::BACKEND, "-o", name, "./app", mode];
            scratch.sysprof(&[&["record"], &EVERY_FAULT[..], &flags].concat())
        }
        _ => scratch.fault_recorder(&[flags, &["--", "./app", mode]].concat()),
    };
    // The program blocks before each page fault until the recorder is idle, so no sample is lost.
    scratch.run_synced(&mut command);
    if let ["-o", name] = flags {
        fs::rename(scratch.path(name), scratch.path(CAPTURE)).unwrap();
    }
    if let Ok(map) = fs::read_link(scratch.path("map")) {
        fs::remove_file(map).unwrap();
    }
    scratch.stacks(&[])
}

#[test]
fn jitdump_gives_the_symbol_valid_at_the_sample_timestamp() {
    // Both modes of `jit.c` write a jitdump: "buffered" flushes it at exit, "dump" is unbuffered.
    let flag_sets: [&[&str]; 4] = [&[], &["--last", "1h"], &["-o", "out.folded"], &["agent"]];
    let runs = flag_sets
        .map(|flags| ("buffered", flags))
        .into_iter()
        .chain([("dump", flag_sets[0])]);
    for (mode, flags) in runs {
        let stacks = record(mode, flags);
        for name in ["old", "new"] {
            stacks.assert_count(&format!(r";run_{name};{name}_\[j\];$"), 2 * FAULTS);
        }
    }
}

#[test]
fn a_perf_map_gives_every_candidate_symbol() {
    let stacks = record("map", &[]);
    // A sample has a single symbol if the recorder polled the map between the two entries.
    stacks.assert_count(r";run_old;(new or )?old_\[j\];$", 2 * FAULTS);
    stacks.assert_count(r";run_new;new( or old)?_\[j\];$", 2 * FAULTS);
}
