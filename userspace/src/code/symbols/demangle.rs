//! Demangles C++, Rust and OCaml symbol names.

use cpp_demangle::{DemangleOptions, ParseOptions};

use crate::profile::Name;

/// Limit on both the mangled and the demangled length. Longer names stay mangled.
const MAX_BYTES: usize = 16 << 10;
/// cpp_demangle's default limit rejects some real template names.
const MAX_NESTING: u32 = 160;

pub fn demangle(raw: &[u8]) -> Name {
    // Strip the symbol version, as in `memcpy@@GLIBC_2.14`.
    let version = memchr::memchr(b'@', raw).filter(|&at| at > 0);
    let raw = &raw[..version.unwrap_or(raw.len())];
    // Strip the suffix that LTO adds to make local names unique.
    let suffix = raw.windows(6).position(|part| part == b".llvm.");
    let raw = &raw[..suffix.unwrap_or(raw.len())];
    let readable = match raw {
        _ if raw.len() > MAX_BYTES => None,
        [b'_', b'Z' | b'R', ..] => (str::from_utf8(raw).ok().and_then(rust))
            .or_else(|| cpp(raw))
            .or_else(|| cpp(&rewrite_gcc_sr(raw)?)),
        [b'c', b'a', b'm', b'l', b'A'..=b'Z', ..] => ocaml(&raw[4..]),
        _ => None,
    };
    readable.map_or_else(|| Name::new(raw), Name::new)
}

/// OCaml separates modules and the function with `__`, or since 5.1 ends the module path with a
/// dot. It escapes operator bytes as `$` and two hex digits. The trailing number is kept, since it
/// distinguishes functions with the same name.
fn ocaml(raw: &[u8]) -> Option<String> {
    let mut name = Vec::with_capacity(raw.len());
    let mut rest = raw;
    let mut is_in_module = true;
    while let Some(&byte) = rest.split_off_first() {
        let escaped = || u8::from_str_radix(str::from_utf8(rest.get(..2)?).ok()?, 16).ok();
        if byte == b'$'
            && let Some(byte) = escaped()
        {
            name.push(byte);
            rest = &rest[2..];
        } else if is_in_module && (byte == b'.' || byte == b'_' && rest.starts_with(b"_")) {
            name.push(b'.');
            rest = &rest[usize::from(byte == b'_')..];
            is_in_module = rest.first().is_some_and(u8::is_ascii_uppercase);
        } else {
            name.push(byte);
        }
    }
    // Without a module, it is a C function.
    String::from_utf8(name).ok().filter(|_| !is_in_module)
}

/// Rewrites `sr` as `sc`. GCC mangles `Type::value` in a template signature in an obsolete `sr`
/// form that cpp_demangle cannot parse. `sc` (a cast) takes the same operands, so later
/// substitutions stay valid. The false cast is nearly always in the hidden return type.
fn rewrite_gcc_sr(raw: &[u8]) -> Option<Vec<u8>> {
    let mut changed = raw.to_vec();
    let mut at = 0;
    while at < raw.len() {
        let count = |from: usize, test: fn(&u8) -> bool| {
            raw[from..].iter().take_while(|it| test(it)).count()
        };
        at += match raw[at..] {
            [b's', b'r', ..] => {
                changed[at + 1] = b'c';
                2
            }
            // Digits in substitutions and literals are not length prefixes.
            [b'S' | b'T', b'0'..=b'9', ..] => 1 + count(at + 1, u8::is_ascii_alphanumeric),
            [b'L', b'a'..=b'z', ..] => 2 + count(at + 2, u8::is_ascii_digit),
            // Skip an identifier, which may contain "sr".
            [b'1'..=b'9', ..] => {
                let digits = count(at, u8::is_ascii_digit);
                let length: u16 = str::from_utf8(&raw[at..at + digits]).ok()?.parse().ok()?;
                digits + usize::from(length)
            }
            _ => 1,
        };
    }
    (changed != raw).then_some(changed)
}

fn rust(raw: &str) -> Option<String> {
    let symbol = rustc_demangle::try_demangle(raw).ok()?;
    let short = format!("{symbol:#}");
    // Legacy Rust mangling differs from C++ only by the hash, which the short form omits.
    (raw.starts_with("_R") || short != symbol.to_string()).then_some(short)
}

fn cpp(raw: &[u8]) -> Option<String> {
    let mut text = Bounded(String::new());
    let options = DemangleOptions::new()
        .no_return_type()
        .recursion_limit(MAX_NESTING);
    let parsing = ParseOptions::default().recursion_limit(MAX_NESTING);
    let symbol = cpp_demangle::Symbol::new_with_options(raw, &parsing).ok()?;
    symbol.structured_demangle(&mut text, &options).ok()?;
    Some(text.0)
}

/// A length-limited output buffer. Substitutions let a short name expand exponentially.
struct Bounded(String);

impl std::fmt::Write for Bounded {
    fn write_str(&mut self, text: &str) -> std::fmt::Result {
        self.0.push_str(text);
        (self.0.len() <= MAX_BYTES)
            .then_some(())
            .ok_or(std::fmt::Error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_language_is_demangled() {
        for (raw, name) in [
            ("_ZN3geo5Shape4areaEi", "geo::Shape::area(int)"),
            (
                "_ZN4core3fmt5write17h0123456789abcdefE.llvm.1234",
                "core::fmt::write",
            ),
            ("_RNvCs1234_7mycrate3run", "mycrate::run"),
            ("_ZL4helpv.llvm.99", "help()"),
            ("memcpy@@GLIBC_2.14", "memcpy"),
            ("_Z!", "_Z!"),
            ("camlShapes__$3e$3e$3d_168", "Shapes.>>=_168"),
            ("camlStdlib__List__sort__by_2", "Stdlib.List.sort__by_2"),
            ("camlStdlib__List.map_333", "Stdlib.List.map_333"),
            ("camlParse", "camlParse"),
            ("caml_alloc", "caml_alloc"),
        ] {
            assert_eq!(&*demangle(raw.as_bytes()), name);
        }
    }

    #[test]
    fn gcc_sr_mangling_in_a_return_type_is_demangled() {
        let raw = "_ZSteqIcEN9__gnu_cxx11__enable_ifIXsrSt9__is_charIT_E7__valueEbE6__typeE\
            RKNSt7__cxx1112basic_stringIS3_St11char_traitsIS3_ESaIS3_EEESE_";
        let string =
            "std::__cxx11::basic_string<char, std::char_traits<char>, std::allocator<char> >";
        let name = format!("std::operator==<char>({string} const&, {string} const&)");
        assert_eq!(&*demangle(raw.as_bytes()), name);
    }
}
