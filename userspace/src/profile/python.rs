//! How a profile holds Python's functions.
//!
//! Their names are known at once, but a capture gets names only at its end. So each function that
//! the module finds is a [`File`] of its own, with its source's path and its qualified name, and a
//! location's offset is a line. A capture that is cut short then names them all by itself.

use std::os::unix::ffi::OsStrExt;

use super::{File, FileId, FileKind, LocationId, Name, Profile, Stamp};

/// The C function that runs Python's bytecode.
pub const EVAL_LOOP: &str = "_PyEval_EvalFrameDefault";

/// How the note begins that says why a profile lacks Python's frames.
pub const NOT_SHOWN: &str = "Python's functions are not shown";

/// In a perf map, a function's trampoline is `py::QUALNAME:PATH`.
pub const TRAMPOLINE_PREFIX: &str = "py::";

/// Format 1 has no such kind of file, so a capture has generated code with this stamp in its place.
const STAMP: Stamp = Stamp::Process {
    serial: u64::MAX,
    started: u64::MAX,
};

/// The entry for a source file, where its functions' names are known otherwise.
pub fn source_file(path: impl AsRef<[u8]>) -> File {
    File::new(FileKind::Python, path)
}

/// The entry for one function.
pub fn function_file(qualified_name: &str, path: &str) -> File {
    File {
        build_id: qualified_name.into(),
        ..source_file(path)
    }
}

/// `QUALNAME (FILE.py)`.
pub fn function_name(qualified_name: &[u8], source: &File) -> Name {
    let path = source.path.as_os_str().as_bytes();
    // Code that has no file has a remark there, such as `<frozen os>`.
    let short = path.rsplit(|&byte| byte == b'/').next().unwrap_or(path);
    Name::new([qualified_name, b" (", short, b")"].concat())
}

/// The name and the source file of the function that a line of a perf map is for, if it is Python's.
pub fn trampoline_function(symbol: &str) -> Option<(Name, File)> {
    let (qualified_name, path) = symbol.strip_prefix(TRAMPOLINE_PREFIX)?.split_once(':')?;
    let file = source_file(path);
    Some((function_name(qualified_name.as_bytes(), &file), file))
}

/// The `FILE.py` in a function's name.
pub fn file_in_name(name: &str) -> Option<&str> {
    Some(name.strip_suffix(')')?.split_once(" (")?.1)
}

/// The kind and the stamp that a capture has for a file.
pub(super) fn stored(file: &File) -> (FileKind, Stamp) {
    match file.kind {
        FileKind::Python => (FileKind::Jit, STAMP),
        kind => (kind, file.stamp),
    }
}

/// Undoes [`stored`].
pub(super) fn restore(file: &mut File) {
    if file.kind == FileKind::Jit && file.stamp == STAMP {
        file.kind = FileKind::Python;
        file.stamp = Stamp::Unknown;
    }
}

/// A file with an eval loop that samples went through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SeenInterpreter {
    pub file: FileId,
    /// How many stacks end in its eval loop or lead through it, roughly.
    pub stacks: usize,
    pub has_python_frames: bool,
}

/// The interpreters of a profile that has its names.
pub fn interpreters(profile: &Profile) -> Vec<SeenInterpreter> {
    let mut found: Vec<SeenInterpreter> = Vec::new();
    if !profile.functions.iter().any(|it| &*it.name == EVAL_LOOP) {
        return found;
    }
    let holder = |id: LocationId| {
        let frame = profile.locations[id].frames.first()?;
        Some(&profile.functions[frame.function])
    };
    let eval_file = |id| Some(holder(id).filter(|it| &*it.name == EVAL_LOOP)?.file);
    let is_python =
        |id| holder(id).is_some_and(|it| profile.files[it.file].kind == FileKind::Python);
    for node in &profile.stacks {
        let Some(caller) = profile.stacks.get(node.parent.index()) else {
            continue;
        };
        // The module's frames come after the eval loop, and a trampoline before it.
        for (one, other) in [
            (node.location, caller.location),
            (caller.location, node.location),
        ] {
            let Some(file) = eval_file(one) else {
                continue;
            };
            let place = found.iter().position(|it| it.file == file);
            let place = place.unwrap_or_else(|| {
                found.push(SeenInterpreter {
                    file,
                    stacks: 0,
                    has_python_frames: false,
                });
                found.len() - 1
            });
            found[place].stacks += 1;
            found[place].has_python_frames |= is_python(other);
        }
    }
    found
}
