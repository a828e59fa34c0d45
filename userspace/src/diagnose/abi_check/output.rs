//! Prints `abi-check` results as streaming KTAP, or as JSON at the end.

use std::io::Write;

use anyhow::Result;
use serde::Serialize;

use super::{Check, Outcome};
use crate::profile::Name;

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// The kernel's variant of the Test Anything Protocol
    #[default]
    Ktap,
    /// One JSON object with the totals and each check's result
    Json,
}

#[derive(Serialize)]
struct Entry {
    name: String,
    rule: &'static str,
    #[serde(flatten)]
    outcome: Outcome,
}

#[derive(Default, Serialize)]
struct Summary {
    pass: usize,
    fail: usize,
    skip: usize,
    checks: Vec<Entry>,
}

pub struct Printer<W> {
    format: Format,
    summary: Summary,
    out: W,
}

impl<W: Write> Printer<W> {
    pub fn new(format: Format, n_checks: usize, mut out: W) -> Result<Self> {
        if format == Format::Ktap {
            writeln!(out, "KTAP version 1\n1..{n_checks}")?;
        }
        Ok(Self {
            format,
            summary: Summary::default(),
            out,
        })
    }

    pub fn add(&mut self, check: &Check, outcome: Outcome) -> Result<()> {
        let (name, rule, number) = (check.name(), check.rule, self.summary.checks.len() + 1);
        let (total, text) = match &outcome {
            Outcome::Pass => (&mut self.summary.pass, format!("ok {number} {name}")),
            Outcome::Skip(reason) => (
                &mut self.summary.skip,
                format!("ok {number} {name} # SKIP {}", Name::new(reason)),
            ),
            Outcome::Fail(message) => (
                &mut self.summary.fail,
                format!(
                    "# rule: {rule}\n# seen: {}\nnot ok {number} {name}",
                    Name::new(message)
                ),
            ),
        };
        *total += 1;
        if self.format == Format::Ktap {
            writeln!(self.out, "{text}")?;
        }
        self.summary.checks.push(Entry {
            name,
            rule,
            outcome,
        });
        Ok(())
    }

    /// Returns whether no check failed.
    pub fn finish(mut self) -> Result<bool> {
        let Summary {
            pass, fail, skip, ..
        } = self.summary;
        let text = match self.format {
            Format::Ktap => format!("# Totals: pass:{pass} fail:{fail} skip:{skip}"),
            Format::Json => serde_json::to_string_pretty(&self.summary)?,
        };
        writeln!(self.out, "{text}")?;
        Ok(fail == 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn print(format: Format) -> String {
        let outcomes = [
            Outcome::Pass,
            Outcome::Fail("one\nok 9 two".into()),
            Outcome::Skip("no disk".into()),
        ];
        let mut out = Vec::new();
        let mut printer = Printer::new(format, 3, &mut out).unwrap();
        for (check, outcome) in crate::diagnose::abi_check::checks::all().zip(outcomes) {
            printer.add(&check, outcome).unwrap();
        }
        assert!(!printer.finish().unwrap());
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn a_message_cannot_forge_a_ktap_line() {
        let text = print(Format::Ktap);
        let results: Vec<_> = text.lines().filter(|line| !line.starts_with('#')).collect();
        let expected = [
            "KTAP version 1",
            "1..3",
            "ok 1 access.mode",
            "not ok 2 access.capability",
            "ok 3 access.user_namespace # SKIP no disk",
        ];
        assert_eq!(results, expected);
    }

    #[test]
    fn json_has_totals_and_details() {
        let json: serde_json::Value = serde_json::from_str(&print(Format::Json)).unwrap();
        assert_eq!([&json["pass"], &json["fail"], &json["skip"]], [1, 1, 1]);
        assert_eq!(json["checks"][1]["result"], "fail");
        assert_eq!(json["checks"][2]["detail"], "no disk");
    }
}
