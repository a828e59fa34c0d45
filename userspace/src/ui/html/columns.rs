//! Stores the HTML report's large tables as LEB128 columns, which compress far better than JSON.

use std::hash::Hash;

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;
use serde::Serialize;

/// Assigns consecutive ids from 0, in order of first appearance.
pub type Interner<T> = IndexSet<T, FxBuildHasher>;

/// Returns the id of `item`, adding it if it is new.
pub fn intern<T: Eq + Hash>(interner: &mut Interner<T>, item: T) -> u64 {
    interner.insert_full(item).0 as u64
}

#[derive(Default)]
pub struct Columns(Vec<u8>);

/// A column's byte offset and number of values.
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
