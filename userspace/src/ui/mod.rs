//! User-facing output: text reports, the terminal UIs and the HTML report.

pub mod export;
pub mod html;
pub mod report;
pub mod top;
pub mod view;
