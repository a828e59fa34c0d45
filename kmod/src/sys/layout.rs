// SPDX-License-Identifier: GPL-2.0

//! Compile-time check of Rust struct layouts against `layout.h`. `glue.c` checks the C side.

#![allow(dead_code, reason = "Rust 1.85 sees no use in a `const _`")]

const LAYOUT: &[u8] = include_bytes!("layout.h");

/// Finds the line of `layout.h` that starts with `prefix`, and returns the offset after the prefix.
const fn find_line(prefix: &[u8]) -> usize {
    let mut offset = 0;
    while offset < LAYOUT.len() {
        let mut matched = 0;
        while matched < prefix.len() && LAYOUT[offset + matched] == prefix[matched] {
            matched += 1;
        }
        if matched == prefix.len() && LAYOUT[offset + matched] == b',' {
            return offset + matched;
        }
        while LAYOUT[offset] != b'\n' {
            offset += 1;
        }
        offset += 1;
    }
    panic!("layout.h is missing this line");
}

/// Returns whether exactly these numbers follow `prefix` in `layout.h`.
pub(super) const fn has_line(prefix: &str, numbers: &[usize]) -> bool {
    let mut offset = find_line(prefix.as_bytes());
    let mut index = 0;
    while index < numbers.len() {
        offset += ", ".len();
        let mut value = 0;
        while LAYOUT[offset].is_ascii_digit() {
            value = value * 10 + (LAYOUT[offset] - b'0') as usize;
            offset += 1;
        }
        if value != numbers[index] {
            return false;
        }
        index += 1;
    }
    LAYOUT[offset] == b')'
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
