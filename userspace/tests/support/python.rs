//! The interpreters to test, and what has to hold of them with either backend.

use std::process::Command;

use super::recording::Stacks;
use super::{Scratch, stdout, succeed};

pub struct Python {
    pub path: String,
    pub minor: u32,
}

/// The system's, and those that `SYSPROF_PYTHONS` lists with blanks between them.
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
    /// Copies a file of `tests/programs/runtimes` here.
    pub fn install_script(&self, name: &str) {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/runtimes");
        std::fs::copy(format!("{folder}/{name}"), self.path(name)).unwrap();
    }
}

impl Stacks {
    /// With Python's frames alone, each by its qualified name.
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

/// Records `chains.py` by the clock, and checks that each stack is whole and one that it can have.
pub fn check_chains(python: &Python, flags: &[&str]) -> Scratch {
    let scratch = Scratch::new();
    scratch.install_script("chains.py");
    let arguments = [&["--", &python.path], flags, &["-S", "chains.py"]].concat();
    succeed(scratch.recorder(&arguments).env("WORK", "2"));
    let all = scratch.stacks(&[]);
    all.assert_all(r"[ab]\d \(chains", r"^[^;]*;_start;.*[ab]\d \(chains");
    let possible = "^<module>;main;(a1;(a2;(a3;)?)?|b1;(b2;(b3;)?)?)$";
    all.in_python().assert_all(r"[ab]\d;", possible);
    scratch
}
