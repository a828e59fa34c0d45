//! [`Symbol`]: a function or pseudo-frame, as shown in a table row or a flame graph box.

use super::Selection;
use super::short_name::{ShortName, elide_scope};
use crate::profile::{
    FileKind, Function, KERNEL, Language, Name, PREEMPTED, Profile, SLEEPING, SWAP,
};

/// An index into [`super::CallTree::symbols`]. For a function it equals the `FunctionId`.
pub type SymbolId = u32;

#[derive(Clone, Debug)]
pub struct Symbol {
    pub name: Name,
    /// The short name of the binary that contains the code, or empty.
    pub file: Name,
    pub kind: Kind,
    pub has_symbol: bool,
    /// Whether the function is the user's own, as opposed to a library's or the kernel's.
    pub is_own: bool,
    /// `None` if names are shown in full.
    pub(super) short: Option<ShortName>,
}

/// Ignores the short name, which depends on the other symbols in the profile.
impl PartialEq for Symbol {
    fn eq(&self, other: &Self) -> bool {
        (&self.name, &self.file, self.kind) == (&other.name, &other.file, other.kind)
    }
}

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
            has_symbol: false,
            is_own: false,
            short: None,
        }
    }

    /// Returns one symbol per function, in `FunctionId` order.
    pub(super) fn of_functions(selection: &Selection) -> Vec<Self> {
        let profile = selection.profile;
        let files: Vec<Name> = (profile.files.iter())
            .map(|file| match &file.kind {
                FileKind::Pseudo | FileKind::Data => Name::default(),
                _ => file.short_name(),
            })
            .collect();
        let symbol = |(function, &is_own): (&Function, &bool)| Self {
            name: function.name.clone(),
            file: files[function.file.index()].clone(),
            kind: Kind::of(profile, function),
            has_symbol: function.has_symbol,
            is_own,
            short: None,
        };
        let functions = profile.functions.iter().zip(&selection.ownership().is_own);
        functions.map(symbol).collect()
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
