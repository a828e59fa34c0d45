//! Prints the output of `compare`: each backend's profile of one command, and its overhead.

use std::io::Write;

use anyhow::Result;
use itertools::Itertools;
use serde::Serialize;

use super::Style;
use super::numbers::{pluralize, with_commas};
use crate::analysis::{self, CallTree, Comparison, Filter, Grouping, Quality, Selection, Symbol};
use crate::profile::{Builder, Copier, Name, Profile};

/// The number of functions listed, besides any on which the backends disagree.
const MAX_HOTTEST: usize = 15;
/// Differences below this many percentage points are not marked, even if significant.
const MIN_POINTS: f64 = 1.0;

#[derive(Clone, Copy)]
pub struct Run {
    pub seconds: f64,
    pub cpu_seconds: f64,
    /// The CPU time of sysprof-rs itself.
    pub profiler_cpu_seconds: f64,
}

pub struct BackendRuns {
    runs: Vec<Run>,
    /// One per run, so that the variance between runs counts as noise.
    call_trees: Vec<CallTree>,
    /// The merged samples of all runs.
    profile: Profile,
}

impl BackendRuns {
    pub fn new(results: &[(Run, Profile)]) -> Result<Self> {
        let mut builder = Builder::new(results[0].1.info.clone());
        builder.profile.info.take_stats();
        let mut call_trees = Vec::new();
        for (_, profile) in results {
            let stats = profile.info.clone().take_stats();
            builder.profile.info.add_stats(&stats);
            builder = Copier::onto(builder, profile).with_all_samples().builder;
            let selection = Selection::new(profile, &Filter::default())?;
            call_trees.push(CallTree::new(&selection, Grouping::Name));
        }
        Ok(Self {
            runs: results.iter().map(|(run, _)| *run).collect(),
            call_trees,
            profile: builder.profile,
        })
    }
}

pub struct BackendComparison {
    pub baseline: Vec<Run>,
    /// One or two backends.
    pub backends: Vec<BackendRuns>,
    /// The name of each backend that could not be used, and the reason.
    pub unavailable: Vec<(String, String)>,
}

#[derive(Clone, Copy, Serialize)]
struct MeanAndDeviation {
    mean: f64,
    deviation: f64,
}

#[derive(Serialize)]
struct Summary<'a> {
    command: &'a str,
    runs: usize,
    unprofiled_seconds: MeanAndDeviation,
    backends: Vec<BackendStats<'a>>,
    unavailable: Vec<Unavailable<'a>>,
    functions: Vec<Function>,
}

#[derive(Serialize)]
struct BackendStats<'a> {
    backend: &'a str,
    samples: u64,
    /// Samples per second of the command's CPU time.
    rate: f64,
    lost: u64,
    /// The share of complete stacks.
    whole_stacks: Option<f64>,
    unwound_in_kernel: Option<f64>,
    seconds: MeanAndDeviation,
    slowdown_percent: MeanAndDeviation,
    /// The mean CPU time of sysprof-rs itself per run.
    reader_cpu_seconds: f64,
    notes: &'a [Name],
}

#[derive(Serialize)]
struct Unavailable<'a> {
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
    /// The margin of error of the backends' difference, in percentage points.
    noise_points: Option<f64>,
    differs: bool,
}

fn mean_and_deviation(values: impl Iterator<Item = f64>) -> MeanAndDeviation {
    let values = values.collect_vec();
    MeanAndDeviation {
        mean: analysis::mean(&values),
        deviation: analysis::std_dev(&values),
    }
}

fn summarize(results: &BackendComparison) -> Result<Summary<'_>> {
    let mut backends = Vec::new();
    for BackendRuns { runs, profile, .. } in &results.backends {
        let selection = Selection::new(profile, &Filter::default())?;
        let quality = Quality::new(&selection);
        let cpu_seconds: f64 = runs.iter().map(|run| run.cpu_seconds).sum();
        // Pair each run with the unprofiled run of the same round, so that drift cancels.
        let slowdown =
            |(run, baseline): (&Run, &Run)| 100.0 * (run.seconds / baseline.seconds - 1.0);
        backends.push(BackendStats {
            backend: &profile.info.backend,
            samples: quality.samples,
            rate: quality.samples as f64 / cpu_seconds.max(1e-6),
            lost: profile.info.losses.samples(),
            whole_stacks: quality.complete_stacks(),
            unwound_in_kernel: profile.info.unwound_in_kernel(),
            seconds: mean_and_deviation(runs.iter().map(|run| run.seconds)),
            slowdown_percent: mean_and_deviation(runs.iter().zip(&results.baseline).map(slowdown)),
            reader_cpu_seconds: mean_and_deviation(runs.iter().map(|run| run.profiler_cpu_seconds))
                .mean,
            notes: &profile.info.notes,
        });
    }
    let [first, last] = [0, backends.len() - 1].map(|it| &results.backends[it].call_trees);
    let mut comparison = Comparison::new(first, last);
    comparison.shorten_names();
    let mut functions: Vec<_> = (comparison.changes.iter())
        .filter(|change| change.self_share.before + change.self_share.after > 0.0)
        .map(|change| Function {
            name: change.symbol.full_name(),
            symbol: change.symbol.clone(),
            self_percent: [change.self_share.before, change.self_share.after][..backends.len()]
                .into(),
            noise_points: (backends.len() > 1).then_some(change.self_share.noise),
            differs: change.self_share.is_significant(MIN_POINTS),
        })
        .collect();
    let self_sum = |function: &Function| function.self_percent.iter().sum::<f64>();
    functions.sort_by(|a, b| self_sum(b).total_cmp(&self_sum(a)));
    let unavailable = results.unavailable.iter();
    Ok(Summary {
        command: &results.backends[0].profile.info.target,
        runs: results.baseline.len(),
        unprofiled_seconds: mean_and_deviation(results.baseline.iter().map(|run| run.seconds)),
        backends,
        unavailable: unavailable
            .map(|(backend, reason)| Unavailable { backend, reason })
            .collect(),
        functions,
    })
}

pub fn write_json(results: &BackendComparison, out: &mut dyn Write) -> Result<()> {
    let json = serde_json::to_string_pretty(&summarize(results)?)?;
    Ok(writeln!(out, "{json}")?)
}

pub fn write(results: &BackendComparison, style: Style, out: &mut dyn Write) -> Result<()> {
    let summary = summarize(results)?;
    let (backends, runs) = (&summary.backends, pluralize(summary.runs as u64, "run"));
    let MeanAndDeviation { mean, deviation } = summary.unprofiled_seconds;
    let title = format!(
        "{}: {runs} each; unprofiled it takes {mean:.3} s ± {deviation:.3}",
        summary.command
    );
    writeln!(out, "{}\n", style.bold(title))?;
    let row = |title: &str, cell: &dyn Fn(&BackendStats) -> String| {
        let cells = backends.iter().map(|it| format!("{:>18}", cell(it)));
        format!("{title:22}{}", cells.format(""))
    };
    let signed = |it: MeanAndDeviation| format!("{:+.1}% ± {:.1}", it.mean, it.deviation);
    let percent = |share: Option<f64>| {
        share.map_or("-".into(), |it| {
            super::numbers::percent((it * 1e9) as u64, 1_000_000_000)
        })
    };
    for line in [
        style.bold(row("", &|it| it.backend.into())),
        row("Samples", &|it| with_commas(it.samples)),
        row("Samples per CPU second", &|it| {
            with_commas(it.rate.round() as u64)
        }),
        row("Lost", &|it| with_commas(it.lost)),
        row("Complete stacks", &|it| percent(it.whole_stacks)),
        row("Unwound in the kernel", &|it| percent(it.unwound_in_kernel)),
        row("Slowdown", &|it| signed(it.slowdown_percent)),
        row("Reader CPU per run", &|it| {
            format!("{:.3} s", it.reader_cpu_seconds)
        }),
    ] {
        writeln!(out, "{line}")?;
    }
    let column_heading = |it: &BackendStats| format!("{:>8}", it.backend);
    let heading: String = backends.iter().map(column_heading).collect();
    writeln!(out, "\n{}", style.bold(format!("{heading}    Function")))?;
    for (rank, function) in summary.functions.iter().enumerate() {
        if rank < MAX_HOTTEST || function.differs {
            let shares = function.self_percent.iter().map(|it| format!("{it:7.1}%"));
            let mark = if function.differs {
                style.red("*")
            } else {
                " ".into()
            };
            let name = function.symbol.label(style.remaining(20));
            writeln!(out, "{}  {mark} {name}", shares.format(""))?;
        }
    }
    writeln!(out)?;
    match summary.functions.iter().filter(|it| it.differs).count() {
        _ if backends.len() < 2 => {}
        0 => writeln!(
            out,
            "The backends agree within one percentage point, or within noise."
        )?,
        count => writeln!(
            out,
            "* The backends differ by more than noise on {}.",
            pluralize(count as u64, "function")
        )?,
    }
    for Unavailable { backend, reason } in &summary.unavailable {
        let reason = Name::new(reason);
        writeln!(out, "The {backend} backend is left out: {reason}.")?;
    }
    for stats in backends {
        for note in stats.notes {
            writeln!(out, "{}: {note}", stats.backend)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::super::timeline_tests::{CPU, Recording};
    use super::*;

    /// Takes the percentage of `parse` in each run of each backend.
    fn differs(shares: [[u64; 3]; 2]) -> bool {
        let run = Run {
            seconds: 1.0,
            cpu_seconds: 1.0,
            profiler_cpu_seconds: 0.0,
        };
        let record = |percent: u64| {
            let mut it = Recording::new();
            let thread = it.thread(10, "app");
            it.add(thread, CPU, 0, 100 * percent, "main;parse");
            it.add(thread, CPU, 0, 100 * (100 - percent), "main;paint");
            (run, it.0.profile)
        };
        let results = BackendComparison {
            baseline: vec![run; 3],
            backends: (shares.map(|it| BackendRuns::new(&it.map(record)).unwrap())).into(),
            unavailable: Vec::new(),
        };
        let summary = summarize(&results).unwrap();
        summary.functions.iter().any(|it| it.differs)
    }

    #[test]
    fn variance_between_runs_is_not_a_difference_between_backends() {
        assert!(differs([[40, 40, 40], [45, 45, 45]]));
        assert!(!differs([[30, 40, 50], [35, 45, 55]]));
    }
}
