//! What a person reads: text reports and terminal screens.

pub mod report;
pub mod top;
pub mod view;
