//! Bounds the size of a profile's expanded call tree. Stacks and locations are stored once, however
//! many processes and stacks share them, so a small file can describe an enormous tree.

use rustc_hash::FxHashMap;

use crate::profile::{Node, Profile};

/// Memory that a view needs per call tree node. Each process name has its own subtree.
pub const NODE_BYTES: usize = 64;

/// Returns whether the call tree has at most `max_nodes` nodes, with inlined frames expanded.
pub fn call_tree_fits(profile: &Profile, max_nodes: usize) -> bool {
    let frames = |node: &Node| profile.locations[node.location].frames.len().max(1);
    let mut process_ids = FxHashMap::default();
    let thread_processes: Vec<usize> = (profile.threads.iter())
        .map(|thread| {
            let new = process_ids.len();
            *process_ids.entry(&thread.process).or_insert(new)
        })
        .collect();
    let per_process: usize = profile.stacks.iter().map(frames).sum();
    if per_process.saturating_mul(process_ids.len()) <= max_nodes {
        return true;
    }
    // That bound assumes that every process has every stack. Count the nodes that each one has.
    let mut leaves: Vec<_> = (profile.samples.iter())
        .map(|sample| {
            (
                thread_processes[sample.thread.index()],
                sample.stack.index(),
            )
        })
        .collect();
    leaves.sort_unstable();
    let (mut last_counted_process, mut count) = (vec![usize::MAX; profile.stacks.len()], 0);
    leaves.into_iter().all(|(process, mut stack)| {
        while let Some(last) = last_counted_process
            .get_mut(stack)
            .filter(|last| **last != process)
        {
            *last = process;
            count += frames(&profile.stacks[stack]);
            stack = profile.stacks[stack].parent.index();
        }
        count <= max_nodes
    })
}

#[cfg(test)]
mod tests {
    use crate::profile::capture::{Writer, read};
    use crate::profile::{Builder, Detail, EMPTY_STACK, EventKind, Name, Sample, Thread, Unit};

    /// Loads a capture in which `processes` share a deep stack with `frames` per location.
    fn loads(processes: u32, frames: usize) -> bool {
        let mut builder = Builder::default();
        builder.profile.info.events = vec![EventKind::count("cpu", Unit::Samples, None)];
        let location = builder.pseudo_frame("f");
        let all = &mut builder.profile.locations[0].frames;
        *all = vec![all[0].clone(); frames];
        let stack = (0..16_000).fold(EMPTY_STACK, |parent, _| builder.stack(parent, location));
        for number in 0..processes {
            let process = Name::new(number.to_string());
            let thread = builder.thread(Thread {
                process,
                ..Thread::default()
            });
            builder.profile.samples.push(Sample::new(thread, stack));
        }
        let mut bytes = Vec::new();
        Writer::save(&mut bytes, &builder.profile).unwrap();
        let outcome = read(&bytes[..], Detail::Totals);
        outcome
            .inspect_err(|error| assert!(error.to_string().contains("call tree")))
            .is_ok()
    }

    #[test]
    fn a_huge_tree_from_a_small_file_is_rejected() {
        assert!(loads(10, 10));
        assert!(!loads(1, 16_000));
        assert!(!loads(10_000, 1));
    }
}
