//! Builds the optional keys of the JSON report: groups, callers, lines, annotations, and waits
//! (off-CPU intervals) grouped by the stack that blocked.

use serde_json::{Map, Value, json};

use super::sources::Sources;
use super::{Format, MAX_DETAILED, Report, annotate, groups, stretches, waits};
use crate::analysis::{
    Annotation, Blame, FunctionCost, Group, GroupBy, InstructionCost, NodeId, Position,
    PositionCost, ROOT, WaitSite, hot_lines,
};
use crate::profile::{FunctionId, ThreadId};

pub fn parts(report: &Report) -> Map<String, Value> {
    let mut parts = Map::new();
    if report.options.by == Some(GroupBy::Time) {
        let all = stretches::json(report).into_iter();
        parts.insert("groups".into(), all.map(without_nulls).collect());
    } else if let Some(by) = report.options.by {
        let (all, _) = groups::groups_to_show(report, by, usize::MAX);
        let all = all.iter().map(|it| group(report, it));
        parts.insert("groups".into(), all.collect());
    }
    let per_function = |encode: fn(&Report, &FunctionCost) -> Value| {
        let functions = report.hot_functions(MAX_DETAILED);
        functions.iter().map(|it| encode(report, it)).collect()
    };
    let (key, part): (&str, Value) = match report.options.format {
        Format::Callers => ("callers", per_function(callers)),
        Format::Lines => ("lines", per_function(lines)),
        Format::Annotate => {
            let all = annotate::annotations_to_show(report).into_iter();
            (
                "annotations",
                all.map(|it| annotation(report, &it)).collect(),
            )
        }
        Format::Waits => {
            let shown = waits::sites_to_show(report, usize::MAX);
            parts.insert("idle_threads".into(), shown.idle_threads.into());
            let idle = shown.idle.into_iter().map(|site| (site, None));
            let limit = report.options.limit.unwrap_or(usize::MAX);
            let sites = shown.sites.into_iter().chain(idle).take(limit);
            let sites = sites.filter(|(site, _)| site.total >= report.min_weight.unwrap_or(0));
            let encode = |(site, blame)| wait_site(report, &site, blame);
            ("waits", sites.map(encode).collect())
        }
        Format::Tree | Format::Flat | Format::Folded | Format::Json => return parts,
    };
    parts.insert(key.into(), part);
    parts
}

fn without_nulls(mut object: Value) -> Value {
    if let Some(keys) = object.as_object_mut() {
        keys.retain(|_, value| !value.is_null());
    }
    object
}

fn name(report: &Report, function: FunctionId) -> String {
    report.call_tree.symbol(function.0).full_name()
}

fn group(report: &Report, group: &Group) -> Value {
    let process = group.process;
    let known = |text: &str| (!text.is_empty()).then(|| text.to_string());
    without_nulls(json!({
        "name": group.name,
        "weight": group.weight,
        "samples": group.samples,
        "hottest": group.hottest.map(|(function, _)| name(report, function)),
        "pid": group.pid,
        "tid": group.tid,
        "threads": group.threads,
        "process": group.process_name,
        "parent": process.map(|it| it.parent).filter(|&pid| pid != 0),
        "start_us": process.and_then(|it| it.start),
        "end_us": process.and_then(|it| it.end),
        "command_line": process.and_then(|it| known(&it.command_line)),
        "cgroup": process.and_then(|it| known(&it.cgroup)),
    }))
}

/// Encodes a function's callers as a flat list, because JSON parsers limit nesting depth. An
/// indirect caller's `callee` is the index of an earlier entry.
fn callers(report: &Report, function: &FunctionCost) -> Value {
    let call_tree = report.call_tree;
    let title = |symbol| call_tree.symbol(symbol).full_name();
    let list: Vec<Value> = if report.options.depth > 1 {
        let tree = call_tree.ancestors(function.symbol, report.options.depth);
        let caller = |id: NodeId| {
            let node = &tree[id];
            let callee = (node.parent != ROOT).then(|| node.parent - 1);
            json!({"name": title(node.call.symbol()), "total": node.total, "callee": callee})
        };
        tree.ids().skip(1).map(caller).collect()
    } else {
        let direct = call_tree.callers(function.symbol).into_iter();
        direct
            .map(|it| json!({"name": title(it.symbol), "self": it.self_weight, "total": it.total}))
            .collect()
    };
    json!({"function": title(function.symbol), "callers": list})
}

fn lines(report: &Report, function: &FunctionCost) -> Value {
    let line = |cost: PositionCost| match cost.position {
        Position::Line(file, line) => {
            json!({"file": file, "line": line, "self": cost.self_weight, "total": cost.total})
        }
        Position::Address(address) => {
            json!({"address": format!("{address:#x}"), "self": cost.self_weight, "total": cost.total})
        }
    };
    let id = FunctionId(function.symbol);
    let lines = hot_lines(report.selection, id).into_iter().map(line);
    json!({"function": name(report, id), "lines": lines.collect::<Value>()})
}

fn annotation(report: &Report, annotation: &Annotation) -> Value {
    let mut sources = Sources::new(report, annotation.function);
    let instruction = |cost: &InstructionCost| {
        let instruction = &cost.instruction;
        let source = instruction.source.as_ref();
        without_nulls(json!({
            // Kernel addresses do not fit in a JavaScript number.
            "address": format!("{:#x}", instruction.address.0),
            "text": instruction.text,
            "self": cost.self_weight,
            "total": cost.total,
            "target": instruction.target,
            "inlined": instruction.inlined,
            "file": source.map(|(file, _)| file),
            "line": source.map(|(_, line)| line),
            "source": source.and_then(|(file, line)| sources.line(file, *line)),
        }))
    };
    let costs = annotation.instructions.iter().flatten();
    let instructions: Vec<_> = costs.map(instruction).collect();
    let mut notes = sources.warnings;
    let missing = annotation.instructions.as_ref().err();
    notes.extend(missing.map(|&why| annotate::why_no_code(report, annotation.function, why)));
    json!({
        "function": name(report, annotation.function),
        "self": annotation.self_weight,
        "total": annotation.total,
        "instructions": instructions,
        "notes": notes,
    })
}

fn wait_site(report: &Report, site: &WaitSite, blame: Option<Blame>) -> Value {
    let names = |functions: &[FunctionId]| -> Vec<String> {
        functions.iter().map(|&id| name(report, id)).collect()
    };
    let thread = |id: ThreadId| {
        let thread = &report.selection.profile.threads[id];
        json!({"name": thread.name, "pid": thread.pid, "tid": thread.tid})
    };
    let wakers = site.wakers.iter().map(|waker| {
        json!({
            "thread": waker.thread.map(thread),
            "other_threads": waker.other_threads,
            "stack": names(&waker.functions),
            "count": waker.count,
            "total_us": waker.total,
            "longest_us": waker.longest,
        })
    });
    let longest = &site.longest;
    let waker = longest.wake.map(|wake| {
        let stack = names(&report.selection.functions(wake.stack));
        json!({"thread": wake.waker.map(thread), "stack": stack})
    });
    json!({
        "stack": names(&site.functions),
        "preempted": site.preempted,
        "idle": site.idle_threads > 0,
        "count": site.count,
        "total_us": site.total,
        "median_us": site.median,
        "stall": site.has_stall(),
        "longest": {
            "start_us": longest.start,
            "duration_us": longest.length,
            "thread": thread(longest.thread),
            "waker": waker,
            "held_by": blame.map(|it| json!({
                "thread": thread(it.thread),
                "stack": names(&it.functions),
                "duration_us": it.duration,
            })),
        },
        "wakers": wakers.collect::<Vec<_>>(),
    })
}
