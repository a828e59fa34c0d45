//! Controls the kernel of the guest (the QEMU test VM): module loading, CPU hotplug, and checks for
//! taints and leaks.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::ops::Range;
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use crate::{eventually, sys};

const KMEMLEAK: &str = "/sys/kernel/debug/kmemleak";

pub fn read(path: &str) -> String {
    fs::read_to_string(path).unwrap_or_else(|error| panic!("{path}: {error}"))
}

pub fn write(path: &str, text: &str) {
    fs::write(path, text).unwrap_or_else(|error| panic!("{path}: {error}"));
}

pub fn open_read_write(path: &str) -> io::Result<File> {
    File::options().read(true).write(true).open(path)
}

/// Parses the number after `name` in a file with one entry per line, such as `/proc/meminfo`.
pub fn parse_field(text: &str, name: &str) -> u64 {
    let rest = text.lines().find_map(|line| line.trim().strip_prefix(name));
    rest.and_then(|rest| rest.split_whitespace().next()?.parse().ok())
        .unwrap_or_else(|| panic!("no {name} in {text}"))
}

pub fn mount_filesystems() {
    for (kind, dir) in [
        ("debugfs", "debug"),
        ("securityfs", "security"),
        ("tracefs", "tracing"),
    ] {
        // Ignore errors: only the scenarios that need the filesystem should fail.
        let _ = Command::new("/run/vm/busybox")
            .args(["mount", "-t", kind, "none"])
            .arg(format!("/sys/kernel/{dir}"))
            .output();
    }
}

/// Returns the address range from a kernel symbol to the next one.
pub fn symbol_range(name: &str) -> Range<u64> {
    static SYMBOLS: LazyLock<Vec<(u64, String)>> = LazyLock::new(|| {
        let parse = |line: &str| {
            let (address, rest) = line.split_once(' ')?;
            let name = rest.get(2..)?.split('\t').next()?;
            let symbol = (u64::from_str_radix(address, 16).ok()?, name.to_owned());
            (!name.starts_with('$')).then_some(symbol)
        };
        read("/proc/kallsyms").lines().filter_map(parse).collect()
    });
    let start = SYMBOLS.iter().find(|it| it.1 == name).expect(name).0;
    let later = SYMBOLS.iter().map(|it| it.0).filter(|&it| it > start);
    start..later.min().expect("a later symbol")
}

pub fn module_file() -> File {
    let release = read("/proc/sys/kernel/osrelease");
    let path = format!("/lib/modules/{}/extra/sysprof_module.ko", release.trim());
    File::open(path).expect("the installed module")
}

pub fn load() -> io::Result<()> {
    sys::load_module(&module_file())
}

pub fn unload() -> io::Result<()> {
    sys::unload_module(c"sysprof_module")
}

/// Waits for the module's refcount to reach 0, checks that no ring has leaked, and unloads it.
pub fn unload_when_unused() {
    eventually("the module's last reference", || {
        read("/sys/module/sysprof_module/refcnt").trim() == "0"
    });
    let areas = read("/proc/vmallocinfo");
    let left = areas.lines().find(|line| line.contains("[sysprof_module]"));
    assert_eq!(left, None, "a session leaked vmalloc memory");
    unload().expect("unloading the module");
}

pub fn n_cpus() -> usize {
    let possible = read("/sys/devices/system/cpu/possible");
    let last = possible.trim().rsplit('-').next().unwrap();
    last.parse::<usize>().unwrap() + 1
}

pub fn set_online(cpu: usize, online: bool) {
    let path = format!("/sys/devices/system/cpu/cpu{cpu}/online");
    write(&path, if online { "1" } else { "0" });
}

/// Fails on the bad page, oops, warning and soft lockup taints, or if lockdep has disabled itself,
/// as it does after its first report. `scripts/vm` prints the report.
pub fn assert_healthy() {
    let taints: u64 = read("/proc/sys/kernel/tainted").trim().parse().unwrap();
    let bug_taints = (1 << 5) | (1 << 7) | (1 << 9) | (1 << 14);
    assert_eq!(taints & bug_taints, 0, "the kernel has reported a bug");
    if let Ok(text) = fs::read_to_string("/proc/lockdep_stats") {
        assert_eq!(parse_field(&text, "debug_locks:"), 1, "lockdep has stopped");
    }
}

/// Opens kmemleak's debugfs file, if any. Call this early, because lockdown would block it.
pub fn open_kmemleak() -> Option<File> {
    let open = || open_read_write(KMEMLEAK).unwrap();
    fs::exists(KMEMLEAK).unwrap().then(open)
}

pub fn assert_no_leaks(detector: Option<File>) -> String {
    let Some(mut detector) = detector else {
        return "NOT CHECKED: needs the debug kernel".into();
    };
    // kmemleak reports an object once it is five seconds old and unchanged across two scans.
    detector.write_all(b"scan").expect("kmemleak is enabled");
    std::thread::sleep(Duration::from_secs(6));
    detector.write_all(b"scan").unwrap();
    let mut leaks = String::new();
    detector.rewind().unwrap();
    detector.read_to_string(&mut leaks).unwrap();
    assert!(leaks.is_empty(), "{leaks}");
    "no unreferenced object".into()
}

pub fn print_blocked_tasks() {
    let entries = |path| fs::read_dir(path).into_iter().flatten().flatten();
    for task in entries("/proc".into()).flat_map(|process| entries(process.path().join("task"))) {
        let read = |name| fs::read_to_string(task.path().join(name)).unwrap_or_default();
        if read("stat").contains(") D ") {
            eprintln!("{}{}", read("comm"), read("stack"));
        }
    }
}
