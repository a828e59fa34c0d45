//! Prints a comparison of two profiles, as text or as JSON.

use std::io::{self, Write};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::Style;
use super::numbers::{duration, pluralize, with_commas, with_unit};
use super::table::Table;
use crate::analysis::{
    Basis, CallTree, Change, Comparison, Coverage, Delta, Filter, Run, Scale, Selection, UNSAMPLED,
    UnattributedTime, WALL,
};
use crate::profile::Profile;

/// The number of insignificant changes shown, to indicate the size of the noise.
const MAX_INSIGNIFICANT: usize = 5;
/// Limit on the rows of callers. Every caller's total changes too, but a few locate the call.
const MAX_CALLERS: usize = 5;

/// One of the compared profiles.
pub struct Recording {
    pub name: String,
    pub call_tree: CallTree,
    pub unattributed: UnattributedTime,
    pub lost: u64,
    /// The share of the target's CPU time that samples account for.
    pub coverage: Option<Coverage>,
}

impl Recording {
    pub fn new(name: String, profile: &Profile, filter: &Filter) -> Result<Self> {
        let selection = Selection::new(profile, filter).with_context(|| name.clone())?;
        let (call_tree, unattributed) = UnattributedTime::of(&selection);
        Ok(Self {
            name,
            call_tree,
            unattributed,
            lost: profile.info.losses.samples(),
            coverage: Coverage::of(&profile.info),
        })
    }
}

pub fn runs_of(recordings: &[Recording]) -> Vec<Run<'_>> {
    let runs = recordings.iter().map(|it| Run {
        call_tree: &it.call_tree,
        unattributed: it.unattributed,
    });
    runs.collect()
}

#[derive(Clone, Copy)]
pub struct Diff<'a> {
    /// `[before, after]`. Neither is empty.
    pub sides: [&'a [Recording]; 2],
    pub comparison: &'a Comparison,
    pub basis: Basis,
    /// Changes below this percentage of the overall amount are listed as insignificant.
    pub min_change: f64,
    pub max_rows: usize,
    /// If rates are compared, the microseconds to which every recording is scaled.
    pub period: Option<u64>,
    /// The result of `bench`, which replaces the headline.
    pub verdict: Option<&'a str>,
}

impl<'a> Diff<'a> {
    pub fn new(sides: [&'a [Recording]; 2], comparison: &'a Comparison) -> Self {
        Self {
            sides,
            comparison,
            basis: Basis::Amount,
            min_change: 1.0,
            max_rows: 20,
            period: None,
            verdict: None,
        }
    }

    /// Returns all runs, with the "before" side first.
    pub fn runs(&self) -> Vec<Run<'a>> {
        self.sides.map(runs_of).concat()
    }

    /// Returns the name of the compared quantity, such as "CPU time".
    pub fn subject(&self) -> String {
        let measure = &self.sides[0][0].call_tree.measure;
        match self.comparison.scale {
            Some(Scale::Microseconds) if measure.period_ns.is_some() => "CPU time".into(),
            Some(Scale::Microseconds) if &*measure.name == WALL => "Wall time".into(),
            Some(Scale::Microseconds) => format!("{} time", measure.name),
            Some(Scale::Events) => measure.name.to_string(),
            Some(Scale::Samples) | None => "Samples".into(),
        }
    }

    /// Formats an amount to about three significant digits, with its unit.
    fn amount(&self, amount: f64) -> String {
        let (number, unit) = match self.comparison.scale {
            Some(Scale::Microseconds) if amount == 0.0 => (0.0, ""),
            Some(Scale::Microseconds) if amount < 999.5 => (amount, " µs"),
            Some(Scale::Microseconds) if amount < 999.5e3 => (amount / 1e3, " ms"),
            Some(Scale::Microseconds) => (amount / 1e6, " s"),
            _ if amount < 1e6 => return with_commas(amount.round() as u64),
            _ if amount < 999.5e6 => (amount / 1e6, " M"),
            _ => (amount / 1e9, " G"),
        };
        let decimals = match unit {
            "" | " µs" => 0,
            _ if number >= 99.95 => 0,
            _ if number >= 9.995 || unit == " ms" => 1,
            _ => 2,
        };
        format!("{number:.decimals$}{unit}")
    }

    fn signed_amount(&self, change: f64) -> String {
        match self.amount(change.abs()) {
            zero if zero == "0" => zero,
            size if change < 0.0 => format!("-{size}"),
            size => format!("+{size}"),
        }
    }

    /// Formats the overall change: `CPU time -47%: 1.22 s → 650 ms (noise ±7%)`.
    pub fn headline(&self) -> String {
        let overall = self.comparison.overall;
        if let Some(verdict) = self.verdict {
            return verdict.into();
        }
        if self.comparison.scale.is_none() {
            return "The two sides count different things, so only their shares are compared."
                .into();
        }
        let percent = overall.percent(overall.change());
        let decimals = if percent.abs() < 9.95 { 1 } else { 0 };
        format!(
            "{} {percent:+.decimals$}%: {} → {}{} ({}noise ±{:.1}%)",
            self.subject(),
            self.amount(overall.before),
            self.amount(overall.after),
            (self.period).map_or(String::new(), |it| format!(" per {}", duration(it))),
            if overall.is_significant(0.0) {
                ""
            } else {
                "within "
            },
            overall.percent(overall.noise),
        )
    }

    /// Returns notes on how to interpret the numbers.
    pub fn notes(&self) -> Vec<String> {
        let mut notes = Vec::new();
        if self.comparison.scale == Some(Scale::Samples) {
            notes.push("Sample counts reflect time only if both sides were sampled at one rate.");
        }
        let is_unsampled =
            |it: &Change| &*it.symbol.name == UNSAMPLED && it.self_amount.is_significant(0.0);
        if self.basis == Basis::Amount && self.comparison.changes.iter().any(is_unsampled) {
            notes.push("Unsampled CPU time has changed. It has no stacks: see [unsampled].");
        }
        if self.comparison.cpu_wait.is_some() {
            notes.push("Waiting for a CPU depends on the machine's load, and is left out.");
        }
        if self.basis == Basis::Share {
            notes.push("Changes are in percentage points of each profile's total.");
        }
        notes.push(match self.sides.map(<[_]>::len) {
            [1, 1] => "Noise is sampling error only; repeat runs (--vs) to see run-to-run noise.",
            _ => "Values are means over the runs, and noise includes run-to-run variance.",
        });
        let notes = notes.into_iter().map(String::from);
        self.rate_note().into_iter().chain(notes).collect()
    }

    fn rate_note(&self) -> Option<String> {
        let period = self.period.filter(|_| self.basis == Basis::Amount)? as f64;
        let scale = self.sides[0][0].unattributed.time_scale?;
        let [before, after] = [period / scale, period].map(|it| duration(it as u64));
        let mut note = format!("Rates are compared: the {before} before are scaled to {after}.");
        if self.sides[0][0].call_tree.measure.period_ns.is_some() {
            let Delta { before, after, .. } = self.comparison.overall;
            note += &format!(
                " CPUs busy: {:.2} → {:.2}.",
                before / period,
                after / period
            );
        }
        Some(note)
    }

    fn write_heading(&self, style: Style, out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "{}", style.bold(style.wrap(&self.headline())))?;
        for (label, side) in ["Before:", "After: "].into_iter().zip(self.sides) {
            let name = match side.len() {
                1 => side[0].name.clone(),
                runs => format!("{runs} runs from {}", side[0].name),
            };
            let unit = side[0].call_tree.measure.unit;
            let weight = with_unit(sum(side, |it| it.call_tree.total_weight()), unit);
            let lost = with_commas(sum(side, |it| it.lost));
            let line = format!("{label} {name}, {weight}, {lost} lost");
            writeln!(out, "{}", style.wrap(&line))?;
        }
        for note in self.notes() {
            writeln!(out, "{}", style.dim(style.wrap(&note)))?;
        }
        writeln!(out)
    }

    pub fn write_text(&self, style: Style, out: &mut dyn Write) -> io::Result<()> {
        self.write_heading(style, out)?;
        self.write_changes(style, out)?;
        self.write_rest(style, out)
    }

    /// Returns the significant rises (`Some(true)`) or falls, or with `None` all other changes.
    fn with_sign(&self, sign: Option<bool>) -> Vec<&Change> {
        let min_change = self.comparison.threshold(self.basis, self.min_change);
        let fits = |it: &&Change| {
            it.significant_change(self.basis, min_change)
                .map(|by| by > 0.0)
                == sign
        };
        self.comparison.changes.iter().filter(fits).collect()
    }

    fn threshold_text(&self) -> String {
        match self.basis {
            Basis::Amount => format!("{}% of the whole", self.min_change),
            Basis::Share => format!("{} point(s)", self.min_change),
        }
    }

    /// Writes the tables of the significant changes.
    pub fn write_changes(&self, style: Style, out: &mut dyn Write) -> io::Result<()> {
        let (comparison, basis) = (self.comparison, self.basis);
        let min_change = comparison.threshold(basis, self.min_change);
        let (more, less) = match basis {
            Basis::Amount if comparison.scale == Some(Scale::Events) => ("More", "Fewer"),
            Basis::Amount => ("Slower", "Faster"),
            Basis::Share => ("Hotter", "Colder"),
        };
        let threshold_text = self.threshold_text();
        let mut tables = [
            (style.red(more), self.with_sign(Some(true))),
            (style.blue(less), self.with_sign(Some(false))),
        ];
        // Print first the table that explains the overall change.
        if basis == Basis::Amount && comparison.overall.change() < 0.0 {
            tables.reverse();
        }
        if tables.iter().all(|(_, changes)| changes.is_empty()) {
            let is_significant = |change: &Change| change.significant_change(basis, 0.0).is_some();
            if comparison.changes.iter().any(is_significant) {
                writeln!(
                    out,
                    "Every change beyond noise is under {threshold_text}.\n"
                )?;
            } else {
                writeln!(out, "No function changed by more than noise explains.\n")?;
            }
        }
        for (title, changes) in tables {
            let in_self = |change: &&Change| change.deltas(basis)[0].is_significant(min_change);
            let (in_self_weight, mut callers): (Vec<_>, Vec<_>) =
                changes.into_iter().partition(in_self);
            // The few rows must not all go to the library or kernel functions around a change.
            callers.retain(|it| !it.symbol.kind.is_wait());
            if callers.iter().any(|it| it.symbol.is_own) {
                callers.retain(|it| it.symbol.is_own);
            }
            self.write_table(&title, &in_self_weight, self.max_rows, style, out)?;
            let title = format!("{title} in their callees");
            self.write_table(&title, &callers, self.max_rows.min(MAX_CALLERS), style, out)?;
        }
        Ok(())
    }

    /// Writes the changes that do not count.
    fn write_rest(&self, style: Style, out: &mut dyn Write) -> io::Result<()> {
        let (comparison, basis, threshold_text) =
            (self.comparison, self.basis, self.threshold_text());
        if let (Basis::Amount, Some(change)) = (basis, &comparison.cpu_wait) {
            writeln!(out, "{}", style.dim("Left out"))?;
            self.write_rows(&[change], style, out)?;
        }
        let visible = comparison.threshold(basis, 0.05);
        let mut noise = self.with_sign(None);
        noise.retain(|change| change.deltas(basis)[0].change().abs() >= visible);
        let title = style.dim(format!("Within noise, or under {threshold_text}"));
        self.write_table(
            &title,
            &noise,
            self.max_rows.min(MAX_INSIGNIFICANT),
            style,
            out,
        )
    }

    fn write_table(
        &self,
        title: &str,
        changes: &[&Change],
        max_rows: usize,
        style: Style,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        let shown = &changes[..changes.len().min(max_rows)];
        let all = pluralize(changes.len() as u64, "function");
        match shown.len() {
            0 => return Ok(()),
            count if count < changes.len() => writeln!(out, "{title}: the first {count} of {all}")?,
            _ => writeln!(out, "{title}: {all}")?,
        }
        self.write_rows(shown, style, out)
    }

    fn write_rows(&self, changes: &[&Change], style: Style, out: &mut dyn Write) -> io::Result<()> {
        let rows = changes.iter().map(|it| (self.cells(it), &it.symbol));
        let table = Table {
            headings: vec!["Self was", "is", "Change", "Noise", "Total"],
            name_heading: "Function",
            rows: rows.collect(),
        };
        table.write(style, out)
    }

    /// Formats the self weight before and after, its change and margin of error, and the total's
    /// change.
    fn cells(&self, change: &Change) -> Vec<String> {
        let [self_delta, total_delta] = change.deltas(self.basis);
        match self.basis {
            Basis::Amount => vec![
                self.amount(self_delta.before),
                self.amount(self_delta.after),
                self.signed_amount(self_delta.change()),
                format!("±{}", self.amount(self_delta.noise)),
                self.signed_amount(total_delta.change()),
            ],
            Basis::Share => vec![
                format!("{:.1}%", self_delta.before),
                format!("{:.1}%", self_delta.after),
                format!("{:+.1}", self_delta.change()),
                format!("±{:.1}", self_delta.noise),
                format!("{:+.1}", total_delta.change()),
            ],
        }
    }

    /// The functions are sorted by their change in share, whatever the basis.
    pub fn json(&self) -> Value {
        let comparison = self.comparison;
        let side = |side: &[Recording]| {
            json!({
                "file": side[0].name,
                "files": side.iter().map(|it| &it.name).collect::<Vec<_>>(),
                "samples": sum(side, |it| it.call_tree.samples),
                "weight": sum(side, |it| it.call_tree.total_weight()),
                "lost": sum(side, |it| it.lost),
            })
        };
        let min_amount = comparison.threshold(Basis::Amount, self.min_change);
        let function = |change: &Change| {
            let time = comparison.scale.map(|_| {
                json!({
                    "self": delta(&change.self_amount),
                    "total": delta(&change.total_amount),
                    "significant": change.significant_change(Basis::Amount, min_amount).is_some(),
                })
            });
            json!({
                "name": change.symbol.full_name(),
                "self": delta(&change.self_share),
                "total": delta(&change.total_share),
                "significant": change.significant_change(Basis::Share, self.min_change).is_some(),
                "time": time,
            })
        };
        let time = comparison.scale.map(|scale| {
            let overall = comparison.overall;
            let mut time = delta(&overall);
            time["unit"] = json!(scale);
            time["percent"] = json!(overall.percent(overall.change()));
            time["significant"] = json!(overall.is_significant(0.0));
            time["per_us"] = json!(self.period);
            time["accounted"] = json!(comparison.is_accounted);
            time
        });
        json!({
            "before": side(self.sides[0]),
            "after": side(self.sides[1]),
            "time": time,
            "waiting_for_cpu": comparison.cpu_wait.as_ref().map(|it| delta(&it.self_amount)),
            "functions": comparison.changes_by_share().iter().map(function).collect::<Vec<_>>(),
        })
    }
}

fn sum(side: &[Recording], value: impl Fn(&Recording) -> u64) -> u64 {
    side.iter().map(value).fold(0, u64::saturating_add)
}

fn delta(delta: &Delta) -> Value {
    json!({
        "before": delta.before,
        "after": delta.after,
        "change": delta.change(),
        "noise": delta.noise,
    })
}
