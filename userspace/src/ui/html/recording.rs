//! Encodes one profile as data for the HTML report.

use anyhow::Result;
use itertools::Itertools;
use serde_json::{Value, json};

use super::columns::Columns;
use super::rows::{self, LIMITS};
use super::tables::Tables;
use super::{Options, code};
use crate::analysis::{CallTree, Filter, Grouping, Measure, Quality, Selection};
use crate::profile::{EMPTY_STACK, Sample, ThreadId};
use crate::ui::report::{quality_lines, recorded_line};

pub struct Encoded {
    pub data: Value,
    pub has_code: bool,
    pub is_downsampled: bool,
}

/// Encodes the samples of all events that pass the filter of `selection`. The report initially
/// shows that selection's event.
pub fn encode(selection: &Selection, options: &Options, columns: &mut Columns) -> Result<Encoded> {
    let profile = selection.profile;
    let info = &profile.info;
    let measures = per_measure(selection)?;
    // Skip `wall`, which is derived from other events.
    let is_event = |it: &&Selection| factors(it).iter().filter(|&&it| it > 0).count() == 1;
    let events: Vec<&Selection> = measures.iter().filter(is_event).collect();
    let mut rows = rows::collect(&events);
    let downsampling = rows::downsample_to_fit(profile, &mut rows, LIMITS);

    let call_tree = CallTree::for_display(selection, Grouping::Function);
    let mut tables = Tables::new(&call_tree);
    let stacks = tables.encode_stacks(profile, &rows, columns);
    let rows = tables.encode_rows(&rows, columns);
    let frames = tables.encode_frames(selection, columns);
    let tasks = tables.encode_threads(profile, &call_tree);
    let code = if options.no_source {
        Vec::new()
    } else {
        code::encode(selection, &call_tree, &events, &options.search, &mut tables)?
    };
    let time = selection.filter().time.clone().unwrap_or(0..u64::MAX);
    let has_code = code.iter().any(code::FunctionCode::has_content);
    let data = json!({
        "target": info.target,
        "recorded": recorded_line(info),
        "backend": info.backend,
        "kernel": info.kernel,
        "cpus": info.cpus,
        "duration": info.duration,
        "from": time.start,
        "to": (time.end < u64::MAX).then_some(time.end),
        "events": info.events,
        "measures": measures.iter().map(encode_measure).collect::<Value>(),
        "measure": selection.measure.name,
        "downsampling": downsampling,
        "noSource": options.no_source,
        "hasCode": has_code,
        "tasks": tasks,
        "stacks": stacks,
        "frames": frames,
        "rows": rows,
        "code": code,
        "paths": Vec::from_iter(&tables.paths),
        "symbols": tables.encode_symbols(&call_tree),
    });
    Ok(Encoded {
        data,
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
    json!({
        "name": selection.measure.name,
        "unit": selection.measure.unit,
        "factors": factors(selection),
        "unfiltered": selection.unfiltered_weight(),
        "quality": quality_lines(selection.profile, &Quality::new(selection)),
    })
}
