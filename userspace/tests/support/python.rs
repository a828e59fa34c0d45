//! Lists the Python interpreters under test, and holds the checks shared by both backends.

use std::process::Command;

use super::recording::Stacks;
use super::{SOURCES, Scratch, stdout, succeed};

pub const SPIN: &str = r"spin \(shapes\.py\)_\[p\]";
/// Matches the kernel frames of the page faults that `shapes.py` takes on purpose.
pub const IN_READV: &str = r"vfs_readv_\[k\];.*";

pub fn with_shapes() -> Scratch {
    let scratch = Scratch::new();
    scratch.install_script("shapes.py");
    scratch
}

pub struct Python {
    pub path: String,
    pub minor: u32,
}

/// Returns the system's Python and those in the space-separated `SYSPROF_PYTHONS`.
pub fn pythons() -> Vec<Python> {
    let more = std::env::var("SYSPROF_PYTHONS").unwrap_or_default();
    let python = |path: &str| {
        let script = "import sys; print(sys.version_info.minor)";
        let minor = stdout(Command::new(path).args(["-ISc", script]));
        Python {
            path: path.into(),
            minor: minor.trim().parse().unwrap(),
        }
    };
    let paths = std::iter::once("/usr/bin/python3").chain(more.split_whitespace());
    paths.map(python).collect()
}

impl Scratch {
    /// Copies a file from `tests/programs/runtimes` into this directory.
    pub fn install_script(&self, name: &str) {
        std::fs::copy(format!("{SOURCES}/runtimes/{name}"), self.path(name)).unwrap();
    }
}

impl Stacks {
    /// Keeps only the Python frames, reduced to their qualified names.
    pub fn in_python(&self) -> Self {
        let name = |frame: &str| {
            let (name, _) = frame.strip_suffix("_[p]")?.split_once(" (")?;
            Some(format!("{name};"))
        };
        let stacks = self
            .0
            .iter()
            .map(|(stack, weight)| (stack.split(';').filter_map(name).collect(), *weight));
        Self(stacks.collect())
    }
}

/// Samples `chains.py` on the CPU clock and checks that every stack is complete and is a call
/// path that exists in the script.
pub fn check_chains(python: &Python, flags: &[&str]) -> Scratch {
    let scratch = Scratch::new();
    scratch.install_script("chains.py");
    let arguments = [&["--", &python.path], flags, &["-S", "chains.py"]].concat();
    succeed(scratch.recorder(&arguments).env("WORK", "2"));
    let all = scratch.stacks(&[]);
    all.assert_all_match(r"[ab]\d \(chains", r"^[^;]*;_start;.*[ab]\d \(chains");
    let possible = "^<module>;main;(a1;(a2;(a3;)?)?|b1;(b2;(b3;)?)?)$";
    all.in_python().assert_all_match(r"[ab]\d;", possible);
    scratch
}
