//! The agent's writer thread: labels each interval's profile (a "cut") and saves it as a capture.

use anyhow::Result;

use super::cut_dir::Clocks;
use super::state::{Shared, State};
use crate::analysis::Coverage;
use crate::profile::{Labels, Profile, capture};
use crate::record::Cuts;
use crate::sys;

pub fn run(shared: &Shared, cuts: Cuts, labels: &Labels) {
    let mut last_notes = Vec::new();
    for mut cut in cuts {
        let profile = &mut cut.profile;
        profile.info.labels = labels.clone();
        for note in (profile.info.notes.iter()).filter(|it| !last_notes.contains(*it)) {
            shared.log.info(note);
        }
        last_notes = profile.info.notes.clone();
        shared.update(|state| {
            state.counts.lost += profile.info.losses.samples();
            state.counts.coverage = Coverage::of(&profile.info).map(|it| it.share());
            if let Err(error) = write(state, profile) {
                let samples = profile.sample_count();
                state.counts.lost += samples;
                state.counts.unwritten_cuts += 1;
                (shared.log).warn(&format!(
                    "a capture of {samples} samples is lost: {error:#}"
                ));
            }
        });
        drop(cut);
        sys::release_free_memory();
    }
}

fn write(state: &mut State, profile: &Profile) -> Result<()> {
    let info = &profile.info;
    // The last profile is empty if the agent stops just as its interval starts.
    if info.duration == 0 && profile.samples.is_empty() {
        return Ok(());
    }
    // Serialise in memory first: the size decides how many old captures must be deleted.
    let mut bytes = Vec::new();
    capture::Writer::save(&mut bytes, profile)?;
    state.dir.add(info.started, &bytes, Clocks::read())?;
    let counts = &mut state.counts;
    counts.cuts += 1;
    counts.samples += profile.sample_count();
    counts.written_bytes += bytes.len() as u64;
    counts.last_cut_end = (info.start_time() + info.duration) / 1_000_000;
    Ok(())
}
