//! Formats the Quality section that ends a report: statistics, then the cause of each defect
//! (unsymbolized or truncated stacks) and its remedy.
//!
//! *Coverage* is the share of the target's CPU time that samples account for.

use super::numbers::{percent, pluralize, with_commas};
use super::{failed_reads, loss_advice, runtime_advice};
use crate::analysis::{Coverage, Defect, Quality, Toolchain};
use crate::profile::{File, FileKind, Info, Losses, Profile, SymbolStatus, UNREAD, UnwindStatus};
use crate::record::settings::PERF_MAX_STACK_BYTES;
use crate::runtimes::python::NO_FRAMES_NOTE;

/// Defects that affect a smaller share of the samples are not reported.
const MIN_SHARE: f64 = 0.02;
const MAX_DEFECTS: usize = 3;

pub fn quality_lines(profile: &Profile, quality: &Quality) -> Vec<String> {
    let mut stats = Vec::new();
    if quality.with_user_stack > 0 {
        let share = percent(quality.complete, quality.with_user_stack);
        stats.push(format!("{share} complete stacks"));
    }
    let unwind_stats = &profile.info.unwinding;
    let unwind_mode = &*profile.info.unwind;
    if profile.info.unwound_in_kernel().is_some() && unwind_mode == "auto" {
        let share = percent(unwind_stats.in_kernel, unwind_stats.user_stacks);
        stats.push(format!("{share} unwound in the kernel"));
    }
    if quality.samples > 0 {
        let share = percent(quality.symbolized, quality.samples);
        stats.push(format!("{share} symbolized leaves"));
    }
    for &(language, weight) in &quality.unknown_frames {
        let share = percent(weight, quality.weight);
        stats.push(format!("{share} unknown {} frames", language.name()));
    }
    stats.push(losses(&profile.info.losses));
    if let Some(coverage) = Coverage::of(&profile.info).filter(|it| !it.causes.is_empty()) {
        let share = percent(coverage.sampled_ns, coverage.cpu_ns);
        stats.push(format!("{share} coverage"));
    }
    let advice = advice(profile, quality).into_iter();
    std::iter::once(format!("Quality: {}.", stats.join(", ")))
        .chain(advice.map(|line| format!("  {line}")))
        .collect()
}

/// Returns whether the Quality section reports no defect. Some have no remedy, and so no advice.
pub fn is_sound(profile: &Profile, quality: &Quality) -> bool {
    let shares = [quality.complete_stacks(), quality.symbolized_leaves()];
    shares.iter().flatten().all(|&it| it > 1.0 - MIN_SHARE) && advice(profile, quality).is_empty()
}

fn losses(losses: &Losses) -> String {
    let causes: Vec<_> = [
        (losses.overrun, "to a full ring"),
        (losses.dropped, "dropped by the kernel"),
        (losses.nested, "because the CPU was already taking a sample"),
        (losses.backlog, "because unwinding fell behind"),
    ]
    .iter()
    .filter(|(count, _)| *count > 0)
    .map(|(count, cause)| format!("{} {cause}", with_commas(*count)))
    .collect();
    let lost = format!("{} lost", pluralize(losses.samples(), "sample"));
    if causes.is_empty() {
        return lost;
    }
    format!("{lost} ({})", causes.join(", "))
}

/// Returns the largest defects with their causes and remedies, then the recording's notes.
pub fn advice(profile: &Profile, quality: &Quality) -> Vec<String> {
    let min_samples = (MIN_SHARE * quality.samples as f64).max(1.0);
    let missing_symbols = runtime_advice::missing_symbols(quality, min_samples);
    let notable = |&&(_, count): &&(Defect, u64)| count as f64 >= min_samples;
    let explain = |&(defect, count): &(Defect, u64)| {
        let file = |id| &profile.files[id];
        let cause = match defect {
            // The advice on the JIT runtime's flags already covers both defects.
            Defect::Unsymbolized(id) | Defect::Truncated(_, Some(id))
                if file(id).kind.is_jit() && !missing_symbols.is_empty() =>
            {
                return None;
            }
            Defect::Unsymbolized(id) => why_unsymbolized(file(id)),
            Defect::Truncated(end, id) => why_truncated(&profile.info, end, id.map(file))?,
            Defect::NoDebugInfo(id, toolchain) => {
                why_not_inlined(&profile.info, file(id), toolchain)?
            }
            Defect::SignalStack => "were taken in a signal handler on a sigaltstack: only that \
                stack is copied, so the interrupted code's callers are missing"
                .into(),
        };
        let share = percent(count, quality.samples);
        Some(format!("{share} of samples {cause}."))
    };
    let defects = quality.defects.iter().filter(notable).filter_map(explain);
    let notes = profile.info.notes.iter().map(|note| note.to_string());
    let (python_notes, notes): (Vec<_>, Vec<_>) =
        notes.partition(|it| it.starts_with(NO_FRAMES_NOTE));
    // Report entirely missing symbols and Python frames first.
    let mut lines = [missing_symbols.clone(), python_notes].concat();
    lines.extend(failed_reads::advice(&profile.info, quality, MIN_SHARE));
    if quality.unread as f64 >= (MIN_SHARE * quality.weight as f64).max(1.0) {
        lines.push(format!(
            "{} of the time is under {UNREAD}: preemptions, and waits that ended before their \
             thread was read. Record as root for every stack.",
            percent(quality.unread, quality.weight)
        ));
    }
    lines.extend(runtime_advice::stale_symbols(profile, quality, min_samples));
    lines.extend(loss_advice::idle_target(profile));
    if let Some(coverage) = Coverage::of(&profile.info) {
        lines.extend(loss_advice::unsampled_time(&profile.info, &coverage));
    }
    lines.extend(defects.take(MAX_DEFECTS));
    lines.extend(loss_advice::losses(&profile.info));
    let unwind_stats = &profile.info.unwinding;
    if unwind_stats.compared > 0 {
        lines.push(format!(
            "The kernel module and sysprof-rs both unwound {} samples, and disagree on {}.",
            unwind_stats.compared, unwind_stats.differing
        ));
    }
    lines.extend(Some(profile.info.incomplete.to_string()).filter(|text| !text.is_empty()));
    lines.extend(notes);
    lines
}

fn why_unsymbolized(file: &File) -> String {
    const DEBUG_FILES: &str = "install its debug package, set DEBUGINFOD_URLS or pass --debug-dir";
    let name = file.short_name();
    match (&file.kind, file.symbol_status) {
        (FileKind::Jit { .. }, _) => {
            "were taken in JIT code that is in no perf map or jitdump".into()
        }
        (_, SymbolStatus::Hidden) => {
            "were taken in the kernel, which hides its addresses: record as root, or \
            lower kernel.kptr_restrict"
                .into()
        }
        (FileKind::Pseudo, _) => "were taken at an address outside all known mappings".into(),
        (FileKind::Kernel { .. }, SymbolStatus::Pending) => {
            "were taken in kernel code that the profile has no symbol for".into()
        }
        (FileKind::Kernel { .. }, _) => {
            "were taken in kernel code with no symbol: pass the recorded kernel with --vmlinux"
                .into()
        }
        _ if name.is_empty() => "were taken in code that the profile has no symbol for".into(),
        (_, SymbolStatus::Stripped) => {
            format!("were taken in {name}, which is stripped: {DEBUG_FILES}")
        }
        (_, SymbolStatus::Missing) => {
            format!(
                "were taken in {name}, which was not found at {}: {DEBUG_FILES}",
                file.name()
            )
        }
        (_, SymbolStatus::Changed) => {
            format!("were taken in {name}, which has changed since it ran: {DEBUG_FILES}")
        }
        (_, SymbolStatus::Damaged) => {
            format!("were taken in {name}, which is damaged: {DEBUG_FILES}")
        }
        (_, SymbolStatus::Found | SymbolStatus::Pending) => {
            format!("were taken in code of {name} that has no symbol: {DEBUG_FILES}")
        }
    }
}

fn why_not_inlined(info: &Info, file: &File, toolchain: Toolchain) -> Option<String> {
    let name = file.short_name();
    // Other formats may have lost the lines, and the agent notes debug info that it skips.
    let has_read_binary = info.has_read_binaries()
        && file.symbol_status == SymbolStatus::Found
        && !(info.notes.iter()).any(|it| it.starts_with(&format!("{name} has no lines")));
    let is_packaged = ["/usr/bin", "/usr/sbin", "/usr/lib", "/usr/libexec"]
        .iter()
        .any(|dir| file.path.starts_with(dir));
    let remedy = match toolchain {
        _ if is_packaged => "install its debug package",
        Toolchain::Rust => {
            "set `debug = true` under [profile.release] in Cargo.toml, or pass rustc -g"
        }
        Toolchain::Other => "build it with -g",
    };
    has_read_binary.then(|| {
        format!(
            "were taken in {name}, which has no debug info, so inlined functions are hidden in \
             their callers: {remedy}"
        )
    })
}

fn why_past_stack_copy(info: &Info) -> String {
    const FRAME_POINTERS: &str =
        "that is the maximum, but frame pointers (-fno-omit-frame-pointer) can unwind further";
    let size = info.setup.stack_bytes;
    let is_perf_maximum = size >= PERF_MAX_STACK_BYTES;
    let remedy = match (&*info.backend, loss_advice::larger_rings(info)) {
        // The stack copy size was reduced to fit the ring buffers.
        (_, Some(larger)) if info.setup.stack_is_shrunk => larger,
        ("perf", _) if is_perf_maximum && !info.setup.lacks_module => {
            "that is perf's maximum, but the module has none"
        }
        ("perf" | "perf.data", _) if is_perf_maximum => FRAME_POINTERS,
        ("perf", _) => "raise --stack-size, up to 64k (the default)",
        ("perf.data", _) => {
            "use `perf record --call-graph dwarf,65528`, or use `sysprof-rs record`"
        }
        _ if size >= sysprof_abi::MAX_STACK_BYTES => FRAME_POINTERS,
        _ => "record with a larger --stack-size",
    };
    let too_large = format!("a stack larger than the stack copy: {remedy}");
    let not_resident = "a stack whose copy stopped at a page that was not resident, such as the untouched \
        part of a large local array: frame pointers (-fno-omit-frame-pointer) can unwind past it";
    match info.unwinding.at_absent_page {
        0 => format!("have {too_large}"),
        count if count == info.unwinding.past_copy => format!("have {not_resident}"),
        _ => format!("have {not_resident}; or {too_large}"),
    }
}

fn why_broken(file: Option<&File>) -> String {
    let Some(file) = file.filter(|file| file.kind != FileKind::Pseudo) else {
        return "could not be unwound past an address outside all known mappings".into();
    };
    let name = file.short_name();
    let cause = match (&file.kind, file.symbol_status) {
        (FileKind::Jit { .. }, _) => {
            return "could not be unwound past JIT code with no frame pointer: have \
                the runtime keep one (java -XX:+PreserveFramePointer)"
                .into();
        }
        (_, SymbolStatus::Missing) => "whose file, and so its unwind tables, could not be opened",
        (_, SymbolStatus::Changed) => "whose file changed before its unwind tables were read",
        (_, SymbolStatus::Damaged) => "whose file is damaged",
        _ => {
            "which has no usable CFI or frame pointer there: unless that is hand-written \
             assembly, build it with -fasynchronous-unwind-tables or -fno-omit-frame-pointer"
        }
    };
    format!("could not be unwound past {name}, {cause}")
}

fn why_truncated(info: &Info, status: UnwindStatus, file: Option<&File>) -> Option<String> {
    Some(match status {
        UnwindStatus::PastStackCopy => why_past_stack_copy(info),
        UnwindStatus::TooDeep => {
            "have more frames than the limit, and are shown under a [truncated] root frame".into()
        }
        UnwindStatus::Broken => why_broken(file),
        // `file` is set only if unwinding stopped in JIT code. In an imported profile (empty
        // `unwind`), JIT code may be a legitimate stack root.
        UnwindStatus::Unknown if file.is_some() && !info.unwind.is_empty() => why_broken(file),
        _ => match (&*info.unwind, &*info.backend) {
            // A note stored with the recording already says that no stacks were recorded.
            ("none", _) => return None,
            ("fp", _) => "have a truncated stack, as is typical without frame pointers: \
                record with --unwind auto"
                .into(),
            (_, "perf.data" | "syscap") => "have a truncated stack: `sysprof-rs record` \
                also unwinds code without frame pointers"
                .into(),
            // An imported profile may be from a language whose stacks have no `main`.
            _ => return None,
        },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rebuilding_is_advised_only_for_readable_binaries() {
        let library = File::new(FileKind::ELF, "libz.so");
        assert!(why_broken(Some(&library)).contains("-fasynchronous-unwind-tables"));
        let missing = File {
            symbol_status: SymbolStatus::Missing,
            ..library
        };
        let jit = File::new(FileKind::JIT, "/tmp/perf-1.map");
        for (file, cause) in [(missing, "not be opened"), (jit, "the runtime")] {
            let advice = why_broken(Some(&file));
            assert!(
                advice.contains(cause) && !advice.contains("build"),
                "{advice}"
            );
        }
    }
}
