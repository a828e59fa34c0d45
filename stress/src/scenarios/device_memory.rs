//! Checks that samples never read a stack in device memory. Needs `scripts/vm --pmu`.

use sysprof_abi::{self as abi, END_OF_CHAIN, END_UNREADABLE};

use super::stacks::chain;
use super::tables::{RETURN_ADDRESS_AT_SP, add_rule, own_program};
use crate::session::{FAULTS, Session, Settings};
use crate::sys::memory::{PAGE, PAGE_WORDS, Region};
use crate::{Run, kernel};

const TEST_DEVICE: &str = "/dev/sysprof-test";
/// The test device's `mmap` offsets for a PFN mapping and for an uncached page.
const OFFSETS: [u64; 2] = [0, PAGE as u64];
const SECRET: u64 = 0x5ec2_e700;

pub fn never_read(_: &Run) -> String {
    let mut sessions = [(0, 0), (0, 8192), (abi::CONFIG_UNWIND, 8192)].map(|(flags, bytes)| {
        Session::started(&Settings::this_thread(&[FAULTS]).flags(flags).stack(bytes))
    });
    add_rule(&sessions[2].file, &own_program(), RETURN_ADDRESS_AT_SP);
    let device = kernel::open_read_write(TEST_DEVICE).expect("scripts/vm --pmu");

    // Map two pages: the first is RAM, and the second is RAM in the first pass and device memory
    // later. One forged stack lies in the second page, and one starts just below it.
    for offset in [None].into_iter().chain(OFFSETS.map(Some)) {
        let mut region = Region::populated(2);
        if let Some(offset) = offset {
            region.share_last_page(&device, offset);
        }
        let (ram, last) = region.words().split_at(PAGE_WORDS);
        let inside = chain(&last[..8], 2, SECRET, 0);
        let below = chain(&ram[PAGE_WORDS - 4..], 2, 1, inside.bp);
        for (registers, n_in_ram) in [(inside, 0), (below, 2)] {
            let [walked, copied, unwound] = sessions
                .each_mut()
                .map(|session| session.fault_with(registers).remove(0));
            let is_ram = offset.is_none();
            let expected = match is_ram {
                true => (1 + n_in_ram + 4, END_OF_CHAIN),
                false => (1 + n_in_ram, END_UNREADABLE),
            };
            for trace in [&walked, &copied] {
                assert_eq!((trace.addresses.len(), trace.sample.end), expected);
            }
            assert_eq!(copied.payload.contains(&SECRET), is_ram);
            if !is_ram {
                assert_eq!(copied.payload.len(), 2 * n_in_ram);
                assert!(!unwound.payload.contains(&SECRET));
            }
            // The unwind rule reads the return address at `sp`, so it works only if that is in RAM.
            let has_stepped = unwound.unwind.end != abi::UNWIND_BROKEN;
            assert_eq!(has_stepped, is_ram || n_in_ram != 0, "{unwound:x?}");
        }
    }
    "a PFN mapping and an uncached page, by frame pointers, stack copy and unwind tables".into()
}
