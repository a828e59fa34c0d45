//! Tests `dump`, which prints the raw samples in the kernel module's ring. Without options it uses
//! the classic (sysprof 1.x) interface. In the scripts, `$0` is `sysprof-rs`.

use crate::kernel::load_module;
use crate::support::Scratch;

/// Runs `script` next to a spinning shell. Returns that shell's PID and the script's output.
fn beside_busy_shell(script: &str) -> (String, String) {
    load_module();
    // Exec a new shell: on some arm64 CPUs, sampling cannot read pages untouched since a fork.
    let start = "sh -c 'while :; do :; done' & busy=$!; trap 'kill $busy' EXIT";
    let output = Scratch::new().shell(&format!("{start}; echo $busy; {script}"));
    let (pid, rest) = output.split_once('\n').unwrap();
    (pid.into(), rest.into())
}

/// Skips the lines that report losses, which a stalled guest can cause.
fn count_traces(text: &str) -> usize {
    text.lines().filter(|it| !it.starts_with("# lost ")).count()
}

#[test]
fn prints_the_requested_number_of_classic_traces() {
    let (pid, text) = beside_busy_shell(r#""$0" dump -n 40"#);
    assert_eq!(count_traces(&text), 40);
    assert!(
        text.lines()
            .any(|line| line.starts_with(&format!("{pid}: 0x"))),
        "{text}"
    );
}

#[test]
fn a_rate_adds_threads_and_kernel_frames() {
    let (pid, text) = beside_busy_shell(r#""$0" dump -F 500 -n 100"#);
    assert_eq!(count_traces(&text), 100);
    assert!(
        text.contains(&format!(" tid={pid} kernel=0 end=")),
        "{text}"
    );
}

#[test]
fn unwind_tables_complete_stacks_without_frame_pointers() {
    let (_, text) = beside_busy_shell(
        r#"timeout 120 "$0" dump -F 200 --unwind | grep -m 1 " tid=$busy .* tables=outermost ""#,
    );
    let unwound = text.split_once("unwound=").unwrap().1.split(' ').next();
    let frames: usize = unwound.unwrap().parse().unwrap();
    // At least `_start`, two libc frames, `main` and the shell's loop.
    assert!(frames >= 5, "{text}");
}

#[test]
fn reports_traces_lost_while_stopped() {
    for options in ["", "-F 1000"] {
        let (_, text) = beside_busy_shell(&format!(
            r#"
            produced() {{ cat /proc/$dump/fdinfo/* | sed -n 's/^sysprof-produced:\t//p'; }}
            "$0" dump {options} >out & dump=$!
            until [ -s out ]; do sleep 0.1; done
            kill -STOP $dump
            enough=$(($(produced) + 700))
            until [ $(produced) -gt $enough ]; do sleep 0.1; done
            kill -CONT $dump
            timeout 60 sh -c 'until grep "^#" out; do sleep 0.1; done' || true
            kill $dump
            wait $dump"#
        ));
        assert!(text.starts_with("# lost "), "{options}: {text}");
    }
}

#[test]
fn a_rate_above_the_limit_is_rejected() {
    assert!(
        Scratch::new()
            .fail(&["dump", "-F", "25001"])
            .contains("25000")
    );
}
