//! What has to outlast the agent beside its cuts: how far the queue has come, and whether the agent
//! ended cleanly.
//!
//! The file has one line of a fixed length, which is overwritten in place. So it needs no new block
//! on a full disk, and a kill cannot leave half of it. Its lock keeps a second agent out.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result, bail};
use nix::errno::Errno;
use nix::fcntl::{Flock, FlockArg};

const NAME: &str = ".agent";

pub struct Ledger {
    file: Flock<File>,
    /// The cuts up to this number have left the queue.
    pub pushed: u64,
    pub is_running: bool,
}

impl Ledger {
    pub fn open(folder: &Path) -> Result<Self> {
        let mut options = File::options();
        options.read(true).write(true).create(true).mode(0o600);
        let file = options
            .custom_flags(libc::O_NOFOLLOW)
            .open(folder.join(NAME));
        let file = file.with_context(|| format!("cannot write in {}", folder.display()))?;
        let file = match Flock::lock(file, FlockArg::LockExclusiveNonblock) {
            Ok(file) => file,
            Err((_, Errno::EWOULDBLOCK)) => {
                bail!(
                    "another agent is using {}: end it, or give another --dir",
                    folder.display()
                )
            }
            Err((_, error)) => bail!("cannot lock {}: {error}", folder.display()),
        };
        // A file that says nothing has every cut sent, which loses none.
        let mut text = String::new();
        let _ = (&*file).take(64).read_to_string(&mut text);
        let mut words = text.split_whitespace();
        Ok(Self {
            is_running: words.next() == Some("running"),
            pushed: words.next().and_then(|it| it.parse().ok()).unwrap_or(0),
            file,
        })
    }

    pub fn is_removed(&self) -> bool {
        self.file.metadata().is_ok_and(|it| it.nlink() == 0)
    }

    pub fn save(&self) -> io::Result<()> {
        let state = if self.is_running {
            "running"
        } else {
            "stopped"
        };
        let line = format!("{state} {:020}\n", self.pushed);
        self.file.write_all_at(line.as_bytes(), 0)?;
        self.file.sync_data()
    }
}
