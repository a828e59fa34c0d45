//! Tests `-e disk` and `-e off-cpu` on both backends.

use std::fs;

use crate::record::{BACKENDS, shell};
use crate::support::gate::Gated;
use crate::support::recording::CAPTURE;
use crate::support::{Scratch, succeed};

/// A scratch directory with `app` and the virtio disk mounted at `disk`.
struct Disk(Scratch);

impl Disk {
    /// Formats the disk and creates `disk/file` with `pages` 4 kB pages.
    fn new(pages: u32) -> Self {
        let scratch = Scratch::new();
        scratch.install("waits", "app");
        shell(
            &scratch,
            "mkfs.ext2 -qF -b 4096 /dev/vda 64M; mkdir disk; mount /dev/vda disk",
        );
        fs::write(scratch.path("disk/file"), vec![1; pages as usize * 4096]).unwrap();
        Self(scratch)
    }

    fn drop_page_cache(&self) {
        shell(&self.0, "umount disk; mount /dev/vda disk");
    }

    /// Returns a regex for the leaf frame of a read from the file.
    fn file(&self) -> String {
        regex_lite::escape(&format!(";{};", self.0.path("disk/file").display())) + "$"
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        let _ = self.0.command("umount").arg("disk").status();
    }
}

fn bytes_read_from_device() -> u64 {
    let counts = fs::read_to_string("/sys/block/vda/stat").unwrap();
    512 * counts
        .split_whitespace()
        .nth(2)
        .unwrap()
        .parse::<u64>()
        .unwrap()
}

fn bytes_of_file(scratch: &Scratch) -> u64 {
    let report = scratch.json();
    let mut files = report["files"].as_array().unwrap().iter();
    let file = files.find(|file| file["path"].as_str().unwrap().ends_with("/disk/file"));
    file.unwrap()["bytes"].as_u64().unwrap()
}

#[test]
fn only_uncached_pages_yield_one_event_each_with_function_and_file() {
    let disk = Disk::new(1024);
    for backend in BACKENDS {
        disk.drop_page_cache();
        let record = || {
            succeed(&mut disk.0.recorder(&[
                "-b",
                backend,
                "-edisk",
                "./app",
                "touch",
                "disk/file",
            ]));
            disk.0.stacks(&[])
        };
        let cold = record();
        assert_eq!(
            cold.count(&format!(";main;touch{}", disk.file())),
            1024,
            "{backend}:\n{cold}"
        );
        assert_eq!(bytes_of_file(&disk.0), 1024 * 4096);
        record().assert_never(&disk.file());
    }
}

#[test]
fn only_the_module_reports_the_file_and_bytes_of_an_uncached_read() {
    // Since glibc 2.41, `pread` tail-calls the generic wrappers for cancellable system calls.
    const PREAD: &str = "([^;]*pread[^;]*|__syscall_cancel;[^;]*syscall_cancel)";
    let disk = Disk::new(8192);
    disk.drop_page_cache();
    let before = bytes_read_from_device();
    succeed(&mut disk.0.recorder(&["-edisk", "./app", "read", "disk/file"]));
    let by_device = bytes_read_from_device() - before;
    let stacks = disk.0.stacks(&[]);
    let all = stacks.count(&disk.file());
    assert!(
        all > 0 && stacks.count(&format!(";main;read_all;{PREAD}{}", disk.file())) == all,
        "{stacks}"
    );
    let counted = bytes_of_file(&disk.0);
    // The device's count also includes filesystem metadata.
    assert!(
        counted == 8192 * 4096 && counted <= by_device,
        "{counted} against {by_device}"
    );
    succeed(
        &mut disk
            .0
            .recorder(&["-b", "perf", "-edisk", "./app", "read", "disk/file"]),
    );
    assert!(disk.0.run(&["report", CAPTURE]).contains("need the module"));
}

#[test]
fn preemption_is_distinguished_from_sleep() {
    let scratch = Scratch::new();
    scratch.install("shapes", "app");
    for backend in BACKENDS {
        let line = "./app spin & ./app spin; wait";
        succeed(&mut scratch.recorder(&[
            "-b",
            backend,
            "-eoff-cpu",
            "taskset",
            "-c",
            "0",
            "sh",
            "-c",
            line,
        ]));
        let stacks = scratch.stacks(&[]);
        // An IRQ preempts the spinning thread; only a page fault can make it sleep.
        let interrupt = r";spin;(asm_sysvec|asm_common_interrupt|el0t_64_irq)";
        stacks.assert_all(interrupt, &format!(r";main{interrupt}.*;\[preempted\];$"));
    }
}

#[test]
fn a_burst_of_faults_is_delivered_or_counted() {
    let scratch = Scratch::new();
    scratch.install("waits", "app");
    for backend in BACKENDS {
        let mut app = Gated::hold(scratch.command("./app").args(["fresh", "10000"]));
        let mut reader = scratch.start_recording(&["-b", backend, "-p", &app.process.pid()]);
        app.release(1);
        reader.end();
        let report = scratch.json();
        let [samples, lost] = ["samples", "lost"].map(|key| report[key].as_u64().unwrap());
        assert_eq!(samples + lost, 10_000, "{backend}");
        scratch.stacks(&[]).assert_count(";main;touch;$", samples);
    }
}
