//! What a row of a table or a box of a flame graph stands for: a function, or something like one.

use crate::profile::{FileKind, Function, KERNEL, Name, PREEMPTED, Profile, SLEEPING, SWAP};

/// An index into [`super::Calls::symbols`]. A function's is its `FunctionId`.
pub type SymbolId = u32;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Symbol {
    pub name: Name,
    /// The short name of the file that holds the code; empty if there is none.
    pub file: Name,
    pub kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// The root of every tree.
    Everything,
    Process,
    User,
    Kernel,
    Jit,
    /// `[truncated]`, `[unknown]` and the like.
    Remark,
    Sleeping,
    Preempted,
    /// A file that was read, or swap.
    Disk,
}

impl Kind {
    pub fn of(profile: &Profile, function: &Function) -> Self {
        match profile.files[function.file].kind {
            FileKind::Program => Self::User,
            FileKind::Kernel => Self::Kernel,
            FileKind::Jit => Self::Jit,
            FileKind::Data => Self::Disk,
            FileKind::Label => match &*function.name {
                SLEEPING => Self::Sleeping,
                PREEMPTED => Self::Preempted,
                SWAP => Self::Disk,
                KERNEL => Self::Kernel,
                _ => Self::Remark,
            },
        }
    }

    /// Whether this is no code but what the code before it waited for.
    pub fn is_wait(self) -> bool {
        matches!(self, Self::Sleeping | Self::Preempted | Self::Disk)
    }

    pub fn is_user_code(self) -> bool {
        matches!(self, Self::User | Self::Jit)
    }
}

impl Symbol {
    pub(super) fn without_file(kind: Kind, name: Name) -> Self {
        let file = Name::default();
        Self { name, file, kind }
    }

    /// One for each of the profile's functions, in their order.
    pub(super) fn of_functions(profile: &Profile) -> Vec<Self> {
        let files: Vec<Name> = (profile.files.iter())
            .map(|file| match file.kind {
                FileKind::Label | FileKind::Data => Name::default(),
                _ => file.short_name(),
            })
            .collect();
        let symbol = |function: &Function| Self {
            name: function.name.clone(),
            file: files[function.file.index()].clone(),
            kind: Kind::of(profile, function),
        };
        profile.functions.iter().map(symbol).collect()
    }

    /// The name as tables and trees show it: a process is in brackets, as in classic sysprof.
    pub fn title(&self) -> String {
        match self.kind {
            Kind::Process => format!("[{}]", self.name),
            _ => self.name.to_string(),
        }
    }
}
