//! A debuginfod client. It downloads debug files into the cache shared with gdb.
//!
//! The environment variables and the cache layout follow elfutils: see debuginfod-client-config(7).

mod config;
mod transfer;

use std::fs::{self, File};
use std::io::{self, Seek};
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use config::Config;
use transfer::Failure;

use super::debug_files::{open_elf, open_matching};
use super::lock;
use crate::code::image::{Contents, Elf};
use crate::profile::Name;

/// Download state for one command. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct Downloads {
    /// Disables both the servers and the cache.
    pub is_off: bool,
    /// When set, cancels running downloads and prevents new ones.
    pub is_interrupted: Arc<AtomicBool>,
    shared: Arc<Shared>,
}

#[derive(Debug, Default)]
struct Shared {
    running: AtomicU64,
    bytes: AtomicU64,
    /// Servers that did not respond and are not tried again.
    unreachable: Mutex<Vec<String>>,
}

impl Downloads {
    pub fn new(is_off: bool) -> Self {
        Self {
            is_off,
            ..Self::default()
        }
    }

    pub fn is_enabled(&self) -> bool {
        !self.is_off && !config::servers().is_empty()
    }

    /// Returns the number of running downloads and the total bytes received.
    pub fn progress(&self) -> (u64, u64) {
        (
            self.shared.running.load(Relaxed),
            self.shared.bytes.load(Relaxed),
        )
    }

    /// Fetches the debug file for a build ID. Failures other than "not found" add a warning for the
    /// user to `notes`.
    pub(super) fn fetch(&self, build_id: &[u8], notes: &mut Vec<Name>) -> Option<Elf> {
        if build_id.is_empty() || !self.is_enabled() {
            return None;
        }
        let fetched = Config::read().and_then(|config| self.fetch_with(&config, build_id));
        fetched.unwrap_or_else(|note| {
            notes.push(Name::new(note));
            None
        })
    }

    fn fetch_with(&self, config: &Config, build_id: &[u8]) -> Result<Option<Elf>, String> {
        let dir = config.cache.join(hex::encode(build_id));
        let path = dir.join("debuginfo");
        if let Some(elf) = open_matching(&path, build_id) {
            return Ok(Some(elf));
        }
        // An empty file is a cached "not found".
        let is_recent = |file: &fs::Metadata| {
            let age = file.modified().ok().and_then(|time| time.elapsed().ok());
            age.unwrap_or_default() < config.miss_ttl
        };
        if fs::metadata(&path).is_ok_and(|file| file.len() == 0 && is_recent(&file)) {
            return Ok(None);
        }
        let unwritable = |error: io::Error| {
            format!("The debuginfod cache cannot be written ({error}): set DEBUGINFOD_CACHE_PATH.")
        };
        fs::create_dir_all(&dir).map_err(unwritable)?;
        let mut first_failure = None;
        for server in &config.servers {
            // The file has no path until it is verified, so a killed process leaves nothing behind.
            let temp = Arc::new(tempfile::tempfile_in(&dir).map_err(unwritable)?);
            match self.download(config, server, build_id, &temp) {
                // Prefer the cached copy: dwz's relative links need a file that has a path.
                Ok(elf) => {
                    let cached = store(&temp, &path).ok().and_then(|()| open_elf(&path));
                    return Ok(cached.or(Some(elf)));
                }
                Err(Failure::NotFound) => {}
                Err(failure) => first_failure = first_failure.or(Some(failure)),
            }
        }
        // gdb trusts cached misses too, so cache one only if every server said "not found".
        if let Some(failure) = first_failure {
            return Err(failure.note());
        }
        let _ = tempfile::NamedTempFile::new_in(&dir).map(|miss| miss.persist(&path));
        Ok(None)
    }

    fn download(
        &self,
        config: &Config,
        server: &config::Server,
        build_id: &[u8],
        to: &Arc<File>,
    ) -> Result<Elf, Failure> {
        let unreachable = || lock(&self.shared.unreachable);
        if server.needs_signature {
            return Err(Failure::NeedsSignature);
        }
        if unreachable().contains(&server.url) {
            return Err(Failure::NoResponse);
        }
        let url = format!("{}/buildid/{}/debuginfo", server.url, hex::encode(build_id));
        self.shared.running.fetch_add(1, Relaxed);
        let result = transfer::download(&url, config, to, &self.shared.bytes, &self.is_interrupted);
        self.shared.running.fetch_sub(1, Relaxed);
        if result == Err(Failure::NoResponse) {
            unreachable().push(server.url.clone());
        }
        result?;
        let elf = Elf::parse(Contents::File(to.clone(), 0));
        elf.filter(|elf| elf.has_build_id(build_id))
            .ok_or(Failure::WrongFile)
    }
}

fn store(mut temp: &File, path: &Path) -> io::Result<()> {
    let mut named = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    temp.rewind()?;
    io::copy(&mut temp, named.as_file_mut())?;
    named.persist(path)?;
    Ok(())
}
