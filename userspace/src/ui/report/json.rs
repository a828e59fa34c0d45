//! Writes the JSON report. Keys may be added but never removed; docs/reading.md lists them.

use std::io::Write;

use anyhow::Result;
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::{Report, json_parts, quality, table};
use crate::analysis::{Coverage, FunctionCost, Kind, Quality};
use crate::profile::{Labels, Losses, Unit};

#[derive(Serialize)]
struct Json<'a> {
    backend: &'a str,
    target: &'a str,
    event: &'a str,
    events: Vec<&'a str>,
    unit: Unit,
    period_ns: Option<u64>,
    started: Option<u64>,
    duration_us: u64,
    #[serde(skip_serializing_if = "str::is_empty")]
    host: &'a str,
    #[serde(skip_serializing_if = "Labels::is_empty")]
    labels: &'a Labels,
    samples: u64,
    weight: u64,
    lost: u64,
    losses: Losses,
    /// The share of the target's CPU time that samples account for.
    coverage: Option<f64>,
    unwound_in_kernel: Option<f64>,
    /// The share of complete stacks.
    whole_stacks: Option<f64>,
    /// The share of samples whose leaf frame is symbolized.
    named_leaves: Option<f64>,
    notes: Vec<String>,
    functions: Vec<Function<'a>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    files: Vec<FileRead<'a>>,
    /// The optional keys, such as `callers`.
    #[serde(flatten)]
    parts: serde_json::Map<String, serde_json::Value>,
}

#[derive(Serialize)]
struct Function<'a> {
    name: String,
    file: &'a str,
    kernel: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    python: bool,
    #[serde(rename = "self")]
    self_weight: u64,
    total: u64,
    /// For an own function, its self weight with `--mine`.
    #[serde(skip_serializing_if = "Option::is_none")]
    mine: Option<u64>,
    #[serde(skip_serializing_if = "is_zero")]
    sleeping: u64,
    #[serde(skip_serializing_if = "is_zero")]
    preempted: u64,
    #[serde(skip_serializing_if = "is_zero")]
    bytes: u64,
}

#[derive(Serialize)]
struct FileRead<'a> {
    path: &'a str,
    events: u64,
    bytes: u64,
}

fn is_zero(number: &u64) -> bool {
    *number == 0
}

pub fn write(report: &Report, quality: &Quality, out: &mut dyn Write) -> Result<()> {
    let (selection, call_tree) = (report.selection, report.call_tree);
    let info = &selection.profile.info;
    let own = FxHashMap::from_iter(call_tree.own_weights());
    let function = |cost: &FunctionCost| {
        let symbol = call_tree.symbol(cost.symbol);
        Function {
            name: symbol.full_name(),
            file: &symbol.file,
            kernel: symbol.kind == Kind::Kernel,
            python: symbol.kind == Kind::Runtime(crate::profile::Language::Python),
            self_weight: cost.self_weight,
            total: cost.total,
            mine: (symbol.is_own).then(|| own.get(&cost.symbol).copied().unwrap_or(0)),
            sleeping: cost.sleeping,
            preempted: cost.preempted,
            bytes: cost.bytes,
        }
    };
    let file = |cost: &FunctionCost| FileRead {
        path: &call_tree.symbol(cost.symbol).name,
        events: cost.total,
        bytes: cost.bytes,
    };
    let json = Json {
        backend: &info.backend,
        target: &info.target,
        event: &call_tree.measure.name,
        events: info.events.iter().map(|event| &*event.name).collect(),
        unit: call_tree.measure.unit,
        period_ns: call_tree.measure.period_ns,
        started: Some(info.started).filter(|&seconds| seconds > 0),
        duration_us: info.duration,
        host: &info.host,
        labels: &info.labels,
        samples: call_tree.samples,
        weight: call_tree.total_weight(),
        lost: info.losses.samples(),
        losses: info.losses,
        coverage: Coverage::of(info).map(|coverage| coverage.share()),
        unwound_in_kernel: info.unwound_in_kernel(),
        whole_stacks: quality.complete_stacks(),
        named_leaves: quality.symbolized_leaves(),
        notes: quality::advice(selection.profile, quality),
        functions: report
            .first_functions(usize::MAX)
            .iter()
            .map(function)
            .collect(),
        files: table::files(call_tree).iter().map(file).collect(),
        parts: json_parts::parts(report),
    };
    // Convert to `io::Error`, so that a broken pipe is recognised and exits quietly.
    serde_json::to_writer_pretty(&mut *out, &json).map_err(std::io::Error::from)?;
    Ok(writeln!(out)?)
}
