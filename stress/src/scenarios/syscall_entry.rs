//! Tests NMI samples in x86-64 syscall entry code, where `pt_regs` still holds the previous entry's
//! registers.

use std::io::Read;
use std::ops::Range;
use std::process::{Command, Stdio};

use sysprof_abi as abi;

use crate::session::{Session, Settings, cycles};
use crate::{Run, eventually, kernel};

/// A syscall entry path, and counts of the samples taken in it.
struct EntryPath {
    code: Vec<Range<u64>>,
    /// The code that runs before the registers are saved.
    prologue: Vec<Range<u64>>,
    /// Address of the user code that makes the syscall, and the return address into its caller.
    call: [u64; 2],
    in_prologue: usize,
    n_right_caller: usize,
    n_wrong_caller: usize,
}

impl EntryPath {
    /// `labels` has three kernel symbols per variant of the path: the first of the path, the last
    /// of its prologue, and the last of the path.
    fn new(labels: &[[&str; 3]], call: [u64; 2]) -> Self {
        let range = |first, last| kernel::symbol_range(first).start..kernel::symbol_range(last).end;
        Self {
            code: labels.iter().map(|it| range(it[0], it[2])).collect(),
            prologue: labels.iter().map(|it| range(it[0], it[1])).collect(),
            call,
            in_prologue: 0,
            n_right_caller: 0,
            n_wrong_caller: 0,
        }
    }

    fn count(&mut self, kernel: &[u64], user: &[u64]) {
        let is_in = |code: &[Range<u64>], address| code.iter().any(|it| it.contains(address));
        if kernel.iter().any(|address| is_in(&self.code, address)) {
            // A stale frame pointer can still lead to the live frame, so check `ip` as well.
            let [code, caller] = self.call;
            let is_right =
                matches!(*user, [ip, next, ..] if ip.wrapping_sub(code) < 256 && next == caller);
            self.in_prologue += usize::from(is_in(&self.prologue, &kernel[0]));
            self.n_right_caller += usize::from(is_right);
            self.n_wrong_caller += usize::from(!is_right && !user.is_empty());
        }
    }
}

const SYSCALL: [&str; 3] = [
    "entry_SYSCALL_64",
    "entry_SYSCALL_64_safe_stack",
    "entry_SYSRETQ_unsafe_stack",
];
/// The 32-bit entry paths. The vDSO chooses between them by CPU vendor.
const COMPAT: [[&str; 3]; 2] = [
    [
        "entry_SYSCALL_compat",
        "entry_SYSCALL_compat_safe_stack",
        "entry_SYSRETL_compat_unsafe_stack",
    ],
    [
        "entry_SYSENTER_compat",
        "entry_SYSENTER_compat",
        "entry_SYSENTER_compat_after_hwframe",
    ],
];
const INT80: [&str; 3] = ["asm_int80_emulation"; 3];

/// Checks that a sample in a syscall has the right caller or no user stack, never a stale one.
pub fn two_calls(run: &Run) -> String {
    let wanted = run.size(20, 500);
    let counts =
        [("two_calls", &[SYSCALL][..]), ("two_calls32", &COMPAT)].map(|(name, fast_path)| {
            let mut command = Command::new(run.program(name));
            let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
            let mut read_word = |()| {
                let mut bytes = [0; 8];
                let output = child.stdout.as_mut().unwrap();
                output.read_exact(&mut bytes).unwrap();
                u64::from_ne_bytes(bytes)
            };
            let mut entries = [fast_path, &[INT80]]
                .map(|labels| EntryPath::new(labels, [(); 2].map(&mut read_word)));
            let settings = Settings::threads(&[child.id()], &[cycles(500_000)]);
            let mut session = Session::started(&settings.flags(abi::CONFIG_KERNEL));
            eventually("samples in each entry's prologue", || {
                session.drain(|trace| {
                    let (kernel, user) = trace.addresses.split_at(trace.sample.n_kernel.into());
                    assert_eq!(user.is_empty(), trace.sample.end == abi::END_NO_USER_STACK);
                    assert!(!trace.addresses.is_empty());
                    entries.iter_mut().for_each(|it| it.count(kernel, user));
                });
                entries
                    .iter()
                    .all(|it| it.in_prologue.min(it.n_right_caller) >= wanted)
            });
            child.kill().and_then(|()| child.wait()).unwrap();
            entries.map(|it| [it.in_prologue, it.n_right_caller, it.n_wrong_caller])
        });
    let counts = counts.as_flattened();
    let summary = format!("[in the prologue, right, wrong]: {counts:?}");
    assert!(counts.iter().all(|it| it[2] == 0), "{summary}");
    summary
}
