//! Unwind rules for the perf trampolines that Python 3.12+ can generate, one per Python function.
//!
//! Before a trampoline first runs, Python adds `START SIZE py::QUALNAME:PATH` to its perf map.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

use super::symbols::TRAMPOLINE_PREFIX;
use super::symbols::jit::perf_map;
use super::unwind::{CalleeSavedSlots, CompactRule, Rule};
use crate::arch::Machine;

const READ_BYTES: usize = 64 << 10;
/// The rest of a longer perf map is ignored.
const MAX_MAP_BYTES: u64 = 256 << 20;
const ENDBR_BYTES: u64 = 4;

/// One process's trampolines, from the part of its perf map read so far.
#[derive(Default)]
pub struct Trampolines {
    /// Keyed by start address.
    sizes: BTreeMap<u64, u64>,
    read_bytes: u64,
    /// There is no perf map, or it lists no trampolines because another runtime wrote it.
    has_no_trampolines: bool,
}

impl Trampolines {
    /// Returns the unwind rule if `address` is in a trampoline. `map` opens the perf map.
    pub fn rule_at<F: AsRef<File>>(
        &mut self,
        address: u64,
        map: impl FnOnce() -> Option<F>,
    ) -> Option<Rule> {
        if !self.has_no_trampolines && self.find(address).is_none() {
            match map() {
                Some(map) => self.read_new_lines(map.as_ref()),
                None => self.has_no_trampolines = true,
            }
        }
        let (offset, size) = self.find(address)?;
        match Machine::NATIVE {
            Machine::Arm64 => arm64_rule(offset, size),
            _ if cfg!(target_arch = "x86_64") => x86_64_rule(offset, size),
            _ => None,
        }
    }

    /// Returns the offset of `address` in its trampoline, and the trampoline's size.
    fn find(&self, address: u64) -> Option<(u64, u64)> {
        let (&start, &size) = self.sizes.range(..=address).next_back()?;
        (address - start < size).then_some((address - start, size))
    }

    fn read_new_lines(&mut self, map: &File) {
        let mut buffer = vec![0; READ_BYTES];
        while !self.has_no_trampolines && self.read_bytes < MAX_MAP_BYTES {
            let size = map.read_at(&mut buffer, self.read_bytes).unwrap_or(0);
            let Some(last) = buffer[..size].iter().rposition(|&byte| byte == b'\n') else {
                return;
            };
            self.read_bytes += last as u64 + 1;
            let lines = buffer[..last].split(|&byte| byte == b'\n');
            for (start, size, name) in lines.filter_map(perf_map::parse) {
                if name.starts_with(TRAMPOLINE_PREFIX.as_bytes()) {
                    self.sizes.insert(start, size);
                }
            }
            self.has_no_trampolines = self.sizes.is_empty();
        }
    }
}

/// Returns the rule at `offset` in an x86-64 trampoline. Its two forms differ in size:
///
/// ```text
/// sub $8,%rsp; call *%rcx; add $8,%rsp; ret            4 + 2 + 4 + 1 bytes
/// push %rbp; mov %rsp,%rbp; call *%rcx; pop %rbp; ret  1 + 3 + 2 + 1 + 1 bytes
/// ```
fn x86_64_rule(offset: u64, size: u64) -> Option<Rule> {
    // With CET, either form starts with an `endbr64`.
    let (prologue_offset, pushes_bp) = match size {
        11 => (0, false),
        15 => (ENDBR_BYTES, false),
        8 => (0, true),
        12 => (ENDBR_BYTES, true),
        _ => return None,
    };
    let has_frame = prologue_offset < offset && offset < size - 1;
    let cfa_offset = if has_frame { 16 } else { 8 };
    let bp_slot = if has_frame && pushes_bp { 2 } else { 0 };
    Some(Rule::offset(
        sysprof_abi::table::Base::Sp,
        cfa_offset,
        bp_slot,
        CalleeSavedSlots::NONE,
    ))
}

/// Returns the rule at `offset` in an arm64 trampoline, which has five instructions, or seven with
/// pointer authentication:
///
/// ```text
/// stp x29, x30, [sp, #-16]!; mov x29, sp; blr x3; ldp x29, x30, [sp], #16; ret
/// ```
fn arm64_rule(offset: u64, size: u64) -> Option<Rule> {
    let prologue_offset = match size {
        20 => 0,
        28 => 4,
        _ => return None,
    };
    Some(Rule::Compact(
        if (prologue_offset + 4..prologue_offset + 16).contains(&offset) {
            CompactRule::with_frame_record(false, 16, 8)
        } else {
            CompactRule::leaf(0)
        },
    ))
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::sync::Arc;

    use super::*;

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn the_map_is_followed_as_it_grows() {
        let map = Arc::new(tempfile::tempfile().unwrap());
        let mut trampolines = Trampolines::default();
        let mut rule_at = |address| trampolines.rule_at(address, || Some(map.clone()));
        write!(&*map, "100 b py::f:a.py\n200 b other\n110 b py::g").unwrap();
        let in_f = [0x100, 0x104, 0x105, 0x106, 0x10a].map(&mut rule_at);
        assert_eq!(in_f, [8, 16, 16, 16, 8].map(Rule::frameless).map(Some));
        assert_eq!([0x10b, 0x204, 0x114].map(&mut rule_at), [None; 3]);
        writeln!(&*map, ":a.py").unwrap();
        assert_eq!(rule_at(0x114), Some(Rule::frameless(16)));
    }
}
