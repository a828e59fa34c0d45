//! Representation of Python functions in a profile.
//!
//! Their names are known at sampling time, but a capture (our profile file) stores symbols only at
//! its end. So each function that the kernel module finds gets its own [`File`], which holds the
//! source path and, in `build_id`, the qualified name. Location offsets are line numbers. Even a
//! truncated capture can then be symbolized.

use std::os::unix::ffi::OsStrExt;

use super::{File, FileId, FileIdentity, FileKind, LocationId, Name, Profile};

/// CPython's bytecode interpreter loop.
pub const EVAL_LOOP: &str = "_PyEval_EvalFrameDefault";

/// Prefix of the note that explains why a profile has no Python frames.
pub const NO_FRAMES_NOTE: &str = "Python's functions are not shown";

/// In a perf map, a function's trampoline is `py::QUALNAME:PATH`.
pub const TRAMPOLINE_PREFIX: &str = "py::";

/// Capture format 1 has no Python file kind, so it stores a JIT file with this identity instead.
const PYTHON_MARKER: FileIdentity = FileIdentity::Process {
    serial: u64::MAX,
    started: u64::MAX,
};

pub fn source_file(path: impl AsRef<[u8]>) -> File {
    File::new(FileKind::Python, path)
}

pub fn function_file(qualified_name: &str, path: &str) -> File {
    File {
        build_id: qualified_name.into(),
        ..source_file(path)
    }
}

/// Formats a function's name as `QUALNAME (FILE.py)`.
pub fn function_name(qualified_name: &[u8], source: &File) -> Name {
    let path = source.path.as_os_str().as_bytes();
    // Code without a source file has a pseudo-path such as `<frozen os>`.
    let short = path.rsplit(|&byte| byte == b'/').next().unwrap_or(path);
    Name::new([qualified_name, b" (", short, b")"].concat())
}

/// Parses the perf map symbol of a Python trampoline into a function name and a source file.
pub fn trampoline_function(symbol: &str) -> Option<(Name, File)> {
    let (qualified_name, path) = symbol.strip_prefix(TRAMPOLINE_PREFIX)?.split_once(':')?;
    let file = source_file(path);
    Some((function_name(qualified_name.as_bytes(), &file), file))
}

/// Extracts `FILE.py` from the result of [`function_name`].
pub fn file_in_name(name: &str) -> Option<&str> {
    Some(name.strip_suffix(')')?.split_once(" (")?.1)
}

/// Returns the kind and identity under which a capture stores `file`.
pub(super) fn to_stored(file: &File) -> (FileKind, FileIdentity) {
    match file.kind {
        FileKind::Python => (FileKind::Jit, PYTHON_MARKER),
        kind => (kind, file.identity),
    }
}

/// Reverses [`to_stored`].
pub(super) fn restore(file: &mut File) {
    if file.kind == FileKind::Jit && file.identity == PYTHON_MARKER {
        file.kind = FileKind::Python;
        file.identity = FileIdentity::Unknown;
    }
}

/// A binary whose eval loop appears in sampled stacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SeenInterpreter {
    pub file: FileId,
    /// Approximate number of stacks that include the eval loop.
    pub stacks: usize,
    pub has_python_frames: bool,
}

/// Finds the Python interpreters in a symbolized profile.
pub fn interpreters(profile: &Profile) -> Vec<SeenInterpreter> {
    let mut found: Vec<SeenInterpreter> = Vec::new();
    if !profile.functions.iter().any(|it| &*it.name == EVAL_LOOP) {
        return found;
    }
    let function_at = |id: LocationId| {
        let frame = profile.locations[id].frames.first()?;
        Some(&profile.functions[frame.function])
    };
    let eval_file = |id| Some(function_at(id).filter(|it| &*it.name == EVAL_LOOP)?.file);
    let is_python =
        |id| function_at(id).is_some_and(|it| profile.files[it.file].kind == FileKind::Python);
    for node in &profile.stacks {
        let Some(caller) = profile.stacks.get(node.parent.index()) else {
            continue;
        };
        // Check both directions: Python frames from the kernel module are callees of the eval loop,
        // whereas perf trampolines are its callers.
        for (one, other) in [
            (node.location, caller.location),
            (caller.location, node.location),
        ] {
            let Some(file) = eval_file(one) else {
                continue;
            };
            let index = found.iter().position(|it| it.file == file);
            let index = index.unwrap_or_else(|| {
                found.push(SeenInterpreter {
                    file,
                    stacks: 0,
                    has_python_frames: false,
                });
                found.len() - 1
            });
            found[index].stacks += 1;
            found[index].has_python_frames |= is_python(other);
        }
    }
    found
}
