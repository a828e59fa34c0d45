//! Starts a command that is a managed runtime in such a way that it names its code.
//!
//! Node and the JVM get flags, not variables: the JVM announces `JAVA_TOOL_OPTIONS` on standard
//! error, and `NODE_OPTIONS` may not turn off the log file that V8 would leave in the folder.

use std::ffi::{CStr, OsStr, OsString};
use std::io::Read;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::code::image::open_plain;
use crate::profile::Profile;
use crate::record::source::Runtimes;

/// Unlike `-X perf`, it passes through a version manager's wrapper and on to child processes.
/// Python before 3.12 ignores it.
const PYTHON_VARIABLE: &CStr = c"PYTHONPERFSUPPORT=1";
const NODE_FLAGS: [&str; 2] = ["--perf-basic-prof", "--interpreted-frames-native-stack"];
/// `+` is a temporary file with no name. Given `/dev/null`, V8 would log to standard output.
const NODE_NO_LOG: [&str; 2] = ["--no-logfile-per-isolate", "--logfile=+"];
const JAVA_FRAME_POINTER: &str = "-XX:+PreserveFramePointer";
const JAVA_MAP_AT_EXIT: [&str; 2] = ["-XX:+UnlockDiagnosticVMOptions", "-XX:+DumpPerfMapAtExit"];
/// An older JVM would refuse to start with [`JAVA_MAP_AT_EXIT`].
const FIRST_JAVA_WITH_MAPS: u32 = 16;
/// As much of a script's first line as the kernel reads.
const SHEBANG_BYTES: u64 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Runtime {
    Python,
    Node,
    Java,
}

/// How a command is to be run.
pub struct Launch {
    pub command: Vec<OsString>,
    runtime: Option<Runtime>,
    /// The perf maps that it leaves are our doing.
    causes_maps: bool,
}

impl Runtime {
    fn of_program(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_str()?;
        let is_version = |text: &str| text.bytes().all(|it| b"0123456789.t".contains(&it));
        match name {
            "node" | "nodejs" => Some(Self::Node),
            "java" => Some(Self::Java),
            _ => is_version(name.strip_prefix("python")?).then_some(Self::Python),
        }
    }
}

/// The file that `execvp` would run.
pub(super) fn find_program(word: &OsStr) -> Option<PathBuf> {
    let is_program = |path: &PathBuf| {
        fs::metadata(path).is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
    };
    if word.as_encoded_bytes().contains(&b'/') {
        return Some(word.into()).filter(is_program);
    }
    let folders = env::var_os("PATH")?;
    (env::split_paths(&folders).map(|folder| folder.join(word))).find(is_program)
}

/// The words of a script's `#!` line, without a leading `env`.
fn shebang(script: &Path) -> Option<Vec<String>> {
    let mut start = Vec::new();
    let file = open_plain(script).ok()?;
    file.take(SHEBANG_BYTES).read_to_end(&mut start).ok()?;
    let line = start.strip_prefix(b"#!")?.split(|&it| it == b'\n').next()?;
    let words = str::from_utf8(line).ok()?.split([' ', '\t']);
    let words = words.filter(|word| !word.is_empty());
    let words = words.skip_while(|word| word.ends_with("/env"));
    Some(words.map(String::from).collect())
}

/// The feature release of the JDK that a launcher belongs to; 1 for those up to 8.
fn java_version(launcher: &Path) -> Option<u32> {
    let launcher = launcher.canonicalize().ok()?;
    let release = fs::read_to_string(launcher.parent()?.parent()?.join("release")).ok()?;
    let version = (release.lines()).find_map(|line| line.strip_prefix("JAVA_VERSION=\""))?;
    let mut numbers = version.split(|it: char| !it.is_ascii_digit());
    numbers.next()?.parse().ok()
}

impl Launch {
    pub fn new(command: &[OsString], runtimes: Runtimes) -> Self {
        let mut launch = Self {
            command: command.to_vec(),
            runtime: None,
            causes_maps: false,
        };
        let program = command.first().and_then(|word| find_program(word));
        if let Some(program) = program.filter(|_| runtimes == Runtimes::Auto) {
            launch.adapt(&program);
        }
        launch
    }

    fn adapt(&mut self, program: &Path) {
        self.runtime = Runtime::of_program(program)
            .or_else(|| Runtime::of_program(&program.canonicalize().ok()?))
            .or_else(|| self.adapt_script(program));
        let mut flags = Vec::new();
        match self.runtime {
            None | Some(Runtime::Python) => {}
            Some(Runtime::Node) => {
                let asks = |text| self.mentions(text, "NODE_OPTIONS");
                let is_asked_for = asks("--perf-basic-prof") || asks("--perf_basic_prof");
                flags.extend(NODE_FLAGS);
                // V8's own profiler writes to that log.
                if !(is_asked_for || asks("--prof") || asks("--log-") || asks("--logfile")) {
                    flags.extend(NODE_NO_LOG);
                }
                self.causes_maps = !is_asked_for;
            }
            Some(Runtime::Java) => {
                flags.push(JAVA_FRAME_POINTER);
                if java_version(program).is_some_and(|it| it >= FIRST_JAVA_WITH_MAPS) {
                    flags.extend(JAVA_MAP_AT_EXIT);
                    self.causes_maps = !self.mentions("DumpPerfMapAtExit", "JAVA_TOOL_OPTIONS");
                }
            }
        }
        // First, so that the user's own flags override them.
        self.command.splice(1..1, flags.into_iter().map(Into::into));
    }

    /// A script for Node becomes an argument of `node`, so that flags can go before it.
    fn adapt_script(&mut self, script: &Path) -> Option<Runtime> {
        let words = shebang(script)?;
        match Runtime::of_program(words.first()?.as_ref())? {
            Runtime::Python => Some(Runtime::Python),
            Runtime::Node if words.len() == 1 => {
                self.command
                    .splice(..1, [(&words[0]).into(), script.into()]);
                Some(Runtime::Node)
            }
            Runtime::Node | Runtime::Java => None,
        }
    }

    /// Whether the text is in an argument or in a variable of options.
    fn mentions(&self, text: &str, variable: &str) -> bool {
        let options = env::var_os(variable);
        let mut words = self.command.iter().skip(1).chain(&options);
        words.any(|word| word.to_string_lossy().contains(text))
    }

    /// What the command's environment needs if the backend is perf, unless the user has chosen.
    pub fn variable_for_perf(&self) -> Option<&'static CStr> {
        let has_flag =
            |pair: &[OsString]| pair[0] == "-X" && pair[1] == "perf" || pair[1] == "-Xperf";
        let has_chosen =
            env::var_os("PYTHONPERFSUPPORT").is_some() || self.command.windows(2).any(has_flag);
        (self.runtime == Some(Runtime::Python) && !has_chosen).then_some(PYTHON_VARIABLE)
    }

    /// Takes note that the command gets that variable.
    pub fn note_variable(&mut self) {
        self.causes_maps = true;
    }

    /// Whether it writes its map as it ends, and so had better not end while names are read.
    pub fn rewrites_map_at_exit(&self) -> bool {
        self.runtime == Some(Runtime::Java)
    }

    /// Removes the maps of the command, whose id is `pid`, and of its sampled descendants.
    pub fn remove_maps(&self, pid: u32, profile: Option<&Profile>) {
        if !self.causes_maps {
            return;
        }
        let threads = profile.iter().flat_map(|profile| &profile.threads);
        let mut pids: Vec<u32> = threads.map(|thread| thread.pid).chain([pid]).collect();
        pids.sort_unstable();
        pids.dedup();
        for pid in pids {
            let path = format!("/tmp/perf-{pid}.map");
            let user = nix::unistd::geteuid().as_raw();
            if fs::symlink_metadata(&path).is_ok_and(|it| it.is_file() && it.uid() == user) {
                let _ = fs::remove_file(path);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn program(path: &Path, text: &str) -> OsString {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
        fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
        path.into()
    }

    #[test]
    fn a_jvm_gets_only_the_flags_that_it_knows() {
        let jdk = tempfile::tempdir().unwrap();
        let command = [program(&jdk.path().join("bin/java"), ""), "App".into()];
        for (version, n_flags) in [("1.8.0_392", 1), ("11.0.2", 1), ("17.0.15", 3), ("25", 3)] {
            let release = format!("X=\"\"\nJAVA_VERSION=\"{version}\"\n");
            fs::write(jdk.path().join("release"), release).unwrap();
            let launch = Launch::new(&command, Runtimes::Auto);
            assert_eq!(launch.command.len(), 2 + n_flags, "{version}");
            assert_eq!(launch.command.last().unwrap(), "App");
        }
        assert_eq!(Launch::new(&command, Runtimes::Off).command, command);
    }

    #[test]
    fn a_script_is_known_by_its_first_line() {
        let folder = tempfile::tempdir().unwrap();
        let launch = |text| {
            let command = [program(&folder.path().join("tool"), text), "x".into()];
            Launch::new(&command, Runtimes::Auto)
        };
        let node = launch("#!/usr/bin/env node\n").command;
        assert_eq!(node[..2], ["node", NODE_FLAGS[0]]);
        assert_eq!(node[node.len() - 2], folder.path().join("tool"));
        let python = launch("#! /usr/bin/python3.12 -u\n");
        assert_eq!(python.runtime, Some(Runtime::Python));
        assert_eq!(python.command.len(), 2);
        assert_eq!(launch("#!/bin/sh\nnode\n").runtime, None);
        assert_eq!(launch("#!/bin/python3-config\n").runtime, None);
    }

    #[test]
    fn a_map_that_the_user_asked_for_is_not_ours() {
        let folder = tempfile::tempdir().unwrap();
        let node = program(&folder.path().join("node"), "");
        let causes_maps =
            |flag: &str| Launch::new(&[node.clone(), flag.into()], Runtimes::Auto).causes_maps;
        assert!(causes_maps("app.js"));
        assert!(!causes_maps("--perf-basic-prof-only-functions"));
    }
}
