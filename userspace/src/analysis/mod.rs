//! Turns a profile into the numbers that views show; nothing here prints.
//!
//! A [`Filter`] applied to a profile gives a [`Selection`] of its samples. [`Calls`] merges those
//! into one tree of functions, from which self and total, callers and descendants all follow.
//!
//! *Self* is the weight of the samples taken in a function, *total* that of the samples with the
//! function anywhere on their stack. A recursive function counts once in its total.

mod calls;
mod coverage;
mod diff;
mod functions;
mod lines;
mod measure;
mod quality;
mod selection;
mod symbol;
mod tree;

pub use calls::{Calls, Grouping};
pub use coverage::{Coverage, Shortfall};
pub use diff::{Change, Comparison, Shift, match_nodes};
pub use functions::{Cost, FunctionCost};
pub use lines::{Place, hot_lines};
pub use measure::{Measure, WALL};
pub use quality::{Gap, Quality, leaf};
pub use selection::{Filter, Selection, Space};
pub use symbol::{Kind, Symbol, SymbolId};
pub use tree::{Call, NodeId, ROOT, Step, Tree};
