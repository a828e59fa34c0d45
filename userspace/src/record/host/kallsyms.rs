//! Looks up kernel functions by name in `/proc/kallsyms`. The symbolizer does the reverse lookup.

use std::io::BufRead;
use std::ops::{ControlFlow, Range};

use rustc_hash::FxHashMap;

use crate::code::symbols::{open_kallsyms, scan_kallsyms};

/// Address ranges of the kernel's IRQ and softirq entry code.
pub struct IrqEntryCode(Vec<Range<u64>>);

impl IrqEntryCode {
    /// Returns `None` if the kernel hides its addresses.
    pub fn find() -> Option<Self> {
        Self::find_in(open_kallsyms()?)
    }

    fn find_in(kallsyms: impl BufRead) -> Option<Self> {
        let mut ranges = Vec::new();
        let mut entry_start = None;
        let mut has_irq_entry = false;
        let mut has_softirqs = false;
        scan_kallsyms(kallsyms, |name, range| {
            match name {
                b"__irqentry_text_start" => entry_start = Some(range.start),
                b"__irqentry_text_end" => {
                    ranges.extend(entry_start.map(|start| start..range.start));
                    has_irq_entry = true;
                }
                // From Linux 6.9, the softirq loop is in `handle_softirqs`, not `__do_softirq`.
                b"handle_softirqs" | b"__do_softirq" => {
                    ranges.push(range);
                    has_softirqs = true;
                }
                _ => {}
            }
            if has_irq_entry && has_softirqs {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        });
        has_softirqs.then_some(Self(ranges))
    }

    /// Returns whether a kernel callchain passes through the entry code.
    pub fn is_in_callchain(&self, chain: &[u64]) -> bool {
        let contains = |address| self.0.iter().any(|range| range.contains(address));
        chain.iter().any(contains)
    }
}

/// Address ranges of all kernel functions, by name. Static functions can share a name.
#[derive(Default)]
pub struct KernelFunctions(FxHashMap<Box<[u8]>, Vec<Range<u64>>>);

impl KernelFunctions {
    pub fn read() -> Self {
        open_kallsyms().map(Self::read_from).unwrap_or_default()
    }

    fn read_from(kallsyms: impl BufRead) -> Self {
        let mut functions = Self::default();
        scan_kallsyms(kallsyms, |name, range| {
            // Skip the padding symbols that precede every function.
            if !name.starts_with(b"__pfx_") && !name.starts_with(b"__cfi_") {
                functions.0.entry(name.into()).or_default().push(range);
            }
            ControlFlow::Continue(())
        });
        functions
    }

    /// Returns the address that the kernel prints as `NAME+0xOFFSET/0xSIZE`.
    pub fn address(&self, printed: &str) -> Option<u64> {
        let (name, numbers) = printed.split_once("+0x")?;
        let (offset, size) = numbers.split_once("/0x")?;
        let offset = u64::from_str_radix(offset, 16).ok()?;
        let size = u64::from_str_radix(size, 16).ok()?;
        let function = match &self.0.get(name.as_bytes())?[..] {
            [only] => only,
            // Match by size. That fails for kernel modules, whose symbols are not sorted.
            candidates => (candidates.iter()).find(|it| it.end.wrapping_sub(it.start) == size)?,
        };
        function.start.checked_add(offset)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KALLSYMS: &str = "0000000000000000 A fixed_percpu_data
        1000 T __irqentry_text_start
        1000 T asm_common_interrupt
        1100 T __irqentry_text_end
        2000 t wait
        2040 t handle_softirqs
        2200 t wait
        2280 T do_idle
        9000 t in_module\t[module]";

    #[test]
    fn only_irq_and_softirq_callchains_match() {
        let code = IrqEntryCode::find_in(KALLSYMS.as_bytes()).unwrap();
        assert!(code.is_in_callchain(&[0x9010, 0x1010, 0x2290]));
        assert!(code.is_in_callchain(&[0x21ff, 0x2290]));
        assert!(!code.is_in_callchain(&[0x2200, 0x2290]));
        assert!(IrqEntryCode::find_in(&b"0 t handle_softirqs\n0 t next\n"[..]).is_none());
    }

    #[test]
    fn functions_with_the_same_name_are_matched_by_size() {
        let functions = KernelFunctions::read_from(KALLSYMS.as_bytes());
        assert_eq!(functions.address("wait+0x8/0x40"), Some(0x2008));
        assert_eq!(functions.address("wait+0x8/0x80"), Some(0x2208));
        assert_eq!(functions.address("wait+0x8/0x10"), None);
        assert_eq!(functions.address("in_module+0x1/0x20"), Some(0x9001));
    }
}
