//! Interns symbolized frames in a profile's function and file tables.

use rustc_hash::FxHashMap;

use super::Found;
use crate::profile::name::ALTERNATIVE;
use crate::profile::python::trampoline_function;
use crate::profile::{File, FileId, FileKind, Frame, Function, FunctionId, Profile};

pub struct Functions(FxHashMap<Function, FunctionId>);

impl Functions {
    pub fn of(profile: &Profile) -> Self {
        let known = profile.functions.iter().cloned();
        Self(known.zip((0..).map(FunctionId)).collect())
    }

    /// Converts a frame resolved in `file` to a profile frame, adding its function if it is new.
    pub fn frame(&mut self, profile: &mut Profile, file: FileId, found: &Found) -> Frame {
        let mut function = Function {
            file,
            name: found.name.clone(),
            named: found.named,
        };
        if let Some(module) = &found.module {
            let is_it = |it: &File| it.kind == FileKind::Kernel && it.path.as_os_str() == &**module;
            function.file = file_entry(profile, is_it, || File::new(FileKind::Kernel, &**module));
        } else if profile.files[file].kind == FileKind::Jit
            && !found.name.contains(ALTERNATIVE)
            && let Some((name, source)) = trampoline_function(&found.name)
        {
            function.name = name;
            function.file = file_entry(profile, |it| *it == source, || source.clone());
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

fn file_entry(
    profile: &mut Profile,
    is_it: impl Fn(&File) -> bool,
    make: impl FnOnce() -> File,
) -> FileId {
    let files = &mut profile.files;
    FileId::new(files.iter().rposition(is_it).unwrap_or_else(|| {
        files.push(make());
        files.len() - 1
    }))
}
