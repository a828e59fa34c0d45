//! Encodes one profile as data for the HTML report.

use anyhow::Result;
use itertools::Itertools;
use serde_json::{Value, json};

use super::columns::Columns;
use super::rows::{self, LIMITS};
use super::symbols::{Numbered, Numbering, SymbolTable};
use super::tables::Tables;
use super::{Options, code, tasks};
use crate::analysis::{CallTree, Filter, Grouping, Measure, Quality, Selection, spikes_by_clock};
use crate::profile::{EMPTY_STACK, Sample, ThreadId};
use crate::ui::report::{is_sound, quality_lines, recorded_line};

pub struct Encoded {
    pub data: Value,
    pub symbols: Vec<Numbered>,
    pub has_code: bool,
    pub is_downsampled: bool,
}

/// Encodes the samples of all events that pass the filter of `selection`. The report initially
/// shows that selection's event.
pub fn encode(
    selection: &Selection,
    options: &Options,
    numbering: &mut Numbering,
    columns: &mut Columns,
) -> Result<Encoded> {
    let profile = selection.profile;
    let info = &profile.info;
    let measures = per_measure(selection)?;
    // Skip `wall`, which is derived from other events.
    let is_event = |it: &&Selection| factors(it).iter().filter(|&&it| it > 0).count() == 1;
    let events: Vec<&Selection> = measures.iter().filter(is_event).collect();
    let mut rows = rows::collect(&events);
    let downsampling = rows::downsample_to_fit(profile, &mut rows, LIMITS);

    let call_tree = CallTree::for_display(selection, Grouping::Function);
    let mut tables = Tables::new(SymbolTable::new(&call_tree, numbering), &rows);
    let stacks = tables.encode_stacks(profile, &rows, columns);
    let wait_calls = tables.encode_wait_calls(profile, &rows);
    let rows = tables.encode_rows(&rows, columns);
    let frames = tables.encode_frames(selection, columns);
    let tasks = tasks::encode(selection, &tables.threads, &call_tree, &mut tables.symbols);
    let code = if options.no_source {
        Vec::new()
    } else {
        code::encode(selection, &call_tree, &events, &options.search, &mut tables)?
    };
    let time = selection.filter().time.clone().unwrap_or(0..u64::MAX);
    let has_code = code.iter().any(code::FunctionCode::has_content);
    let data = json!({
        "target": info.target,
        "fileName": info.file_name,
        "recorded": recorded_line(info),
        "backend": info.backend,
        "kernel": info.kernel,
        "cpus": info.cpus,
        "duration": info.duration,
        "clock": info.gaps.as_ref().map(|_| info.start_time()),
        "gaps": Vec::from_iter(info.gaps.iter().flatten().map(|it| [it.start, it.end])),
        "from": time.start,
        "to": (time.end < u64::MAX).then_some(time.end),
        "events": info.events,
        "measures": measures.iter().map(encode_measure).collect::<Value>(),
        "measure": selection.measure.name,
        "downsampling": downsampling,
        "noSource": options.no_source,
        "hasCode": has_code,
        "hasAddresses": profile.locations.iter().any(|it| it.offset != 0),
        "hasWakeups": !profile.wakeups.is_empty(),
        "waitCalls": wait_calls,
        "tasks": tasks,
        "stacks": stacks,
        "frames": frames,
        "rows": rows,
        "code": code,
        "paths": Vec::from_iter(&tables.paths),
        "symbols": tables.symbols.encode(profile),
    });
    Ok(Encoded {
        data,
        symbols: tables.symbols.into_numbered(),
        has_code,
        is_downsampled: downsampling > 1,
    })
}

/// Returns one selection for each event, and one for `wall` time if the profile has it.
fn per_measure<'a>(selection: &Selection<'a>) -> Result<Vec<Selection<'a>>> {
    let measures = Measure::all(&selection.profile.info);
    // As with `-e`, a duplicate name refers to the first such event.
    let names = measures.iter().map(|it| it.name.to_string()).unique();
    let select = |name| {
        let filter = Filter {
            event: Some(name),
            ..selection.filter().clone()
        };
        Selection::new(selection.profile, &filter)
    };
    names.map(select).collect()
}

/// Returns the multiplier that the selection applies to each event's weights, or 0 to exclude it.
fn factors(selection: &Selection) -> Vec<u64> {
    let factor = |(event, _)| {
        let sample = Sample {
            event,
            ..Sample::new(ThreadId(0), EMPTY_STACK)
        };
        selection.measure.weigh(&sample).unwrap_or(0)
    };
    let events = (0..=u8::MAX).zip(&selection.profile.info.events);
    events.map(factor).collect()
}

fn encode_measure(selection: &Selection) -> Value {
    let quality = Quality::new(selection);
    let spikes = spikes_by_clock(selection).into_iter();
    json!({
        "name": selection.measure.name,
        "unit": selection.measure.unit,
        "factors": factors(selection),
        "unfiltered": selection.unfiltered_weight(),
        "quality": quality_lines(selection.profile, &quality),
        "isSound": is_sound(selection.profile, &quality),
        "spikes": Vec::from_iter(spikes.map(|it| [it.start, it.end])),
    })
}
