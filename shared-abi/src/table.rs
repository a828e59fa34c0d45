// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Unwind tables: compact rules derived from CFI, their upload format, and the unwind step.
//!
//! User space uploads a file's table to the kernel module in pieces called table pages, each with
//! the rules for 64 kB of file offsets. A table page is not a memory page, and its size varies: it
//! is a sorted list of [`Row`]s, each valid from its `start` to the next row's. Only 64-bit code
//! has tables.
//!
//! On x86-64 a call pushes its return address:
//!
//! ```text
//!  CFA ->  | the caller's frame |    CFA = sp, bp or bx, plus a constant
//!          | return address     |    slot 1
//!          | saved bp, bx       |    slots 2 and up, if the function saves them
//!   sp ->  | locals             |
//! ```
//!
//! On arm64 a call puts it in the link register (LR), which the callee may save anywhere in its
//! frame; see [`Rule::Link`]. The names with `Link` or `LINK` are the arm64 rules. Registers keep
//! their x86 names: on arm64, `bp` means `x29` and `bx` means LR.
//!
//! The kernel module unwinds in IRQ or NMI context, with untrusted rows and stacks, so nothing here
//! may panic.

use core::mem::{offset_of, size_of};

/// Range of file offsets that one table page covers. This is not the size of the table page.
pub const TABLE_PAGE_BYTES: u64 = 1 << 16;
/// Tables cover only file offsets below this.
pub const MAX_TABLE_OFFSET: u64 = 1 << 32;
/// Maximum number of files with tables per open device.
pub const MAX_TABLE_FILES: u32 = 4096;
/// Value of [`SysprofTablePage::fd`] that selects the 64-bit vDSO.
pub const TABLE_VDSO: i32 = -1;

/// Row kind for [`Rule::Stop`].
pub const RULE_STOP: u8 = 0;
/// Row kind for [`Rule::Offset`] from [`Base::Sp`].
pub const RULE_SP: u8 = 1;
/// Row kind for [`Rule::Offset`] from [`Base::Bp`].
pub const RULE_BP: u8 = 2;
/// Row kind for [`Rule::Offset`] from [`Base::Bx`].
pub const RULE_BX: u8 = 3;
/// Row kind for [`Rule::Outermost`].
pub const RULE_OUTERMOST: u8 = 4;
/// Row kind for [`Rule::Plt`].
pub const RULE_PLT: u8 = 5;
/// Row kind for [`Rule::Signal`].
pub const RULE_SIGNAL: u8 = 6;
/// Row kind for [`Rule::FramePointer`].
pub const RULE_FRAME_POINTER: u8 = 7;
/// Row kind for [`Rule::Restart`].
pub const RULE_RESTART: u8 = 8;
/// Row kind for arm64's [`Rule::Link`] with an `sp`-based CFA.
pub const RULE_LINK_SP: u8 = 9;
/// Row kind for arm64's [`Rule::Link`] with a `bp`-based CFA.
pub const RULE_LINK_BP: u8 = 10;
/// Row kind for arm64's [`Rule::LinkSignal`].
pub const RULE_LINK_SIGNAL: u8 = 11;
/// Row kind for arm64's [`Rule::LinkGoroutine`].
pub const RULE_LINK_GOROUTINE: u8 = 12;

/// Mask in an arm64 row's `link` field, which locates the saved LR: its offset in words.
pub const LINK_WORDS: u16 = 0x3fff;
/// Flag in `link`: the offset is upwards from the base register, not downwards from the CFA.
pub const LINK_FROM_BASE: u16 = 0x4000;
/// Flag in `link`: the caller's `bp` is saved in the word below the saved LR.
pub const LINK_SAVES_BP: u16 = 0x8000;

/// The argument of [`IOCTL_ADD_TABLE`](super::IOCTL_ADD_TABLE).
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct SysprofTablePage {
    /// The file, open for reading, or [`TABLE_VDSO`].
    pub fd: i32,
    /// Number of rows at `rows`; at least one.
    pub n_rows: u32,
    /// Address of the row array.
    pub rows: u64,
    /// File offset at which the table page starts: a multiple of [`TABLE_PAGE_BYTES`].
    pub offset: u64,
    /// The file's `st_ctime`, taken before its CFI was read.
    pub ctime_seconds: i64,
    /// The nanoseconds of `st_ctime`.
    pub ctime_nanoseconds: u32,
    /// Zero.
    pub flags: u32,
    /// On return, the table's number, which is needed to drop it. Numbers are never reused.
    pub table: u64,
}

/// The argument of [`IOCTL_DROP_TABLES`](super::IOCTL_DROP_TABLES).
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct SysprofTableList {
    /// Address of an array of 64-bit table numbers.
    pub tables: u64,
    /// Length of the array, at most [`MAX_TABLE_FILES`].
    pub n_tables: u32,
    /// Zero.
    pub flags: u32,
}

const _: () = {
    assert!(size_of::<SysprofTablePage>() == 48);
    assert!(offset_of!(SysprofTablePage, table) == 40);
    assert!(size_of::<SysprofTableList>() == 16);
};

/// The base register of a frame's CFA.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Base {
    /// `rsp`.
    Sp,
    /// `rbp`.
    Bp,
    /// `rbx`, which the dynamic linker's resolver uses.
    Bx,
}

/// An unwind rule: how to recover the caller's frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rule {
    /// The kernel module stops here, and user space continues from this frame's `sp`, `bp` and
    /// `bx`.
    Stop,
    /// The rule needs a register that [`Frame`] does not track. The kernel module stops here, and
    /// user space unwinds again from the sampled frame, where all registers are known.
    Restart,
    /// The CFA is `base + offset`.
    Offset {
        /// The CFA's base register.
        base: Base,
        /// In bytes, below 16 MB.
        offset: u32,
        /// Words below the CFA at which `bp` is saved, or 0 if it is not saved.
        bp_slot: u8,
        /// Words below the CFA at which `bx` is saved, or 0 if it is not saved.
        bx_slot: u8,
    },
    /// The entry function of a process or thread, which has no caller.
    Outermost,
    /// A lazy PLT of 16-byte stubs. The CFA is `sp + 8`, or `sp + 16` after the stub's push.
    Plt {
        /// Offset in each stub of the instruction after the push: 11 for most linkers. From this
        /// offset on, the pushed word is on the stack.
        pushed_from: u8,
    },
    /// The signal return trampoline, with a `ucontext_t` at `sp`. Callers are looked up at the
    /// return address minus one, so the row must start one byte before the code.
    Signal,
    /// `bp` points at the caller's `bp` and the return address, on this stack or on another.
    FramePointer,
    /// arm64's [`Rule::Offset`], named after the link register: the CFA is `sp` or `bp`, plus
    /// `offset`.
    Link {
        /// The CFA is based on `bp`, not `sp`.
        is_from_bp: bool,
        /// In bytes, below 16 MB.
        offset: u32,
        /// Bytes below the CFA at which the return address is saved, or 0 if it is still in LR. The
        /// slot must be within 128 kB of either end of the frame.
        saved_at: u32,
        /// The caller's `bp` is saved in the word below the return address.
        saves_bp: bool,
    },
    /// arm64's [`Rule::Signal`]: a `siginfo_t` and a `ucontext_t` are at `sp`.
    LinkSignal,
    /// arm64: Go's `asmcgocall` while it calls C code on another stack. The word at `sp` is the
    /// goroutine, whose second word is its stack top. The word at `sp + 8` is this frame's depth
    /// below that top, or the frame's address if the goroutine is null.
    LinkGoroutine {
        /// Frame size in bytes, below 16 MB. The frame starts with the return address, and the
        /// caller's `bp` points at its last word.
        size: u32,
    },
}

/// The registers that table unwinding tracks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Frame {
    /// The instruction pointer or return address.
    pub ip: u64,
    /// The stack pointer.
    pub sp: u64,
    /// `rbp`, or `x29`.
    pub bp: u64,
    /// `rbx`, or on arm64 the link register (LR). LR is 0 in a frame that has made a call.
    pub bx: u64,
}

/// The result of an unwind step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Step {
    /// The caller's frame, whose `ip` is a return address.
    Caller(Frame),
    /// A frame that a signal interrupted, whose `ip` is the next instruction to run.
    Interrupted(Frame),
    /// There is no caller.
    Outermost,
    /// The rule is [`Rule::Stop`].
    Stop,
    /// The rule is [`Rule::Restart`].
    Restart,
    /// A word was unreadable, or the step would not move up the stack.
    Broken,
}

/// A packed rule, and the offset in its table page from which it applies.
///
/// ```text
/// 63      40 39     24 23      16 15       8 7      0
/// | offset  |  start  | bx_slot  | bp_slot  |  kind  |  x86-64
/// | offset  |  start  |        link         |  kind  |  arm64
/// ```
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Row(pub u64);

const OFFSET_LIMIT: u32 = 1 << 24;
const PLT_STUB_BYTES: u64 = 16;

impl Row {
    /// Packs a rule. A rule whose operands do not fit becomes [`Rule::Stop`].
    pub fn new(start: u16, rule: Rule) -> Self {
        let pack = |kind: u8, offset: u32, bp_slot: u8, bx_slot: u8| {
            let slots = (u64::from(bx_slot) << 16) | (u64::from(bp_slot) << 8);
            Self((u64::from(offset) << 40) | (u64::from(start) << 24) | slots | u64::from(kind))
        };
        match rule {
            Rule::Offset {
                base,
                offset,
                bp_slot,
                bx_slot,
            } if offset < OFFSET_LIMIT => {
                let kind = match base {
                    Base::Sp => RULE_SP,
                    Base::Bp => RULE_BP,
                    Base::Bx => RULE_BX,
                };
                pack(kind, offset, bp_slot, bx_slot)
            }
            Rule::Plt { pushed_from } if u64::from(pushed_from) < PLT_STUB_BYTES => {
                pack(RULE_PLT, pushed_from.into(), 0, 0)
            }
            Rule::Link {
                is_from_bp,
                offset,
                saved_at,
                saves_bp,
            } => match encode_link_field(offset, saved_at, saves_bp).map(u16::to_le_bytes) {
                Some([low, high]) if is_from_bp => pack(RULE_LINK_BP, offset, low, high),
                Some([low, high]) => pack(RULE_LINK_SP, offset, low, high),
                None => pack(RULE_STOP, 0, 0, 0),
            },
            Rule::LinkSignal => pack(RULE_LINK_SIGNAL, 0, 0, 0),
            Rule::LinkGoroutine { size } if size < OFFSET_LIMIT => {
                pack(RULE_LINK_GOROUTINE, size, 0, 0)
            }
            Rule::Stop | Rule::Offset { .. } | Rule::Plt { .. } | Rule::LinkGoroutine { .. } => {
                pack(RULE_STOP, 0, 0, 0)
            }
            Rule::Restart => pack(RULE_RESTART, 0, 0, 0),
            Rule::Outermost => pack(RULE_OUTERMOST, 0, 0, 0),
            Rule::Signal => pack(RULE_SIGNAL, 0, 0, 0),
            Rule::FramePointer => pack(RULE_FRAME_POINTER, 0, 0, 0),
        }
    }

    /// Returns the offset in the table page from which the row applies.
    #[inline(always)]
    pub fn start(self) -> u16 {
        (self.0 >> 24) as u16
    }

    #[inline(always)]
    fn kind(self) -> u8 {
        self.0 as u8
    }

    #[inline(always)]
    fn offset(self) -> u64 {
        self.0 >> 40
    }

    #[inline(always)]
    fn bp_slot(self) -> u8 {
        (self.0 >> 8) as u8
    }

    #[inline(always)]
    fn bx_slot(self) -> u8 {
        (self.0 >> 16) as u8
    }

    #[inline(always)]
    fn link_field(self) -> u16 {
        (self.0 >> 8) as u16
    }

    /// Returns the distance in bytes from the saved LR up to the CFA.
    #[inline(always)]
    fn saved_lr_distance(self) -> u64 {
        let bytes = u64::from(self.link_field() & LINK_WORDS) << 3;
        if self.link_field() & LINK_FROM_BASE != 0 {
            self.offset().saturating_sub(bytes)
        } else {
            bytes
        }
    }

    /// Unpacks the rule. An unknown kind gives [`Rule::Stop`].
    pub fn rule(self) -> Rule {
        let from = |base| Rule::Offset {
            base,
            offset: self.offset() as u32,
            bp_slot: self.bp_slot(),
            bx_slot: self.bx_slot(),
        };
        match self.kind() {
            RULE_SP => from(Base::Sp),
            RULE_BP => from(Base::Bp),
            RULE_BX => from(Base::Bx),
            RULE_OUTERMOST => Rule::Outermost,
            RULE_PLT => Rule::Plt {
                pushed_from: self.offset() as u8,
            },
            RULE_SIGNAL => Rule::Signal,
            RULE_FRAME_POINTER => Rule::FramePointer,
            RULE_RESTART => Rule::Restart,
            RULE_LINK_SP | RULE_LINK_BP => Rule::Link {
                is_from_bp: self.kind() == RULE_LINK_BP,
                offset: self.offset() as u32,
                saved_at: self.saved_lr_distance() as u32,
                saves_bp: self.link_field() & LINK_SAVES_BP != 0,
            },
            RULE_LINK_SIGNAL => Rule::LinkSignal,
            RULE_LINK_GOROUTINE => Rule::LinkGoroutine {
                size: self.offset() as u32,
            },
            _ => Rule::Stop,
        }
    }

    /// Unwinds `frame` by one step. `read` returns the stack word at an address.
    #[inline(always)]
    pub fn step(self, frame: &Frame, read: impl FnMut(u64) -> Option<u64>) -> Step {
        self.step_with_word(8, frame, read)
    }

    /// [`Self::step`] with `word_size`-byte stack slots in a [`Rule::Offset`], for 32-bit x86.
    #[doc(hidden)]
    #[inline(always)]
    pub fn step_with_word(
        self,
        word_size: u64,
        frame: &Frame,
        read: impl FnMut(u64) -> Option<u64>,
    ) -> Step {
        let caller = match self.kind() {
            RULE_SP => self.step_x86(frame.sp, word_size, frame, read),
            RULE_BP => self.step_x86(frame.bp, word_size, frame, read),
            RULE_BX => self.step_x86(frame.bx, word_size, frame, read),
            RULE_PLT => {
                let has_pushed = frame.ip % PLT_STUB_BYTES >= self.offset();
                let size = if has_pushed { 16 } else { 8 };
                caller_at_cfa(frame.sp.wrapping_add(size), 8, frame, read)
            }
            RULE_FRAME_POINTER => follow_frame_pointer(frame, read),
            RULE_LINK_SP => self.step_arm64(frame.sp, frame, read),
            RULE_LINK_BP => self.step_arm64(frame.bp, frame, read),
            RULE_LINK_GOROUTINE => return_to_goroutine(self.offset(), frame, read),
            RULE_SIGNAL => return interrupted_frame(frame.sp, &X86_64_SIGNAL_FRAME, read),
            RULE_LINK_SIGNAL => return interrupted_frame(frame.sp, &ARM64_SIGNAL_FRAME, read),
            RULE_OUTERMOST => return Step::Outermost,
            RULE_RESTART => return Step::Restart,
            _ => return Step::Stop,
        };
        caller.map_or(Step::Broken, Step::Caller)
    }

    #[inline(always)]
    fn step_x86(
        self,
        base: u64,
        word_size: u64,
        frame: &Frame,
        mut read: impl FnMut(u64) -> Option<u64>,
    ) -> Option<Frame> {
        let cfa = base.wrapping_add(self.offset());
        let mut caller = caller_at_cfa(cfa, word_size, frame, &mut read)?;
        let mut restore = |slot: u8, current: u64| {
            let address = cfa.wrapping_sub(u64::from(slot).wrapping_mul(word_size));
            // In an epilogue, CFI may still list a popped slot; the register is already restored.
            if slot == 0 || address < frame.sp {
                return Some(current);
            }
            read(address)
        };
        caller.bp = restore(self.bp_slot(), frame.bp)?;
        caller.bx = restore(self.bx_slot(), frame.bx)?;
        Some(caller)
    }

    #[inline(always)]
    fn step_arm64(
        self,
        base: u64,
        frame: &Frame,
        mut read: impl FnMut(u64) -> Option<u64>,
    ) -> Option<Frame> {
        let cfa = base.checked_add(self.offset())?;
        let mut caller = Frame {
            // On arm64, `bx` holds LR: the return address, unless the function has saved it.
            ip: frame.bx,
            sp: cfa,
            bp: frame.bp,
            bx: 0,
        };
        let saved_at = self.saved_lr_distance();
        if saved_at == 0 {
            // The CFA may equal `sp` in a leaf function. The caller's frame is not empty, because
            // it has saved LR, so the walk still advances.
            return (caller.ip != 0 && cfa >= frame.sp).then_some(caller);
        }
        let slot = cfa.wrapping_sub(saved_at);
        caller.ip = read(slot)?;
        if self.link_field() & LINK_SAVES_BP != 0 {
            caller.bp = read(slot.wrapping_sub(8))?;
        }
        (cfa > frame.sp).then_some(caller)
    }
}

/// Encodes the `link` field of a [`Rule::Link`], if its operands fit.
fn encode_link_field(offset: u32, saved_at: u32, saves_bp: bool) -> Option<u16> {
    let words = |bytes: u32| {
        let words = u16::try_from(bytes / 8).ok()?;
        (bytes % 8 == 0 && words <= LINK_WORDS).then_some(words)
    };
    let from_base = || Some(words(offset.checked_sub(saved_at)?)? | LINK_FROM_BASE);
    let encoded = words(saved_at).or_else(from_base)?;
    let fits = offset < OFFSET_LIMIT && (saved_at != 0 || !saves_bp);
    fits.then_some(encoded | if saves_bp { LINK_SAVES_BP } else { 0 })
}

/// Returns the caller's frame for this CFA, without restoring callee-saved registers.
#[inline(always)]
fn caller_at_cfa(
    cfa: u64,
    word_size: u64,
    frame: &Frame,
    mut read: impl FnMut(u64) -> Option<u64>,
) -> Option<Frame> {
    if cfa <= frame.sp {
        return None;
    }
    Some(Frame {
        ip: read(cfa.wrapping_sub(word_size))?,
        sp: cfa,
        ..*frame
    })
}

/// Follows `bp`. The caller may be below `sp`, because this rule is for code that switches stacks.
#[inline(always)]
fn follow_frame_pointer(frame: &Frame, mut read: impl FnMut(u64) -> Option<u64>) -> Option<Frame> {
    let caller = Frame {
        bp: read(frame.bp)?,
        ip: read(frame.bp.wrapping_add(8))?,
        sp: frame.bp.wrapping_add(16),
        bx: frame.bx,
    };
    (caller.sp != frame.sp).then_some(caller)
}

/// Emulates `asmcgocall`'s switch back to the goroutine stack, then pops its `size`-byte frame.
#[inline(always)]
fn return_to_goroutine(
    size: u64,
    frame: &Frame,
    mut read: impl FnMut(u64) -> Option<u64>,
) -> Option<Frame> {
    let (goroutine, depth) = (read(frame.sp)?, read(frame.sp.wrapping_add(8))?);
    let sp = match goroutine {
        0 => depth,
        _ => read(goroutine.wrapping_add(8))?.checked_sub(depth)?,
    };
    let cfa = sp.checked_add(size)?;
    let caller = Frame {
        ip: read(sp)?,
        sp: cfa,
        // Go keeps `bp` a word below `sp`. Compute it instead of reading the saved `bp`, which has
        // been overwritten if the goroutine is null.
        bp: cfa.wrapping_sub(8),
        bx: 0,
    };
    (caller.sp != frame.sp).then_some(caller)
}

/// Offsets from `sp` of the interrupted registers in an x86-64 signal frame. `uc_mcontext` starts
/// after five words, and holds r8 to r15, di, si, bp, bx, dx, ax, cx, sp, ip.
#[doc(hidden)]
pub const X86_64_SIGNAL_FRAME: Frame = Frame {
    bp: 120,
    bx: 128,
    sp: 160,
    ip: 168,
};

/// The offsets for arm64. `uc_mcontext` starts after 128 bytes of `siginfo_t` and 176 of
/// `ucontext_t`, and holds the fault address, x0 to x30, sp, pc.
#[doc(hidden)]
pub const ARM64_SIGNAL_FRAME: Frame = Frame {
    bp: 544,
    bx: 552,
    sp: 560,
    ip: 568,
};

#[inline(always)]
fn interrupted_frame(sp: u64, offsets: &Frame, mut read: impl FnMut(u64) -> Option<u64>) -> Step {
    let mut register = |offset: u64| read(sp.wrapping_add(offset));
    let mut frame = || {
        Some(Frame {
            bp: register(offsets.bp)?,
            bx: register(offsets.bx)?,
            sp: register(offsets.sp)?,
            ip: register(offsets.ip)?,
        })
    };
    frame().map_or(Step::Broken, Step::Interrupted)
}

const BUCKET_BYTES: usize = 256;
const N_BUCKETS: usize = TABLE_PAGE_BYTES as usize / BUCKET_BYTES;

/// Bits that [`Row::new`] never sets, indexed by the low nibble of the row's kind.
static UNUSED_BITS: [u64; 16] = {
    const KIND_AND_START: u64 = (0xffff << 24) | 0xf;
    let mut unused = [u64::MAX; 16];
    let mut kind = RULE_STOP;
    while kind <= RULE_LINK_GOROUTINE {
        unused[kind as usize] = match kind {
            RULE_SP | RULE_BP | RULE_BX | RULE_LINK_SP | RULE_LINK_BP => 0xf0,
            RULE_PLT => !(KIND_AND_START | ((PLT_STUB_BYTES - 1) << 40)),
            RULE_LINK_GOROUTINE => !(KIND_AND_START | (u64::MAX << 40)),
            _ => !KIND_AND_START,
        };
        kind += 1;
    }
    unused
};

/// Maps each 256-byte bucket of a table page to the row in effect at its start, to narrow searches.
pub struct PageIndex([u16; N_BUCKETS]);

impl PageIndex {
    /// Validates and indexes a table page. The first row must start at 0, starts must ascend
    /// strictly, and each row must have a known kind and zero in its unused fields.
    pub fn new(rows: &[Row]) -> Option<Self> {
        if rows.first()?.start() != 0 {
            return None;
        }
        // One pass, because a table page has thousands of rows. Each row is stored in the first
        // bucket that begins at or after its start, where a later row may replace it.
        let mut index = [0; N_BUCKETS + 1];
        let mut previous = -1;
        for (number, row) in rows.iter().enumerate() {
            let start = i32::from(row.start());
            if row.0 & UNUSED_BITS[usize::from(row.kind() % 16)] != 0 || start <= previous {
                return None;
            }
            previous = start;
            index[usize::from(row.start()).div_ceil(BUCKET_BYTES)] = number as u16;
        }
        let mut current = 0;
        Some(Self(core::array::from_fn(|bucket| {
            current = index[bucket].max(current);
            current
        })))
    }

    /// Returns the row in effect at `offset`. `rows` must be the indexed rows.
    #[inline]
    pub fn find(&self, rows: &[Row], offset: u16) -> Option<Row> {
        let bucket = usize::from(offset) / BUCKET_BYTES;
        let first = usize::from(*self.0.get(bucket)?);
        let candidates = match self.0.get(bucket + 1) {
            Some(&last) => rows.get(first..usize::from(last) + 1)?,
            None => rows.get(first..)?,
        };
        let n_started = candidates.partition_point(|row| row.start() <= offset);
        candidates.get(n_started.wrapping_sub(1)).copied()
    }
}
