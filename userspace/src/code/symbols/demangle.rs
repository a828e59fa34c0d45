//! Turns a linker's name into the one in the source.

use cpp_demangle::DemangleOptions;

use crate::profile::Name;

/// Longer names are left alone; so are those that would grow longer than this.
const MAX_BYTES: usize = 16 << 10;

pub fn demangle(raw: &[u8]) -> Name {
    // `memcpy@@GLIBC_2.14` is `memcpy`.
    let version = raw
        .iter()
        .position(|&byte| byte == b'@')
        .filter(|&at| at > 0);
    let raw = &raw[..version.unwrap_or(raw.len())];
    // Link-time optimisation makes local names unique so.
    let number = raw.windows(6).position(|part| part == b".llvm.");
    let raw = &raw[..number.unwrap_or(raw.len())];
    let readable = || rust(str::from_utf8(raw).ok()?).or_else(|| cpp(raw));
    let is_mangled = raw.len() <= MAX_BYTES && (raw.starts_with(b"_Z") || raw.starts_with(b"_R"));
    match is_mangled.then(readable).flatten() {
        Some(name) => Name::new(name),
        None => Name::new(raw),
    }
}

fn rust(raw: &str) -> Option<String> {
    let symbol = rustc_demangle::try_demangle(raw).ok()?;
    let short = format!("{symbol:#}");
    // The older scheme looks like C++, but for the hash that the short form leaves out.
    (raw.starts_with("_R") || short != symbol.to_string()).then_some(short)
}

fn cpp(raw: &[u8]) -> Option<String> {
    let mut text = Bounded(String::new());
    let options = DemangleOptions::new().no_return_type();
    cpp_demangle::Symbol::new(raw)
        .ok()?
        .structured_demangle(&mut text, &options)
        .ok()?;
    Some(text.0)
}

/// Back references let a short name unfold exponentially.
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
    fn each_language_reads_as_in_its_source() {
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
        ] {
            assert_eq!(&*demangle(raw.as_bytes()), name);
        }
    }
}
