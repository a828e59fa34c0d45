//! The classic (sysprof 1.x) XML format: a table of objects, which are symbols, and a call tree.
//!
//! ```text
//! <profile> <size/> <call_tree/>                         sample count; id of the first root
//!   <objects> <object id> <name/> <total/> <self/>       the name is in double quotes
//!   <nodes>   <node id> <object/> <siblings/> <children/> <parent/> <total/> <self/> <toplevel/>
//! ```
//!
//! Objects and nodes share one id space, in which 0 is null. A root named `[x]` is process x.

mod read;
mod write;

pub use read::{read, recognise};
pub use write::write;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formats::testing::{as_folded, exported};
    use crate::formats::{Format, folded};

    fn xml_of(stacks: &str) -> String {
        let profile = folded::read(stacks.as_bytes()).unwrap();
        String::from_utf8(exported(&profile, Format::Classic)).unwrap()
    }

    fn read(xml: &[u8]) -> anyhow::Result<crate::profile::Profile> {
        super::read(xml, &Default::default())
    }

    fn error_of(xml: &str) -> String {
        format!("{:#}", read(xml.as_bytes()).unwrap_err())
    }

    const STACKS: &str = "main 1\nmain;a < b && \"c\" 2\nmain;f;f;g 40\nother 3\n";

    #[test]
    fn xml_round_trips() {
        assert_eq!(as_folded(&read(xml_of(STACKS).as_bytes()).unwrap()), STACKS);
    }

    #[test]
    fn a_root_in_brackets_is_a_process() {
        let profile = read(xml_of("[Everything];[app];main 2\n").as_bytes()).unwrap();
        assert_eq!(as_folded(&profile), "app;main 2\n");
    }

    #[test]
    fn equivalent_xml_parses_the_same() {
        let xml = xml_of(STACKS)
            .replace("\"main\"", "\n <![CDATA[\"ma]]>&#105;<!-- c -->n\" ")
            .replace("<self>", "<self>\r\n ");
        let xml = format!("\u{feff}<?xml version='1.0'?>\r\n<!-- saved -->{xml}");
        assert!(recognise(xml.as_bytes()));
        assert_eq!(as_folded(&read(xml.as_bytes()).unwrap()), STACKS);
    }

    #[test]
    fn damaged_xml_is_rejected() {
        let xml = xml_of(STACKS);
        assert!(error_of(&xml[..xml.len() - 12]).contains("truncated"));
        assert!(error_of(&xml.replace("<self>40<", "<self>4,0<")).contains("`4,0`"));
        assert!(error_of(&xml.replace("<self>40<", "<self>41<")).contains("add up"));
        let looped = xml.replace("<children>0<", "<children>1<");
        assert!(error_of(&looped).contains("twice"));
    }
}
