//! Strips template arguments and parameter lists from demangled C++ and Rust names.

use std::borrow::Cow;

use crate::profile::name::CANDIDATE_SEPARATOR;

/// The bracketed parts of a name to keep. Nested brackets are always stripped.
#[derive(Clone, Copy, Default)]
pub struct Keep {
    pub parameters: bool,
    pub template_arguments: bool,
}

/// Demangler spellings and their source-level equivalents.
const SPELLINGS: [(&str, &str); 9] = [
    ("std::__cxx11::", "std::"),
    ("std::__1::", "std::"),
    ("std::__ndk1::", "std::"),
    ("(anonymous namespace)::", ""),
    ("[abi:cxx11]", ""),
    (
        "std::basic_string<char, std::char_traits<char>, std::allocator<char> >",
        "std::string",
    ),
    (
        "std::basic_string_view<char, std::char_traits<char> >",
        "std::string_view",
    ),
    (
        "std::basic_ostream<char, std::char_traits<char> >",
        "std::ostream",
    ),
    (
        "std::basic_istream<char, std::char_traits<char> >",
        "std::istream",
    ),
];

/// Strips a C++ or Rust name. Returns `None` if it has no brackets or is from another language.
pub fn strip(name: &str, keep: Keep) -> Option<String> {
    let first_bracket = name.bytes().position(|byte| b"<([".contains(&byte))?;
    // An ambiguous symbol lists its candidates as `a or b`. Strip each one separately.
    if name.contains(CANDIDATE_SEPARATOR) {
        let short = |part: &str| strip(part, keep).unwrap_or_else(|| part.into());
        let mut parts: Vec<_> = name.split(CANDIDATE_SEPARATOR).map(short).collect();
        parts.dedup();
        return Some(parts.join(CANDIDATE_SEPARATOR));
    }
    // Fast path: this runs on every name, and most are plain `scope::function(parameters)`.
    let (plain, rest) = name.split_at(first_bracket);
    if !keep.parameters && is_plain_function(plain, rest) {
        return Some(plain.into());
    }
    let mut name = Cow::from(name);
    if ["std::", "(anon", "[abi"]
        .iter()
        .any(|it| name.contains(it))
    {
        for (demangled, source) in SPELLINGS {
            if name.contains(demangled) {
                name = name.replace(demangled, source).into();
            }
        }
    }
    let mut short = String::with_capacity(name.len());
    strip_into(&name, keep, 0, &mut short)?;
    (!short.is_empty()).then_some(short)
}

/// Returns whether `rest` is only a parameter list and `name` needs no rewriting.
fn is_plain_function(name: &str, rest: &str) -> bool {
    let ends_name = |end: usize| qualifiers_length(&rest[end + 1..]) == rest.len() - end - 1;
    rest.starts_with('(')
        && name.ends_with(|c: char| c.is_alphanumeric() || c == '_')
        && !name.ends_with("operator")
        && !name.starts_with("std::")
        && closing_bracket(rest).is_some_and(ends_name)
}

/// The recursion limit, which guards against crafted names. Rust nests `<A as B>` only a few levels
/// deep.
const MAX_NESTING: usize = 16;

fn strip_into(name: &str, keep: Keep, nesting: usize, short: &mut String) -> Option<()> {
    if nesting > MAX_NESTING {
        return None;
    }
    let mut rest = name;
    while let Some(at) = rest.bytes().position(|byte| byte == b'<' || byte == b'(') {
        short.push_str(&rest[..at]);
        rest = &rest[at..];
        if let Some(length) = operator_length(short, rest) {
            short.push_str(&rest[..length]);
            rest = &rest[length..];
            continue;
        }
        let Some(end) = closing_bracket(rest) else {
            // A name that was truncated at the length limit may end inside brackets.
            return name.ends_with('…').then(|| short.push('…'));
        };
        let (group, after) = rest.split_at(end + 1);
        let inside = &group[1..end];
        rest = after;
        let before = short.trim_end_matches(' ');
        let follows_name = short.ends_with(|c: char| c.is_alphanumeric() || "_>]".contains(c))
            || ends_in_operator(before);
        if group.starts_with('(') {
            // Not a parameter list: Go's `main.(*Server).Run` or Python's `run (app.py)`.
            if !follows_name || after.starts_with('.') {
                short.push_str(group);
                continue;
            }
            // Keep only the last parameter list: in `f(int)::{lambda#1}`, `f` is merely a scope.
            let qualifiers = qualifiers_length(after);
            let is_last = !after[qualifiers..].starts_with([':', '#']);
            if keep.parameters && is_last {
                push_group(group, nesting, short)?;
            } else {
                rest = &after[qualifiers..];
            }
        } else if follows_name {
            short.truncate(before.len());
            if keep.template_arguments {
                push_group(group, nesting, short)?;
            }
        } else if after.starts_with("::") && (short.is_empty() || inside.starts_with("impl ")) {
            // Rust's `<Type as Trait>::f`, `<Type>::f` and `module::<impl Trait for Type>::f`.
            if keep.template_arguments {
                push_group(group, nesting, short)?;
            } else {
                let implementor = implementor(inside);
                // Prefer the type's path to the path of the module that contains the `impl`.
                if implementor.contains("::") {
                    let is_path = |c: char| c.is_alphanumeric() || "_:".contains(c);
                    short.truncate(short.trim_end_matches(is_path).len());
                }
                strip_into(implementor, keep, nesting + 1, short)?;
            }
        } else if short.ends_with("::") && name.matches("::").count() > 1 {
            // This is Rust's `path::f::<T>`. Java's `Class::<init>` has only one `::`.
            short.truncate(short.len() - 2);
            if keep.template_arguments {
                push_group(group, nesting, short)?;
            }
        } else {
            // No C++ or Rust name has such brackets.
            return None;
        }
    }
    // Rewrite gcc's `f() [clone .cold]` to the C form, `f.cold`.
    match rest.split_once(" [clone ") {
        Some((before, clones)) => {
            short.push_str(before);
            short.push_str(&clones.replace(" [clone ", "").replace(']', ""));
        }
        None => short.push_str(rest),
    }
    Some(())
}

/// Appends a bracketed group, stripping any brackets nested in it.
fn push_group(group: &str, nesting: usize, short: &mut String) -> Option<()> {
    let end = group.len() - 1;
    let mut inside = String::new();
    strip_into(&group[1..end], Keep::default(), nesting + 1, &mut inside)?;
    // The default allocator never disambiguates a container.
    let inside = inside.replace(", std::allocator", "");
    short.extend([&group[..1], inside.trim_end(), &group[end..]]);
    Some(())
}

/// Returns the index of the bracket that closes the one at the start of `text`.
fn closing_bracket(text: &str) -> Option<usize> {
    let bytes = text.as_bytes();
    // Comparisons in template arguments are parenthesised, so ignore `<` and `>` in parentheses.
    let (mut parentheses, mut angles) = (0usize, 0usize);
    for (at, &byte) in bytes.iter().enumerate() {
        match byte {
            b'(' => parentheses += 1,
            b')' => parentheses = parentheses.checked_sub(1)?,
            b'<' if parentheses == 0 => angles += 1,
            b'>' if parentheses == 0 && bytes[at - 1] != b'-' => angles = angles.checked_sub(1)?,
            _ => continue,
        }
        if parentheses == 0 && angles == 0 {
            return Some(at);
        }
    }
    None
}

/// If `rest` starts with the symbol of an operator such as `operator<<`, returns its length.
fn operator_length(before: &str, rest: &str) -> Option<usize> {
    let scope = before.strip_suffix("operator")?;
    if scope.ends_with(|c: char| c.is_alphanumeric() || c == '_') {
        return None;
    }
    let operators = ["()", "<=>", "<<=", "<<", "<=", "<"];
    let operator = operators.into_iter().find(|it| rest.starts_with(it))?;
    Some(operator.len())
}

fn ends_in_operator(name: &str) -> bool {
    let word = name.trim_end_matches(|c: char| c.is_ascii_punctuation() && c != ':' && c != '_');
    word.len() < name.len() && word.ends_with("operator")
}

fn qualifiers_length(after: &str) -> usize {
    let qualifiers = [" const", " volatile", " &&", " &", " noexcept"];
    let mut rest = after;
    while let Some(shorter) = qualifiers.iter().find_map(|it| rest.strip_prefix(it)) {
        rest = shorter;
    }
    after.len() - rest.len()
}

/// Extracts `Type` from Rust's `Type as Trait`, `impl Trait for Type` or `impl Type`.
fn implementor(inside: &str) -> &str {
    let outside_brackets = |word: &str| {
        let mut offsets = inside.match_indices(word).map(|(at, _)| at);
        offsets.find(|&at| inside[..at].matches('<').count() <= inside[..at].matches('>').count())
    };
    match inside.strip_prefix("impl ") {
        Some(rest) => outside_brackets(" for ").map_or(rest, |at| &inside[at + 5..]),
        None => outside_brackets(" as ").map_or(inside, |at| &inside[..at]),
    }
}
