//! Unwinding in the module, with the tables that `record` sends it.

use regex_lite::Regex;

use crate::record::shell;
use crate::support::recording::{CAPTURE, Running, wait_until};
use crate::support::{Scratch, succeed};

fn figure(scratch: &Scratch, key: &str) -> f64 {
    let report = scratch.json();
    report[key].as_f64().unwrap_or_else(|| panic!("{report}"))
}

#[test]
fn a_stack_of_megabytes_and_a_handler_on_its_own_stack_are_whole() {
    let scratch = Scratch::new();
    scratch.install("far_stacks", "app");
    let wide = "^app;_start;.*;main;(wide;){32}spin;";
    let signal = "^app;_start;.*;main;interrupted;.*;handler;spin;";
    let cut = concat!(
        r"^app;\[truncated\].*;spin;|",
        "^app;([^;]*kill[^;]*;)?(__restore_rt;|__kernel_rt_sigreturn;)?handler;spin;|",
        // On arm64 the C library keeps frame records, so the chain leads a little further.
        "^app;interrupted;raise;[^;]*kill[^;]*;__kernel_rt_sigreturn;handler;spin;",
    );
    for (mode, whole) in [("wide", wide), ("signal", signal)] {
        let command = |_: &str| scratch.recorder(&["-F", "200", "./app", mode]);
        let stacks = scratch.record_until(400, ";spin;", command);
        // The samples before the first tables arrive are cut, and a slow guest takes long over that.
        let middle = format!("{}..", figure(&scratch, "duration_us") / 2e6);
        let late = scratch.stacks(&["--time", &middle]);
        // The first sample in the vDSO, which `spin` calls now and then, may come at any time.
        assert_eq!(
            late.count(&format!("{whole}$")),
            late.count(";spin;$"),
            "{late}"
        );
        let (all, right) = (stacks.count(";spin;"), stacks.count(whole));
        assert!(2 * right > all, "{right} of {all}:\n{stacks}");
        assert_eq!(stacks.count(cut) + right, all, "{stacks}");
    }
}

#[test]
fn waits_below_a_frame_of_a_megabyte_are_whole_from_the_first() {
    let scratch = Scratch::new();
    scratch.install("far_stacks", "app");
    succeed(
        scratch
            .recorder(&["-e", "off-cpu", "./app", "naps"])
            .env("WORK", "2"),
    );
    let stacks = scratch.stacks(&[]);
    // Those from before the tables arrived are whole too, by the outer half of their copy.
    let whole = stacks.count("^app;_start;.*;main;wide_naps;nap;");
    assert!(whole > 0 && whole == stacks.count(";nap;"), "{stacks}");
}

#[test]
fn copying_can_be_asked_for_and_the_report_says_which_was_done() {
    let scratch = Scratch::new();
    scratch.install("shapes-bare", "app");
    for (unwind, shares) in [("auto", 0.5..=1.0), ("copy", 0.0..=0.0)] {
        let command = |_: &str| scratch.recorder(&["--unwind", unwind, "./app", "sort"]);
        let stacks = scratch.record_until(500, ";spin;", command);
        // Those before the tables have arrived too.
        let whole = stacks.count("^app;_start;.*;main;sort;.*;order;spin;");
        assert_eq!(whole, stacks.count(";spin;"), "{stacks}");
        assert!(shares.contains(&figure(&scratch, "unwound_in_kernel")));
        let says_so = scratch
            .run(&["report", CAPTURE])
            .contains("unwound in the kernel");
        assert_eq!(says_so, unwind == "auto");
    }
}

#[test]
fn a_program_that_is_rewritten_in_place_never_meets_its_old_table() {
    let scratch = Scratch::new();
    scratch.install("shapes", "framed");
    scratch.install("shapes-bare", "bare");
    // The same inode, size and modification time, with other code.
    shell(&scratch, "truncate -s 1M framed bare; cp framed app");
    let line = "for build in framed bare framed bare; do \
        cat $build >app; touch -d 2020-01-01 app; ./app dive 5; done";
    let stacks = scratch.record_until(400, ";spin;", |_| scratch.recorder(&["sh", "-c", line]));
    let whole = stacks.count("^app;_start;.*;main;(dive;){5}spin;");
    assert_eq!(whole, stacks.count(";spin;"), "{stacks}");
}

#[test]
fn a_filesystem_can_be_unmounted_soon_after_its_last_program_has_ended() {
    let scratch = Scratch::new();
    scratch.install("shapes-bare", "app");
    shell(
        &scratch,
        "mkdir mounted; mount -t tmpfs none mounted; cp app mounted",
    );
    let mut reader = Running::start(&mut scratch.recorder(&["-qa", "-F", "200"]));
    wait_until(|| scratch.path(CAPTURE).exists());
    succeed(scratch.command("mounted/app").arg("spin").env("WORK", "1"));
    wait_until(|| {
        scratch
            .command("umount")
            .arg("mounted")
            .output()
            .unwrap()
            .status
            .success()
    });
    reader.signal(nix::sys::signal::Signal::SIGTERM);
    assert!(reader.0.wait().unwrap().success());
    scratch
        .stacks(&[])
        .assert_always(";spin;", "^app;_start;.*;main;spin;");
}

#[test]
fn the_module_and_the_reader_agree_on_every_frame_of_100_000_samples_of_real_programs() {
    let scratch = Scratch::new();
    let python = "import json, re\nfor n in range(40): \
        re.findall(r'\\d+', json.dumps(sorted(({'a': str(i * 7919 % 1009)} for i in range(2000)), key=str)))";
    let sql = "create table t as select value, hex(value * 40503 % 9973) as code \
        from generate_series(1, 40000); create index i on t(code); select count(distinct code) from t;";
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/shapes.c");
    let programs: [&[&str]; 3] = [
        &["/usr/bin/python3", "-c", python],
        &["sqlite3", ":memory:", sql],
        &["gcc", "-O2", "-S", source],
    ];
    let note = Regex::new(r"both unwound (\d+) samples, and disagree on (\d+)").unwrap();
    let mut compared = 0;
    for (round, program) in programs.iter().cycle().enumerate() {
        let flags = ["-q", "--unwind", "both", "-F", "4000", "--"];
        succeed(&mut scratch.recorder(&[&flags[..], program].concat()));
        let notes = scratch.json()["notes"].to_string();
        let counts = note.captures(&notes).unwrap_or_else(|| panic!("{notes}"));
        assert_eq!(&counts[2], "0", "{}: {notes}", program[0]);
        compared += counts[1].parse::<u64>().unwrap();
        if compared >= 100_000 && round >= 2 {
            break;
        }
    }
}

#[test]
fn recording_to_standard_output_leaves_its_link_in_dev() {
    let scratch = Scratch::new();
    shell(
        &scratch,
        "sysprof-rs record -qo /dev/stdout -- true >capture; test -L /dev/stdout",
    );
    assert_eq!(scratch.json()["target"], "true");
}
