//! What changed between two profiles, and whether sampling noise could explain it.
//!
//! Each function's share of its profile is compared, by a two-proportion z-test. Thousands of
//! such tests would raise false alarms, so they split one chance of [`FALSE_ALARMS`] among them,
//! each in proportion to its function's share: a hot function gets the keenest test.

use std::f64::consts::FRAC_2_PI;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Calls, Kind, NodeId, ROOT, Symbol};
use crate::profile::Unit;

/// The chance that noise alone gets any function flagged.
const FALSE_ALARMS: f64 = 0.01;
/// The part of that chance that goes to self; the rest goes to total.
const FOR_SELF: f64 = 0.8;

/// A share before and after, in percent.
#[derive(Clone, Copy, Debug, Default)]
pub struct Shift {
    pub before: f64,
    pub after: f64,
    /// The largest change, in points, that noise explains.
    pub noise: f64,
}

impl Shift {
    pub fn points(&self) -> f64 {
        self.after - self.before
    }

    /// Whether the change is beyond noise, and of at least `least` points.
    pub fn is_real(&self, least: f64) -> bool {
        self.points().abs() > self.noise && self.points().abs() >= least
    }
}

#[derive(Clone, Debug)]
pub struct Change {
    pub symbol: Symbol,
    pub own: Shift,
    pub total: Shift,
}

impl Change {
    /// The change that counts, in points: of self if that is real, or else of total.
    pub fn real_points(&self, least: f64) -> Option<f64> {
        let real = [self.own, self.total]
            .into_iter()
            .find(|s| s.is_real(least));
        real.map(|shift| shift.points())
    }
}

pub struct Comparison {
    /// Every function of either profile, by the size of its change in self, then in total.
    pub changes: Vec<Change>,
}

impl Comparison {
    /// Both must be grouped by name, since two builds of a program may differ in all else.
    pub fn new(before: &Calls, after: &Calls) -> Self {
        let mut changes: FxHashMap<_, Change> = FxHashMap::default();
        for (side, calls) in [before, after].into_iter().enumerate() {
            for cost in calls.functions() {
                let symbol = calls.symbol(cost.symbol);
                let change = changes.entry(key(symbol)).or_insert_with(|| Change {
                    symbol: symbol.clone(),
                    own: Shift::default(),
                    total: Shift::default(),
                });
                for (shift, part) in [(&mut change.own, cost.own), (&mut change.total, cost.total)]
                {
                    let share = 100.0 * part as f64 / calls.weight().max(1) as f64;
                    *[&mut shift.before, &mut shift.after][side] += share;
                }
            }
        }
        let programs = program_names([before, after]);
        changes.retain(|name, it| !programs.contains(name) || it.own.before + it.own.after > 0.0);
        let mut changes: Vec<Change> = changes.into_values().collect();
        let sizes = [before, after].map(observations);
        let totals: f64 = changes.iter().map(|c| pooled(&c.total, sizes)).sum();
        for Change { own, total, .. } in &mut changes {
            own.noise = noise(own, sizes, FALSE_ALARMS * FOR_SELF);
            total.noise = noise(total, sizes, FALSE_ALARMS * (1.0 - FOR_SELF) / totals);
        }
        changes.sort_by(|a, b| {
            let larger = |a: &Shift, b: &Shift| b.points().abs().total_cmp(&a.points().abs());
            (larger(&a.own, &b.own).then(larger(&a.total, &b.total)))
                .then_with(|| key(&a.symbol).cmp(&key(&b.symbol)))
        });
        Self { changes }
    }
}

/// Some formats do not tell JIT code or remarks from other code.
fn key(symbol: &Symbol) -> (&str, bool) {
    (&symbol.name, symbol.kind == Kind::Kernel)
}

/// How many independent samples a profile is worth.
fn observations(calls: &Calls) -> f64 {
    let count = match calls.measure.unit {
        Unit::Samples => calls.weight() / common_period(calls),
        Unit::Events => calls.samples,
        // Waits are measured, not sampled, but they vary from run to run as if they were.
        Unit::Microseconds => calls.weight() / calls.measure.coarsest_step().max(1000),
    };
    count.max(1) as f64
}

/// Folded text made from perf weighs each sample by its period, such as 250,000 ns.
fn common_period(calls: &Calls) -> u64 {
    let weights = calls.tree.ids().map(|id| calls.tree[id].own);
    let (mut divisor, mut stacks) = (0, 0);
    for mut weight in weights.filter(|&weight| weight > 0) {
        while weight > 0 {
            (divisor, weight) = (weight, divisor % weight);
        }
        stacks += 1;
    }
    // Few stacks, or a small divisor, may be chance.
    if stacks >= 10 && divisor >= 10_000 {
        divisor
    } else {
        1
    }
}

/// The share in both profiles together, as a fraction.
fn pooled(shift: &Shift, [before, after]: [f64; 2]) -> f64 {
    ((shift.before * before + shift.after * after) / (before + after) / 100.0).min(1.0)
}

/// The change in points that noise exceeds with a chance of `budget` times the pooled share.
fn noise(shift: &Shift, sizes: [f64; 2], budget: f64) -> f64 {
    let share = pooled(shift, sizes);
    if share == 0.0 {
        return 0.0;
    }
    // Solves P(|Z| > z) = chance. Out here that tail is just under sqrt(2/pi) exp(-z^2/2) / z.
    let chance = budget * share;
    let step = |z: f64, _| (2.0 * (FRAC_2_PI.sqrt() / (chance * z)).ln()).sqrt();
    let z = (0..5).fold(3.0, step);
    let spread = 1.0 / sizes[0] + 1.0 / sizes[1];
    // The second term corrects for counts being whole numbers.
    100.0 * (z * (share * (1.0 - share) * spread).sqrt() + spread / 2.0)
}

/// The only root of each tree, where these differ in name alone: one program, built twice.
fn renamed_roots(before: &Calls, after: &Calls) -> Option<[NodeId; 2]> {
    let only_root = |calls: &Calls| {
        let mut roots = calls.tree.children(ROOT);
        (roots.next()).filter(|&root| roots.next().is_none() && calls.tree[root].own == 0)
    };
    let (old, new) = (only_root(before)?, only_root(after)?);
    (before.symbol_at(old).name != after.symbol_at(new).name).then_some([old, new])
}

/// Names that may be a program's and no function's, since folded text does not tell them apart.
fn program_names(sides: [&Calls; 2]) -> FxHashSet<(&str, bool)> {
    let renamed = renamed_roots(sides[0], sides[1]);
    let is_process = |symbol: &&Symbol| symbol.kind == Kind::Process;
    let mut names = FxHashSet::default();
    for (side, calls) in sides.into_iter().enumerate() {
        names.extend(renamed.map(|roots| key(calls.symbol_at(roots[side]))));
        if !sides[1 - side].symbols.iter().any(|it| is_process(&it)) {
            names.extend(calls.symbols.iter().filter(is_process).map(key));
        }
    }
    names
}

/// For each node of `after`, the node of `before` with the same names on its stack.
pub fn match_nodes(before: &Calls, after: &Calls) -> Vec<Option<NodeId>> {
    fn edge(calls: &Calls, parent: NodeId, node: NodeId) -> (NodeId, (&str, bool), bool) {
        (
            parent,
            key(calls.symbol_at(node)),
            calls.tree[node].call.inlined(),
        )
    }
    let children: FxHashMap<_, NodeId> = (before.tree.ids().skip(1))
        .map(|id| (edge(before, before.tree[id].parent, id), id))
        .collect();
    let renamed = renamed_roots(before, after);
    let mut partners = vec![Some(ROOT)];
    for id in after.tree.ids().skip(1) {
        let parent = partners[after.tree[id].parent as usize];
        partners.push(match renamed {
            Some([old, new]) if new == id => Some(old),
            _ => parent.and_then(|parent| children.get(&edge(after, parent, id)).copied()),
        });
    }
    partners
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::{Filter, Grouping, Selection};
    use crate::formats::folded;

    /// 5,000 samples of a program with 200 functions, of which `hot` has the given share.
    fn run(seed: u64, hot: f64) -> Calls {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut counts = [0; 200];
        for _ in 0..5000 {
            let other = 1 + (199.0 * random.f64().powi(3)) as usize;
            counts[if random.f64() < hot { 0 } else { other }] += 1;
        }
        let line = |(index, count)| format!("app{seed};main;part{};f{index} {count}\n", index % 7);
        let text: String = counts.iter().enumerate().map(line).collect();
        let profile = folded::read(text.as_bytes()).unwrap();
        Calls::new(
            &Selection::new(&profile, &Filter::default()).unwrap(),
            Grouping::Name,
        )
    }

    fn flagged(before: &Calls, after: &Calls) -> Vec<String> {
        let changes = Comparison::new(before, after).changes.into_iter();
        let real = changes.filter(|change| change.real_points(0.0).is_some());
        real.map(|change| change.symbol.title()).collect()
    }

    #[test]
    fn noise_alone_is_rarely_flagged() {
        let alarm = |&seed: &u64| !flagged(&run(seed, 0.2), &run(seed + 1000, 0.2)).is_empty();
        assert!((0..300).filter(alarm).count() <= 6);
    }

    #[test]
    fn five_points_are_found() {
        let found = |&seed: &u64| {
            flagged(&run(seed, 0.2), &run(seed + 1000, 0.25)).contains(&"f0".to_string())
        };
        assert!((0..100).filter(found).count() >= 98);
    }
}
