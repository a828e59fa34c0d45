//! Tests `view` in a real terminal, where `$S` is the binary. `src/ui/view` has snapshot tests.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use regex_lite::Regex;

use crate::fixtures;
use crate::report::json;
use crate::support::tmux::Terminal;

#[test]
fn a_profile_is_searched_zoomed_and_saved() {
    let scratch = fixtures::scratch();
    let terminal = Terminal::run(&scratch, "cat in.folded | $S view - --focus load");
    terminal.wait_for("Descendants");
    terminal.press(&["/alloc", "Enter", "Tab", "Tab", "Enter"]);
    terminal.wait_for("▾ parse");
    terminal.press(&["f", "Enter"]);
    terminal.wait_for("▏lex");
    terminal.press(&["w", "out.folded", "Enter"]);
    assert!(!terminal.wait_for("Saved out.folded").contains("▏read"));
    assert_eq!(scratch.read("out.folded").lines().count(), 3);
}

#[test]
fn the_terminal_is_restored_however_it_ends() {
    let view = r#"sh -c 'echo $$ >pid; exec $S view in.folded'"#;
    let command = format!("A=$(stty -g); {view}; [ $(stty -g) = $A ] && echo exit-$((1+1))");
    for (key, signal) in [
        ("q", None),
        ("C-c", None),
        ("", Some(Signal::SIGTERM)),
        ("", Some(Signal::SIGHUP)),
    ] {
        let scratch = fixtures::scratch();
        let terminal = Terminal::run(&scratch, &command);
        terminal.wait_for("Descendants");
        assert!(!terminal.is_restored());
        let pid = scratch.read("pid");
        kill(Pid::from_raw(pid.trim().parse().unwrap()), signal).unwrap();
        terminal.press(&[key]);
        terminal.wait_for("exit-2");
        assert!(terminal.is_restored(), "{key} {signal:?}");
    }
}

#[test]
fn it_can_be_suspended_and_resumed() {
    let scratch = fixtures::scratch();
    let terminal = Terminal::run(&scratch, "$S view in.folded");
    terminal.wait_for("Descendants");
    terminal.press(&["C-z"]);
    terminal.wait_for("Stopped");
    assert!(terminal.is_restored());
    terminal.press(&["fg", "Enter"]);
    terminal.wait_for("Descendants");
}

#[test]
fn with_no_file_it_starts_stops_resets_and_saves() {
    let scratch = fixtures::with_app();
    let terminal = Terminal::run(&scratch, "./app 60 & $S view -b perf -p $!; kill $!");
    let record_some = || {
        let hundreds = Regex::new(r"\d{3} samples").unwrap();
        while !hundreds.is_match(&terminal.wait_for("Press r to stop")) {}
        terminal.press(&["r"]);
        terminal.wait_for("Descendants");
    };
    record_some();
    terminal.press(&["x"]);
    terminal.wait_for("No samples. Press r");
    terminal.press(&["r"]);
    record_some();
    terminal.press(&["w", "live.sysprof", "Enter"]);
    let screen = terminal.wait_for("Saved live.sysprof");
    terminal.press(&["q"]);
    let saved = json(&scratch, &["live.sysprof"]);
    assert_eq!(saved["functions"][0]["name"], "hot");
    assert!(
        screen
            .replace(',', "")
            .contains(&format!("{} samples of cpu", saved["samples"])),
        "{screen}"
    );
}

#[test]
fn without_a_terminal_it_points_to_report() {
    assert!(
        fixtures::scratch()
            .fail(&["view", "in.folded"])
            .contains("sysprof-rs report")
    );
}

#[test]
fn a_report_has_colour_on_a_terminal_unless_no_color_is_set() {
    for (setting, coloured) in [("", true), ("NO_COLOR=1", false)] {
        let scratch = fixtures::scratch();
        let terminal = Terminal::run(&scratch, &format!("{setting} $S report in.folded -f flat"));
        terminal.wait_for("Quality");
        assert_eq!(terminal.coloured().contains('\x1b'), coloured);
    }
}
