//! User-facing output: text reports, the terminal UIs and the HTML report.

pub mod export;
pub mod page;
pub mod report;
pub mod top;
pub mod view;
