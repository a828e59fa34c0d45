//! Adds notes to a profile on why Python frames are missing, or on the overhead of getting them.

use super::settings::Runtimes;
use crate::code::python::{Interpreter, Unsupported};
use crate::code::symbols::elf_resolver;
use crate::profile::python::{self, NO_FRAMES_NOTE, SeenInterpreter};
use crate::profile::{File, Profile};

/// With fewer stacks, the interpreter may have exited before the kernel module could read it.
const MIN_STACKS_FOR_NOTE: usize = 40;

/// Adds the notes. The profile must already be symbolized.
pub fn advise(profile: &mut Profile, runtimes: Runtimes) {
    let has_module = &*profile.info.backend == "module";
    for seen in python::interpreters(profile) {
        let file = &profile.files[seen.file];
        let note = if has_module {
            module_note(file, seen, runtimes)
        } else {
            Some(perf_note(file, seen))
        };
        if let Some(note) = note {
            profile.info.note(&note);
        }
    }
}

/// Detects the interpreter in `file`. Returns `None` if the file can no longer be read.
fn inspect_interpreter(file: &File) -> Option<Result<Interpreter, Unsupported>> {
    let image = elf_resolver::image_of(file);
    image.elf().ok()?;
    Some(Interpreter::of(&image))
}

fn module_note(file: &File, seen: SeenInterpreter, runtimes: Runtimes) -> Option<String> {
    if seen.has_python_frames {
        return None;
    }
    let name = file.short_name();
    let cause = match inspect_interpreter(file) {
        Some(Err(why)) => {
            format!("{name} {why}; the module reads 64-bit CPython 3.10 to 3.14 with the GIL")
        }
        _ if runtimes == Runtimes::Off => "record without `--runtimes off`".into(),
        _ if seen.stacks < MIN_STACKS_FOR_NOTE => return None,
        _ => format!(
            "the module could not read the frames of {name}. That requires this release's module, \
             CPython 3.10 to 3.14, and root for another user's process"
        ),
    };
    Some(format!("{NO_FRAMES_NOTE}: {cause}."))
}

fn perf_note(file: &File, seen: SeenInterpreter) -> String {
    if seen.has_python_frames {
        return "Python symbols come from its perf trampolines, which can double the time of \
                a call and give no line numbers; the module needs none."
            .into();
    }
    let has_trampolines = inspect_interpreter(file).map(|interpreter| match interpreter {
        Ok(interpreter) => interpreter.has_trampolines(),
        Err(why) => matches!(why, Unsupported::TooNew(_) | Unsupported::FreeThreaded),
    });
    let name = file.short_name();
    let remedy = match has_trampolines {
        Some(true) => "run `python -X perf`, or set PYTHONPERFSUPPORT=1 behind a wrapper, though \
                       that crashes some programs; or use the module"
            .into(),
        Some(false) => format!(
            "they need the module (Python 3.10 or later), or `python -X perf` from Python 3.12 on, \
             which {name} does not support"
        ),
        None => "they need the module, or Python 3.12 or later with `-X perf`".into(),
    };
    format!("{NO_FRAMES_NOTE}: {remedy}.")
}
