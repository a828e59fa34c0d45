//! Interns symbolized frames in a profile's function and file tables.

use rustc_hash::FxHashMap;

use super::ResolvedFrame;
use crate::profile::language::function_name;
use crate::profile::name::CANDIDATE_SEPARATOR;
use crate::profile::{
    File, FileId, FileKind, Frame, Function, FunctionId, Language, Name, Profile,
};

pub struct FunctionIndex(FxHashMap<Function, FunctionId>);

impl FunctionIndex {
    pub fn of(profile: &Profile) -> Self {
        let known = profile.functions.iter().cloned();
        Self(known.zip((0..).map(FunctionId)).collect())
    }

    /// Converts a frame resolved in `file` to a profile frame, adding its function if it is new.
    pub fn frame(&mut self, profile: &mut Profile, file: FileId, found: &ResolvedFrame) -> Frame {
        let mut function = Function {
            file,
            name: found.name.clone(),
            has_symbol: found.has_symbol,
        };
        if let Some(module) = &found.module {
            let is_match = |it: &File| it.kind.is_kernel() && it.path.as_os_str() == &**module;
            function.file =
                find_or_add_file(profile, is_match, || File::new(FileKind::KERNEL, &**module));
        } else if profile.files[file].kind.is_jit()
            && !found.name.contains(CANDIDATE_SEPARATOR)
            && let Some((name, source)) = trampoline_function(&found.name)
        {
            function.name = name;
            let is_match = |it: &File| it.kind == source.kind && it.path == source.path;
            function.file = find_or_add_file(profile, is_match, || source.clone());
        }
        let function = *self.0.entry(function).or_insert_with_key(|function| {
            profile.functions.push(function.clone());
            FunctionId::new(profile.functions.len() - 1)
        });
        Frame {
            function,
            inlined: found.inlined,
            source: found.source.clone(),
        }
    }
}

/// In a perf map, the trampoline of a Python function is `py::QUALNAME:PATH`.
pub const TRAMPOLINE_PREFIX: &str = "py::";

/// Parses a trampoline's symbol into the name and file entry that the function's own frames have.
fn trampoline_function(symbol: &str) -> Option<(Name, File)> {
    let (function, path) = symbol.strip_prefix(TRAMPOLINE_PREFIX)?.split_once(':')?;
    let file = File::new(FileKind::runtime(Language::Python, function), path);
    Some((function_name(function, path), file))
}

fn find_or_add_file(
    profile: &mut Profile,
    is_match: impl Fn(&File) -> bool,
    make: impl FnOnce() -> File,
) -> FileId {
    let files = &mut profile.files;
    FileId::new(files.iter().rposition(is_match).unwrap_or_else(|| {
        files.push(make());
        files.len() - 1
    }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::{Builder, SymbolStatus};

    #[test]
    fn a_perf_trampoline_and_a_frame_read_from_memory_are_one_function() {
        let mut builder = Builder::default();
        let jit = builder.file(File::new(FileKind::JIT, "/tmp/perf-1.map"));
        let own = builder.file(File {
            symbol_status: SymbolStatus::Found,
            ..File::new(FileKind::runtime(Language::Python, "f"), "/x/y:z/a.py")
        });
        let mut index = FunctionIndex::of(&builder.profile);
        let functions = [(own, "f (a.py)"), (jit, "py::f:/x/y:z/a.py")].map(|(file, name)| {
            let found = ResolvedFrame::with_name(Name::new(name));
            index.frame(&mut builder.profile, file, &found).function
        });
        assert_eq!(functions[0], functions[1]);
    }
}
