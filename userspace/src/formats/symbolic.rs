//! Helpers for importing formats that have symbols and counts but no addresses.

use std::borrow::Cow;

use crate::profile::{
    Builder, EventKind, File, FileKind, Function, GUEST, Info, KERNEL, Language, LocationId, Name,
    PREEMPTED, SLEEPING, SWAP, Sample, StackId, TRUNCATED, ThreadId, UNKNOWN, Unit, language,
};

pub const NO_CALL_STACKS: &str =
    "The recording has no call stacks: give `perf record` -g, or use `sysprof-rs record`.";

/// Returns the metadata of a profile imported from `format`, with one generic event.
pub fn info(format: &str) -> Info {
    Info {
        backend: Name::new(format),
        events: vec![EventKind::count("samples", Unit::Samples, None)],
        ..Info::default()
    }
}

/// Strips the hybrid PMU from a perf event's name: `cpu_atom/cycles/u` becomes `cycles:u`.
pub fn strip_hybrid_pmu(name: &str) -> Cow<'_, str> {
    let Some((pmu, rest)) = name.split_once('/') else {
        return name.into();
    };
    // Intel's PMUs are `cpu_core`, `cpu_atom` and `cpu_lowpower`; Arm's are named after the core.
    let is_hybrid = ["cpu_", "armv8_", "armv9_"]
        .iter()
        .any(|it| pmu.starts_with(it));
    match rest.rsplit_once('/').filter(|_| is_hybrid) {
        None => name.into(),
        Some((event, "")) => event.into(),
        Some((event, modifiers)) => format!("{event}:{modifiers}").into(),
    }
}

pub fn is_pseudo_frame(name: &str) -> bool {
    [UNKNOWN, TRUNCATED, SLEEPING, PREEMPTED, SWAP, GUEST].contains(&name)
        || Language::ALL.iter().any(|it| it.unknown_frames() == name)
}

pub fn is_placeholder(name: &str) -> bool {
    file_of_placeholder(name).is_some()
}

/// Interns the location of a frame for which only a symbol is known.
pub fn locate(builder: &mut Builder, text: &[u8], kind: FileKind, inlined: bool) -> LocationId {
    let name = Name::new(if text.is_empty() {
        UNKNOWN.as_bytes()
    } else {
        text
    });
    if kind.is_elf() && is_pseudo_frame(&name) {
        return builder.pseudo_frame(&name);
    }
    let path = if kind.is_runtime() {
        language::file_in_name(&name)
    } else {
        file_of_placeholder(&name)
    };
    let file = File::new(kind, path.unwrap_or_default());
    locate_in(builder, name, file, inlined)
}

pub fn locate_in(builder: &mut Builder, name: Name, file: File, inlined: bool) -> LocationId {
    let function = Function {
        has_symbol: file_of_placeholder(&name).is_none(),
        file: builder.file(file),
        name,
    };
    builder.symbolic_location(function, inlined)
}

/// If `name` is a placeholder such as `libc.so.6+0x10`, returns its file name (possibly empty).
fn file_of_placeholder(name: &str) -> Option<&str> {
    let is_hex = |text: &str| !text.is_empty() && text.bytes().all(|b| b.is_ascii_hexdigit());
    if matches!(name, UNKNOWN | KERNEL) || name.strip_prefix("0x").is_some_and(is_hex) {
        return Some("");
    }
    let with_offset = name.rsplit_once("+0x").filter(|(_, offset)| is_hex(offset));
    (name
        .strip_prefix("In file ")
        .or(name.strip_prefix("In File ")))
    .or(with_offset.map(|(file, _)| file))
}

/// Returns `count` samples of one stack as one aggregate, or `None` if `count` is 0.
pub fn samples(thread: ThreadId, stack: StackId, count: u64) -> Option<Sample> {
    (count > 0).then(|| Sample {
        weight: count,
        count: count.try_into().unwrap_or(u32::MAX),
        ..Sample::new(thread, stack)
    })
}
