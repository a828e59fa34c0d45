//! Prints the output of `compare`: each backend's profile of one command, and its overhead.

use std::io::Write;

use anyhow::Result;
use serde::Serialize;

use super::Style;
use super::numbers::{counted, grouped};
use crate::analysis::{Calls, Comparison, Filter, Grouping, Quality, Selection, Symbol};
use crate::profile::{Name, Profile};

/// The number of functions listed, besides any on which the backends disagree.
const HOTTEST: usize = 15;
/// Differences below this many percentage points are not marked, even if significant.
const MIN_POINTS: f64 = 1.0;

#[derive(Clone, Copy)]
pub struct Run {
    pub seconds: f64,
    pub cpu_seconds: f64,
    pub reader_cpu_seconds: f64,
}

pub struct Entrant {
    pub runs: Vec<Run>,
    /// The merged samples of all runs.
    pub profile: Profile,
}

pub struct Contest {
    pub plain: Vec<Run>,
    /// One or two backends.
    pub entrants: Vec<Entrant>,
    /// Pairs of backend name and reason.
    pub absent: Vec<(String, String)>,
}

#[derive(Clone, Copy, Serialize)]
struct Spread {
    mean: f64,
    deviation: f64,
}

#[derive(Serialize)]
struct Summary<'a> {
    command: &'a str,
    runs: usize,
    unprofiled_seconds: Spread,
    backends: Vec<Figures<'a>>,
    unavailable: Vec<Absent<'a>>,
    functions: Vec<Function>,
}

#[derive(Serialize)]
struct Figures<'a> {
    backend: &'a str,
    samples: u64,
    /// Samples per second of the command's CPU time.
    rate: f64,
    lost: u64,
    whole_stacks: Option<f64>,
    unwound_in_kernel: Option<f64>,
    seconds: Spread,
    slowdown_percent: Spread,
    reader_cpu_seconds: f64,
    notes: &'a [Name],
}

#[derive(Serialize)]
struct Absent<'a> {
    backend: &'a str,
    reason: &'a str,
}

#[derive(Serialize)]
struct Function {
    name: String,
    #[serde(skip)]
    symbol: Symbol,
    /// In the order of `backends`.
    self_percent: Vec<f64>,
    noise_points: Option<f64>,
    differs: bool,
}

fn spread(values: impl ExactSizeIterator<Item = f64> + Clone) -> Spread {
    let count = values.len() as f64;
    let mean = values.clone().sum::<f64>() / count;
    let squares: f64 = values.map(|value| (value - mean).powi(2)).sum();
    Spread {
        mean,
        deviation: (squares / (count - 1.0).max(1.0)).sqrt(),
    }
}

fn summarize(contest: &Contest) -> Result<Summary<'_>> {
    let (mut backends, mut calls) = (Vec::new(), Vec::new());
    for Entrant { runs, profile } in &contest.entrants {
        let selection = Selection::new(profile, &Filter::default())?;
        let quality = Quality::new(&selection);
        let cpu_seconds: f64 = runs.iter().map(|run| run.cpu_seconds).sum();
        // Pair each run with the unprofiled run of the same round, so that drift cancels.
        let slowdown = |(run, plain): (&Run, &Run)| 100.0 * (run.seconds / plain.seconds - 1.0);
        backends.push(Figures {
            backend: &profile.info.backend,
            samples: quality.samples,
            rate: quality.samples as f64 / cpu_seconds.max(1e-6),
            lost: profile.info.losses.samples(),
            whole_stacks: quality.whole_stacks(),
            unwound_in_kernel: profile.info.unwound_in_kernel(),
            seconds: spread(runs.iter().map(|run| run.seconds)),
            slowdown_percent: spread(runs.iter().zip(&contest.plain).map(slowdown)),
            reader_cpu_seconds: spread(runs.iter().map(|run| run.reader_cpu_seconds)).mean,
            notes: &profile.info.notes,
        });
        calls.push(Calls::new(&selection, Grouping::Name));
    }
    let mut comparison = Comparison::new(&calls[0], &calls[calls.len() - 1]);
    comparison.shorten_names();
    let changes = comparison
        .changes
        .iter()
        .filter(|change| change.own.before + change.own.after > 0.0);
    let mut functions: Vec<_> = changes
        .map(|change| Function {
            name: change.symbol.title(),
            symbol: change.symbol.clone(),
            self_percent: [change.own.before, change.own.after][..calls.len()].into(),
            noise_points: (calls.len() > 1).then_some(change.own.noise),
            differs: change.own.is_real(MIN_POINTS),
        })
        .collect();
    let heat = |function: &Function| function.self_percent.iter().sum::<f64>();
    functions.sort_by(|a, b| heat(b).total_cmp(&heat(a)));
    let absent = contest.absent.iter();
    Ok(Summary {
        command: &contest.entrants[0].profile.info.target,
        runs: contest.plain.len(),
        unprofiled_seconds: spread(contest.plain.iter().map(|run| run.seconds)),
        backends,
        unavailable: absent
            .map(|(backend, reason)| Absent { backend, reason })
            .collect(),
        functions,
    })
}

pub fn write_json(contest: &Contest, out: &mut dyn Write) -> Result<()> {
    Ok(writeln!(
        out,
        "{}",
        serde_json::to_string_pretty(&summarize(contest)?)?
    )?)
}

pub fn write(contest: &Contest, style: Style, out: &mut dyn Write) -> Result<()> {
    let summary = summarize(contest)?;
    let (backends, runs) = (&summary.backends, counted(summary.runs as u64, "run"));
    let Spread { mean, deviation } = summary.unprofiled_seconds;
    let title = format!(
        "{}: {runs} each; unprofiled it takes {mean:.3} s ± {deviation:.3}",
        summary.command
    );
    writeln!(out, "{}\n", style.bold(title))?;
    let row = |title: &str, cell: &dyn Fn(&Figures) -> String| {
        let cells: String = backends
            .iter()
            .map(|it| format!("{:>18}", cell(it)))
            .collect();
        format!("{title:22}{cells}")
    };
    let signed = |it: Spread| format!("{:+.1}% ± {:.1}", it.mean, it.deviation);
    let percent = |share: Option<f64>| {
        share.map_or("-".into(), |it| {
            super::numbers::percent((it * 1e9) as u64, 1_000_000_000)
        })
    };
    for line in [
        style.bold(row("", &|it| it.backend.into())),
        row("Samples", &|it| grouped(it.samples)),
        row(
            "Samples per CPU second",
            &|it| grouped(it.rate.round() as u64),
        ),
        row("Lost", &|it| grouped(it.lost)),
        row("Whole stacks", &|it| percent(it.whole_stacks)),
        row("Unwound in the kernel", &|it| percent(it.unwound_in_kernel)),
        row("Slowdown", &|it| signed(it.slowdown_percent)),
        row("Reader CPU per run", &|it| {
            format!("{:.3} s", it.reader_cpu_seconds)
        }),
    ] {
        writeln!(out, "{line}")?;
    }
    let heading: String = backends
        .iter()
        .map(|it| format!("{:>8}", it.backend))
        .collect();
    writeln!(out, "\n{}", style.bold(format!("{heading}    Function")))?;
    for (place, function) in summary.functions.iter().enumerate() {
        if place < HOTTEST || function.differs {
            let shares: String = function
                .self_percent
                .iter()
                .map(|it| format!("{it:7.1}%"))
                .collect();
            let mark = if function.differs {
                style.hot("*")
            } else {
                " ".into()
            };
            writeln!(
                out,
                "{shares}  {mark} {}",
                function.symbol.label(style.room(20))
            )?;
        }
    }
    writeln!(out)?;
    match summary
        .functions
        .iter()
        .filter(|function| function.differs)
        .count()
    {
        _ if backends.len() < 2 => {}
        0 => writeln!(
            out,
            "The backends agree within one percentage point, or within sampling noise."
        )?,
        count => writeln!(
            out,
            "* The backends differ by more than sampling noise on {}.",
            counted(count as u64, "function")
        )?,
    }
    for Absent { backend, reason } in &summary.unavailable {
        writeln!(
            out,
            "The {backend} backend is left out: {}.",
            Name::new(reason)
        )?;
    }
    for figures in backends {
        figures
            .notes
            .iter()
            .try_for_each(|note| writeln!(out, "{}: {note}", figures.backend))?;
    }
    Ok(())
}
