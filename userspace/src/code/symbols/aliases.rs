//! Names a function that has several symbols, or a symbol that is a part of a function.
//!
//! Symbols at one address are either aliases that a programmer declared, as `malloc` and
//! `__libc_malloc`, or distinct functions with identical code, which the compiler or the linker
//! folded into one (ICF). A sample cannot tell which of the latter was called, so all are shown.

use super::demangle::demangle;
use crate::profile::Name;
use crate::profile::name::any_of;

/// What gcc and LLVM append to the name of a function's cold part, or of a specialised clone.
const SUFFIXES: [&[u8]; 9] = [
    b".cold",
    b".part",
    b".isra",
    b".constprop",
    b".lto_priv",
    b".localalias",
    b".specialized",
    b".__part",
    b".__uniq",
];

pub struct Alias<'a> {
    pub name: &'a [u8],
    pub is_weak: bool,
}

impl Alias<'_> {
    fn is_mangled(&self) -> bool {
        matches!(self.name, [b'_', b'Z' | b'R', ..])
    }
}

/// The name of the code that has these symbols, of which the preferred one is first.
pub fn name_of<'a>(aliases: impl Iterator<Item = Alias<'a>> + Clone) -> Option<Name> {
    // C libraries declare their aliases weak, or of a reserved name. In C++ every template is weak.
    let is_declared = |it: Alias| !it.is_mangled() && (it.is_weak || it.name.starts_with(b"__"));
    let shown = if aliases.clone().any(is_declared) {
        1
    } else {
        usize::MAX
    };
    any_of(
        aliases
            .take(shown)
            .map(|it| demangle(source_function(it.name))),
    )
}

/// A symbol's name without [`SUFFIXES`].
pub(super) fn source_function(symbol: &[u8]) -> &[u8] {
    let begins_suffix = |&dot: &usize| {
        let after = SUFFIXES
            .iter()
            .find_map(|it| symbol[dot..].strip_prefix(*it));
        dot > 0 && matches!(after, Some([] | [b'.', ..]))
    };
    let end = memchr::memchr_iter(b'.', symbol).find(begins_suffix);
    &symbol[..end.unwrap_or(symbol.len())]
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A `?` before a symbol makes it weak.
    fn name(symbols: &str) -> String {
        let aliases = symbols.split(' ').map(|symbol| Alias {
            name: symbol.trim_start_matches('?').as_bytes(),
            is_weak: symbol.starts_with('?'),
        });
        name_of(aliases).unwrap().into()
    }

    #[test]
    fn declared_aliases_have_one_name_and_folded_functions_all() {
        assert_eq!(name("free cfree __libc_free"), "free");
        assert_eq!(name("strchr ?index"), "strchr");
        assert_eq!(name("_ZN1AC1Ev _ZN1AC2Ev"), "A::A()");
        assert_eq!(name("seal verify"), "seal or verify");
        assert_eq!(
            name("?_Z1fIiEvv ?_Z1fIjEvv"),
            "f<int>() or f<unsigned int>()"
        );
        assert_eq!(name("a b c d e"), "a or b or c or ..");
    }

    #[test]
    fn parts_and_clones_have_their_functions_name() {
        assert_eq!(name("insert.cold"), "insert");
        assert_eq!(name("insert.constprop.0.isra.0.cold.1"), "insert");
        assert_eq!(name("insert insert.localalias"), "insert");
        assert_eq!(name("_Z3runi.part.0"), "run(int)");
        assert_eq!(name("main.partition"), "main.partition");
    }
}
