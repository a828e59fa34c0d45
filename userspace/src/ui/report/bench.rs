//! Prints the result of `bench`: the verdict, the times, and the functions that changed.

use std::io::{self, Write};

use serde_json::{Value, json};

use super::Style;
use super::diff::Diff;
use super::numbers::{duration, pluralize};
use crate::analysis::{Estimate, Timing, Trial, UNSAMPLED, Verdict};
use crate::profile::Name;

/// The longest scheduler tick.
const MIN_KERNEL_SECONDS: f64 = 0.01;

pub struct Bench<'a> {
    pub commands: [Name; 2],
    pub trial: &'a Trial,
    /// The allowed rise in percent.
    pub limit: f64,
    /// The comparison of the profiled runs, if there were any.
    pub diff: Option<Diff<'a>>,
}

fn seconds(time: f64) -> String {
    duration((time * 1e6).round() as u64)
}

impl Bench<'_> {
    fn estimates(&self) -> [(&'static str, Estimate); 2] {
        [
            ("elapsed time", self.trial.elapsed()),
            ("CPU time", self.trial.cpu()),
        ]
    }

    pub fn headline(&self) -> String {
        let (limit, both) = (self.limit, self.estimates());
        let changes = both.map(|(name, it)| format!("{name} {:+.1}%", it.percent));
        let verdict = match self.trial.verdict(limit) {
            Verdict::Slower => format!("B is slower than A by more than {limit}%"),
            Verdict::NotSlower if both[0].1.high < 0.0 => "B is faster than A".into(),
            Verdict::NotSlower => format!("B is not slower than A by more than {limit}%"),
            Verdict::Undecided => format!("Undecided whether B is over {limit}% slower than A"),
        };
        format!("{verdict}: {}", changes.join(", "))
    }

    fn notes(&self) -> Vec<String> {
        let trial = self.trial;
        let runs = pluralize(trial.pairs.len() as u64, "run");
        let mut notes = vec![format!(
            "Means of {runs} each, interleaved and not profiled."
        )];
        let [waited, elapsed] = [trial.means(|it| it.elapsed), trial.mean_elapsed()];
        if waited[0] + waited[1] > 1.02 * (elapsed[0] + elapsed[1]) {
            let [a, b] = [0, 1].map(|side| seconds(waited[side] - elapsed[side]));
            notes.push(format!(
                "The machine was busy: waiting for a CPU ({a}, {b}) is left out."
            ));
        }
        if trial.cpu_padding() > 0.0 {
            let base = seconds(trial.means(Timing::cpu)[0] + trial.cpu_padding());
            notes.push(format!(
                "A uses little CPU time, so that change is relative to {base}."
            ));
        }
        if trial.verdict(self.limit) == Verdict::Undecided {
            notes.push("To decide, raise --max-runs, or use a quieter machine.".into());
        }
        notes
    }

    pub fn write_text(&self, style: Style, out: &mut dyn Write) -> io::Result<()> {
        let trial = self.trial;
        writeln!(out, "{}", style.bold(style.wrap(&self.headline())))?;
        for (label, command) in ["A", "B"].into_iter().zip(&self.commands) {
            writeln!(out, "{label}: {}", style.fit(command.to_string(), 3))?;
        }
        let heading = format!(
            "{:13}{:>10}{:>10}{:>9}  95% interval",
            "", "A", "B", "Change"
        );
        writeln!(out, "\n{}", style.bold(heading))?;
        // The kernel divides CPU time by ticks, so a small part in the kernel is mostly noise.
        let (cpu, system) = (trial.means(Timing::cpu), trial.means(|it| it.system));
        let shows_kernel = system[0] + system[1] > MIN_KERNEL_SECONDS.max((cpu[0] + cpu[1]) / 20.0);
        let rows = [
            ("Elapsed time", trial.mean_elapsed(), Some(trial.elapsed())),
            ("CPU time", cpu, Some(trial.cpu())),
            ("  in kernel", system, None),
        ];
        for (name, means, estimate) in rows.into_iter().filter(|it| it.2.is_some() || shows_kernel)
        {
            let [a, b] = means.map(seconds);
            let change = match estimate {
                None => String::new(),
                Some(it) if it.high.is_infinite() => format!("{:+8.1}%  too few runs", it.percent),
                Some(it) => format!("{:+8.1}%  {:+.1}% to {:+.1}%", it.percent, it.low, it.high),
            };
            writeln!(out, "{name:13}{a:>10}{b:>10}{change}")?;
        }
        for note in self.notes() {
            writeln!(out, "{}", style.dim(style.wrap(&note)))?;
        }
        let Some(diff) = &self.diff else {
            return Ok(());
        };
        let runs = pluralize(diff.sides[0].len() as u64, "profiled run");
        let title = format!("{} by function, from {runs} each", diff.subject());
        writeln!(out, "\n{}", style.bold(title))?;
        diff.write_changes(style, out)?;
        let mut changes = diff.comparison.changes.iter();
        if changes.any(|it| &*it.symbol.name == UNSAMPLED && it.self_amount.is_significant(0.0)) {
            let note = "[unsampled] is CPU time without stacks: in the kernel, unless you are \
                root, or in very short threads.";
            writeln!(out, "{}", style.wrap(note))?;
        }
        Ok(())
    }

    pub fn json(&self) -> Value {
        let side = |side: usize| {
            let runs: Vec<Timing> = self.trial.pairs.iter().map(|it| it[side]).collect();
            json!({"command": self.commands[side], "runs": runs})
        };
        json!({
            "verdict": self.trial.verdict(self.limit),
            "limit": self.limit,
            "a": side(0),
            "b": side(1),
            "elapsed": self.trial.elapsed(),
            "cpu": self.trial.cpu(),
            "diff": self.diff.map(|it| it.json()),
        })
    }
}
