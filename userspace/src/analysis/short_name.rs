//! Names that fit a column: `std::string::compare` for a C++ name of 150 characters.
//!
//! Template arguments and parameters are left out. Where that would give two functions one name,
//! each gets back as little of them as tells it apart, or else a number.

use rustc_hash::FxHashMap;

use super::{Kind, Symbol};
use crate::profile::Name;

/// A name that needs more than this to stand apart gets a number instead, however much room there is.
const LONGEST_DISTINCT: usize = 80;

/// With less room, a name that is cut keeps its start alone.
const LEAST_FOR_TAIL: usize = 12;

/// What is kept of the brackets in a name. Brackets inside those are always left out.
#[derive(Clone, Copy, Default)]
struct Keep {
    parameters: bool,
    arguments: bool,
}

/// The ways to tell functions of one bare name apart, shortest first.
const DISTINCTIONS: [Keep; 3] = [
    Keep {
        parameters: true,
        arguments: false,
    },
    Keep {
        parameters: false,
        arguments: true,
    },
    Keep {
        parameters: true,
        arguments: true,
    },
];

/// Spellings that only a compiler uses, and what the source has in their place.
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

/// How a symbol is shown where its name is not given in full.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ShortName {
    /// With no template arguments or parameters.
    bare: Name,
    /// With enough of them to differ from every other function's, if that is not too long.
    distinct: Option<Name>,
    /// Its place among the functions of this bare name, from 1; 0 if it is the only one.
    number: usize,
}

impl ShortName {
    pub fn is_shown_as(&self, text: &str) -> bool {
        let number = text.strip_prefix(&*self.bare);
        number.is_some_and(|it| it.is_empty() || it == format!(" #{}", self.number))
            || self.distinct.as_deref() == Some(text)
    }

    /// The most telling form of at most `room` characters.
    pub fn fit(&self, room: usize) -> String {
        if self.number == 0 {
            return cut_scope(&self.bare, room);
        }
        if let Some(distinct) = &self.distinct
            && distinct.chars().count() <= room
        {
            return distinct.to_string();
        }
        let number = format!(" #{}", self.number);
        cut_scope(&self.bare, room.saturating_sub(number.len())) + &number
    }
}

/// Gives each symbol its short name.
pub fn shorten<'a>(symbols: impl IntoIterator<Item = &'a mut Symbol>) {
    let mut by_bare_name: FxHashMap<Name, Vec<&mut Symbol>> = FxHashMap::default();
    for symbol in symbols {
        let bare = match symbol.kind {
            Kind::User | Kind::Kernel => bare_name(&symbol.name),
            Kind::Process => Name::new(symbol.title()),
            _ => symbol.name.clone(),
        };
        by_bare_name.entry(bare).or_default().push(symbol);
    }
    for (bare, symbols) in by_bare_name {
        // One function may be in several files, which the column of files tells apart.
        let mut names: Vec<Name> = symbols.iter().map(|it| it.name.clone()).collect();
        names.sort();
        names.dedup();
        let has_namesakes = names.len() > 1;
        let distinct = if has_namesakes {
            distinct_names(&names)
        } else {
            vec![None]
        };
        for symbol in symbols {
            let place = names.partition_point(|name| *name < symbol.name);
            symbol.short = Some(ShortName {
                bare: bare.clone(),
                distinct: distinct[place].clone(),
                number: if has_namesakes { place + 1 } else { 0 },
            });
        }
    }
}

/// A function's name with no template arguments or parameters.
pub fn bare_name(name: &Name) -> Name {
    strip(name, Keep::default()).map_or_else(|| name.clone(), Name::new)
}

/// For each of `names`, the shortest form that none of the others has.
fn distinct_names(names: &[Name]) -> Vec<Option<Name>> {
    let mut distinct = vec![None; names.len()];
    let stripped = DISTINCTIONS.into_iter().map(Some);
    for keep in stripped.chain([None]) {
        let form = |name: &Name| {
            (keep.and_then(|keep| strip(name, keep))).unwrap_or_else(|| name.to_string())
        };
        let forms: Vec<String> = names.iter().map(form).collect();
        let mut uses: FxHashMap<&str, usize> = FxHashMap::default();
        for form in &forms {
            *uses.entry(form).or_default() += 1;
        }
        for (form, chosen) in forms.iter().zip(&mut distinct) {
            if chosen.is_none() && uses[form.as_str()] == 1 && form.len() <= LONGEST_DISTINCT {
                *chosen = Some(Name::new(form));
            }
        }
        if distinct.iter().all(Option::is_some) {
            break;
        }
    }
    distinct
}

/// `name` in at most `room` characters. Its outer scopes go first, since its end says the most.
pub fn cut_scope(name: &str, room: usize) -> String {
    let length = |text: &str| text.chars().count();
    if length(name) <= room {
        return name.into();
    }
    let room = room.saturating_sub(1);
    let scopes = name.match_indices("::").map(|(at, _)| at + 2);
    let folders = name.match_indices('/').map(|(at, _)| at);
    let starts = scopes.chain(folders);
    let fitting = starts.clone().filter(|&at| length(&name[at..]) <= room);
    if let Some(start) = fitting.min() {
        return format!("…{}", &name[start..]);
    }
    // Even the last part is too long. Both of its ends may matter, as in `parse_header.cold`.
    let last = &name[starts.max().unwrap_or(0)..];
    let tail = if room >= LEAST_FOR_TAIL { room / 3 } else { 0 };
    let head: String = last.chars().take(room - tail).collect();
    let tail: String = last.chars().skip(length(last) - tail).collect();
    format!("{head}…{tail}")
}

/// A C++ or Rust name without its brackets; `None` for a name that has none, or is of another language.
fn strip(name: &str, keep: Keep) -> Option<String> {
    if !name.contains(['<', '(', '[']) {
        return None;
    }
    let mut name = name.to_string();
    for (theirs, ours) in SPELLINGS {
        if name.contains(theirs) {
            name = name.replace(theirs, ours);
        }
    }
    let mut short = String::new();
    strip_into(&name, keep, 0, &mut short)?;
    (!short.is_empty()).then_some(short)
}

/// Rust nests `<A as B>` a few deep. A forged name must not exhaust the stack.
const MAX_NESTING: usize = 16;

fn strip_into(name: &str, keep: Keep, nesting: usize, short: &mut String) -> Option<()> {
    if nesting > MAX_NESTING {
        return None;
    }
    let mut rest = name;
    while let Some(at) = rest.find(['<', '(']) {
        short.push_str(&rest[..at]);
        rest = &rest[at..];
        if let Some(length) = operator_length(short, rest) {
            short.push_str(&rest[..length]);
            rest = &rest[length..];
            continue;
        }
        let Some(end) = closing(rest) else {
            // A name that was cut at the limit on its size ends inside its brackets.
            return name.ends_with('…').then(|| short.push('…'));
        };
        let (group, after) = rest.split_at(end + 1);
        let inside = &group[1..end];
        rest = after;
        let before = short.trim_end_matches(' ');
        let follows_name = short.ends_with(|c: char| c.is_alphanumeric() || "_>]".contains(c))
            || ends_in_operator(before);
        if group.starts_with('(') {
            // Go has `main.(*Server).Run`, and Python `run (app.py)`.
            if !follows_name || after.starts_with('.') {
                short.push_str(group);
                continue;
            }
            // Those of a function that only encloses a lambda say little.
            let qualifiers = qualifiers_length(after);
            let is_last = !after[qualifiers..].starts_with([':', '#']);
            if keep.parameters && is_last {
                push_group(group, nesting, short)?;
            } else {
                rest = &after[qualifiers..];
            }
        } else if follows_name {
            short.truncate(before.len());
            if keep.arguments {
                push_group(group, nesting, short)?;
            }
        } else if after.starts_with("::") && (short.is_empty() || inside.starts_with("impl ")) {
            // Rust's `<Type as Trait>::f`, `<Type>::f` and `module::<impl Trait for Type>::f`.
            if keep.arguments {
                push_group(group, nesting, short)?;
            } else {
                strip_into(implementor(inside), keep, nesting + 1, short)?;
            }
        } else if short.ends_with("::") && name.matches("::").count() > 1 {
            // Rust's `f::<T>`. Java's `Class::<init>` has only the one `::`.
            short.truncate(short.len() - 2);
            if keep.arguments {
                push_group(group, nesting, short)?;
            }
        } else {
            // No C++ or Rust name has such brackets.
            return None;
        }
    }
    // gcc's `f() [clone .cold]` reads as it does in C: `f.cold`.
    match rest.split_once(" [clone ") {
        Some((before, clones)) => {
            short.push_str(before);
            short.push_str(&clones.replace(" [clone ", "").replace(']', ""));
        }
        None => short.push_str(rest),
    }
    Some(())
}

/// Adds a pair of brackets with what they hold, but without the brackets inside that.
fn push_group(group: &str, nesting: usize, short: &mut String) -> Option<()> {
    let end = group.len() - 1;
    let mut inside = String::new();
    strip_into(&group[1..end], Keep::default(), nesting + 1, &mut inside)?;
    // A container's default allocator tells it from no other.
    let inside = inside.replace(", std::allocator", "");
    short.extend([&group[..1], inside.trim_end(), &group[end..]]);
    Some(())
}

/// Where the bracket that `text` starts with is closed.
fn closing(text: &str) -> Option<usize> {
    let bytes = text.as_bytes();
    // Comparisons in template arguments are in parentheses, so angles count only outside those.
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

/// If the bracket that `rest` starts with is a part of an operator's name, the length of that part.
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

/// The length of the ` const &` and the like that follow a member function's parameters.
fn qualifiers_length(after: &str) -> usize {
    let qualifiers = [" const", " volatile", " &&", " &", " noexcept"];
    let mut rest = after;
    while let Some(shorter) = qualifiers.iter().find_map(|it| rest.strip_prefix(it)) {
        rest = shorter;
    }
    after.len() - rest.len()
}

/// The type in Rust's `Type as Trait`, `impl Trait for Type` or `impl Type`.
fn implementor(inside: &str) -> &str {
    let outside_brackets = |word: &str| {
        let mut places = inside.match_indices(word).map(|(at, _)| at);
        places.find(|&at| inside[..at].matches('<').count() <= inside[..at].matches('>').count())
    };
    match inside.strip_prefix("impl ") {
        Some(only_type) => outside_brackets(" for ").map_or(only_type, |at| &inside[at + 5..]),
        None => outside_brackets(" as ").map_or(inside, |at| &inside[..at]),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const STRING: &str =
        "std::__cxx11::basic_string<char, std::char_traits<char>, std::allocator<char> >";

    fn labels(names: &[&str], room: usize) -> Vec<String> {
        let symbol = |name: &&str| Symbol::without_file(Kind::User, Name::new(name));
        let mut symbols: Vec<_> = names.iter().map(symbol).collect();
        shorten(&mut symbols);
        symbols.iter().map(|symbol| symbol.label(room)).collect()
    }

    #[test]
    fn arguments_and_parameters_are_left_out() {
        let compare = format!("{STRING}::compare({STRING} const&) const");
        for (full, short) in [
            (&*compare, "std::string::compare"),
            ("(anonymous namespace)::run(int)", "run"),
            ("f<(3>2), void (*)(int)>(int) [clone .cold]", "f.cold"),
            ("A<int>::operator()(int) const &", "A::operator()"),
            ("A::operator<(A const&)", "A::operator<"),
            ("std::operator<< <int>(int)", "std::operator<<"),
            ("std::operator==<char>(int)", "std::operator=="),
            ("A<int>::operator->() const", "A::operator->"),
            ("operator new[](unsigned long)", "operator new[]"),
            (
                "f(int)::{lambda(int)#1}::operator()(int) const",
                "f::{lambda#1}::operator()",
            ),
            ("g(int)@plt", "g@plt"),
            (
                "<alloc::vec::Vec<T, A> as core::ops::drop::Drop>::drop",
                "alloc::vec::Vec::drop",
            ),
            ("core::ptr::drop::<fn() -> a::B<u8>>", "core::ptr::drop"),
            ("a::<impl b::C for d::E<T>>::f", "a::d::E::f"),
        ] {
            assert_eq!(labels(&[full], 80), [short]);
        }
    }

    #[test]
    fn names_of_other_languages_are_kept() {
        for name in [
            "main.(*Server).Run",
            "run (app.py:12)",
            "<module> (app.py)",
            "Lapp/Main;::<init>",
            "<script>alert(1)</script>",
            "a < b",
        ] {
            assert_eq!(labels(&[name], 80), [name]);
        }
    }

    #[test]
    fn functions_of_one_bare_name_stay_apart() {
        let names = [
            "geo::area(int)",
            "geo::area(double)",
            "std::vector<int, std::allocator<int> >::size() const",
            "std::vector<long, std::allocator<long> >::size() const",
        ];
        let wide = [
            "geo::area(int)",
            "geo::area(double)",
            "std::vector<int>::size",
            "std::vector<long>::size",
        ];
        assert_eq!(labels(&names, 40), wide);
        let narrow = ["geo::area(int)", "geo::area #1", "…size #1", "…size #2"];
        assert_eq!(labels(&names, 14), narrow);
    }

    #[test]
    fn a_narrow_column_keeps_the_method() {
        assert_eq!(labels(&["a::long_scope::Map::find"], 12), ["…Map::find"]);
        assert_eq!(labels(&["a_very_long_name.cold"], 16), ["a_very_lon….cold"]);
    }

    proptest! {
        #[test]
        fn any_names_fit_and_stay_apart(
            names in prop::collection::hash_set("(a|é|::|<|>|\\(|\\)|operator| as |-|…){1,12}", 1..6),
            room in 8..30usize,
        ) {
            let names: Vec<&str> = names.iter().map(String::as_str).collect();
            prop_assert!(labels(&names, room).iter().all(|it| it.chars().count() <= room));
            let wide: std::collections::HashSet<_> = labels(&names, 1000).into_iter().collect();
            prop_assert_eq!(wide.len(), names.len());
        }
    }
}
