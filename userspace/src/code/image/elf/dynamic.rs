//! Synthesises sections from the dynamic segment, for ELF files without section headers.

use object::Endian;
use object::elf::{self, DT_GNU_HASH, DT_HASH, DT_NULL, DT_STRSZ, DT_STRTAB, DT_SYMENT, DT_SYMTAB};

use super::{Elf, Section};
use crate::code::address::ElfAddress;
use crate::profile::Segment;

/// Read limit for the dynamic segment. A real one has a few dozen entries.
const MAX_DYNAMIC_BYTES: u64 = 64 << 10;
/// Read limit for a hash chain. A real one has a few symbols.
const MAX_CHAIN_BYTES: u64 = 64 << 10;

/// Returns `.dynstr`, `.dynsym`, and a `.text` for each executable segment.
pub fn sections(file: &Elf, dynamic: Segment) -> Option<Vec<Section>> {
    let bytes = (file.contents).read(dynamic.offset, dynamic.size.min(MAX_DYNAMIC_BYTES))?;
    let words: Vec<u64> = if file.is_64_bit {
        let words = bytes.as_chunks().0.iter();
        words.map(|&word| file.endian.read_u64(word)).collect()
    } else {
        read_u32s(file, &bytes).collect()
    };
    let entries = words.as_chunks().0.iter();
    let entries = entries.map(|&[tag, value]| (elf::DynamicTag(tag as i64), value));
    let entries = entries.take_while(|&(tag, _)| tag != DT_NULL);
    let value = |wanted| Some(entries.clone().find(|&(tag, _)| tag == wanted)?.1);
    let section = |name: &str, address: u64, size: u64| {
        Some(Section {
            name: name.into(),
            address,
            size,
            entry_size: 0,
            is_code: name == ".text",
            kind: elf::SHT_PROGBITS,
            offset: ElfAddress(address).to_offset(&file.segments)?.0,
            // A symbol table links to its string table, and `.dynstr` is section 0 here.
            link: 0,
            is_compressed: false,
        })
    };
    // Only a hash table records the number of symbols.
    let count = match value(DT_HASH) {
        Some(table) => read_u32s(file, &file.read_at(table, 8)?).nth(1)?,
        None => count_by_gnu_hash(file, value(DT_GNU_HASH)?)?,
    };
    let symbol_bytes = count.checked_mul(value(DT_SYMENT)?)?;
    let mut sections = vec![
        section(".dynstr", value(DT_STRTAB)?, value(DT_STRSZ)?)?,
        section(".dynsym", value(DT_SYMTAB)?, symbol_bytes)?,
    ];
    let code = file.code.iter();
    sections.extend(code.filter_map(|it| section(".text", it.start, it.end - it.start)));
    Some(sections)
}

/// Decodes 32-bit words, and widens them for address arithmetic.
fn read_u32s(file: &Elf, bytes: &[u8]) -> impl Iterator<Item = u64> {
    let words = bytes.as_chunks().0.iter();
    words.map(|&word| file.endian.read_u32(word).into())
}

/// Counts the symbols in `DT_GNU_HASH`. It holds a header, a Bloom filter, each bucket's first
/// symbol, and one word per symbol from `first_symbol` on, whose low bit marks the end of a bucket.
fn count_by_gnu_hash(file: &Elf, table: u64) -> Option<u64> {
    let header: Vec<u64> = read_u32s(file, &file.read_at(table, 12)?).collect();
    let &[bucket_count, first_symbol, filter_words] = &header[..] else {
        return None;
    };
    let buckets = table.checked_add(16 + filter_words * u64::from(file.word_size()))?;
    let last_chain_start = read_u32s(file, &file.read_at(buckets, 4 * bucket_count)?).max()?;
    let chain =
        buckets.checked_add(4 * (bucket_count + last_chain_start.checked_sub(first_symbol)?))?;
    let chain = file.read_at(chain, MAX_CHAIN_BYTES)?;
    let length = read_u32s(file, &chain).position(|word| word & 1 == 1)?;
    Some(last_chain_start + length as u64 + 1)
}
