//! The agent's state file: which push requests are done, and whether the agent shut down cleanly.
//!
//! Each cut (the profile of one interval) has a sequence number, and is pushed in several requests,
//! its parts. Each line after the first is a half-open range of done parts: `CUT PART CUT PART`.
//!
//! ```text
//! running 00000000000000000041      every cut up to 41 is done
//! 42 0 42 3                         so are parts 0 to 2 of cut 42,
//! 42 4 45 0                         and all from its part 4 to the end of cut 44
//! ```
//!
//! The file is overwritten in place by a single write, padded to the old length. An update
//! therefore needs no new block on a full disk, and SIGKILL cannot tear it. An `flock` on the file
//! keeps a second agent out of the directory.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result, bail};
use nix::errno::Errno;
use nix::fcntl::{Flock, FlockArg};

const NAME: &str = ".agent";
const MAX_BYTES: u64 = 16 << 20;

/// A cut's sequence number, and the index of a request within that cut.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct RequestId {
    pub cut: u64,
    pub part: u64,
}

impl RequestId {
    pub fn first_of(cut: u64) -> Self {
        Self { cut, part: 0 }
    }
}

/// The completed requests, as sorted disjoint ranges. Cut numbers start at 1, and 0 always counts
/// as done, so the set is never empty.
#[derive(Clone)]
pub struct DoneSet(Vec<Range<RequestId>>);

impl DoneSet {
    fn up_to(cut: u64) -> Self {
        Self(vec![RequestId::default()..RequestId::first_of(cut + 1)])
    }

    pub fn insert(&mut self, range: Range<RequestId>) {
        self.0.push(range);
        self.0.sort_by_key(|range| range.start);
        self.0.dedup_by(|next, kept| {
            let touches = next.start <= kept.end;
            if touches {
                kept.end = kept.end.max(next.end);
            }
            touches
        });
    }

    pub fn contains(&self, request: RequestId) -> bool {
        self.0.iter().any(|range| range.contains(&request))
    }

    pub fn contains_cut(&self, cut: u64) -> bool {
        let first = RequestId::first_of(cut);
        (self.0.iter()).any(|range| range.start <= first && cut < range.end.cut)
    }

    /// Returns the highest number up to which every cut is done.
    pub fn watermark(&self) -> u64 {
        self.0[0].end.cut - 1
    }

    /// Returns the highest cut number with any completed request.
    pub fn last_cut(&self) -> u64 {
        let end = self.0[self.0.len() - 1].end;
        end.cut - u64::from(end.part == 0)
    }
}

pub struct Ledger {
    file: Flock<File>,
    pub done: DoneSet,
    pub is_running: bool,
}

impl Ledger {
    pub fn open(dir: &Path) -> Result<Self> {
        let mut options = File::options();
        options.read(true).write(true).create(true).mode(0o600);
        let file = options.custom_flags(libc::O_NOFOLLOW).open(dir.join(NAME));
        let file = file.with_context(|| format!("cannot write in {}", dir.display()))?;
        let file = match Flock::lock(file, FlockArg::LockExclusiveNonblock) {
            Ok(file) => file,
            Err((_, Errno::EWOULDBLOCK)) => {
                bail!(
                    "another agent is using {}: end it, or give another --dir",
                    dir.display()
                )
            }
            Err((_, error)) => bail!("cannot lock {}: {error}", dir.display()),
        };
        // If the file is empty or corrupt, every cut is pushed again, so none is lost.
        let mut text = String::new();
        let _ = (&*file).take(MAX_BYTES).read_to_string(&mut text);
        let mut words = text.split_whitespace();
        let is_running = words.next() == Some("running");
        let numbers = words.map_while(|word| word.parse().ok().filter(|&it| it < u64::MAX / 2));
        let numbers: Vec<u64> = numbers.collect();
        let (&watermark, ranges) = numbers.split_first().unwrap_or((&0, &[]));
        let mut done = DoneSet::up_to(watermark);
        for range in ranges.as_chunks().0 {
            let [first_cut, first_part, cut, part] = *range;
            let start = RequestId {
                cut: first_cut,
                part: first_part,
            };
            done.insert(start..start.max(RequestId { cut, part }));
        }
        Ok(Self {
            file,
            done,
            is_running,
        })
    }

    pub fn is_removed(&self) -> bool {
        self.file.metadata().is_ok_and(|it| it.nlink() == 0)
    }

    /// Writes the file. Without `sync`, the update survives SIGKILL but maybe not a power failure.
    pub fn save(&self, sync: bool) -> io::Result<()> {
        let state = if self.is_running {
            "running"
        } else {
            "stopped"
        };
        let watermark = self.done.watermark();
        let mut text = format!("{state} {watermark:020}\n");
        for range in &self.done.0 {
            let start = range.start.max(RequestId::first_of(watermark + 1));
            let end = range.end;
            if start < end {
                text += &format!("{} {} {} {}\n", start.cut, start.part, end.cut, end.part);
            }
        }
        let length = text.len() as u64;
        let padding = self
            .file
            .metadata()?
            .len()
            .min(MAX_BYTES)
            .saturating_sub(length);
        text += &" ".repeat(padding as usize);
        self.file.write_all_at(text.as_bytes(), 0)?;
        self.file.set_len(length)?;
        if sync { self.file.sync_data() } else { Ok(()) }
    }
}
