//! Builds qualified names for C++ functions that have no `DW_AT_linkage_name`.
//!
//! GCC omits it for lambdas and for functions with internal linkage. Their DIE is named just `run`
//! or `operator()`, so the namespace, class or function has to come from the enclosing DIEs.

use std::collections::hash_map::Entry;
use std::hash::{BuildHasher, BuildHasherDefault};
use std::sync::Arc;

use gimli::{AttributeValue, Dwarf, Unit, UnitHeader, UnitOffset, UnitRef};
use rustc_hash::{FxHashMap, FxHasher};

use super::demangle::demangle;
use super::dwarf_reader::GuardedReader as Reader;

/// Maximum number of references and enclosing scopes followed for one name.
const MAX_STEPS: u32 = 64;

/// A function, class or namespace DIE.
#[derive(Clone, Copy)]
struct ScopeDie {
    offset: UnitOffset,
    /// `None` at the top level of the compilation unit.
    parent: Option<UnitOffset>,
    /// For an unnamed class, its 1-based index among its parent's unnamed classes.
    number: u32,
}

/// A function's parent DIE and a hash of its name.
type OverloadKey = (Option<UnitOffset>, u64);

/// The scope tree of one compilation unit. DIEs have no parent links.
#[derive(Default)]
struct ScopeTree {
    /// Sorted by offset.
    entries: Vec<ScopeDie>,
    /// Each function's declaration line, or `None` if the name is overloaded.
    lines: FxHashMap<OverloadKey, Option<u64>>,
}

/// Identifies a compilation unit: the memory address of its `Dwarf` struct, and the unit's offset.
type UnitKey = (usize, usize);

#[derive(Default)]
pub struct Scopes {
    trees: FxHashMap<UnitKey, ScopeTree>,
    /// For cross-unit references, which LTO and dwz produce.
    headers: FxHashMap<usize, Vec<UnitHeader<Reader>>>,
    units: FxHashMap<UnitKey, Arc<Unit<Reader>>>,
}

fn address_of(dwarf: &Dwarf<Reader>) -> usize {
    std::ptr::from_ref(dwarf).addr()
}

fn hash(name: &[u8]) -> u64 {
    BuildHasherDefault::<FxHasher>::default().hash_one(name)
}

fn is_class(tag: gimli::DwTag) -> bool {
    matches!(
        tag,
        gimli::DW_TAG_class_type | gimli::DW_TAG_structure_type | gimli::DW_TAG_union_type
    )
}

impl Scopes {
    /// Returns the qualified name of the function or inlined call at this DIE.
    pub fn name(&mut self, unit: UnitRef<'_, Reader>, offset: UnitOffset) -> Option<String> {
        self.qualify(unit, offset, false, MAX_STEPS)
    }

    /// Builds a qualified name. `is_lambda` is set if the DIE is the parent of an `operator()`.
    fn qualify(
        &mut self,
        unit: UnitRef<'_, Reader>,
        offset: UnitOffset,
        is_lambda: bool,
        steps: u32,
    ) -> Option<String> {
        let steps = steps.checked_sub(1)?;
        let entry = unit.entry(offset).ok()?;
        let text = |name| unit.attr_string(entry.attr_value(name)?).ok();
        if entry.tag() == gimli::DW_TAG_subprogram
            && let Some(mangled) = text(gimli::DW_AT_linkage_name)
        {
            return Some(demangle(mangled.0.bytes()).to_string());
        }
        // Only the declaration is nested in its scope.
        let origin = entry.attr_value(gimli::DW_AT_abstract_origin);
        match origin.or(entry.attr_value(gimli::DW_AT_specification)) {
            Some(AttributeValue::UnitRef(other)) => {
                return self.qualify(unit, other, is_lambda, steps);
            }
            Some(AttributeValue::DebugInfoRef(other)) => {
                return self.qualify_cross_unit(unit.dwarf, other, steps);
            }
            Some(AttributeValue::DebugInfoRefSup(other)) => {
                return self.qualify_cross_unit(unit.dwarf.sup()?, other, steps);
            }
            _ => {}
        }
        let key = (address_of(unit.dwarf), unit.header.offset().0);
        let tree = self
            .trees
            .entry(key)
            .or_insert_with(|| ScopeTree::read(unit));
        let found = tree.entries.binary_search_by_key(&offset, |it| it.offset);
        let ScopeDie { parent, number, .. } = tree.entries[found.ok()?];
        let name = text(gimli::DW_AT_name);
        let name = name.as_ref().map(|name| name.0.bytes());
        let unqualified = match name {
            Some(name) if tree.lines.get(&(parent, hash(name))) == Some(&None) => {
                // Parameter types would also distinguish overloads, but need a type printer.
                let line = entry.attr_value(gimli::DW_AT_decl_line)?.udata_value()?;
                format!("{}[line {line}]", String::from_utf8_lossy(name))
            }
            Some(name) => String::from_utf8_lossy(name).into_owned(),
            None if entry.tag() == gimli::DW_TAG_namespace => "(anonymous namespace)".into(),
            None if is_lambda => format!("{{lambda#{number}}}"),
            None => format!("{{unnamed type#{number}}}"),
        };
        let is_call_operator = name.is_some_and(|name| name.starts_with(b"operator()"));
        let scope = parent.and_then(|parent| self.qualify(unit, parent, is_call_operator, steps));
        Some(scope.map_or_else(
            || unqualified.clone(),
            |scope| format!("{scope}::{unqualified}"),
        ))
    }

    fn qualify_cross_unit(
        &mut self,
        dwarf: &Dwarf<Reader>,
        offset: gimli::DebugInfoOffset,
        steps: u32,
    ) -> Option<String> {
        let headers = self.headers.entry(address_of(dwarf));
        let headers = headers.or_insert_with(|| dwarf.units().map_while(Result::ok).collect());
        let after = headers.partition_point(|header| header.offset().0 <= offset.0);
        let header = &headers[after.checked_sub(1)?];
        let offset = offset.to_unit_offset(header)?;
        let key = (address_of(dwarf), header.offset().0);
        let unit = match self.units.entry(key) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => new.insert(dwarf.unit(header.clone()).ok()?.into()).clone(),
        };
        self.qualify(unit.unit_ref(dwarf), offset, false, steps)
    }
}

impl ScopeTree {
    fn read(unit: UnitRef<'_, Reader>) -> Self {
        let mut tree = Self::default();
        // Keep the DIEs parsed before any error.
        let _ = tree.add_all(unit);
        tree
    }

    fn add_all(&mut self, unit: UnitRef<'_, Reader>) -> gimli::Result<()> {
        // The enclosing scopes, each with its depth, offset and count of unnamed classes.
        let mut enclosing: Vec<(isize, Option<UnitOffset>, u32)> = vec![(isize::MIN, None, 0)];
        let mut entries = unit.entries_raw(None)?;
        while !entries.is_empty() {
            let depth = entries.next_depth();
            let offset = entries.next_offset();
            let Some(abbreviation) = entries.read_abbreviation()? else {
                continue;
            };
            while enclosing.pop_if(|scope| scope.0 >= depth).is_some() {}
            let tag = abbreviation.tag();
            if !is_class(tag) && tag != gimli::DW_TAG_namespace && tag != gimli::DW_TAG_subprogram {
                entries.skip_attributes(abbreviation.attributes())?;
                continue;
            }
            let mut name = None;
            let mut line = None;
            let mut is_mangled = false;
            for &specification in abbreviation.attributes() {
                let attribute = entries.read_attribute(specification)?;
                match attribute.name() {
                    gimli::DW_AT_name => name = Some(attribute.value()),
                    gimli::DW_AT_decl_line => line = attribute.udata_value(),
                    gimli::DW_AT_linkage_name => is_mangled = true,
                    _ => {}
                }
            }
            let Some((_, parent, unnamed)) = enclosing.last_mut() else {
                break;
            };
            if is_class(tag) && name.is_none() {
                *unnamed += 1;
            }
            self.entries.push(ScopeDie {
                offset,
                parent: *parent,
                number: *unnamed,
            });
            if tag == gimli::DW_TAG_subprogram
                && !is_mangled
                && line.is_some()
                && let Some(Ok(name)) = name.map(|name| unit.attr_string(name))
            {
                let known = self
                    .lines
                    .entry((*parent, hash(name.0.bytes())))
                    .or_insert(line);
                known.take_if(|known| Some(*known) != line);
            }
            enclosing.push((depth, Some(offset), 0));
        }
        Ok(())
    }
}
