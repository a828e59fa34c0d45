//! [`Symbol`]: a function or pseudo-frame, as shown in a table row or a flame graph box.

use super::short_name::{ShortName, elide_scope};
use crate::profile::{
    FileKind, Function, KERNEL, Language, Name, PREEMPTED, Profile, SLEEPING, SWAP,
};
use crate::runtimes::python::is_library;

/// An index into [`super::CallTree::symbols`]. For a function it equals the `FunctionId`.
pub type SymbolId = u32;

#[derive(Clone, Debug)]
pub struct Symbol {
    pub name: Name,
    /// The short name of the binary that contains the code, or empty.
    pub file: Name,
    pub kind: Kind,
    /// Whether a runtime's function is part of its standard library or of an installed package.
    is_library: bool,
    /// `None` if names are shown in full.
    pub(super) short: Option<ShortName>,
}

/// Ignores the short name, which depends on the other symbols in the profile.
impl PartialEq for Symbol {
    fn eq(&self, other: &Self) -> bool {
        (&self.name, &self.file, self.kind) == (&other.name, &other.file, other.kind)
    }
}

/// File name prefixes of the C and C++ runtime libraries.
const RUNTIME_LIBS: [&str; 8] = [
    "libc.",
    "libc-",
    "libpthread",
    "ld-",
    "libstdc++",
    "libc++",
    "libgcc_s",
    "[vdso]",
];
/// Name prefixes of runtime functions that are statically linked or inlined into a program.
const RUNTIME_PREFIXES: [&str; 9] = [
    "_", "std::", "core::", "alloc::", "<std::", "<core::", "<alloc::", "runtime.", "pthread_",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    /// The root of every tree.
    Everything,
    Process,
    User,
    Kernel,
    Jit,
    /// A function that a runtime executes.
    Runtime(Language),
    /// `[truncated]`, `[unknown]` and the like.
    Placeholder,
    Sleeping,
    Preempted,
    /// The file that a read or a page fault accessed, or swap.
    Disk,
}

impl Kind {
    pub fn of(profile: &Profile, function: &Function) -> Self {
        match &profile.files[function.file].kind {
            FileKind::Elf { .. } => Self::User,
            FileKind::Kernel { .. } => Self::Kernel,
            FileKind::Jit { .. } => Self::Jit,
            &FileKind::Runtime { language, .. } => Self::Runtime(language),
            FileKind::Data => Self::Disk,
            FileKind::Pseudo => match &*function.name {
                SLEEPING => Self::Sleeping,
                PREEMPTED => Self::Preempted,
                SWAP => Self::Disk,
                KERNEL => Self::Kernel,
                _ => Self::Placeholder,
            },
        }
    }

    /// Returns whether this is a pseudo-frame that shows why a thread was off the CPU.
    pub fn is_wait(self) -> bool {
        matches!(self, Self::Sleeping | Self::Preempted | Self::Disk)
    }

    pub fn is_user_space(self) -> bool {
        matches!(self, Self::User | Self::Jit | Self::Runtime(_))
    }
}

impl Symbol {
    pub(super) fn without_file(kind: Kind, name: Name) -> Self {
        let file = Name::default();
        Self {
            name,
            file,
            kind,
            is_library: false,
            short: None,
        }
    }

    /// Returns one symbol per function, in `FunctionId` order.
    pub(super) fn of_functions(profile: &Profile) -> Vec<Self> {
        let files: Vec<Name> = (profile.files.iter())
            .map(|file| match &file.kind {
                FileKind::Pseudo | FileKind::Data => Name::default(),
                _ => file.short_name(),
            })
            .collect();
        let symbol = |function: &Function| Self {
            name: function.name.clone(),
            file: files[function.file.index()].clone(),
            kind: Kind::of(profile, function),
            is_library: is_library(&profile.files[function.file]),
            short: None,
        };
        profile.functions.iter().map(symbol).collect()
    }

    /// Returns whether this is application code, as opposed to runtime or kernel code.
    pub fn is_application_code(&self) -> bool {
        if let Kind::Runtime(_) = self.kind {
            return !self.is_library;
        }
        self.kind.is_user_space()
            && !RUNTIME_LIBS.iter().any(|it| self.file.starts_with(it))
            && !RUNTIME_PREFIXES.iter().any(|it| self.name.starts_with(it))
    }

    /// Returns the display name for a column of `width` cells. Full names are not truncated.
    pub fn label(&self, width: usize) -> String {
        match &self.short {
            Some(short) => short.fit(width),
            None => self.full_name(),
        }
    }

    /// Like [`Self::label`], but truncates full names too.
    pub fn clipped_label(&self, width: usize) -> String {
        elide_scope(&self.label(width), width)
    }

    /// Returns ` in FILE`, to follow the name, or an empty string if there is no file.
    pub fn file_suffix(&self) -> String {
        match &*self.file {
            "" => String::new(),
            file => format!(" in {file}"),
        }
    }

    /// Returns whether `text` is the symbol's full name or one of its short forms.
    pub fn has_name(&self, text: &str) -> bool {
        let is_short = |short: &ShortName| short.is_shown_as(text);
        self.full_name() == text || self.short.as_ref().is_some_and(is_short)
    }

    /// Returns the full name. Process names are bracketed, as in sysprof 1.x.
    pub fn full_name(&self) -> String {
        match self.kind {
            Kind::Process => format!("[{}]", self.name),
            _ => self.name.to_string(),
        }
    }
}
