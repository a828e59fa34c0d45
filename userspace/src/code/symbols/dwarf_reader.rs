//! A `gimli::Reader` that works around two problems in addr2line.
//!
//! - It recurses without limit on nested inlined calls, so a crafted file could overflow the stack
//!   with one byte per level. Each DIE starts with a ULEB128, so reading one checks the depth.
//! - It attributes the lines of discarded code to the start of the program: see [`ZeroAddress`].

use std::borrow::Cow;
use std::cell::Cell;

use gimli::{EndianArcSlice, Error, Reader, ReaderOffsetId, Result, RunTimeEndian};

/// Stack budget: enough for hundreds of levels, and a quarter of a thread's stack.
const STACK_BYTES: usize = 512 << 10;

thread_local! {
    /// The lowest address that the stack may reach.
    static STACK_LIMIT: Cell<usize> = const { Cell::new(0) };
}

#[inline(always)]
fn stack_address() -> usize {
    let local = 0u8;
    (&raw const local).addr()
}

/// Runs `work`. Any [`GuardedReader`] in it fails once the stack has grown by [`STACK_BYTES`].
pub fn with_stack_limit<T>(work: impl FnOnce() -> T) -> T {
    let outer = STACK_LIMIT.replace(stack_address().saturating_sub(STACK_BYTES));
    let result = work();
    STACK_LIMIT.set(outer);
    result
}

#[derive(Clone, Debug)]
pub struct GuardedReader(pub EndianArcSlice<RunTimeEndian>, pub ZeroAddress);

/// What an address of 0 means in a section. The linker gives discarded code that address.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ZeroAddress {
    Address,
    /// Code that the linker discarded. The address is replaced by DWARF's tombstone value, which
    /// gimli skips.
    Discarded,
}

macro_rules! forward {
    ($($name:ident(&mut self $(, $argument:ident: $kind:ty)?) -> $result:ty;)*) => {
        $(#[inline] fn $name(&mut self $(, $argument: $kind)?) -> $result {
            self.0.$name($($argument)?)
        })*
    };
    ($($name:ident(&self $(, $argument:ident: $kind:ty)?) -> $result:ty;)*) => {
        $(#[inline] fn $name(&self $(, $argument: $kind)?) -> $result {
            Reader::$name(&self.0 $(, $argument)?)
        })*
    };
}

impl Reader for GuardedReader {
    type Endian = RunTimeEndian;
    type Offset = usize;

    forward! {
        endian(&self) -> RunTimeEndian;
        len(&self) -> usize;
        offset_id(&self) -> ReaderOffsetId;
        lookup_offset_id(&self, id: ReaderOffsetId) -> Option<usize>;
        find(&self, byte: u8) -> Result<usize>;
        to_slice(&self) -> Result<Cow<'_, [u8]>>;
        to_string(&self) -> Result<Cow<'_, str>>;
        to_string_lossy(&self) -> Result<Cow<'_, str>>;
    }

    forward! {
        empty(&mut self) -> ();
        truncate(&mut self, length: usize) -> Result<()>;
        skip(&mut self, length: usize) -> Result<()>;
        read_slice(&mut self, into: &mut [u8]) -> Result<()>;
    }

    #[inline]
    fn offset_from(&self, base: &Self) -> usize {
        Reader::offset_from(&self.0, &base.0)
    }

    #[inline]
    fn split(&mut self, length: usize) -> Result<Self> {
        Reader::split(&mut self.0, length).map(|part| Self(part, self.1))
    }

    #[inline]
    fn read_address(&mut self, size: u8) -> Result<u64> {
        Ok(match self.0.read_address(size)? {
            0 if self.1 == ZeroAddress::Discarded => u64::MAX,
            address => address,
        })
    }

    #[inline]
    fn read_uleb128(&mut self) -> Result<u64> {
        if stack_address() < STACK_LIMIT.get() {
            return Err(Error::StackFull);
        }
        self.0.read_uleb128()
    }
}
