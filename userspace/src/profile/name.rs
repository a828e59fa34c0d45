//! Strings from profiled programs (symbols, comms, paths), sanitised for printing.

use std::fmt::{self, Write};
use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// Longer names are truncated and end in `…`.
pub const MAX_BYTES: usize = 4096;

/// A valid UTF-8 string of bounded length, without control characters.
///
/// The constructor escapes controls and invalid bytes as `\xNN` or `\u{NNNN}`, so no view can
/// forget to. Escaping is idempotent.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct Name(Arc<str>);

impl Name {
    pub fn new(raw: impl AsRef<[u8]>) -> Self {
        let raw = raw.as_ref();
        if raw.len() <= MAX_BYTES
            && raw.iter().all(|byte| (b' '..=b'~').contains(byte))
            && let Ok(plain) = str::from_utf8(raw)
        {
            return Self(plain.into());
        }
        let mut text = String::new();
        for chunk in raw[..raw.len().min(MAX_BYTES + 4)].utf8_chunks() {
            for c in chunk.valid().chars() {
                let _ = match c {
                    _ if c.is_ascii_control() => write!(text, "\\x{:02x}", u32::from(c)),
                    _ if needs_escape(c) => write!(text, "{}", c.escape_unicode()),
                    _ => text.write_char(c),
                };
            }
            for byte in chunk.invalid() {
                let _ = write!(text, "\\x{byte:02x}");
            }
        }
        if text.len() > MAX_BYTES {
            truncate(&mut text, MAX_BYTES - '…'.len_utf8());
            text.push('…');
        }
        Self(text.into())
    }
}

/// Shortens `text` to at most `max_bytes`, without splitting a character.
pub fn truncate(text: &mut String, max_bytes: usize) {
    while text.len() > max_bytes {
        text.pop();
    }
}

/// Matches controls, line separators, bidi overrides and the two characters that XML forbids.
fn needs_escape(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
}

impl Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl From<String> for Name {
    fn from(text: String) -> Self {
        Self::new(text)
    }
}

impl From<Name> for String {
    fn from(name: Name) -> Self {
        name.0.to_string()
    }
}

/// Separator between candidate symbols, for code that may belong to any of several functions.
pub const CANDIDATE_SEPARATOR: &str = " or ";

/// Joins the first few distinct names as `a or b`.
pub fn join_candidates(
    names: impl IntoIterator<Item = impl std::borrow::Borrow<Name>>,
) -> Option<Name> {
    const MAX_NAMES: usize = 3;
    let mut distinct: Vec<Name> = Vec::new();
    for name in names {
        let name = name.borrow();
        if distinct.contains(name) {
            continue;
        }
        if distinct.len() == MAX_NAMES {
            distinct.push(Name::new(".."));
            break;
        }
        distinct.push(name.clone());
    }
    if distinct.len() <= 1 {
        return distinct.pop();
    }
    let parts: Vec<&str> = distinct.iter().map(|name| &**name).collect();
    Some(Name::new(parts.join(CANDIDATE_SEPARATOR)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn only_controls_and_invalid_bytes_are_escaped() {
        let name = Name::new(b"a\x1b[31m\n\xff caf\xc3\xa9 \xc2\x9b <b>;");
        assert_eq!(&*name, r"a\x1b[31m\x0a\xff café \u{9b} <b>;");
    }

    #[test]
    fn a_huge_name_is_truncated() {
        let name = Name::new("é".repeat(1 << 20));
        assert!(name.len() <= MAX_BYTES && name.ends_with("é…"));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn escaping_twice_changes_nothing(raw in prop::collection::vec(any::<u8>(), 0..3000)) {
            let name = Name::new(raw);
            prop_assert!(!name.chars().any(char::is_control));
            prop_assert_eq!(Name::new(&*name), name);
        }
    }
}
