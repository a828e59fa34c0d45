//! Computes the statistics that the reports and views show. This module prints nothing.
//!
//! Applying a [`Filter`] to a profile yields a [`Selection`] of its samples. [`CallTree`] merges
//! them into one call tree, from which self and total weights, callers and descendants are derived.
//!
//! A function's *self* weight is the weight of the samples taken in it. Its *total* is the weight
//! of the samples with the function anywhere on their stack. Recursion counts once towards total.

mod absence;
mod annotation;
mod blame;
mod brackets;
mod call_tree;
mod coverage;
mod diff;
mod flame;
mod functions;
mod groups;
mod idle_threads;
mod label_filter;
mod lines;
mod measure;
mod noise;
mod ownership;
mod quality;
mod run;
mod runtimes;
mod selection;
mod short_name;
mod spikes;
mod stretches;
mod symbol;
mod tree;
mod trial;
mod wait_call;
mod waits;

pub use absence::Absence;
pub use annotation::{Annotation, Annotator, InstructionCost, physical_functions};
pub use blame::{Blame, WakerGraph};
pub use call_tree::{CallTree, Grouping};
pub use coverage::{Coverage, UnsampledCause};
pub use diff::{Basis, Change, Comparison, Scale, UNSAMPLED};
pub use flame::Omitted;
pub use functions::{CallerCost, FunctionCost};
pub use groups::{Group, GroupBy, busiest, groups};
pub use idle_threads::idle_threads;
pub use label_filter::LabelFilter;
pub use lines::{Position, PositionCost, hot_lines};
pub use measure::{Measure, WALL};
pub use noise::{Delta, mean, std_dev};
pub use ownership::{Toolchain, source_paths};
pub use quality::{Defect, Quality, leaf_function};
pub use run::{Run, UnattributedTime};
pub use runtimes::{JitSamples, Runtime};
pub use selection::{CpuMode, Filter, Selection};
pub use short_name::{bare_name, elide_scope};
pub use stretches::{Stretch, Stretches, spikes_by_clock, stretches};
pub use symbol::{Kind, Symbol, SymbolId};
pub use tree::{Call, NodeId, ROOT, Step, Tree};
pub use trial::{Estimate, MIN_PAIRS, Timing, Trial, Verdict};
pub use wait_call::{GO_SCHEDULER, WaitCalls};
pub use waits::{WaitSite, is_preempted, merged_waits, task, wait_sites};
