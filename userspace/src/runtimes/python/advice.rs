//! Adds a note to a profile on why an interpreter has no Python frames at all.

use super::internals::interpreters;
use super::interpreter::Interpreter;
use crate::code::symbols::elf_resolver;
use crate::profile::Profile;

pub const NO_FRAMES_NOTE: &str = "Python's functions are not shown";

/// With fewer stacks, the interpreter may have exited before it was detected.
const MIN_STACKS_FOR_NOTE: usize = 40;

/// Adds the notes. The profile must already be symbolized.
pub fn advise(profile: &mut Profile, reads_runtimes: bool) {
    for seen in interpreters(profile) {
        if seen.has_python_frames {
            continue;
        }
        let file = &profile.files[seen.file];
        let name = file.short_name();
        let image = elf_resolver::image_of(file);
        // The file may be gone, or belong to a container.
        let cause = match image.elf().map(|_| Interpreter::of(&image)) {
            Ok(Err(why)) => format!("{name} {why}; sysprof-rs reads 64-bit CPython 3.10 to 3.15"),
            _ if !reads_runtimes => "record without `--runtimes off`".into(),
            // The report explains failed reads itself.
            _ if seen.stacks < MIN_STACKS_FOR_NOTE || !profile.info.failed_reads.is_empty() => {
                continue;
            }
            _ if &*profile.info.backend == "module" => format!(
                "the module could not read the frames of {name}. That requires this release's \
                 module, 64-bit CPython 3.10 to 3.15, and root for another user's process"
            ),
            _ => format!("{name} was not recognised as 64-bit CPython 3.10 to 3.15"),
        };
        profile.info.note(&format!("{NO_FRAMES_NOTE}: {cause}."));
    }
}
