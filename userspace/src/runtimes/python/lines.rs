//! Decodes a Python code object's `co_linetable`. Offsets are in bytes from its first instruction.
//!
//! A compiler-generated instruction has no line, and gets that of the preceding instruction.

/// Looks up a line in Python 3.10's format: pairs of a byte count and a line delta.
pub fn find_in_line_table(table: &[u8], first_line: u32, offset: u32) -> Option<u32> {
    const NO_LINE: i8 = -128;
    let mut line = i64::from(first_line);
    let mut end = 0;
    for &[bytes, delta] in table.as_chunks().0 {
        if delta as i8 != NO_LINE {
            line += i64::from(delta as i8);
        }
        end += u64::from(bytes);
        if u64::from(offset) < end {
            return line.try_into().ok();
        }
    }
    None
}

/// Looks up a line in the format of Python 3.11+. Only an entry's first byte has the top bit set:
///
/// ```text
/// | 1 | form: 4 bits | length in two-byte units - 1: 3 bits |  then the form's lines and columns
/// ```
pub fn find_in_location_table(table: &[u8], first_line: u32, offset: u32) -> Option<u32> {
    let mut line = i64::from(first_line);
    let mut end = 0;
    for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
        let (&header, rest) = entry.split_first()?;
        line += match header >> 3 & 15 {
            // Forms 10 to 12 encode a line delta of 0 to 2; 13 and 14 are followed by one.
            form @ 10..=12 => i64::from(form - 10),
            13 | 14 => signed_varint(rest)?,
            _ => 0,
        };
        end += 2 * (u64::from(header & 7) + 1);
        if u64::from(offset) < end {
            return line.try_into().ok();
        }
    }
    None
}

/// Decodes a signed varint: 6 bits per byte, lowest first. A byte with bit 6 set is followed by
/// another. The result's lowest bit is the sign.
fn signed_varint(bytes: &[u8]) -> Option<i64> {
    let last = bytes.iter().take(6).position(|byte| byte & 0x40 == 0)?;
    let digits = bytes[..=last].iter().rev();
    let number = digits.fold(0, |number, byte| number << 6 | i64::from(byte & 0x3f));
    let magnitude = number >> 1;
    Some(if number & 1 == 1 {
        -magnitude
    } else {
        magnitude
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_line_table_has_signed_deltas_and_an_end() {
        let table = [4, 1, 0, 127, 2, 3, 2, 0x80, 2, -100i8 as u8];
        let lines = [0, 2, 4, 6, 8, 10].map(|offset| find_in_line_table(&table, 10, offset));
        let known = [11, 11, 141, 141, 41].map(Some);
        assert_eq!(lines[..5], known);
        assert_eq!(lines[5], None);
    }

    #[test]
    fn a_location_table_has_entries_of_every_form() {
        let short = &[0x80, 0x00][..];
        let next_line_for_two_units = &[0xd9, 4, 9];
        let long_100_on = &[0xf0, 0x48, 0x03, 0, 1, 1];
        let none = &[0xf8];
        let no_columns_2_back = &[0xe8, 0x05];
        let table = [
            short,
            next_line_for_two_units,
            long_100_on,
            none,
            no_columns_2_back,
        ]
        .concat();
        let lines = [0, 2, 4, 6, 8, 10, 12].map(|offset| find_in_location_table(&table, 7, offset));
        assert_eq!(lines[..6], [7, 8, 8, 108, 108, 106].map(Some));
        assert_eq!(lines[6], None);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn any_bytes_can_be_decoded(table: Vec<u8>, first_line: u32, offset: u32) {
            let lines = [find_in_line_table, find_in_location_table].map(|find| find(&table, first_line, offset));
            // No entry covers more than 255 bytes.
            prop_assert!(offset as usize <= 255 * table.len() || lines == [None, None]);
        }
    }
}
