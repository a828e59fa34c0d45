//! Test helpers shared by all formats.

use super::folded;
use crate::analysis::{Calls, Filter, Grouping, Selection};
use crate::profile::Profile;

pub fn as_folded(profile: &Profile) -> String {
    let selection = Selection::new(profile, &Filter::default()).unwrap();
    let mut text = Vec::new();
    folded::write(&Calls::new(&selection, Grouping::Name), 0, &mut text).unwrap();
    String::from_utf8(text).unwrap()
}
