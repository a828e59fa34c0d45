//! Tests `record` and `export` with a symlink, pipe or open descriptor as the output.

use std::fs::{self, File};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::thread;

use nix::sys::signal::Signal;
use nix::sys::stat::Mode;

use crate::support::recording::{CAPTURE, Running, wait_until};
use crate::support::{Scratch, succeed};

fn make_fifo(scratch: &Scratch, name: &str) {
    nix::unistd::mkfifo(&scratch.path(name), Mode::S_IRWXU).unwrap();
}

fn assert_has_spin(scratch: &Scratch, name: &str) {
    let report = scratch.run(&["report", name, "--format", "folded"]);
    assert!(report.contains(";spin"), "{name}: {report}");
}

#[test]
fn a_symlink_is_preserved_and_its_target_written() {
    let scratch = Scratch::with_app("known_stacks");
    for (link, flags) in [("a", &[][..]), ("b", &["--last", "1h"]), ("c.folded", &[])] {
        scratch.write("target", "old");
        symlink("target", scratch.path(link)).unwrap();
        scratch.run(&[&["record", "-o", link], flags, &["--", "./app", "spin"]].concat());
        assert!(scratch.path(link).is_symlink());
        assert_has_spin(&scratch, "target");
    }
}

/// Uses a private symlink, since a bug would replace the real `/dev/stdout` system-wide.
#[test]
fn a_symlink_to_stdout_writes_to_the_redirected_file() {
    let scratch = Scratch::with_app("known_stacks");
    symlink("/proc/self/fd/1", scratch.path("stdout")).unwrap();
    let record = ["record", "-o", "stdout", "--", "./app", "spin"];
    let export = ["export", CAPTURE, "--format", "folded", "-o", "stdout"];
    for (arguments, file) in [(record, CAPTURE), (export, "exported")] {
        let out = File::create(scratch.path(file)).unwrap();
        succeed(scratch.sysprof(&arguments).stdout(out));
        assert!(scratch.path("stdout").is_symlink());
        assert_has_spin(&scratch, file);
    }
}

#[test]
fn a_named_pipe_gets_the_profile_in_every_mode() {
    let scratch = Scratch::with_app("known_stacks");
    for (name, flags) in [("a", &[][..]), ("b", &["--last", "1h"]), ("c.folded", &[])] {
        make_fifo(&scratch, name);
        let path = scratch.path(name);
        let consumer = thread::spawn(|| fs::read(path).unwrap());
        scratch.run(&[&["record", "-o", name], flags, &["--", "./app", "spin"]].concat());
        scratch.write("read", consumer.join().unwrap());
        assert_has_spin(&scratch, "read");
    }
}

#[test]
fn output_to_a_closed_pipe_falls_back_to_a_file() {
    let scratch = Scratch::with_app("known_stacks");
    make_fifo(&scratch, "pipe");
    let path = scratch.path("pipe");
    let consumer = thread::spawn(|| fs::read(path).unwrap());
    let arguments = ["record", "-qo", "pipe", "--last", "1h", "./app", "forever"];
    let mut recorder = Running::ready(&mut scratch.sysprof(&arguments));
    // With `--last`, SIGUSR1 requests a snapshot of the samples so far.
    recorder.signal(Signal::SIGUSR1);
    assert!(consumer.join().unwrap().starts_with(b"SYSPROF"));
    // The pipe's read end is closed from here on.
    let mut snapshots = 0;
    wait_until(|| {
        recorder.signal(Signal::SIGUSR1);
        snapshots += 1;
        let name = format!("profile.{snapshots}.sysprof");
        wait_until(|| scratch.path(&name).exists());
        scratch.run(&["report", &name]).contains("spin")
    });
    recorder.signal(Signal::SIGTERM);
    recorder.0.wait().unwrap();
    assert_has_spin(&scratch, &format!("profile.{}.sysprof", snapshots + 1));
}

#[test]
fn a_full_pipe_does_not_block_exit_on_sigterm() {
    let scratch = Scratch::with_app("known_stacks");
    make_fifo(&scratch, "pipe");
    let mut options = File::options();
    options
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK);
    let mut pipe = options.open(scratch.path("pipe")).unwrap();
    while std::io::Write::write(&mut pipe, &[0; 4096]).is_ok() {}
    let line = "./app spin; exec ./app forever";
    let arguments = ["record", "-qo", "pipe", "--last", "1h", "sh", "-c", line];
    let mut recorder = Running::ready(&mut scratch.sysprof(&arguments));
    recorder.signal(Signal::SIGTERM);
    wait_until(|| recorder.0.try_wait().unwrap().is_some());
    assert_has_spin(&scratch, "profile.1.sysprof");
}
