//! Computes one refresh of `top`: each function's share of each event, with each sample's weight
//! decaying exponentially as it ages.

use std::time::Duration;

use anyhow::Result;
use rustc_hash::FxHashMap;

use crate::analysis::{
    CallTree, CpuMode, Filter, Grouping, Kind, Position, Selection, Symbol, hot_lines,
    leaf_function,
};
use crate::profile::{Function, FunctionId, Name, Profile, StackId};

pub const HALF_LIFE: Duration = Duration::from_secs(2);
/// Weights are integers, so they are scaled up by this factor before decay is applied.
const WEIGHT_SCALE: f64 = 1024.0;

pub struct Ranking {
    /// The profile with decayed weights.
    profile: Profile,
    cpu_mode: Option<CpuMode>,
    pub columns: Vec<Column>,
    pub rows: Vec<Row>,
    /// The kernel's share of the first event, ignoring `cpu_mode`.
    pub kernel_share: f64,
}

pub struct Column {
    pub event: Name,
    call_tree: CallTree,
    /// The decayed sample count.
    samples: f64,
}

#[derive(Clone, Debug)]
pub struct Row {
    pub symbol: Symbol,
    /// One fraction from 0 to 1 per column.
    pub shares: Vec<f64>,
}

/// A function's self weight in one column, as fractions by caller and by line or address.
#[derive(Default)]
pub struct Detail {
    pub callers: Vec<(String, f64)>,
    pub positions: Vec<(String, f64)>,
}

fn share(part: u64, whole: u64) -> f64 {
    part as f64 / whole.max(1) as f64
}

fn decay(age_us: u64) -> f64 {
    0.5f64.powf(age_us as f64 / HALF_LIFE.as_micros() as f64)
}

impl Ranking {
    pub fn new(mut profile: Profile, cpu_mode: Option<CpuMode>) -> Result<Self> {
        let now = profile.info.duration;
        let (mut in_kernel, mut all) = (0.0, 0.0);
        for index in 0..profile.samples.len() {
            let sample = profile.samples[index];
            let weight =
                sample.weight as f64 * WEIGHT_SCALE * decay(now.saturating_sub(sample.time));
            profile.samples[index].weight = weight.ceil() as u64;
            if sample.event == 0 {
                all += weight;
                if ends_in_kernel(&profile, sample.stack) {
                    in_kernel += weight;
                }
            }
        }
        let mut ranking = Self {
            kernel_share: if all > 0.0 { in_kernel / all } else { 0.0 },
            profile,
            cpu_mode,
            columns: Vec::new(),
            rows: Vec::new(),
        };
        let mut row_indices: FxHashMap<(Name, Name, Kind), usize> = FxHashMap::default();
        let events = ranking.profile.info.events.clone();
        for (column, event) in events.iter().enumerate() {
            let selection = ranking.select(&event.name)?;
            let weighted_samples = selection.samples().filter(|(_, weight)| *weight > 0);
            let samples = weighted_samples
                .map(|(sample, _)| decay(now.saturating_sub(sample.time)))
                .sum();
            let call_tree = CallTree::for_display(&selection, Grouping::Function);
            for cost in call_tree
                .functions()
                .iter()
                .filter(|cost| cost.self_weight > 0)
            {
                let symbol = call_tree.symbol(cost.symbol);
                let key = (symbol.name.clone(), symbol.file.clone(), symbol.kind);
                let row_index = *row_indices.entry(key).or_insert_with(|| {
                    let shares = vec![0.0; events.len()];
                    ranking.rows.push(Row {
                        symbol: symbol.clone(),
                        shares,
                    });
                    ranking.rows.len() - 1
                });
                ranking.rows[row_index].shares[column] +=
                    share(cost.self_weight, call_tree.total_weight());
            }
            let event = event.name.clone();
            ranking.columns.push(Column {
                event,
                call_tree,
                samples,
            });
        }
        Ok(ranking)
    }

    fn select(&self, event: &str) -> Result<Selection<'_>> {
        let filter = Filter {
            event: Some(event.into()),
            cpu_mode: self.cpu_mode,
            ..Filter::default()
        };
        Selection::new(&self.profile, &filter)
    }

    pub fn sample_count(&self, row: &Row, column: usize) -> f64 {
        row.shares[column] * self.columns[column].samples
    }

    /// Returns the rows with at least `min_samples` of any event, hottest in `column` first.
    pub fn sorted(&self, column: usize, min_samples: f64) -> Vec<&Row> {
        let has_enough = |row: &&Row| {
            (0..self.columns.len()).any(|it| self.sample_count(row, it).round() >= min_samples)
        };
        let mut rows: Vec<_> = self.rows.iter().filter(has_enough).collect();
        rows.sort_by(|a, b| b.shares[column].total_cmp(&a.shares[column]));
        rows
    }

    pub fn detail(&self, symbol: &Symbol, column: usize) -> Result<Detail> {
        let Column {
            event, call_tree, ..
        } = &self.columns[column];
        let functions = call_tree.functions();
        let Some(cost) = (functions.iter()).find(|it| call_tree.symbol(it.symbol) == symbol) else {
            return Ok(Detail::default());
        };
        let mut detail = Detail::default();
        for caller in call_tree
            .callers(cost.symbol)
            .iter()
            .filter(|it| it.self_weight > 0)
        {
            let name = call_tree.symbol(caller.symbol).label(usize::MAX);
            detail
                .callers
                .push((name, share(caller.self_weight, cost.self_weight)));
        }
        let profile = &self.profile;
        if let Some(Function { name, .. }) = profile.functions.get(cost.symbol as usize) {
            let lines = hot_lines(&self.select(event)?, FunctionId(cost.symbol));
            for line_cost in lines.iter().filter(|it| it.self_weight > 0) {
                let text = match &line_cost.position {
                    Position::Line(file, line) => {
                        format!("{}:{line}", file.rsplit('/').next().unwrap_or(file))
                    }
                    Position::Address(offset) => (profile.info.kernel_symbol(name, *offset))
                        .unwrap_or_else(|| format!("{offset:#x}")),
                };
                detail
                    .positions
                    .push((text, share(line_cost.self_weight, cost.self_weight)));
            }
        }
        for list in [&mut detail.callers, &mut detail.positions] {
            list.sort_by(|a, b| b.1.total_cmp(&a.1));
        }
        Ok(detail)
    }
}

fn ends_in_kernel(profile: &Profile, stack: StackId) -> bool {
    leaf_function(profile, stack)
        .is_some_and(|function| Kind::of(profile, function) == Kind::Kernel)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn weights_halve_every_half_life() {
        let mut profile =
            crate::formats::folded::read(&b"app;main;old 1\napp;main;new_[k] 1\n"[..]).unwrap();
        profile.info.duration = 2 * HALF_LIFE.as_micros() as u64;
        profile.samples[1].time = profile.info.duration;
        let ranking = Ranking::new(profile, None).unwrap();
        let rows = ranking.sorted(0, 0.0);
        let shares: Vec<_> = rows
            .iter()
            .map(|row| (&*row.symbol.name, row.shares[0]))
            .collect();
        assert_eq!(shares, [("new", 0.8), ("old", 0.2)]);
        assert_eq!(ranking.kernel_share, 0.8);
        assert_eq!(ranking.sorted(0, 1.0).len(), 1);
        let detail = ranking.detail(&rows[0].symbol, 0).unwrap();
        assert_eq!(detail.callers, [("main".into(), 1.0)]);
    }
}
