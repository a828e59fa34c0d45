//! Builds the OTLP dictionary: the deduplicated tables that all profiles in a request share.

use std::hash::Hash;

use rustc_hash::FxHashMap;

use super::messages::{
    AnyValue, Attribute, Dictionary, Function, Line, Link, Location, Mapping, Stack,
};
use crate::analysis::Selection;
use crate::profile::{FileId, FileKind, Frame, LocationId, StackId};

/// An interning table. As OTLP requires, index 0 is the zero value.
struct Table<T>(FxHashMap<T, i32>);

impl<T: Default + Eq + Hash> Default for Table<T> {
    fn default() -> Self {
        Self([(T::default(), 0)].into_iter().collect())
    }
}

impl<T: Eq + Hash> Table<T> {
    fn index(&mut self, value: T) -> i32 {
        let next = self.0.len() as i32;
        *self.0.entry(value).or_insert(next)
    }

    fn into_list(self) -> Vec<T> {
        let mut entries: Vec<_> = self.0.into_iter().collect();
        entries.sort_unstable_by_key(|&(_, index)| index);
        entries.into_iter().map(|(value, _)| value).collect()
    }
}

pub fn text(value: &str) -> AnyValue {
    AnyValue {
        string_value: Some(value.into()),
        int_value: None,
    }
}

pub fn number(value: i64) -> AnyValue {
    AnyValue {
        string_value: None,
        int_value: Some(value),
    }
}

pub struct Tables<'a> {
    selection: &'a Selection<'a>,
    strings: Table<String>,
    attributes: Table<Attribute>,
    mappings: Table<Mapping>,
    functions: Table<Function>,
    locations: Table<Location>,
    stacks: Table<Stack>,
    /// Dictionary indices by the profile's ids. A location maps to 0 if all its frames are hidden.
    known_files: FxHashMap<FileId, i32>,
    known_locations: FxHashMap<LocationId, i32>,
}

impl<'a> Tables<'a> {
    pub fn new(selection: &'a Selection<'a>) -> Self {
        Self {
            selection,
            strings: Table::default(),
            attributes: Table::default(),
            mappings: Table::default(),
            functions: Table::default(),
            locations: Table::default(),
            stacks: Table::default(),
            known_files: FxHashMap::default(),
            known_locations: FxHashMap::default(),
        }
    }

    pub fn string(&mut self, text: &str) -> i32 {
        let known = self.strings.0.get(text).copied();
        known.unwrap_or_else(|| self.strings.index(text.into()))
    }

    pub fn attribute(&mut self, key: &str, value: AnyValue) -> i32 {
        let key_strindex = self.string(key);
        self.attributes.index(Attribute {
            key_strindex,
            value: Some(value),
        })
    }

    pub fn stack(&mut self, stack: StackId) -> i32 {
        let locations = self.selection.profile.walk(stack);
        let indices = locations.map(|id| self.location(id)).filter(|&it| it != 0);
        let location_indices = indices.collect();
        self.stacks.index(Stack { location_indices })
    }

    fn location(&mut self, id: LocationId) -> i32 {
        if let Some(&index) = self.known_locations.get(&id) {
            return index;
        }
        let index = self.new_location(id);
        self.known_locations.insert(id, index);
        index
    }

    fn new_location(&mut self, id: LocationId) -> i32 {
        let (selection, profile) = (self.selection, self.selection.profile);
        let Some(outermost) = selection.frames(id).next() else {
            return 0;
        };
        // The values are OpenTelemetry's. JIT frames get none: their runtime is unknown.
        let frame_type = match &profile.files[profile.functions[outermost.function].file].kind {
            FileKind::Elf { .. } => Some("native"),
            FileKind::Kernel { .. } => Some("kernel"),
            FileKind::Runtime { language, .. } => Some(language.frame_type()),
            FileKind::Jit { .. } | FileKind::Pseudo | FileKind::Data => None,
        };
        let frame_type = frame_type.map(|it| self.attribute("profile.frame.type", text(it)));
        let location = Location {
            mapping_index: self.mapping(profile.locations[id].file),
            address: profile.locations[id].offset,
            lines: selection.frames(id).rev().map(|it| self.line(it)).collect(),
            attribute_indices: frame_type.into_iter().collect(),
        };
        self.locations.index(location)
    }

    fn line(&mut self, frame: &Frame) -> Line {
        let (path, line) = (frame.source.as_ref()).map_or(("", 0), |(path, line)| (path, *line));
        let function = Function {
            name_strindex: self.string(&self.selection.profile.functions[frame.function].name),
            filename_strindex: self.string(path),
        };
        Line {
            function_index: self.functions.index(function),
            line: line.into(),
        }
    }

    /// Interns a file's mapping. Addresses are file offsets, so every mapping starts at zero.
    fn mapping(&mut self, id: FileId) -> i32 {
        if let Some(&index) = self.known_files.get(&id) {
            return index;
        }
        let file = &self.selection.profile.files[id];
        let build_id = (!file.build_id().is_empty()).then(|| {
            let build_id = text(&hex::encode(file.build_id()));
            self.attribute("process.executable.build_id.gnu", build_id)
        });
        let mapping = Mapping {
            memory_limit: u64::MAX,
            filename_strindex: self.string(&file.name()),
            attribute_indices: build_id.into_iter().collect(),
        };
        let index = self.mappings.index(mapping);
        self.known_files.insert(id, index);
        index
    }

    pub fn into_dictionary(self) -> Dictionary {
        Dictionary {
            mapping_table: self.mappings.into_list(),
            location_table: self.locations.into_list(),
            function_table: self.functions.into_list(),
            // Some decoders require full-length ids even in the zero entry.
            link_table: vec![Link {
                trace_id: vec![0; 16],
                span_id: vec![0; 8],
            }],
            string_table: self.strings.into_list(),
            attribute_table: self.attributes.into_list(),
            stack_table: self.stacks.into_list(),
        }
    }
}
