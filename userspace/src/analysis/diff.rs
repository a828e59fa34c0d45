//! Compares two sets of runs and tests each function's change for statistical significance.
//!
//! Each function is compared by absolute amount and by its share of the profile. To control false
//! positives over thousands of tests, [`FAMILY_ALPHA`] is split among them in proportion to each
//! function's share (weighted Bonferroni), so hot functions get the most sensitive tests.

use rustc_hash::{FxHashMap, FxHashSet};

use super::noise::{SamplingError, critical_z, mean};
use super::short_name::shorten;
use super::{CallTree, Delta, Kind, NodeId, ROOT, Run, Symbol, UnattributedTime};
use crate::profile::{Name, Unit};

/// The family-wise error rate: the probability that noise alone flags any function.
const FAMILY_ALPHA: f64 = 0.01;
/// The part of that rate spent on testing self weights. The rest is spent on totals.
const SELF_ALPHA_SHARE: f64 = 0.8;
/// The overall change is a single test and uses a 95% confidence interval.
const Z_OVERALL: f64 = 1.96;

/// The row for CPU time that the kernel accounted but no sample represents.
pub const UNSAMPLED: &str = "[unsampled]";
const CPU_WAIT: &str = "[waiting for a CPU]";

/// The unit in which absolute amounts are compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Scale {
    Microseconds,
    /// Used if a profile does not record its sampling period.
    Samples,
    Events,
}

/// Whether functions are compared by absolute amount or by their share of the profile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Basis {
    Amount,
    Share,
}

/// One function's self and total weight, before and after.
#[derive(Clone, Debug)]
pub struct Change {
    pub symbol: Symbol,
    /// Shares, in percent.
    pub self_share: Delta,
    pub total_share: Delta,
    /// Absolute amounts, in the comparison's [`Scale`].
    pub self_amount: Delta,
    pub total_amount: Delta,
}

impl Change {
    /// Creates a row for time that belongs to no function and so has no share of the profile.
    fn unattributed(name: &str, amount: Delta) -> Self {
        Self {
            symbol: Symbol::without_file(Kind::Placeholder, Name::new(name)),
            self_share: Delta::default(),
            total_share: Delta::default(),
            self_amount: amount,
            total_amount: amount,
        }
    }

    /// Returns `[self, total]`.
    pub fn deltas(&self, basis: Basis) -> [Delta; 2] {
        match basis {
            Basis::Amount => [self.self_amount, self.total_amount],
            Basis::Share => [self.self_share, self.total_share],
        }
    }

    /// Returns the change in self if it is significant, else the change in total if that is.
    pub fn significant_change(&self, basis: Basis, min_change: f64) -> Option<f64> {
        let mut deltas = self.deltas(basis).into_iter();
        let significant = deltas.find(|it| it.is_significant(min_change));
        significant.map(|delta| delta.change())
    }
}

#[derive(Clone)]
pub struct Comparison {
    /// `None` if the sides count different events, so that only shares are comparable.
    pub scale: Option<Scale>,
    /// The sum over all functions, plus the unsampled time if known.
    pub overall: Delta,
    /// Whether `overall` includes the unsampled time, and so matches the kernel's accounting.
    pub is_accounted: bool,
    /// Time spent preempted, if off-CPU time is compared. It reflects the machine's load, so it is
    /// not included in `overall`.
    pub cpu_wait: Option<Change>,
    /// All functions of both sides, by descending absolute change in share.
    pub changes: Vec<Change>,
    runs: Runs,
}

/// The runs of both sides, with the `n_before` runs of the "before" side first.
#[derive(Clone)]
struct Runs {
    n_before: usize,
    /// Per run: the overall amount, and the effective number of independent samples.
    amounts: Vec<f64>,
    effective_samples: Vec<f64>,
}

impl Comparison {
    /// Takes a call tree per run.
    pub fn new<'a>(before: &'a [CallTree], after: &'a [CallTree]) -> Self {
        let unattributed = UnattributedTime::default();
        let run = |call_tree| Run {
            call_tree,
            unattributed,
        };
        let [before, after] = [before, after].map(|it| it.iter().map(run).collect::<Vec<_>>());
        Self::of_runs(&before, &after)
    }

    /// Neither side may be empty.
    pub fn of_runs(before: &[Run], after: &[Run]) -> Self {
        let all = [before, after].concat();
        let scale = common_scale(&all);
        let runs = Runs {
            n_before: before.len(),
            amounts: all.iter().map(|run| amount(run, scale, &all)).collect(),
            effective_samples: all
                .iter()
                .map(|run| effective_samples(run.call_tree))
                .collect(),
        };
        // Per function: its self and total fractions in each run.
        let mut functions: FxHashMap<_, (&Symbol, Vec<f64>, Vec<f64>)> = FxHashMap::default();
        for (index, Run { call_tree, .. }) in all.iter().enumerate() {
            let overall = call_tree.total_weight().max(1) as f64;
            for cost in call_tree.functions() {
                let symbol = call_tree.symbol(cost.symbol);
                let zeros = || (symbol, vec![0.0; all.len()], vec![0.0; all.len()]);
                let (latest, self_fractions, total_fractions) =
                    functions.entry(key(symbol)).or_insert_with(zeros);
                // If the sides' binaries have different names, show the later one.
                *latest = symbol;
                self_fractions[index] += cost.self_weight as f64 / overall;
                total_fractions[index] += cost.total as f64 / overall;
            }
        }
        let processes = process_names([before[0].call_tree, after[0].call_tree]);
        functions.retain(|name, (_, self_fractions, _)| {
            !processes.contains(name) || mean(self_fractions) > 0.0
        });

        let totals: f64 = functions.values().map(|it| runs.pooled(&it.2)).sum();
        let compare = |(symbol, self_fractions, total_fractions): (&Symbol, Vec<f64>, Vec<f64>)| {
            let self_z = critical_z(FAMILY_ALPHA * SELF_ALPHA_SHARE * runs.pooled(&self_fractions));
            let total_z = critical_z(
                FAMILY_ALPHA * (1.0 - SELF_ALPHA_SHARE) * runs.pooled(&total_fractions) / totals,
            );
            Change {
                symbol: symbol.clone(),
                self_share: runs.share(&self_fractions, self_z),
                total_share: runs.share(&total_fractions, total_z),
                self_amount: runs.amount(&self_fractions, self_z),
                total_amount: runs.amount(&total_fractions, total_z),
            }
        };
        let mut comparison = Self {
            scale,
            overall: runs.amount(&vec![1.0; all.len()], Z_OVERALL),
            is_accounted: false,
            cpu_wait: None,
            changes: functions.into_values().map(compare).collect(),
            runs,
        };
        if scale == Some(Scale::Microseconds) {
            comparison.add_unsampled(&all);
            comparison.add_cpu_wait(&all);
        }
        comparison.sort(Basis::Share);
        comparison
    }

    fn add_unsampled(&mut self, all: &[Run]) {
        let unsampled: Option<Vec<f64>> =
            all.iter().map(|run| run.unattributed.unsampled).collect();
        let Some(unsampled) = unsampled else { return };
        let runs = &self.runs;
        let ratios = |part: fn(f64) -> f64| -> Vec<f64> {
            let parts = unsampled.iter().zip(&runs.amounts);
            parts
                .map(|(unsampled, sampled)| part(unsampled / sampled))
                .collect()
        };
        // The kernel's CPU accounting has no sampling error. Apply the samples' error to it anyway,
        // as a lower bound on the variation between runs.
        self.overall = runs.amount(&ratios(|it| 1.0 + it), Z_OVERALL);
        let mut row = runs.amount(&ratios(|it| it.max(0.0)), Z_OVERALL);
        row.noise = row.noise.max(self.overall.noise);
        self.changes.push(Change::unattributed(UNSAMPLED, row));
        self.is_accounted = true;
    }

    fn add_cpu_wait(&mut self, all: &[Run]) {
        if all.iter().any(|run| run.unattributed.preempted.is_none()) {
            return;
        }
        let delta = |value: fn(&UnattributedTime) -> f64| {
            let values: Vec<f64> = all.iter().map(|run| value(&run.unattributed)).collect();
            let (before, after) = values.split_at(self.runs.n_before);
            let (before, after) = (mean(before), mean(after));
            let noise = (after - before).abs();
            Delta {
                before,
                after,
                noise,
            }
        };
        let preempted = delta(|it| it.preempted.unwrap_or(0.0));
        let blocked_change = delta(|it| it.max_blocked_on_preempted).change();
        if blocked_change * self.overall.change() > 0.0 {
            self.overall.noise += blocked_change.abs();
        }
        // Time blocked on preempted threads also reflects load. A change in it can shift any
        // function's share by up to that change's share of the overall time.
        let points = 100.0 * blocked_change.abs() / self.overall.before.max(self.overall.after);
        for change in &mut self.changes {
            change.self_share.noise += points;
            change.total_share.noise += points;
        }
        self.cpu_wait = Some(Change::unattributed(CPU_WAIT, preempted));
    }

    /// Sorts by absolute change in self, then in total. Among callers that changed equally, the
    /// innermost comes first.
    pub fn sort(&mut self, basis: Basis) {
        self.changes.sort_by(|a, b| {
            let larger = |a: Delta, b: Delta| b.change().abs().total_cmp(&a.change().abs());
            let [a_self, a_total] = a.deltas(basis);
            let [b_self, b_total] = b.deltas(basis);
            (larger(a_self, b_self).then(larger(a_total, b_total)))
                .then(a_total.after.total_cmp(&b_total.after))
                .then_with(|| key(&a.symbol).cmp(&key(&b.symbol)))
        });
    }

    /// Returns the changes by descending absolute change in share, however they are sorted now.
    pub fn changes_by_share(&self) -> Vec<Change> {
        let mut copy = self.clone();
        copy.sort(Basis::Share);
        copy.changes
    }

    /// Returns the change in total for each box of the flame graph of `drawn`. `runs` are the
    /// compared runs, with the "before" side first.
    pub fn node_deltas(
        &self,
        runs: &[Run],
        drawn: &CallTree,
        basis: Basis,
    ) -> FxHashMap<NodeId, Delta> {
        /// Two-sided p = 0.001, so that among hundreds of boxes hardly one is coloured by chance.
        const Z: f64 = 3.3;
        let boxes = drawn.tree.flame_boxes();
        let match_run = |run: &Run| match_nodes(run.call_tree, drawn, &boxes);
        let matched: Vec<_> = runs.iter().map(match_run).collect();
        let delta = |node: NodeId| {
            let fraction = |(Run { call_tree, .. }, matched): (&Run, &FxHashMap<_, _>)| {
                let total = matched.get(&node).map_or(0, |&it| call_tree.tree[it].total);
                total as f64 / call_tree.total_weight().max(1) as f64
            };
            let fractions: Vec<f64> = runs.iter().zip(&matched).map(fraction).collect();
            match basis {
                Basis::Amount => self.runs.amount(&fractions, Z),
                Basis::Share => self.runs.share(&fractions, Z),
            }
        };
        // A box that is a function's whole total, or the profile's, gets the same verdict as that.
        let totals = (self.changes.iter()).map(|it| (key(&it.symbol), it.deltas(basis)[1]));
        let totals = FxHashMap::from_iter(totals);
        let mut whole = delta(ROOT);
        if basis == Basis::Amount {
            whole.noise = whole.noise.max(self.overall.noise);
        }
        let consistent = |node: NodeId| {
            let (own, total) = (delta(node), totals.get(&key(drawn.symbol_at(node))));
            let total = total.unwrap_or(&whole);
            let is_same = (total.before, total.after) == (own.before, own.after);
            (node, if is_same { *total } else { own })
        };
        boxes.iter().copied().map(consistent).collect()
    }

    /// Returns whether significant changes in self weight make up most of the overall change.
    pub fn is_explained(&self) -> bool {
        let significant = (self.changes.iter()).filter(|it| it.self_amount.is_significant(0.0));
        let sum: f64 = significant.map(|it| it.self_amount.change()).sum();
        sum / self.overall.change() > 0.5
    }

    pub fn shorten_names(&mut self) {
        shorten(self.changes.iter_mut().map(|change| &mut change.symbol));
    }

    /// Converts `percent` of the "before" side's overall amount into the unit of `basis`.
    pub fn threshold(&self, basis: Basis, percent: f64) -> f64 {
        match basis {
            Basis::Amount => self.overall.before * percent / 100.0,
            Basis::Share => percent,
        }
    }
}

impl Runs {
    /// Returns a function's pooled fraction over all runs.
    fn pooled(&self, fractions: &[f64]) -> f64 {
        let counts = fractions
            .iter()
            .zip(&self.effective_samples)
            .map(|(a, b)| a * b);
        (counts.sum::<f64>() / self.effective_samples.iter().sum::<f64>()).min(1.0)
    }

    /// Returns the variance of the difference of the two sides' means, given each run's variance.
    fn variance(&self, of_run: impl Fn(usize) -> f64) -> f64 {
        let sides = [0..self.n_before, self.n_before..self.amounts.len()];
        let of_mean = |side: std::ops::Range<usize>| {
            side.clone().map(&of_run).sum::<f64>() / (side.len() as f64).powi(2)
        };
        sides.into_iter().map(of_mean).sum()
    }

    /// Runs a two-proportion z-test.
    fn share(&self, fractions: &[f64], z: f64) -> Delta {
        let share = self.pooled(fractions);
        let spread = self.variance(|run| 1.0 / self.effective_samples[run]);
        let sampling = SamplingError {
            variance: 100.0 * 100.0 * share * (1.0 - share) * spread,
            continuity: if share > 0.0 { 50.0 * spread } else { 0.0 },
        };
        let percents: Vec<f64> = fractions.iter().map(|it| 100.0 * it).collect();
        let (n_before, after) = percents.split_at(self.n_before);
        Delta::of_runs(n_before, after, sampling, z)
    }

    /// Compares amounts, treating a function's sample count as Poisson-distributed.
    fn amount(&self, fractions: &[f64], z: f64) -> Delta {
        let amounts = fractions.iter().zip(&self.amounts).map(|(a, b)| a * b);
        let amounts: Vec<f64> = amounts.collect();
        let per_sample = |run: usize| self.amounts[run] / self.effective_samples[run];
        let is_sampled = mean(&amounts) > 0.0;
        let sampling = SamplingError {
            variance: self.variance(|run| amounts[run] * per_sample(run)),
            continuity: if is_sampled {
                self.variance(per_sample) / 2.0
            } else {
                0.0
            },
        };
        let (n_before, after) = amounts.split_at(self.n_before);
        Delta::of_runs(n_before, after, sampling, z)
    }
}

/// Returns the scale shared by all runs, or `None` if they measure different things.
fn common_scale(runs: &[Run]) -> Option<Scale> {
    let measures = || runs.iter().map(|run| &run.call_tree.measure);
    let first = measures().next()?;
    if measures().all(|it| it.unit == Unit::Samples && it.period_ns.is_some()) {
        return Some(Scale::Microseconds);
    }
    if measures().all(|it| it.unit == Unit::Samples) {
        return Some(Scale::Samples);
    }
    let are_alike = measures().all(|it| (&it.name, it.unit) == (&first.name, first.unit));
    are_alike.then_some(match first.unit {
        Unit::Microseconds => Scale::Microseconds,
        _ => Scale::Events,
    })
}

/// Returns a run's overall weight in the common scale.
fn amount(run: &Run, scale: Option<Scale>, all: &[Run]) -> f64 {
    let is_clock = |run: &Run| run.call_tree.measure.period_ns.is_some();
    let weight = run.call_tree.total_weight() as f64;
    let amount = match (scale, run.call_tree.measure.period_ns) {
        (Some(Scale::Microseconds), Some(period)) => weight * period as f64 / 1000.0,
        // To compare with a capture, convert period-weighted folded stacks to sample counts.
        (Some(Scale::Samples), _) if all.iter().any(is_clock) => effective_samples(run.call_tree),
        _ => weight,
    };
    // Scale up for lost samples, assumed to be typical, so that loss does not look like a gain.
    let amount = amount * (1.0 + run.unattributed.lost_ratio);
    // Unsampled time is computed as a multiple of this, even for a run without samples.
    (amount * run.unattributed.time_scale.unwrap_or(1.0)).max(1e-6)
}

/// Returns the key that identifies a function across runs: its name, and whether it is in the
/// kernel. The full kind is unusable, because some formats do not mark JIT code or placeholders.
fn key(symbol: &Symbol) -> (&str, bool) {
    (&symbol.name, symbol.kind == Kind::Kernel)
}

/// Returns the effective number of independent samples in a profile.
fn effective_samples(call_tree: &CallTree) -> f64 {
    let count = match call_tree.measure.unit {
        Unit::Samples => call_tree.total_weight() / weight_per_sample(call_tree),
        Unit::Events => call_tree.samples,
        // Off-CPU time is measured exactly, but varies between runs as if it were sampled.
        Unit::Microseconds => call_tree.total_weight() / call_tree.measure.max_factor().max(1000),
    };
    count.max(1) as f64
}

/// Returns the weight of one sample. perf's folded stacks weight each sample by its period, such as
/// 250,000 ns, which shows up as the GCD of all weights.
fn weight_per_sample(call_tree: &CallTree) -> u64 {
    let weights = call_tree
        .tree
        .ids()
        .map(|id| call_tree.tree[id].self_weight);
    let (mut divisor, mut stacks) = (0, 0);
    for mut weight in weights.filter(|&weight| weight > 0) {
        while weight > 0 {
            (divisor, weight) = (weight, divisor % weight);
        }
        stacks += 1;
    }
    // With few stacks or a small GCD, a common divisor may be a coincidence.
    if stacks >= 10 && divisor >= 10_000 {
        divisor
    } else {
        1
    }
}

/// If each tree has a single top-level node and their names differ, returns those nodes. That
/// happens when two builds of one program have different file names.
fn renamed_roots(before: &CallTree, after: &CallTree) -> Option<[NodeId; 2]> {
    let only_root = |call_tree: &CallTree| {
        let mut roots = call_tree.tree.children(ROOT);
        (roots.next())
            .filter(|&root| roots.next().is_none() && call_tree.tree[root].self_weight == 0)
    };
    let (old, new) = (only_root(before)?, only_root(after)?);
    (before.symbol_at(old).name != after.symbol_at(new).name).then_some([old, new])
}

/// Returns names that may be process names, which folded stacks do not distinguish from functions.
fn process_names(sides: [&CallTree; 2]) -> FxHashSet<(&str, bool)> {
    let renamed = renamed_roots(sides[0], sides[1]);
    let is_process = |symbol: &&Symbol| symbol.kind == Kind::Process;
    let mut names = FxHashSet::default();
    for (side, call_tree) in sides.into_iter().enumerate() {
        names.extend(renamed.map(|roots| key(call_tree.symbol_at(roots[side]))));
        if !sides[1 - side].symbols.iter().any(|it| is_process(&it)) {
            names.extend(call_tree.symbols.iter().filter(is_process).map(key));
        }
    }
    names
}

/// Maps each of `nodes` in `after` to the node in `before` with the same path of names, if any.
/// `nodes` must start with the root and list parents before children.
fn match_nodes(before: &CallTree, after: &CallTree, nodes: &[NodeId]) -> FxHashMap<NodeId, NodeId> {
    fn edge(call_tree: &CallTree, parent: NodeId, node: NodeId) -> (NodeId, (&str, bool), bool) {
        let inlined = call_tree.tree[node].call.inlined();
        (parent, key(call_tree.symbol_at(node)), inlined)
    }
    let renamed = renamed_roots(before, after);
    let (mut matched, mut children) = (FxHashMap::default(), FxHashMap::default());
    for &id in nodes {
        let old_id = match renamed {
            _ if id == ROOT => Some(ROOT),
            Some([old, new]) if new == id => Some(old),
            _ => (matched.get(&after.tree[id].parent))
                .and_then(|&parent| children.get(&edge(after, parent, id)).copied()),
        };
        if let Some(old_id) = old_id {
            matched.insert(id, old_id);
            let old_children = before.tree.children(old_id);
            children.extend(old_children.map(|child| (edge(before, old_id, child), child)));
        }
    }
    matched
}

#[cfg(test)]
mod tests {
    use std::slice::from_ref;

    use super::*;
    use crate::analysis::Grouping;
    use crate::analysis::call_tree::of_folded;

    /// Simulates 5,000 samples over 200 functions, where `f0` has the share `hot`.
    fn run(seed: u64, hot: f64) -> CallTree {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut counts = [0; 200];
        for _ in 0..5000 {
            let other = 1 + (199.0 * random.f64().powi(3)) as usize;
            counts[if random.f64() < hot { 0 } else { other }] += 1;
        }
        let line = |(index, count)| format!("app{seed};main;part{};f{index} {count}\n", index % 7);
        let text: String = counts.iter().enumerate().map(line).collect();
        of_folded(&text, Grouping::Name)
    }

    fn flagged(before: &CallTree, after: &CallTree) -> Vec<String> {
        let changes = Comparison::new(from_ref(before), from_ref(after))
            .changes
            .into_iter();
        let significant =
            changes.filter(|change| change.significant_change(Basis::Share, 0.0).is_some());
        significant
            .map(|change| change.symbol.full_name())
            .collect()
    }

    #[test]
    fn noise_alone_is_rarely_flagged() {
        let alarm = |&seed: &u64| !flagged(&run(seed, 0.2), &run(seed + 1000, 0.2)).is_empty();
        assert!((0..300).filter(alarm).count() <= 6);
    }

    /// Simulates a program whose `load` function has `load` samples, ±10% between runs.
    fn memory_bound(seed: u64, load: f64) -> CallTree {
        let mut random = fastrand::Rng::with_seed(seed);
        let normal: f64 = (0..12).map(|_| random.f64() - 0.5).sum();
        let load = (load * (1.0 + 0.1 * normal)) as u64;
        let text = format!("main;load {load}\nmain;sum 2500\n");
        of_folded(&text, Grouping::Name)
    }

    #[test]
    fn repeated_runs_separate_variance_from_change() {
        let alarms = |runs: usize, load_after: f64| {
            let is_flagged = |&pair: &u64| {
                let side = |first: u64, load: f64| -> Vec<CallTree> {
                    let seeds = (100 * pair + first..).take(runs);
                    seeds.map(|seed| memory_bound(seed, load)).collect()
                };
                let call_tree = [side(0, 2500.0), side(50, load_after)].concat();
                let unattributed = UnattributedTime::default();
                let run = |call_tree| Run {
                    call_tree,
                    unattributed,
                };
                let all: Vec<Run> = call_tree.iter().map(run).collect();
                let changes = Comparison::of_runs(&all[..runs], &all[runs..]).changes;
                (changes.iter()).any(|it| it.significant_change(Basis::Amount, 0.0).is_some())
            };
            (0..200).filter(is_flagged).count()
        };
        assert!(alarms(1, 2500.0) > 50);
        assert!(alarms(5, 2500.0) <= 4);
        assert!(alarms(5, 4000.0) >= 190);
    }

    #[test]
    fn a_five_point_change_is_detected() {
        let found = |&seed: &u64| {
            flagged(&run(seed, 0.2), &run(seed + 1000, 0.25)).contains(&"f0".to_string())
        };
        assert!((0..100).filter(found).count() >= 98);
    }
}
