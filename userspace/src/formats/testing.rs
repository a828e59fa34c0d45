//! Test helpers shared by all formats.

use super::{Format, export, folded};
use crate::analysis::{CallTree, Filter, Grouping, Selection};
use crate::profile::Profile;

pub fn exported(profile: &Profile, format: Format) -> Vec<u8> {
    let selection = Selection::new(profile, &Filter::default()).unwrap();
    let mut bytes = Vec::new();
    export::write(&selection, format, &mut bytes).unwrap();
    bytes
}

pub fn as_folded(profile: &Profile) -> String {
    let selection = Selection::new(profile, &Filter::default()).unwrap();
    let mut text = Vec::new();
    folded::write(&CallTree::new(&selection, Grouping::Name), 0, &mut text).unwrap();
    String::from_utf8(text).unwrap()
}
