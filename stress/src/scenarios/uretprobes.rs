//! Checks that return addresses replaced by a uretprobe are restored. Needs a stock x86-64 kernel.

use std::fs::File;
use std::path::Path;
use std::process::Command;

use sysprof_abi as abi;
use sysprof_abi::table::Rule;

use super::tables::add_rule;
use crate::session::{FAULTS, Session, Settings, Trace};
use crate::{Run, kernel};

const TRACEFS: &str = "/sys/kernel/tracing";
/// The faulting `ip`, and the return addresses of ten calls of `descend` and one of `run`.
const N_FRAMES: usize = 12;

/// Runs `probed.c`. Returns its output (function offset, fault address, return address), and its
/// page fault as sampled with frame pointers only, with a stack copy, and with unwind tables.
fn traces(program: &Path) -> ([u64; 3], [Trace; 3]) {
    let mut sessions = [(0, 0), (0, 4096), (abi::CONFIG_UNWIND, 0)].map(|(flags, stack_bytes)| {
        let settings = Settings::this_thread(&[FAULTS]).stack(stack_bytes);
        Session::started(&settings.flags(flags | abi::CONFIG_INHERIT | abi::CONFIG_ON_EXEC))
    });
    let file = File::open(program).unwrap();
    add_rule(&sessions[2].file, &file, Rule::FramePointer);
    let output = Command::new(program).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let words = output.stdout.as_chunks().0;
    let output = std::array::from_fn(|index| u64::from_ne_bytes(words[index]));
    let traces = sessions.each_mut().map(|session| {
        let mut found = None;
        session.drain(|trace| {
            if trace.sample.data_address == output[1] {
                found = Some(trace.clone());
            }
        });
        found.expect("the fault's trace")
    });
    (output, traces)
}

/// Checks that all three ways of sampling a stack give the same addresses with and without a probe.
pub fn restored(run: &Run) -> String {
    for name in ["probed", "probed32"] {
        let program = run.program(name);
        let ([offset, _, return_address], [unprobed, ..]) = traces(&program);
        assert_eq!(unprobed.addresses.len(), N_FRAMES);
        assert_eq!(unprobed.addresses[1], return_address);

        let probe = format!("r:{name} {}:{offset:#x}", program.display());
        let enable_file = format!("{TRACEFS}/events/uprobes/{name}/enable");
        kernel::write(&format!("{TRACEFS}/uprobe_events"), &probe);
        kernel::write(&enable_file, "1");
        let ([.., trampoline], probed) = traces(&program);
        kernel::write(&enable_file, "0");

        assert_ne!(trampoline, return_address, "the probe replaced nothing");
        for trace in &probed {
            assert_eq!(trace.addresses, unprobed.addresses, "{trace:x?}");
        }
        let [_, copied, unwound] = &probed;
        let halves = copied
            .payload
            .iter()
            .flat_map(|&it| [it as u32, (it >> 32) as u32]);
        let in_copy = halves.filter(|&it| u64::from(it) == return_address).count();
        // Nine of the ten calls of `descend` are recursive, and so have this return address.
        assert_eq!(in_copy, 9, "{copied:x?}");
        let is_32_bit = unwound.sample.flags & abi::SAMPLE_32_BIT != 0;
        assert!(is_32_bit || usize::from(unwound.unwind.n_unwound) >= N_FRAMES - 1);
    }
    "10 probed frames by frame pointers, stack copy and tables, in 64-bit and 32-bit code".into()
}
