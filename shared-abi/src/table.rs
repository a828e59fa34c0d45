// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Unwind tables: the rules, the pages in which a reader sends them, and the step that they give.
//!
//! A page covers 64 kB of a file, by file offset. It is a list of [`Row`]s in ascending order; each
//! holds from its `start` to the next one's. Tables are for 64-bit code only.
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
//! On arm64 a call leaves it in the link register, which the function may save anywhere in its frame.
//! [`Rule::Link`] describes that. There, `bp` stands for `x29`, and `bx` for the link register.
//!
//! The module steps in interrupt context, with rows and stacks that anybody may have made up, so
//! nothing here can panic.

use core::mem::{offset_of, size_of};

/// How much of a file one page of a table covers.
pub const TABLE_PAGE_BYTES: u64 = 1 << 16;
/// Tables cover no more of a file than this.
pub const MAX_TABLE_OFFSET: u64 = 1 << 32;
/// Files that have tables, in one session.
pub const MAX_TABLE_FILES: u32 = 4096;
/// In place of a descriptor: the vDSO of 64-bit processes.
pub const TABLE_VDSO: i32 = -1;

/// The kind of [`Rule::Stop`].
pub const RULE_STOP: u8 = 0;
/// The kind of a [`Rule::Offset`] from [`Base::Sp`].
pub const RULE_SP: u8 = 1;
/// The kind of a [`Rule::Offset`] from [`Base::Bp`].
pub const RULE_BP: u8 = 2;
/// The kind of a [`Rule::Offset`] from [`Base::Bx`].
pub const RULE_BX: u8 = 3;
/// The kind of [`Rule::Outermost`].
pub const RULE_OUTERMOST: u8 = 4;
/// The kind of [`Rule::Plt`].
pub const RULE_PLT: u8 = 5;
/// The kind of [`Rule::Signal`].
pub const RULE_SIGNAL: u8 = 6;
/// The kind of [`Rule::FramePointer`].
pub const RULE_FRAME_POINTER: u8 = 7;
/// The kind of [`Rule::Restart`].
pub const RULE_RESTART: u8 = 8;
/// The kind of a [`Rule::Link`] whose CFA counts from `sp`.
pub const RULE_LINK_SP: u8 = 9;
/// The kind of a [`Rule::Link`] whose CFA counts from `bp`.
pub const RULE_LINK_BP: u8 = 10;
/// The kind of [`Rule::LinkSignal`].
pub const RULE_LINK_SIGNAL: u8 = 11;
/// The kind of [`Rule::LinkGoroutine`].
pub const RULE_LINK_GOROUTINE: u8 = 12;

/// In the `link` field of a row: the words to the saved link register.
pub const LINK_WORDS: u16 = 0x3fff;
/// In `link`: the words count up from the base register, not down from the CFA.
pub const LINK_FROM_BASE: u16 = 0x4000;
/// In `link`: the word below the saved link register is the caller's `bp`.
pub const LINK_SAVES_BP: u16 = 0x8000;

/// The argument of [`IOCTL_ADD_TABLE`](super::IOCTL_ADD_TABLE).
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct SysprofTablePage {
    /// The file, open for reading, or [`TABLE_VDSO`].
    pub fd: i32,
    /// How many rows are at `rows`: at least one.
    pub n_rows: u32,
    /// The address of the rows.
    pub rows: u64,
    /// Where in the file the page starts: a multiple of [`TABLE_PAGE_BYTES`].
    pub offset: u64,
    /// The file's `st_ctime`, from before the rows were read from it.
    pub ctime_seconds: i64,
    /// The nanoseconds of that.
    pub ctime_nanoseconds: u32,
    /// Zero.
    pub flags: u32,
    /// On return, the number by which the file's table is dropped. None is used twice.
    pub table: u64,
}

/// The argument of [`IOCTL_DROP_TABLES`](super::IOCTL_DROP_TABLES).
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct SysprofTableList {
    /// The address of an array of 64-bit table numbers.
    pub tables: u64,
    /// How many there are, up to [`MAX_TABLE_FILES`].
    pub n_tables: u32,
    /// Zero.
    pub flags: u32,
}

const _: () = {
    assert!(size_of::<SysprofTablePage>() == 48);
    assert!(offset_of!(SysprofTablePage, table) == 40);
    assert!(size_of::<SysprofTableList>() == 16);
};

/// The register from which a frame's CFA is counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Base {
    /// `rsp`.
    Sp,
    /// `rbp`.
    Bp,
    /// `rbx`, which the dynamic linker's resolver uses.
    Bx,
}

/// How to get from a frame to its caller's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rule {
    /// The reader goes on from this frame, with its `sp`, `bp` and `bx`.
    Stop,
    /// The reader needs other registers, so it starts again from the sample's own.
    Restart,
    /// The CFA is `base + offset`.
    Offset {
        /// The register.
        base: Base,
        /// In bytes, below 16 MB.
        offset: u32,
        /// How many words below the CFA `bp` was saved; 0 if it was not.
        bp_slot: u8,
        /// The same for `bx`.
        bx_slot: u8,
    },
    /// The first function of a process or thread.
    Outermost,
    /// A lazy PLT of 16-byte stubs. The CFA is `sp + 8`, and a word more once a stub has pushed.
    Plt {
        /// The offset in each stub of the instruction after its push: 11 for most linkers.
        pushed_from: u8,
    },
    /// The trampoline that a signal handler returns to: a `ucontext_t` is at `sp`. Since callers are
    /// looked up at the return address less one, the row has to start a byte before the code.
    Signal,
    /// `bp` points at the caller's `bp` and the return address, on this stack or on another.
    FramePointer,
    /// arm64: the CFA is `sp` or `bp`, plus `offset`.
    Link {
        /// The CFA counts from `bp`.
        is_from_bp: bool,
        /// In bytes, below 16 MB.
        offset: u32,
        /// How many bytes below the CFA the return address is; 0 if it is still in the link register.
        /// It has to be within 128 kB of either end of the frame.
        saved_at: u32,
        /// The word below that is the caller's `bp`.
        saves_bp: bool,
    },
    /// arm64's [`Rule::Signal`]: a `siginfo_t` and a `ucontext_t` are at `sp`.
    LinkSignal,
    /// arm64: Go's `asmcgocall`, at its call of C code on another stack. The word at `sp` is the
    /// goroutine, whose second word is the top of its stack, and the next says how far below that
    /// this function's frame is. With a null goroutine, the next is the frame's address.
    LinkGoroutine {
        /// The frame's size in bytes, below 16 MB. It starts with the return address, and the
        /// caller's `bp` points at its last word.
        size: u32,
    },
}

/// The registers that tables follow through a stack.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Frame {
    /// The instruction pointer or return address.
    pub ip: u64,
    /// The stack pointer.
    pub sp: u64,
    /// `rbp`, or `x29`.
    pub bp: u64,
    /// `rbx`, or the link register. That is 0 in a frame that has made a call.
    pub bx: u64,
}

/// Where a step led.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Step {
    /// To the caller, whose `ip` is a return address.
    Caller(Frame),
    /// To code that a signal interrupted, whose `ip` is that of its next instruction.
    Interrupted(Frame),
    /// There is no caller.
    Outermost,
    /// The rule is [`Rule::Stop`].
    Stop,
    /// The rule is [`Rule::Restart`].
    Restart,
    /// A word could not be read, or the step would not lead up the stack.
    Broken,
}

/// A rule, and the offset in its page from which it holds.
///
/// ```text
/// 63      40 39     24 23      16 15       8 7      0
/// | offset  |  start  | bx_slot  | bp_slot  |  kind  |
/// | offset  |  start  |        link         |  kind  |
/// ```
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Row(pub u64);

const OFFSET_LIMIT: u32 = 1 << 24;
const PLT_STUB_BYTES: u64 = 16;

impl Row {
    /// A rule whose numbers do not fit is left to the reader: it becomes [`Rule::Stop`].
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
            } => match link_field(offset, saved_at, saves_bp).map(u16::to_le_bytes) {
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

    /// The offset in the page from which the row holds.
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
    fn link(self) -> u16 {
        (self.0 >> 8) as u16
    }

    /// How many bytes below the CFA the link register is saved.
    #[inline(always)]
    fn link_saved_at(self) -> u64 {
        let bytes = u64::from(self.link() & LINK_WORDS) << 3;
        if self.link() & LINK_FROM_BASE != 0 {
            self.offset().saturating_sub(bytes)
        } else {
            bytes
        }
    }

    /// The rule; [`Rule::Stop`] for an unknown kind.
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
                saved_at: self.link_saved_at() as u32,
                saves_bp: self.link() & LINK_SAVES_BP != 0,
            },
            RULE_LINK_SIGNAL => Rule::LinkSignal,
            RULE_LINK_GOROUTINE => Rule::LinkGoroutine {
                size: self.offset() as u32,
            },
            _ => Rule::Stop,
        }
    }

    /// Steps out of `frame`. `read` gives the word of the stack at an address.
    #[inline(always)]
    pub fn step(self, frame: &Frame, read: impl FnMut(u64) -> Option<u64>) -> Step {
        let caller = match self.kind() {
            RULE_SP => self.step_from(frame.sp, frame, read),
            RULE_BP => self.step_from(frame.bp, frame, read),
            RULE_BX => self.step_from(frame.bx, frame, read),
            RULE_PLT => {
                let has_pushed = frame.ip % PLT_STUB_BYTES >= self.offset();
                let size = if has_pushed { 16 } else { 8 };
                step_to(frame.sp.wrapping_add(size), frame, read)
            }
            RULE_FRAME_POINTER => follow_frame_pointer(frame, read),
            RULE_LINK_SP => self.step_by_link(frame.sp, frame, read),
            RULE_LINK_BP => self.step_by_link(frame.bp, frame, read),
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
    fn step_from(
        self,
        base: u64,
        frame: &Frame,
        mut read: impl FnMut(u64) -> Option<u64>,
    ) -> Option<Frame> {
        let cfa = base.wrapping_add(self.offset());
        let mut caller = step_to(cfa, frame, &mut read)?;
        let mut restore = |slot: u8, current: u64| {
            let address = cfa.wrapping_sub(u64::from(slot) << 3);
            // In an epilogue, rows go on naming a slot that was popped: the register has its value
            // back.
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
    fn step_by_link(
        self,
        base: u64,
        frame: &Frame,
        mut read: impl FnMut(u64) -> Option<u64>,
    ) -> Option<Frame> {
        let cfa = base.checked_add(self.offset())?;
        let mut caller = Frame {
            ip: frame.bx,
            sp: cfa,
            bp: frame.bp,
            bx: 0,
        };
        let saved_at = self.link_saved_at();
        if saved_at == 0 {
            // Such a frame may be empty. Its caller's is not, so no two steps stay in place.
            return (caller.ip != 0 && cfa >= frame.sp).then_some(caller);
        }
        let slot = cfa.wrapping_sub(saved_at);
        caller.ip = read(slot)?;
        if self.link() & LINK_SAVES_BP != 0 {
            caller.bp = read(slot.wrapping_sub(8))?;
        }
        (cfa > frame.sp).then_some(caller)
    }
}

/// The `link` field of a [`Rule::Link`], if its numbers fit.
fn link_field(offset: u32, saved_at: u32, saves_bp: bool) -> Option<u16> {
    let words = |bytes: u32| {
        let words = u16::try_from(bytes / 8).ok()?;
        (bytes % 8 == 0 && words <= LINK_WORDS).then_some(words)
    };
    let from_base = || Some(words(offset.checked_sub(saved_at)?)? | LINK_FROM_BASE);
    let place = words(saved_at).or_else(from_base)?;
    let fits = offset < OFFSET_LIMIT && (saved_at != 0 || !saves_bp);
    fits.then_some(place | if saves_bp { LINK_SAVES_BP } else { 0 })
}

/// The caller of a frame with this CFA, but for saved registers.
#[inline(always)]
fn step_to(cfa: u64, frame: &Frame, mut read: impl FnMut(u64) -> Option<u64>) -> Option<Frame> {
    if cfa <= frame.sp {
        return None;
    }
    Some(Frame {
        ip: read(cfa.wrapping_sub(8))?,
        sp: cfa,
        ..*frame
    })
}

/// The caller may be below `sp`: this is the rule for code that switches stacks.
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

/// Does what `asmcgocall` does when its call returns, and then leaves its frame of `size` bytes.
#[inline(always)]
fn return_to_goroutine(
    size: u64,
    frame: &Frame,
    mut read: impl FnMut(u64) -> Option<u64>,
) -> Option<Frame> {
    let (goroutine, place) = (read(frame.sp)?, read(frame.sp.wrapping_add(8))?);
    let sp = match goroutine {
        0 => place,
        _ => read(goroutine.wrapping_add(8))?.checked_sub(place)?,
    };
    let end = sp.checked_add(size)?;
    let caller = Frame {
        ip: read(sp)?,
        sp: end,
        // Go keeps `bp` a word below `sp`. Its saved copy is overwritten if there is no goroutine.
        bp: end.wrapping_sub(8),
        bx: 0,
    };
    (caller.sp != frame.sp).then_some(caller)
}

/// How far above `sp` x86-64's signal trampoline has the interrupted registers. `uc_mcontext` follows
/// five words, and has r8 to r15, di, si, bp, bx, dx, ax, cx, sp, ip.
#[doc(hidden)]
pub const X86_64_SIGNAL_FRAME: Frame = Frame {
    bp: 120,
    bx: 128,
    sp: 160,
    ip: 168,
};

/// The same for arm64. `uc_mcontext` follows 128 bytes of `siginfo_t` and 176 of `ucontext_t`, and
/// has the fault's address, x0 to x30, sp, pc.
#[doc(hidden)]
pub const ARM64_SIGNAL_FRAME: Frame = Frame {
    bp: 544,
    bx: 552,
    sp: 560,
    ip: 568,
};

#[inline(always)]
fn interrupted_frame(sp: u64, places: &Frame, mut read: impl FnMut(u64) -> Option<u64>) -> Step {
    let mut register = |offset: u64| read(sp.wrapping_add(offset));
    let mut frame = || {
        Some(Frame {
            bp: register(places.bp)?,
            bx: register(places.bx)?,
            sp: register(places.sp)?,
            ip: register(places.ip)?,
        })
    };
    frame().map_or(Step::Broken, Step::Interrupted)
}

/// How many bytes of a page one entry of a [`PageIndex`] stands for.
const BUCKET_BYTES: usize = 256;
const N_BUCKETS: usize = TABLE_PAGE_BYTES as usize / BUCKET_BYTES;

/// By the low half of a row's kind, the bits that [`Row::new`] never sets.
static STRAY_BITS: [u64; 16] = {
    const KIND_AND_START: u64 = (0xffff << 24) | 0xf;
    let mut stray = [u64::MAX; 16];
    let mut kind = RULE_STOP;
    while kind <= RULE_LINK_GOROUTINE {
        stray[kind as usize] = match kind {
            RULE_SP | RULE_BP | RULE_BX | RULE_LINK_SP | RULE_LINK_BP => 0xf0,
            RULE_PLT => !(KIND_AND_START | ((PLT_STUB_BYTES - 1) << 40)),
            RULE_LINK_GOROUTINE => !(KIND_AND_START | (u64::MAX << 40)),
            _ => !KIND_AND_START,
        };
        kind += 1;
    }
    stray
};

/// For each 256 bytes of a page, the row that holds at their start. It leaves a few rows to search.
pub struct PageIndex([u16; N_BUCKETS]);

impl PageIndex {
    /// The index of these rows, if they are a page: the first starts at 0, each starts after the one
    /// before, and each has a known kind and zero in the fields that its kind does not use.
    pub fn new(rows: &[Row]) -> Option<Self> {
        if rows.first()?.start() != 0 {
            return None;
        }
        // A page has thousands of rows, so this is one pass. Each row is first noted at the next
        // bucket that begins at or after it, where a later row may replace it.
        let mut index = [0; N_BUCKETS + 1];
        let mut previous = -1;
        for (number, row) in rows.iter().enumerate() {
            let start = i32::from(row.start());
            if row.0 & STRAY_BITS[usize::from(row.kind() % 16)] != 0 || start <= previous {
                return None;
            }
            previous = start;
            index[usize::from(row.start()).div_ceil(BUCKET_BYTES)] = number as u16;
        }
        let mut holding = 0;
        Some(Self(core::array::from_fn(|bucket| {
            holding = index[bucket].max(holding);
            holding
        })))
    }

    /// The row that holds at an offset in the page, of the `rows` that this is the index of.
    #[inline]
    pub fn find(&self, rows: &[Row], offset: u16) -> Option<Row> {
        let bucket = usize::from(offset) / BUCKET_BYTES;
        let first = usize::from(*self.0.get(bucket)?);
        let near = match self.0.get(bucket + 1) {
            Some(&last) => rows.get(first..usize::from(last) + 1)?,
            None => rows.get(first..)?,
        };
        let begun = near.partition_point(|row| row.start() <= offset);
        near.get(begun.wrapping_sub(1)).copied()
    }
}
