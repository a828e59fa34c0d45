//! Shortens symbol names to fit a column: a 150-character C++ name becomes `std::string::compare`.
//!
//! Template arguments and parameters are stripped, leaving the *bare* name. If bare names collide,
//! each gets back the least detail that disambiguates it, or else a `#N` suffix.

use itertools::Itertools;
use unicode_truncate::UnicodeTruncateStr;
use unicode_width::UnicodeWidthStr;

use super::brackets::{Keep, strip};
use super::{Kind, Symbol};
use crate::profile::Name;
use crate::profile::name::CANDIDATE_SEPARATOR;

/// The maximum width of a disambiguated name. Beyond it, `#N` is used however wide the column is.
const MAX_DISTINCT_WIDTH: usize = 80;

/// Above this many colliding names (typical of container methods), all get a `#N` suffix.
const MAX_COLLISIONS: usize = 32;

/// Below this width, a truncated name keeps only its start.
const MIN_WIDTH_FOR_TAIL: usize = 12;

/// The ways to disambiguate equal bare names, shortest first.
const DETAIL_LEVELS: [Keep; 3] = [
    Keep {
        parameters: true,
        template_arguments: false,
    },
    Keep {
        parameters: false,
        template_arguments: true,
    },
    Keep {
        parameters: true,
        template_arguments: true,
    },
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ShortName {
    /// The name without template arguments or parameters.
    bare: Name,
    /// The shortest unique form of a colliding name, unless it is too long.
    distinct: Option<Name>,
    /// Whether another function has the same bare name.
    has_collision: bool,
    /// The length in bytes of the longest suffix that `bare` shares with another bare name.
    shared_suffix: usize,
    /// The N of `#N`. It counts the functions whose bare names have the same last component.
    number: usize,
}

impl ShortName {
    pub fn is_shown_as(&self, text: &str) -> bool {
        let number = text.strip_prefix(&*self.bare);
        number.is_some_and(|it| it.is_empty() || it == format!(" #{}", self.number))
            || self.distinct.as_deref() == Some(text)
    }

    /// Returns the most informative form that fits in `width` terminal cells.
    pub fn fit(&self, width: usize) -> String {
        if !self.has_collision {
            let elided = elide_scope(&self.bare, width);
            // After elision, the remaining suffix (with its leading `::`) may match another name.
            let is_ambiguous = |tail: &str| tail.len() + 2 <= self.shared_suffix;
            if !elided.strip_prefix('…').is_some_and(is_ambiguous) {
                return elided;
            }
        } else if let Some(distinct) = &self.distinct
            && distinct.width() <= width
        {
            return distinct.to_string();
        }
        let number = format!(" #{}", self.number);
        elide_scope(&self.bare, width.saturating_sub(number.len())) + &number
    }
}

pub fn shorten<'a>(symbols: impl IntoIterator<Item = &'a mut Symbol>) {
    let with_bare_name = |symbol: &'a mut Symbol| match symbol.kind {
        Kind::User | Kind::Kernel => (bare_name(&symbol.name), symbol),
        Kind::Process => (Name::new(symbol.full_name()), symbol),
        _ => (symbol.name.clone(), symbol),
    };
    let mut all: Vec<_> = symbols.into_iter().map(with_bare_name).collect();
    // Sort by reversed name, so that names with a common suffix are adjacent.
    all.sort_by_cached_key(|(bare, _)| bare.bytes().rev().collect::<Vec<u8>>());
    let mut groups = all.chunk_by_mut(|a, b| a.0 == b.0).peekable();
    let mut previous = Name::default();
    let mut numbered = 0;
    while let Some(group) = groups.next() {
        let bare = group[0].0.clone();
        let next = groups.peek().map_or("", |next| &*next[0].0);
        let shared_suffix = common_suffix(&bare, &previous).max(common_suffix(&bare, next));
        if last_component(&bare) != last_component(&previous) {
            numbered = 0;
        }
        // The same function may occur in several files. The File column distinguishes those.
        let names = group.iter().map(|(_, it)| it.name.clone());
        let names: Vec<Name> = names.sorted_unstable().dedup().collect();
        let has_collision = names.len() > 1;
        let distinct = if has_collision {
            distinct_names(&names)
        } else {
            Vec::new()
        };
        for (_, symbol) in group {
            let index = names.partition_point(|name| *name < symbol.name);
            symbol.short = Some(ShortName {
                bare: bare.clone(),
                distinct: distinct.get(index).cloned().flatten(),
                has_collision,
                shared_suffix,
                number: numbered + index + 1,
            });
        }
        numbered += names.len();
        previous = bare;
    }
}

fn common_suffix(a: &str, b: &str) -> usize {
    let pairs = a.bytes().rev().zip(b.bytes().rev());
    pairs.take_while(|(a, b)| a == b).count()
}

fn last_component(name: &str) -> &str {
    name.rsplit(':').next().unwrap_or(name)
}

pub fn bare_name(name: &Name) -> Name {
    strip(name, Keep::default()).map_or_else(|| name.clone(), Name::new)
}

/// Returns the shortest unique form of each of `names`.
fn distinct_names(names: &[Name]) -> Vec<Option<Name>> {
    let mut distinct = vec![None; names.len()];
    if names.len() > MAX_COLLISIONS {
        return distinct;
    }
    let stripped = DETAIL_LEVELS.into_iter().map(Some);
    for keep in stripped.chain([None]) {
        let form = |name: &Name| {
            (keep.and_then(|keep| strip(name, keep))).unwrap_or_else(|| name.to_string())
        };
        let forms: Vec<String> = names.iter().map(form).collect();
        let uses = forms.iter().counts();
        for (form, chosen) in forms.iter().zip(&mut distinct) {
            if chosen.is_none() && uses[form] == 1 && form.width() <= MAX_DISTINCT_WIDTH {
                *chosen = Some(Name::new(form));
            }
        }
        if distinct.iter().all(Option::is_some) {
            break;
        }
    }
    distinct
}

/// Truncates `name` to `width` terminal cells, dropping the outermost scopes first.
pub fn elide_scope(name: &str, width: usize) -> String {
    if name.width() <= width {
        return name.into();
    }
    let width = width.saturating_sub(1);
    // Don't let `a::f or b::g` be truncated to `g`.
    let first = name.split(CANDIDATE_SEPARATOR).next().unwrap_or(name);
    let scopes = first.match_indices("::").map(|(at, _)| at + 2);
    // In Python's `run (lib/app.py:3)`, keep the function name and truncate the path.
    let is_path = !name.contains(' ');
    let dirs = name
        .match_indices('/')
        .filter(|_| is_path)
        .map(|(at, _)| at);
    let starts = scopes.chain(dirs);
    let fitting = starts.clone().filter(|&at| name[at..].width() <= width);
    if let Some(start) = fitting.min() {
        return format!("…{}", &name[start..]);
    }
    // Even the last component is too long. Keep both ends, as in `parse_header.cold`.
    let last = &name[starts.max().unwrap_or(0)..];
    let tail = if width >= MIN_WIDTH_FOR_TAIL {
        width / 3
    } else {
        0
    };
    let (head, _) = last.unicode_truncate(width - tail);
    let (tail, _) = last.unicode_truncate_start(tail);
    format!("{head}…{tail}")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const STRING: &str =
        "std::__cxx11::basic_string<char, std::char_traits<char>, std::allocator<char> >";

    fn labels(names: &[&str], width: usize) -> Vec<String> {
        let symbol = |name: &&str| Symbol::without_file(Kind::User, Name::new(name));
        let mut symbols: Vec<_> = names.iter().map(symbol).collect();
        shorten(&mut symbols);
        symbols.iter().map(|symbol| symbol.label(width)).collect()
    }

    #[test]
    fn arguments_and_parameters_are_stripped() {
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
            ("a::<impl b::C for d::E<T>>::f", "d::E::f"),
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
    fn colliding_names_are_disambiguated() {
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
        let alike = [
            "first_scope::Map::find",
            "other::Map::find",
            "third_scope::Set::find",
        ];
        assert_eq!(
            labels(&alike, 14),
            ["…Map::find #1", "…Map::find #2", "…Set::find"]
        );
        assert_eq!(labels(&["run (lib/app.py:3)"], 16), ["run (lib/a…py:3)"]);
        assert_eq!(labels(&["a_very_long_name.cold"], 16), ["a_very_lon….cold"]);
        assert_eq!(labels(&["计算每个订单的总价格"], 16), ["计算每个订…价格"]);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn short_names_fit_and_are_unique(
            names in prop::collection::hash_set("(a|é|数|::|<|>|\\(|\\)|operator| as |-|…){1,12}", 1..6),
            width in 8..30usize,
        ) {
            let names: Vec<&str> = names.iter().map(String::as_str).collect();
            prop_assert!(labels(&names, width).iter().all(|it| it.width() <= width));
            let wide: std::collections::HashSet<_> = labels(&names, 1000).into_iter().collect();
            prop_assert_eq!(wide.len(), names.len());
        }
    }
}
