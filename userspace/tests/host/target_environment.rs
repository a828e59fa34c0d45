//! Tests that profiling does not change the target's arguments, environment, limits or signals.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::Stdio;

use crate::support::recording::{Running, wait_until};
use crate::support::{Scratch, stdout, succeed, words};

const PROFILERS: [&str; 2] = ["record -q -b perf --", "agent -q -b perf --dir captures --"];

/// Commands that print their arguments, environment and signal masks, then exit with status 7.
const STATE_PRINTERS: [&[&str]; 4] = [
    &[
        "sh",
        "-c",
        "cat /proc/$$/cmdline /proc/$$/environ; exec awk '/^Sig(Ign|Blk)/; END {exit 7}' /proc/self/status",
    ],
    &[
        "/usr/bin/python3",
        "-c",
        "for name in 'cmdline', 'environ': print(open('/proc/self/' + name).read())\n\
         print([it for it in open('/proc/self/status') if it[:6] in ('SigIgn', 'SigBlk')]); exit(7)",
    ],
    &[
        "node",
        "-e",
        "const read = (name) => require('fs').readFileSync('/proc/self/' + name, 'utf8');
         console.log(process.execArgv, read('cmdline'), read('environ'));
         console.log(read('status').match(/Sig(Ign|Blk).*/g)); process.exitCode = 7",
    ],
    &["java", "PrintState"],
];

#[test]
fn profiling_preserves_arguments_environment_signals_and_status() {
    let scratch = Scratch::new();
    scratch.install_script("PrintState.java");
    succeed(scratch.command("javac").arg("PrintState.java"));
    for argv in STATE_PRINTERS {
        for traps in ["", "trap '' PIPE HUP USR1 INT;"] {
            let run = |profiler: &str| {
                let line = format!("{traps} exec {profiler} \"$@\"");
                let output = scratch.sh(&line).args(argv).arg("a b").output().unwrap();
                let text = [output.stdout, output.stderr].concat();
                (output.status.code(), String::from_utf8(text).unwrap())
            };
            let unprofiled = run("");
            assert!(
                unprofiled.0 == Some(7) && unprofiled.1.contains("SigIgn"),
                "{unprofiled:?}"
            );
            for profiler in PROFILERS {
                assert_eq!(run(&format!("\"$0\" {profiler}")), unprofiled, "{profiler}");
            }
        }
    }
}

#[test]
fn the_command_gets_the_callers_limits_and_descriptors() {
    let scratch = Scratch::new();
    let script =
        "ulimit -n; nice; ls -A; for n in 0 1 2 3 4 5; do test -e /proc/$$/fd/$n; echo $?; done";
    let run = |profiler: &str| {
        let line = format!("ulimit -Sn 200; exec {profiler} sh -c \"$1\" <&-");
        stdout(scratch.sh(&line).arg(script))
    };
    assert_eq!(run(""), run("\"$0\" record -b perf -o out.html --"));
}

#[test]
fn a_signal_to_the_profiler_or_its_group_reaches_the_command_once() {
    let scratch = Scratch::with_app("signalled");
    for (profiler, mode) in [
        (PROFILERS[0], ""),
        (PROFILERS[0], "own-pgrp"),
        (PROFILERS[1], ""),
    ] {
        let mut command = scratch.sysprof(&words(profiler));
        command.args(["./app", mode]).process_group(0);
        let mut running = Running::ready(&mut command);
        let mut lines = BufReader::new(running.0.stdout.take().unwrap()).lines();
        let (profiler_pid, group) = (running.pid(), format!("-{}", running.pid()));
        let kill = |signal: i32, recipient: &str| {
            let line = format!("kill -{signal} {recipient}");
            succeed(scratch.command("bash").args(["-c", &line]));
        };
        // Signals are forwarded in order, so a duplicate would show up before the next one.
        for (signal, recipient) in [
            (libc::SIGUSR1, &profiler_pid),
            (libc::SIGUSR2, &group),
            (libc::SIGWINCH, &profiler_pid),
            (libc::SIGTERM, &group),
            (libc::SIGRTMIN(), &profiler_pid),
            (libc::SIGINT, &profiler_pid),
            (libc::SIGXCPU, &group),
            (libc::SIGPIPE, &profiler_pid),
        ] {
            kill(signal, recipient);
            assert_eq!(
                lines.next().unwrap().unwrap(),
                signal.to_string(),
                "{profiler} {mode}"
            );
        }
        let both = format!("kill -HUP {group}; kill -QUIT {group}");
        succeed(scratch.command("bash").args(["-c", &both]));
        let mut got: Vec<String> = lines.by_ref().take(2).map(Result::unwrap).collect();
        got.sort();
        assert_eq!(got, ["1", "3"]);
        kill(libc::SIGRTMAX(), &profiler_pid);
        assert!(lines.next().is_none());
        assert!(running.0.wait().unwrap().success());
    }
}

#[test]
fn sigusr1_does_not_end_a_recording() {
    let (scratch, app) = Scratch::spinning("known_stacks");
    let mut recorder = Running::start(&mut scratch.recorder(&["-q", "-p", &app.pid()]));
    wait_until(|| scratch.path("capture").exists());
    recorder.signal(nix::sys::signal::Signal::SIGUSR1);
    recorder.terminate();
}

#[test]
fn push_credentials_are_not_inherited_by_the_command() {
    let scratch = Scratch::new();
    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let environment = |protocol: &str| {
        let url = format!("{protocol}=http://{}", server.local_addr().unwrap());
        let mut agent = scratch.agent(&format!("--push {url} --push-timeout 0.1 -- env"));
        agent.env("SYSPROF_PUSH_HEADERS", "Authorization: ours");
        stdout(agent.env("OTEL_EXPORTER_OTLP_HEADERS", "key=theirs"))
    };
    assert!(!environment("otlp").contains("_HEADERS="));
    // When the agent pushes to Pyroscope, the OTLP headers may be meant for the command.
    let beside_pyroscope = environment("pyroscope");
    assert!(beside_pyroscope.contains("key=theirs") && !beside_pyroscope.contains("Authorization"));
}

#[test]
fn a_server_that_embeds_a_jvm_and_handles_sigquit_survives_attach() {
    let scratch = Scratch::new();
    scratch.install_script("App.java");
    let build = r#"javac App.java; jdk=$(dirname "$(readlink -f "$(command -v javac)")")/..
        cc -O1 "$SOURCES/others/jvm_server.c" -I"$jdk/include" -I"$jdk/include/linux" \
            -L"$jdk/lib/server" -Wl,-rpath,"$jdk/lib/server" -ljvm -o server"#;
    scratch.shell(build);
    let mut command = scratch.command("./server");
    let mut server = Running::ready(command.env("WORK", "600").stderr(Stdio::null()));
    let mut recorder = Running::start(&mut scratch.recorder(&["-q", "-p", &server.pid()]));
    scratch.wait_for_sample(r"_\[j\];");
    recorder.terminate();
    let notes = scratch.notes();
    assert!(
        notes
            .lines()
            .next()
            .unwrap()
            .contains("-XX:+DumpPerfMapAtExit"),
        "{notes}"
    );
    fs::remove_file(scratch.path("capture")).unwrap();
    succeed(&mut scratch.agent(&format!("-p {} -d 0.5", server.pid())));
    assert_eq!(server.0.try_wait().unwrap(), None);
    assert!(!fs::exists(format!("/tmp/perf-{}.map", server.pid())).unwrap());
    server.signal(nix::sys::signal::Signal::SIGQUIT);
    assert_eq!(server.0.wait().unwrap().code(), Some(libc::SIGQUIT));
}
