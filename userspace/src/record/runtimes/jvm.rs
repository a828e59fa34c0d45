//! Has running JVMs write their perf maps, through `jcmd`.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::launch::find_program;
use crate::profile::{FileKind, Profile};
use crate::record::source::procfs;

/// `jcmd` gives up on a JVM that does not answer after ten seconds, but may itself be slow to start.
const TIME_LIMIT: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(10);

/// The maps that were written at our request. They are removed when this is dropped.
#[derive(Default)]
pub struct JvmMaps {
    /// Each JVM's `/tmp`, which outlives it here, and its map's name.
    written: Vec<(File, String)>,
}

fn in_folder(folder: &File, name: &str) -> PathBuf {
    format!("/proc/self/fd/{}/{name}", folder.as_raw_fd()).into()
}

impl JvmMaps {
    /// Asks each of the profile's processes that is a running JVM. A failure becomes a note.
    pub fn request(profile: &mut Profile) -> Self {
        let mut maps = Self::default();
        if !profile.files.iter().any(|it| it.kind == FileKind::Jit) {
            return maps;
        }
        let mut pids: Vec<u32> = profile.threads.iter().map(|thread| thread.pid).collect();
        pids.sort_unstable();
        pids.dedup();
        for pid in pids.into_iter().filter(|&pid| is_jvm(pid)) {
            if let Err(error) = maps.request_of(pid) {
                let note = format!("The JVM {pid} could not be asked for its names: {error:#}.");
                profile.info.note(&note);
            }
        }
        maps
    }

    fn request_of(&mut self, pid: u32) -> Result<()> {
        let process = PathBuf::from(format!("/proc/{pid}"));
        let (own_pid, _) = procfs::identity(pid).context("it has ended")?;
        let folder = File::options()
            .read(true)
            .custom_flags(libc::O_PATH | libc::O_DIRECTORY)
            .open(process.join("root/tmp"))
            .context("cannot open its /tmp")?;
        let exists = |name: &str| in_folder(&folder, name).symlink_metadata().is_ok();
        let status = fs::read_to_string(process.join("status"))?;
        // `jcmd` knocks with SIGQUIT, which would end a JVM that has yet to catch it.
        ensure!(
            catches_quit(&status) || exists(&format!(".java_pid{own_pid}")),
            "it does not listen for jcmd"
        );
        let name = format!("perf-{own_pid}.map");
        let path = in_folder(&folder, &name);
        let is_ours = !exists(&name);
        // Even a jcmd that fails may leave one.
        let _held = if is_ours {
            self.written.push((folder, name));
            None
        } else {
            Some(folder)
        };
        run_jcmd(pid, &process, &status)?;
        ensure!(
            path.exists(),
            "it wrote no map, which takes JDK 16 or later"
        );
        Ok(())
    }
}

impl Drop for JvmMaps {
    fn drop(&mut self) {
        for (folder, name) in &self.written {
            let _ = fs::remove_file(in_folder(folder, name));
        }
    }
}

fn is_jvm(pid: u32) -> bool {
    procfs::maps(pid).iter().any(|line| {
        let path = line.path.strip_suffix(b" (deleted)").unwrap_or(&line.path);
        path.ends_with(b"/libjvm.so")
    })
}

fn status_words<'a>(status: &'a str, key: &str) -> impl Iterator<Item = &'a str> {
    let line = status.lines().find_map(|line| line.strip_prefix(key));
    line.unwrap_or_default().split_whitespace()
}

fn catches_quit(status: &str) -> bool {
    let mask = status_words(status, "SigCgt:").next();
    let mask = mask.and_then(|mask| u64::from_str_radix(mask, 16).ok());
    mask.is_some_and(|mask| mask & 1 << (libc::SIGQUIT - 1) != 0)
}

/// The `jcmd` beside the JVM's launcher. A process chooses where that is, so only one that has
/// nothing to gain is believed: our own user's, outside any container.
fn own_jcmd(process: &Path, uid: u32) -> Option<PathBuf> {
    let root = |process: &Path| {
        let folder = fs::metadata(process.join("root")).ok()?;
        let namespace = fs::read_link(process.join("ns/mnt")).ok()?;
        Some((folder.dev(), folder.ino(), namespace))
    };
    if uid != nix::unistd::geteuid().as_raw() || root(process)? != root("/proc/self".as_ref())? {
        return None;
    }
    let launcher = fs::read_link(process.join("exe")).ok()?;
    find_program(launcher.with_file_name("jcmd").as_os_str())
}

fn run_jcmd(pid: u32, process: &Path, status: &str) -> Result<()> {
    let effective = |key| status_words(status, key).nth(1)?.parse().ok();
    let (uid, gid) = (effective("Uid:").zip(effective("Gid:"))).context("it has ended")?;
    let jcmd = find_program("jcmd".as_ref()).or_else(|| own_jcmd(process, uid));
    let mut command = Command::new(jcmd.context("there is no jcmd; install a JDK")?);
    command.args([&pid.to_string(), "Compiler.perfmap"]);
    command.stdin(Stdio::null());
    command.stdout(Stdio::null());
    command.stderr(Stdio::null());
    if uid != nix::unistd::geteuid().as_raw() {
        // A JVM answers only its own user, who is not to see our environment.
        command.uid(uid).gid(gid).env_clear().current_dir("/");
    }
    let mut jcmd = command.spawn().context("cannot run jcmd as its user")?;
    let deadline = Instant::now() + TIME_LIMIT;
    while Instant::now() < deadline {
        if let Some(status) = jcmd.try_wait()? {
            ensure!(status.success(), "`jcmd {pid} Compiler.perfmap` failed");
            return Ok(());
        }
        std::thread::sleep(POLL);
    }
    jcmd.kill()?;
    jcmd.wait()?;
    bail!("it does not answer jcmd")
}
