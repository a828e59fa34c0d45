//! Removes command-line arguments, which may hold secrets, from a profile that is to be shared.
//!
//! A redacted command line keeps the program, and the base names of arguments that are clearly
//! source files, so that the compiler runs of a build can still be distinguished.

use std::sync::LazyLock;

use regex_lite::Regex;
use rustc_hash::FxHashMap;

use super::{Name, Profile};

const COMM_BYTES: usize = 15;

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the pattern is valid")
}

static SOURCE_FILE: LazyLock<Regex> = LazyLock::new(|| {
    regex(concat!(
        r"^[\w./][\w./+-]*\.(c|cc|cpp|cxx|C|h|hh|hpp|m|mm|s|S|cu|rs|go|zig|swift|f|f90|F90|",
        r"java|kt|scala|cs|ml|hs|erl|ex|py|rb|php|pl|lua|jl|js|mjs|cjs|jsx|ts|tsx|sh)$"
    ))
});
/// Matches options whose value may be a secret, even if it looks like a source file.
static SECRET_OPTION: LazyLock<Regex> =
    LazyLock::new(|| regex(r"(?i)^-(p|[^=]*(pass|pw|secret|token|key|auth|cred)[^=]*)$"));
/// Matches values of `Info::target` that are not command lines.
static PLAIN_TARGET: LazyLock<Regex> =
    LazyLock::new(|| regex(r"^(all processes|(pid|thread) [\d,]+|cgroup \S+|\d+ files)$"));

fn base_name(word: &str) -> &str {
    word.rsplit('/').next().unwrap_or(word)
}

/// Redacts a command line. `comm` is the process's comm, if known.
fn redact(line: &str, comm: Option<&str>) -> Name {
    // The arguments were joined with spaces, so a word may be only part of an argument.
    let words: Vec<&str> = line.split(' ').collect();
    let first_word = base_name(words[0]);
    // If the first word differs from the comm, prefer the comm: that word may be a fragment of a
    // path with spaces, or a title set by `setproctitle`.
    let program = comm.filter(|comm| !line.is_empty() && !first_word.starts_with(comm));
    let mut kept = vec![program.unwrap_or(first_word)];
    let mut follows_secret_option = false;
    for word in &words[1..] {
        if word.starts_with('-') {
            follows_secret_option = SECRET_OPTION.is_match(word);
        } else if !follows_secret_option && SOURCE_FILE.is_match(word) && base_name(word) != kept[0]
        {
            kept.push(base_name(word));
        }
    }
    Name::new(kept.join(" "))
}

/// Redacts a process name if it may contain arguments: npm and others copy theirs into the comm,
/// and some formats name a process by its command line. `command_line` is `None` if imported.
fn redact_name(name: &str, command_line: Option<&str>) -> Option<Name> {
    let mut words = name.split(' ');
    let (first, second) = (words.next()?, words.next()?);
    let Some(command_line) = command_line else {
        return (name.len() > COMM_BYTES || name.contains(" -")).then(|| redact(name, None));
    };
    let is_argument = command_line.is_empty() || command_line.contains(&format!(" {second}"));
    // A process without a comm has the placeholder name `pid 123`, which is kept whole.
    (is_argument && first != "pid").then(|| Name::new(first))
}

impl Profile {
    pub fn redact_arguments(&mut self) {
        let mut names = FxHashMap::default();
        for thread in &self.threads {
            let line = thread
                .process_id
                .map(|id| &*self.processes[id].command_line);
            names.extend(redact_name(&thread.process, line).map(|it| (thread.process.clone(), it)));
        }
        let mut comms = vec![None; self.processes.len()];
        for thread in &mut self.threads {
            // New threads inherit the comm, so redact thread names too.
            for name in [&mut thread.process, &mut thread.name] {
                *name = names.get(name).unwrap_or(name).clone();
            }
            if let Some(id) = thread.process_id {
                comms[id.index()] = Some(thread.process.clone());
            }
        }
        let mut target = None;
        for (process, comm) in self.processes.iter_mut().zip(comms) {
            let line = redact(&process.command_line, comm.as_deref());
            if process.command_line == self.info.target {
                target.get_or_insert(line.clone());
            }
            process.command_line = line;
        }
        if !PLAIN_TARGET.is_match(&self.info.target) {
            self.info.target = target.unwrap_or_else(|| redact(&self.info.target, None));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::Thread;

    #[test]
    fn only_the_program_and_its_source_files_are_left() {
        for (line, comm, expected) in [
            (
                "/usr/lib/cc1 -quiet -DKEY=x src/lex.c -o lex.s",
                "cc1",
                "cc1 lex.c lex.s",
            ),
            ("sh -c mysql --password=hunter2.sh", "sh", "sh"),
            (
                "python3 -u app.py --api-key hunter2.py -p my x.c",
                "python3",
                "python3 app.py",
            ),
            (
                "curl https://me:hunter2@host/a.js TOKEN=b.js",
                "curl",
                "curl",
            ),
            ("/opt/my app/server hunter2", "server", "server"),
            ("/bin/sh ./build.sh hunter2", "build.sh", "build.sh"),
            (
                "./a-very-long-program-name x",
                "a-very-long-pro",
                "a-very-long-program-name",
            ),
            ("", "kworker/0:1", ""),
        ] {
            assert_eq!(&*redact(line, Some(comm)), expected);
        }
    }

    #[test]
    fn arguments_in_a_comm_are_redacted() {
        let npm = "npm run s hunte";
        for (name, line, expected) in [
            (npm, "node /usr/bin/npm run s hunter2", Some("npm")),
            (npm, "", Some("npm")),
            ("Web Content", "firefox -contentproc", None),
        ] {
            assert_eq!(redact_name(name, Some(line)).as_deref(), expected);
        }
    }

    #[test]
    fn the_target_or_a_process_name_is_redacted_if_it_may_be_a_command_line() {
        for (name, expected) in [
            ("all processes", "all processes"),
            ("pid 1,2", "pid 1,2"),
            ("perf record -g ./app hunter2", "perf"),
            ("db -p hunter2", "db"),
        ] {
            let mut profile = Profile::default();
            profile.info.target = Name::new(name);
            profile.threads.push(Thread {
                process: Name::new(name),
                name: Name::new(name),
                ..Thread::default()
            });
            profile.redact_arguments();
            let Thread { process, name, .. } = &profile.threads[0];
            assert_eq!([&*profile.info.target, &**process, &**name], [expected; 3]);
        }
    }
}
