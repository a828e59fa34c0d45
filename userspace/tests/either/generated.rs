//! Generated code whose address is reused never gets another function's name.

use std::fs;

use crate::support::recording::{CAPTURE, Stacks};
use crate::support::{Scratch, succeed};

/// Records `./app MODE` with these flags, or with the agent.
fn record(mode: &str, flags: &[&str]) -> Stacks {
    let scratch = Scratch::new();
    scratch.install("jit", "app");
    let mut command = match flags {
        ["agent"] => scratch.agent(&format!("--every 1h -- ./app {mode}")),
        ["-o", name] => {
            scratch.sysprof(&["record", "-b", crate::BACKEND, "-o", name, "./app", mode])
        }
        _ => scratch.recorder(&[flags, &["--", "./app", mode]].concat()),
    };
    succeed(&mut command);
    if let ["-o", name] = flags {
        fs::rename(scratch.path(name), scratch.path(CAPTURE)).unwrap();
    }
    if let Ok(map) = fs::read_link(scratch.path("map")) {
        fs::remove_file(map).unwrap();
    }
    scratch.stacks(&[])
}

#[test]
fn a_jitdump_gives_the_one_name_that_held_at_the_sample() {
    let kinds: [&[&str]; 4] = [&[], &["--last", "1h"], &["-o", "out.folded"], &["agent"]];
    let runs = kinds
        .map(|flags| ("buffered", flags))
        .into_iter()
        .chain([("dump", kinds[0])]);
    for (mode, flags) in runs {
        let stacks = record(mode, flags);
        for name in ["old", "new"] {
            let right = stacks.count(&format!(r";run_{name};{name}_\[j\];"));
            let all = stacks.count(&format!(r";run_{name};[^;]*_\[j\];"));
            assert!(right > 0 && right == all, "{mode} {flags:?}:\n{stacks}");
        }
    }
}

#[test]
fn a_perf_map_gives_every_name_that_may_have_held() {
    let stacks = record("map", &[]);
    assert!(stacks.count(r";run_old;new or old_\[j\];") > 0, "{stacks}");
    stacks.assert_never(r";run_old;new_\[j\];|;run_new;old_\[j\];");
}
