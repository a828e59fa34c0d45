// SPDX-License-Identifier: GPL-2.0

//! Compile-time check of Rust struct layouts against `layout.h`. `glue.c` checks the C side.

#![allow(dead_code, reason = "Rust 1.85 sees no use in a `const _`")]

const LAYOUT: &[u8] = include_bytes!("layout.h");

/// Finds the line of `layout.h` that starts with `prefix`, and returns the offset after the prefix.
const fn find(prefix: &[u8]) -> usize {
    let mut at = 0;
    while at < LAYOUT.len() {
        let mut matched = 0;
        while matched < prefix.len() && LAYOUT[at + matched] == prefix[matched] {
            matched += 1;
        }
        if matched == prefix.len() && LAYOUT[at + matched] == b',' {
            return at + matched;
        }
        while LAYOUT[at] != b'\n' {
            at += 1;
        }
        at += 1;
    }
    panic!("layout.h is missing this line");
}

/// Returns whether exactly these numbers follow `prefix` in `layout.h`.
pub(super) const fn has_line(prefix: &str, numbers: &[usize]) -> bool {
    let mut at = find(prefix.as_bytes());
    let mut index = 0;
    while index < numbers.len() {
        at += ", ".len();
        let mut value = 0;
        while LAYOUT[at].is_ascii_digit() {
            value = value * 10 + (LAYOUT[at] - b'0') as usize;
            at += 1;
        }
        if value != numbers[index] {
            return false;
        }
        index += 1;
    }
    LAYOUT[at] == b')'
}

pub(super) const fn field_size<T, F>(_: fn(&T) -> &F) -> usize {
    size_of::<F>()
}

/// `assert_layout!(Type = name: all fields)` checks `Type` against `struct sysprof_NAME`.
macro_rules! assert_layout {
    ($type:ident = $name:ident: $($field:ident)*) => {
        const _: () = {
            use $crate::sys::layout::{field_size, has_line};
            // This pattern fails to compile if a field is missing from the list.
            let _ = |$type { $($field: _),* }: $type| ();
            assert!(has_line(concat!("STRUCT(", stringify!($name)), &[size_of::<$type>()]));
            $(assert!(has_line(
                concat!("FIELD(", stringify!($name), ", ", stringify!($field)),
                &[core::mem::offset_of!($type, $field), field_size(|it: &$type| &it.$field)],
            ));)*
        };
    };
}

pub(super) use assert_layout;
