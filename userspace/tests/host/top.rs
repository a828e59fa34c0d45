//! Tests `top` on a process that the test starts. In a terminal, `$S` is the binary.

use crate::support::tmux::Terminal;
use crate::support::{Scratch, words};

#[test]
fn plain_tables_put_the_spinning_function_first_with_a_column_for_each_event() {
    let (scratch, app) = Scratch::spinning("known_stacks-debug");
    let pid = app.pid();
    let text = scratch.run(&["top", "-bperf", "-n2", "-d0.1", "-p", &pid]);
    assert_eq!(text.split_terminator("\n\n").count(), 2, "{text}");
    let options = format!("-bperf -ecpu -etask-clock --group --user -p {pid}");
    let lines = scratch.top_table(&words(&options), "spin");
    assert_eq!(lines[0][1], "samples/s,");
    assert_eq!(
        lines[1],
        ["*cpu", "task-clock", "Samples", "Function", "File"]
    );
    assert_eq!(lines[2][..2], ["100.0%"; 2], "{lines:?}");
    assert_eq!(lines[2][3..], ["spin", "app"]);
}

#[test]
fn the_live_screen_shows_details_filters_pauses_saves_and_restores_the_terminal() {
    let (scratch, app) = Scratch::spinning("known_stacks-debug");
    let terminal = Terminal::run(
        &scratch,
        &format!("$S top -b perf -p {}; echo status $?", app.pid()),
    );
    terminal.wait_for("  spin  ");
    terminal.press(&["p", "Enter"]);
    let screen = terminal.wait_for("Called from");
    assert!(
        screen.contains("[paused]")
            && screen.contains("%  main")
            && screen.contains("%  known_stacks.c:"),
        "{screen}"
    );
    terminal.press(&["Enter", "/", "absent", "Enter", "C-w"]);
    terminal.wait_for("No samples to show");
    terminal.press(&["w"]);
    terminal.wait_for("as top-1.sysprof");
    terminal.press(&["r", "q"]);
    terminal.wait_for("status 0");
    assert!(terminal.is_restored() && !scratch.path("top-2.sysprof").exists());
    assert!(
        scratch
            .run(&["report", "top-1.sysprof", "-f", "folded"])
            .contains(";main;spin")
    );
}
