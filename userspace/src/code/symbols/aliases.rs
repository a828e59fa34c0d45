//! Chooses the display name of a function that has several symbols or a compiler-added suffix.
//!
//! Symbols at one address are either declared aliases, like `malloc` and `__libc_malloc`, or
//! distinct functions merged by identical code folding (ICF). A sample cannot show which folded
//! function was called, so all of them are listed.

use memchr::memmem;

use super::demangle::demangle;
use crate::profile::Name;
use crate::profile::name::join_candidates;

/// Suffixes that GCC and LLVM add to a function's cold part or specialised clone.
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

const MAX_ALIASES: usize = 64;

pub struct Alias<'a> {
    pub name: &'a [u8],
    pub is_weak: bool,
}

/// Returns whether the symbols look like C library aliases: one is weak, all names are reserved
/// (such as `__libc_free`), or a reserved name contains a public one. Weak C++ symbols don't count,
/// as all templates are weak.
fn are_libc_aliases(aliases: &[Alias]) -> bool {
    let c_symbols = aliases
        .iter()
        .filter(|it| !matches!(it.name, [b'_', b'Z' | b'R', ..]));
    let names = c_symbols
        .clone()
        .filter_map(|it| it.name.split(|&byte| byte == b'@').next());
    let is_reserved = |name: &&[u8]| name.starts_with(b"__") || name.starts_with(b"_IO_");
    let (reserved, public): (Vec<_>, Vec<_>) = names.partition(is_reserved);
    let is_in_reserved = |name: &&[u8]| reserved.iter().any(|it| memmem::find(it, name).is_some());
    c_symbols.clone().any(|it| it.is_weak)
        || reserved.len() == aliases.len()
        || public.iter().any(is_in_reserved)
}

/// Returns the display name for the symbols at one address, which must be in order of preference.
pub fn display_name<'a>(aliases: impl Iterator<Item = Alias<'a>>) -> Option<Name> {
    let mut aliases: Vec<Alias> = aliases.take(MAX_ALIASES).collect();
    if are_libc_aliases(&aliases) {
        aliases.truncate(1);
    }
    join_candidates(aliases.iter().map(|it| demangle(strip_suffixes(it.name))))
}

pub(super) fn strip_suffixes(symbol: &[u8]) -> &[u8] {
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

    /// A `?` prefix marks a weak symbol.
    fn name(symbols: &str) -> String {
        let aliases = symbols.split(' ').map(|symbol| Alias {
            name: symbol.trim_start_matches('?').as_bytes(),
            is_weak: symbol.starts_with('?'),
        });
        display_name(aliases).unwrap().into()
    }

    #[test]
    fn aliases_show_one_name_and_folded_functions_show_all() {
        assert_eq!(name("free cfree __libc_free"), "free");
        assert_eq!(name("strchr ?index"), "strchr");
        assert_eq!(name("_ZN1AC1Ev _ZN1AC2Ev"), "A::A()");
        assert_eq!(name("_IO_file_write _IO_new_file_write"), "_IO_file_write");
        assert_eq!(name("seal verify"), "seal or verify");
        assert_eq!(name("seal __verify"), "seal or __verify");
        assert_eq!(
            name("?_Z1fIiEvv ?_Z1fIjEvv"),
            "f<int>() or f<unsigned int>()"
        );
        assert_eq!(name("a b c d e"), "a or b or c or ..");
    }

    #[test]
    fn cold_parts_and_clones_use_the_original_name() {
        assert_eq!(name("insert.cold"), "insert");
        assert_eq!(name("insert.constprop.0.isra.0.cold.1"), "insert");
        assert_eq!(name("insert insert.localalias"), "insert");
        assert_eq!(name("_Z3runi.part.0"), "run(int)");
        assert_eq!(name("main.partition"), "main.partition");
    }
}
