//! Prints a comparison of two profiles, as text or as JSON.

use std::io::{self, Write};

use serde_json::json;

use super::Style;
use super::numbers::{counted, quantity};
use super::table::Table;
use crate::analysis::{Calls, Change, Comparison, Shift};

/// Of the changes within noise, the largest few are shown, to give the scale of it.
const MAX_NOISE: usize = 5;

/// One of the two profiles.
pub struct Side<'a> {
    pub name: &'a str,
    pub calls: &'a Calls,
    pub lost: u64,
}

/// Changes below `least` points are set apart with the noise; `most` limits each table.
pub fn write_text(
    sides: &[Side; 2],
    comparison: &Comparison,
    (least, most): (f64, usize),
    style: Style,
    out: &mut dyn Write,
) -> io::Result<()> {
    for (label, Side { name, calls, lost }) in ["Before:", "After: "].iter().zip(sides) {
        let amount = quantity(calls.weight(), calls.measure.unit);
        writeln!(out, "{} {name}, {amount}, {lost} lost", style.bold(label))?;
    }
    writeln!(out, "Changes are in points of each profile's own 100%.\n")?;
    let with_sign = |sign: Option<bool>| -> Vec<&Change> {
        let fits = |change: &&Change| change.real_points(least).map(|p| p > 0.0) == sign;
        comparison.changes.iter().filter(fits).collect()
    };
    let (hotter, colder) = (with_sign(Some(true)), with_sign(Some(false)));
    if hotter.is_empty() && colder.is_empty() {
        let is_real = |change: &Change| change.real_points(0.0).is_some();
        match comparison.changes.iter().any(is_real) {
            true => writeln!(
                out,
                "Every change beyond noise is under {least} point(s).\n"
            )?,
            false => writeln!(
                out,
                "No function changed by more than sampling noise explains.\n"
            )?,
        }
    }
    let mut noise = with_sign(None);
    noise.retain(|change| change.own.points().abs() >= 0.05);
    let apart = style.dim(format!("Within noise, or under {least} point(s)"));
    for (title, changes, most) in [
        (style.hot("Hotter"), hotter, most),
        (style.cold("Colder"), colder, most),
        (apart, noise, most.min(MAX_NOISE)),
    ] {
        if changes.is_empty() {
            continue;
        }
        let shown = &changes[..changes.len().min(most)];
        let all = counted(changes.len() as u64, "function");
        match shown.len() < changes.len() {
            true => writeln!(out, "{title}: the first {} of {all}", shown.len())?,
            false => writeln!(out, "{title}: {all}")?,
        }
        let rows = shown.iter().map(|change| (cells(change), &change.symbol));
        let table = Table {
            headings: vec![
                "Self was",
                "is",
                "Change",
                "Noise",
                "Total was",
                "is",
                "Change",
            ],
            subject: "Function",
            rows: rows.collect(),
        };
        table.write(style, out)?;
    }
    Ok(())
}

fn cells(Change { own, total, .. }: &Change) -> Vec<String> {
    let figures = |shift: &Shift| {
        [
            format!("{:.1}%", shift.before),
            format!("{:.1}%", shift.after),
            format!("{:+.1}", shift.points()),
        ]
    };
    [
        &figures(own)[..],
        &[format!("±{:.1}", own.noise)],
        &figures(total),
    ]
    .concat()
}

pub fn write_json(
    sides: &[Side; 2],
    comparison: &Comparison,
    least: f64,
    out: &mut dyn Write,
) -> io::Result<()> {
    let side = |Side { name, calls, lost }: &Side| json!({"file": name, "samples": calls.samples, "weight": calls.weight(), "lost": lost});
    let shift = |shift: &Shift| {
        let Shift {
            before,
            after,
            noise,
        } = shift;
        json!({"before": before, "after": after, "change": shift.points(), "noise": noise})
    };
    let function = |change: &Change| {
        json!({
            "name": change.symbol.title(),
            "self": shift(&change.own),
            "total": shift(&change.total),
            "significant": change.real_points(least).is_some(),
        })
    };
    let report = json!({
        "before": side(&sides[0]),
        "after": side(&sides[1]),
        "functions": comparison.changes.iter().map(function).collect::<Vec<_>>(),
    });
    writeln!(out, "{report:#}")
}
