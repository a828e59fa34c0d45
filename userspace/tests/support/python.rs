//! The interpreters to test, and what has to hold of them with either backend.

use std::process::Command;

use super::recording::Stacks;
use super::{Scratch, stdout};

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

/// Records `chains.py`, and checks the ratio of its chains and that no stack mixes them.
pub fn check_chains(python: &Python, flags: &[&str]) -> Scratch {
    let scratch = Scratch::new();
    scratch.install_script("chains.py");
    let arguments = [&["--", &python.path], flags, &["-S", "chains.py"]].concat();
    // With this many, three points are over six standard deviations.
    let all = scratch.record_until(9000, r"[ab]\d \(chains", |_| scratch.recorder(&arguments));
    let stacks = all.in_python();
    let in_chains = stacks.count(r"[ab]\d;");
    let share = 100.0 * stacks.count(r"a\d;") as f64 / in_chains as f64;
    let possible = stacks.count("^<module>;main;(a1;(a2;(a3;)?)?|b1;(b2;(b3;)?)?)$");
    let impossible = in_chains - possible;
    let whole = all.count(r"^[^;]*;_start;.*[ab]\d \(chains");
    let Python { path, .. } = python;
    eprintln!("{path}: {share:.1}% in a; of {in_chains}, {impossible} impossible, {whole} whole");
    assert!((share - 75.0).abs() <= 3.0, "{path}:\n{stacks}");
    assert!(impossible * 1000 < in_chains, "{path}:\n{stacks}");
    assert!(whole * 100 >= in_chains * 99, "{path}:\n{all}");
    scratch
}
