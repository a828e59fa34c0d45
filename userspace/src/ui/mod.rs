//! What a person reads: text reports, terminal screens and the page.

pub mod export;
pub mod page;
pub mod report;
pub mod top;
pub mod view;
