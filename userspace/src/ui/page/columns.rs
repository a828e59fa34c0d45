//! The long tables of the page, as columns of LEB128 numbers: these pack far better than JSON.

use serde::Serialize;

/// All columns, end to end.
#[derive(Default)]
pub struct Columns(Vec<u8>);

/// Where a column starts, in bytes, and how many numbers it has.
#[derive(Serialize)]
pub struct Column(usize, usize);

impl Columns {
    pub fn add(&mut self, numbers: impl IntoIterator<Item = u64>) -> Column {
        let start = self.0.len();
        let mut count = 0;
        for number in numbers {
            prost::encoding::encode_varint(number, &mut self.0);
            count += 1;
        }
        Column(start, count)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }
}
