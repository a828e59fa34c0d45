//! Analyses calls and prologues in an ELF file's code, to validate heuristic unwind steps.
//!
//! Nothing is read until code without CFI is sampled, and every result is cached.

use std::hash::Hash;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use rustc_hash::FxHashMap;

use super::{Elf, GotTarget, Image};
use crate::arch::{Branch, FrameLayout, FrameLayouts, InstructionSet, MAX_CALL_BYTES};
use crate::code::address::ElfAddress;

const MAX_FUNCTION_BYTES: u64 = 64 << 10;
/// Maximum number of functions followed through tail calls from one call.
const MAX_TAIL_CALLS: usize = 16;
/// Maximum amount of a stripped file's code scanned for function starts.
const MAX_SEARCHED_BYTES: u64 = 64 << 20;

/// The kind of call that precedes a return address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Call {
    Direct(ElfAddress),
    /// A call through the PLT or GOT to this mangled name.
    Import(Arc<[u8]>),
    Indirect,
    /// The indirect call with which a new thread enters its start function.
    StartsThread,
    /// Not a call: the address is the signal trampoline, to which signal handlers return.
    Sigreturn,
}

/// Whether a call can lead to a given function, directly or through tail calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reachability {
    No,
    /// It depends on a run-time value, such as the target of an indirect jump.
    Maybe,
    Yes,
}

type Cache<K, V> = Mutex<FxHashMap<K, V>>;

fn cached<K: Eq + Hash, V: Clone>(cache: &Cache<K, V>, key: K, compute: impl FnOnce() -> V) -> V {
    let mut results = cache.lock().unwrap_or_else(PoisonError::into_inner);
    results.entry(key).or_insert_with(compute).clone()
}

/// Function start and end addresses, to supplement the FDEs.
struct FunctionBounds {
    sorted: Vec<u64>,
    /// The addresses come from `.symtab`, which lists every function.
    is_complete: bool,
}

/// Narrows `extent` to the nearest of the sorted `bounds` on either side of `address`.
fn narrow(extent: &mut Range<u64>, bounds: &[u64], address: u64) {
    let (before, after) = bounds.split_at(bounds.partition_point(|&it| it <= address));
    extent.start = extent.start.max(before.last().copied().unwrap_or(0));
    extent.end = extent.end.min(after.first().copied().unwrap_or(u64::MAX));
}

#[derive(Default)]
pub(super) struct CallCache {
    bounds: OnceLock<FunctionBounds>,
    /// Function starts found heuristically in a stripped file, keyed by the preceding bound.
    guessed_starts: Cache<u64, Arc<[u64]>>,
    /// Keyed by mangled name. `None` for an IFUNC or an ambiguous symbol.
    exports: OnceLock<FxHashMap<Box<[u8]>, Option<ElfAddress>>>,
    calls: Cache<u64, Option<Call>>,
    layouts: Cache<u64, Arc<FrameLayouts>>,
    reaches: Cache<(u64, Option<u64>), Reachability>,
}

/// Analyses the machine code of one executable or library.
#[derive(Clone, Copy)]
pub struct CodeAnalyzer<'a> {
    image: &'a Image,
    elf: &'a Elf,
    isa: &'static dyn InstructionSet,
}

impl<'a> CodeAnalyzer<'a> {
    pub fn of(image: &'a Image) -> Option<Self> {
        let elf = image.elf().ok()?;
        let isa = elf.machine?.instruction_set();
        Some(Self { image, elf, isa })
    }

    pub fn is_same_file(self, other: Self) -> bool {
        std::ptr::eq(self.image, other.image)
    }

    fn read(self, start: u64, size: u64) -> Vec<u8> {
        self.elf.read_at(start, size).unwrap_or_default()
    }

    fn code_of(self, function: &Range<u64>) -> Vec<u8> {
        let size = function.end.saturating_sub(function.start);
        self.read(function.start, size.min(MAX_FUNCTION_BYTES))
    }

    /// Returns the call that precedes `return_address`, if there is one.
    pub fn call_before(self, ElfAddress(return_address): ElfAddress) -> Option<Call> {
        cached(&self.image.call_cache.calls, return_address, || {
            let code = self.elf.code_at(return_address.checked_sub(1)?)?;
            if self.elf.is_sigreturn_at(return_address) {
                return Some(Call::Sigreturn);
            }
            let start = return_address
                .saturating_sub(MAX_CALL_BYTES)
                .max(code.start);
            let before = self.read(start, return_address - start);
            if self.isa.ends_with_thread_start(&before) {
                return Some(Call::StartsThread);
            }
            let is_code = |address| self.elf.code_at(address).is_some();
            let got_target = match self.isa.call_ending_at(&before, return_address, &is_code)? {
                Branch::Direct(to) if self.elf.plt_at(ElfAddress(to)).is_none() => {
                    return Some(Call::Direct(ElfAddress(to)));
                }
                Branch::Direct(stub) => {
                    self.image.got()?.target_of_stub(self.elf, ElfAddress(stub))
                }
                Branch::ThroughGot(got_target) => self.image.got()?.target_of_entry(got_target),
                Branch::Indirect => None,
            };
            Some(match got_target {
                Some(GotTarget::Import(name)) => Call::Import(name.clone()),
                Some(GotTarget::Ifunc(_)) | None => Call::Indirect,
            })
        })
    }

    /// Returns the return addresses of all calls in the function at `entry`. arm64 only.
    pub fn return_addresses(self, entry: ElfAddress) -> Vec<ElfAddress> {
        let function = self.function(entry);
        let code = self.code_of(&function);
        let ends = (1..=code.len() / 4).map(|count| 4 * count);
        let after_call = |end: usize| {
            let address = function.start.wrapping_add(end as u64);
            self.isa.call_ending_at(&code[..end], address, &|_| true)?;
            Some(ElfAddress(address))
        };
        ends.filter_map(after_call).collect()
    }

    /// Returns the frame layout just before the instruction that contains `address`.
    pub fn frame_layout(self, address: ElfAddress) -> FrameLayout {
        let function = self.function(address);
        let layouts = cached(&self.image.call_cache.layouts, function.start, || {
            let code = self.code_of(&function);
            Arc::new(self.isa.frame_layouts(&code, function.start))
        });
        layouts.at(address.0)
    }

    /// Returns whether a call of the imported symbol `name` reaches the function that contains
    /// `callee`.
    pub fn import_reaches(self, name: &[u8], callee: ElfAddress) -> Reachability {
        let exports = self.image.call_cache.exports.get_or_init(|| {
            let mut exports = FxHashMap::default();
            self.elf.symbols(".dynsym", |symbol| {
                if symbol.code_section.is_some() {
                    let address = Some(ElfAddress(symbol.address)).filter(|_| !symbol.is_ifunc);
                    // If the symbol has several versions, the one called is unknown.
                    let known = exports.entry(symbol.name.into()).or_insert(address);
                    known.take_if(|known| Some(*known) != address);
                }
            });
            exports
        });
        match exports.get(name) {
            Some(&Some(entry)) => self.reaches(entry, Some(callee)),
            Some(None) => Reachability::Maybe,
            None => Reachability::No,
        }
    }

    /// Returns whether a call of `entry` reaches the function that contains `callee`, directly or
    /// through tail calls. A `callee` of `None` means any function outside this file.
    pub fn reaches(self, entry: ElfAddress, callee: Option<ElfAddress>) -> Reachability {
        let key = (entry.0, callee.map(|it| it.0));
        cached(&self.image.call_cache.reaches, key, || {
            let callee_range = callee.map_or(0..0, |callee| self.function(callee));
            let mut reach = Reachability::No;
            let mut entries = vec![entry.0];
            for index in 0..MAX_TAIL_CALLS {
                let Some(&entry) = entries.get(index) else {
                    return reach;
                };
                if callee_range.contains(&entry) {
                    return Reachability::Yes;
                }
                for target in self.tail_calls(entry, &callee_range) {
                    match target {
                        Some(target) if entries.contains(&target) => {}
                        Some(target) => entries.push(target),
                        None => reach = Reachability::Maybe,
                    }
                }
            }
            Reachability::Maybe
        })
    }

    /// Returns the targets of jumps out of the function at `entry`. `None` is an unknown target.
    fn tail_calls(self, entry: u64, callee_range: &Range<u64>) -> Vec<Option<u64>> {
        let function = self.function(ElfAddress(entry));
        let code = self.code_of(&function);
        let target = |(jump, is_short): (Branch, bool)| match jump {
            Branch::Direct(to) if function.contains(&to) || self.elf.code_at(to).is_none() => None,
            Branch::Direct(to) if self.elf.plt_at(ElfAddress(to)).is_some() => Some(None),
            // A function's cold part (`.cold`) can be entered anywhere. Any other jump into the
            // middle of a function is a misdecoded instruction.
            Branch::Direct(to) if callee_range.contains(&to) && !is_short => Some(Some(to)),
            Branch::Direct(to) => (self.function(ElfAddress(to)).start == to).then_some(Some(to)),
            Branch::ThroughGot(_) | Branch::Indirect => Some(None),
        };
        let jumps = self.isa.jumps(&code, function.start);
        jumps.into_iter().filter_map(target).collect()
    }

    /// Returns the address range of the function that contains `address`.
    fn function(self, address: ElfAddress) -> Range<u64> {
        let mut extent = self.elf.code_at(address.0).cloned().unwrap_or(0..0);
        if let Some(table) = self.image.eh_frame() {
            match table.function_before(address) {
                Some(function) if function.contains(&address.0) => return function,
                Some(function) => extent.start = extent.start.max(function.end),
                None => {}
            }
            extent.end = extent.end.min(table.next_function(address));
        }
        let cache = &self.image.call_cache;
        let bounds = cache.bounds.get_or_init(|| self.find_bounds());
        narrow(&mut extent, &bounds.sorted, address.0);
        if !bounds.is_complete {
            // Bounds derived from direct call targets omit functions called only through a pointer.
            let starts = cached(&cache.guessed_starts, extent.start, || {
                let code = self.code_of(&extent);
                self.isa.function_starts(&code, extent.start).into()
            });
            narrow(&mut extent, &starts, address.0);
        }
        extent
    }

    fn find_bounds(self) -> FunctionBounds {
        let mut bounds = vec![self.elf.entry];
        let mut add = |table| {
            self.elf.symbols(table, |symbol| {
                // A local symbol without a size is usually a label inside a function.
                if symbol.code_section.is_some() && (symbol.size != 0 || !symbol.is_local) {
                    bounds.extend([symbol.address, symbol.address.saturating_add(symbol.size)]);
                }
            })
        };
        let is_complete = add(".symtab");
        if !is_complete {
            add(".dynsym");
            let mut left = MAX_SEARCHED_BYTES;
            for range in &self.elf.code {
                let code = self.read(range.start, left);
                left -= code.len() as u64;
                bounds.extend(self.isa.called_functions(&code, range.start));
            }
        }
        bounds.sort_unstable();
        bounds.dedup();
        FunctionBounds {
            sorted: bounds,
            is_complete,
        }
    }
}
