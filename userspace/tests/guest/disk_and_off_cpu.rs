//! Tests `-e disk` and `-e off-cpu` on both backends.
//! A `SyncedApp` blocks before each page fault until the test resumes it (`support/sync.rs`).

use std::fs;

use crate::record::BACKENDS;
use crate::support::recording::CAPTURE;
use crate::support::sync::SyncedApp;
use crate::support::{Scratch, succeed, words};

/// Creates a scratch directory with `app`, and with the virtio disk formatted and mounted at
/// `disk`. The file `disk/file` has `pages` 4 kB pages.
fn with_disk(pages: usize) -> Scratch {
    let scratch = Scratch::with_app("waits");
    scratch.shell("mkfs.ext2 -qF -b 4096 /dev/vda 64M; mkdir disk; mount /dev/vda disk");
    scratch.write("disk/file", vec![1; pages * 4096]);
    scratch.with_cleanup("umount disk")
}

fn drop_page_cache(scratch: &Scratch) {
    scratch.shell("umount disk; mount /dev/vda disk");
}

/// Returns a regex for the leaf frame of a read from `disk/file`.
fn file_frame(scratch: &Scratch) -> String {
    regex_lite::escape(&format!(";{};", scratch.path("disk/file").display())) + "$"
}

fn bytes_read_from_device() -> u64 {
    let counts = fs::read_to_string("/sys/block/vda/stat").unwrap();
    512 * words(&counts)[2].parse::<u64>().unwrap()
}

fn bytes_of_file(scratch: &Scratch) -> u64 {
    let report = scratch.json();
    let mut files = report["files"].as_array().unwrap().iter();
    let file = files.find(|file| file["path"].as_str().unwrap().ends_with("/disk/file"));
    file.unwrap()["bytes"].as_u64().unwrap()
}

#[test]
fn only_uncached_pages_yield_one_event_each_with_function_and_file() {
    let scratch = with_disk(1024);
    let file = file_frame(&scratch);
    for backend in BACKENDS {
        drop_page_cache(&scratch);
        let record = || {
            let arguments = ["-b", backend, "-edisk", "./app", "touch", "disk/file"];
            succeed(&mut scratch.recorder(&arguments));
            scratch.stacks(&[])
        };
        let cold = record();
        assert_eq!(
            cold.count(&format!(";main;touch{file}")),
            1024,
            "{backend}:\n{cold}"
        );
        assert_eq!(bytes_of_file(&scratch), 1024 * 4096);
        record().assert_never(&file);
    }
}

#[test]
fn only_the_module_reports_the_file_and_bytes_of_an_uncached_read() {
    // Since glibc 2.41, `pread` tail-calls the generic wrappers for cancellable system calls,
    // which have no symbols without its debug file.
    const PREAD: &str = r"([^;]*pread[^;]*|libc\.so\.6\+0x\w+;libc\.so\.6\+0x\w+)";
    let scratch = with_disk(8192);
    let file = file_frame(&scratch);
    drop_page_cache(&scratch);
    let before = bytes_read_from_device();
    succeed(&mut scratch.recorder(&["-edisk", "./app", "read", "disk/file"]));
    let device_bytes = bytes_read_from_device() - before;
    let stacks = scratch.stacks(&[]);
    let all = stacks.count(&file);
    assert!(
        all > 0 && stacks.count(&format!(";main;read_all;{PREAD}{file}")) == all,
        "{stacks}"
    );
    let counted = bytes_of_file(&scratch);
    // The device's count also includes filesystem metadata.
    assert!(
        counted == 8192 * 4096 && counted <= device_bytes,
        "{counted} against {device_bytes}"
    );
    succeed(&mut scratch.recorder(&["-b", "perf", "-edisk", "./app", "read", "disk/file"]));
    assert!(
        scratch
            .run(&["report", CAPTURE])
            .contains("need the module")
    );
}

#[test]
fn preemption_is_distinguished_from_sleep() {
    let scratch = Scratch::with_app("known_stacks");
    for backend in BACKENDS {
        let line = "./app spin & ./app spin; wait";
        let mut recorder = scratch.recorder(&["-b", backend, "-eoff-cpu"]);
        succeed(recorder.args(["taskset", "-c", "0", "sh", "-c", line]));
        let stacks = scratch.stacks(&[]);
        // An IRQ preempts the spinning thread; only a page fault can make it sleep.
        let interrupt = r";spin;(asm_sysvec|asm_common_interrupt|el0t_64_irq)";
        stacks.assert_all_match(interrupt, &format!(r";main{interrupt}.*;\[preempted\];$"));
    }
}

#[test]
fn a_burst_of_faults_is_delivered_or_counted() {
    let scratch = Scratch::with_app("waits");
    for backend in BACKENDS {
        // "fresh" faults in this many new anonymous pages, in one burst.
        let mut app = SyncedApp::start_blocked(scratch.command("./app").args(["fresh", "10000"]));
        let mut recorder = scratch.start_recording(&["-b", backend, "-p", &app.process.pid()]);
        app.resume(1);
        recorder.terminate();
        let report = scratch.json();
        let [samples, lost] = ["samples", "lost"].map(|key| report[key].as_u64().unwrap());
        assert_eq!(samples + lost, 10_000, "{backend}");
        scratch.stacks(&[]).assert_count(";main;touch;$", samples);
    }
}
