//! Fetches debug files from the servers in `DEBUGINFOD_URLS`, into the cache that gdb shares.
//!
//! curl does the transfer, and so the user's proxies and certificates apply.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::time::Duration;

use super::debug_files::{hex, open_elf};
use crate::code::image::Elf;
use crate::profile::Name;

/// An empty file in the cache says for this long that no server has the build id.
const MISS_LASTS: Duration = Duration::from_secs(600);
/// curl's exit status for an answer such as 404.
const HTTP_ERROR: i32 = 22;

/// Servers that did not answer, and are not asked again.
static UNREACHABLE: Mutex<Vec<String>> = Mutex::new(Vec::new());

fn cache() -> Option<PathBuf> {
    let var = |name| {
        env::var_os(name)
            .filter(|value| !value.is_empty())
            .map(PathBuf::from)
    };
    let home = var("XDG_CACHE_HOME").or_else(|| Some(var("HOME")?.join(".cache")));
    var("DEBUGINFOD_CACHE_PATH").or(home.map(|home| home.join("debuginfod_client")))
}

pub fn fetch(build_id: &[u8], notes: &mut Vec<Name>) -> Option<Elf> {
    let urls = env::var("DEBUGINFOD_URLS")
        .ok()
        .filter(|_| !build_id.is_empty())?;
    // The list may also hold settings, such as `ima:ignore`.
    let servers: Vec<_> = urls
        .split_whitespace()
        .filter(|url| url.contains("://"))
        .collect();
    if servers.is_empty() {
        return None;
    }
    let folder = cache()?.join(hex(build_id));
    let path = folder.join("debuginfo");
    let checked = |path: &Path| open_elf(path).filter(|elf| elf.has_build_id(build_id));
    if let Some(elf) = checked(&path) {
        return Some(elf);
    }
    let age = |file: &fs::Metadata| file.modified().ok()?.elapsed().ok();
    if fs::metadata(&path).is_ok_and(|file| file.len() == 0 && age(&file) < Some(MISS_LASTS)) {
        return None;
    }
    let mut note = |text: String| notes.push(Name::new(text));
    let draft = fs::create_dir_all(&folder).and_then(|()| tempfile::NamedTempFile::new_in(&folder));
    let Ok(draft) = draft else {
        note("The debuginfod cache cannot be written: set DEBUGINFOD_CACHE_PATH.".into());
        return None;
    };
    let mut all_said_no = true;
    for server in servers {
        if UNREACHABLE.lock().ok()?.iter().any(|known| known == server) {
            all_said_no = false;
            continue;
        }
        let url = format!(
            "{}/buildid/{}/debuginfo",
            server.trim_end_matches('/'),
            hex(build_id)
        );
        let Ok(status) = download(&url, draft.path()) else {
            note("DEBUGINFOD_URLS is set, but curl is missing: install it.".into());
            return None;
        };
        match status.code() {
            Some(0) if checked(draft.path()).is_some() => {
                draft.persist(&path).ok()?;
                return checked(&path);
            }
            Some(0 | HTTP_ERROR) => {}
            _ => {
                note("A server in DEBUGINFOD_URLS did not answer, so names may be missing.".into());
                UNREACHABLE.lock().ok()?.push(server.into());
                all_said_no = false;
            }
        }
    }
    if all_said_no && draft.as_file().set_len(0).is_ok() {
        let _ = draft.persist(&path);
    }
    None
}

fn download(url: &str, to: &Path) -> std::io::Result<std::process::ExitStatus> {
    let patience = env::var("DEBUGINFOD_TIMEOUT")
        .ok()
        .and_then(|text| text.parse().ok());
    let patience = patience
        .filter(|&seconds: &u32| seconds > 0)
        .unwrap_or(30)
        .to_string();
    Command::new("curl")
        .args([
            "--silent",
            "--fail",
            "--location",
            "--globoff",
            "--proto",
            "=http,https",
        ])
        .args([
            "--connect-timeout",
            "5",
            "--speed-limit",
            "1000",
            "--speed-time",
            &patience,
        ])
        .args(["--url", url, "--output"])
        .arg(to)
        .stdin(Stdio::null())
        .stderr(Stdio::null())
        .status()
}
