//! One download. curl does it, so the user's proxies and certificates apply.

use std::fs::File;
use std::io::{self, Read, Write};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use super::config::Config;

/// A host that drops our packets is not waited for as long as a slow server is.
const CONNECT_SECONDS: u64 = 5;
/// What a server has to send within [`Config::timeout`].
const LEAST_BYTES: u64 = 100 << 10;
/// How often a download looks whether it has been interrupted.
const POLL: Duration = Duration::from_millis(50);

/// curl's exit statuses.
const HTTP_ERROR: i32 = 22;
const TIMED_OUT: i32 = 28;
const NO_SUCH_FILE: i32 = 37;
const TOO_LARGE: i32 = 63;

#[derive(Debug, PartialEq)]
pub enum Failure {
    NotFound,
    /// With this HTTP status.
    Refused(u16),
    NoAnswer,
    TooLarge,
    TooSlow,
    Interrupted,
    WrongFile,
    NeedsSignature,
    NoCurl,
    Io(String),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Io(error.to_string())
    }
}

impl Failure {
    /// It names no server, since a URL may hold a password and a capture keeps its notes.
    pub fn note(&self) -> String {
        let cause = match self {
            Self::NotFound => "No server in DEBUGINFOD_URLS has a debug file".into(),
            Self::Refused(status @ (401 | 403)) => {
                format!(
                    "A server in DEBUGINFOD_URLS wants credentials (HTTP {status}; see DEBUGINFOD_HEADERS_FILE)"
                )
            }
            Self::Refused(status) => {
                format!("A server in DEBUGINFOD_URLS failed with HTTP {status}")
            }
            Self::NoAnswer => "A server in DEBUGINFOD_URLS did not answer".into(),
            Self::TooLarge => "A debug file is larger than DEBUGINFOD_MAXSIZE".into(),
            Self::TooSlow => "A download took longer than DEBUGINFOD_MAXTIME".into(),
            Self::Interrupted => "The download of debug files was interrupted".into(),
            Self::WrongFile => {
                "A server in DEBUGINFOD_URLS sent a file with another build id".into()
            }
            Self::NeedsSignature => {
                "Servers under ima:enforcing are not asked, as signatures are not checked here \
                 (`debuginfod-find debuginfo FILE` fills the cache)"
                    .into()
            }
            Self::NoCurl => "DEBUGINFOD_URLS is set, but curl is not installed".into(),
            Self::Io(error) => format!("A debug file could not be downloaded ({error})"),
        };
        format!("{cause}, so names may be missing.")
    }
}

/// The request, as a file of curl's options. It goes through a pipe because anybody can read a
/// command line.
fn request(url: &str, config: &Config) -> String {
    let mut text = String::new();
    let mut option = |name: &str, value: &dyn std::fmt::Display| {
        let quoted = value.to_string().replace('\\', r"\\").replace('"', "\\\"");
        text += &format!("{name} = \"{quoted}\"\n");
    };
    option("url", &url);
    option("proto", &"=http,https,file");
    option("proto-redir", &"=http,https");
    option("write-out", &"%{stderr}%{http_code}");
    option("connect-timeout", &CONNECT_SECONDS);
    if let Some(seconds) = config.timeout {
        option("speed-time", &seconds);
        option("speed-limit", &LEAST_BYTES.div_ceil(seconds));
    }
    if let Some(seconds) = config.max_seconds {
        option("max-time", &seconds);
    }
    if let Some(bytes) = config.max_bytes {
        option("max-filesize", &bytes);
        // With this the server refuses at once, before it unpacks the file.
        option("header", &format_args!("X-DEBUGINFOD-MAXSIZE: {bytes}"));
    }
    for header in &config.headers {
        option("header", header);
    }
    text
}

/// Copies what is at `url` into `to`, and adds its bytes to `progress` as they come.
pub fn download(
    url: &str,
    config: &Config,
    to: &File,
    progress: &AtomicU64,
    is_interrupted: &AtomicBool,
) -> Result<(), Failure> {
    if is_interrupted.load(Relaxed) {
        return Err(Failure::Interrupted);
    }
    let started = Instant::now();
    let mut command = Command::new("curl");
    // `--disable` skips `~/.curlrc`, and has to come first.
    command.args([
        "--disable",
        "--silent",
        "--fail",
        "--location",
        "--globoff",
        "--config",
        "-",
    ]);
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut curl = command.spawn().map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => Failure::NoCurl,
        _ => error.into(),
    })?;
    // If this fails, curl has ended, and its status tells why.
    let _ = (curl.stdin.take().expect("it is piped")).write_all(request(url, config).as_bytes());
    let body = curl.stdout.take().expect("it is piped");
    let copied = std::thread::scope(|scope| {
        let (sender, result) = mpsc::channel();
        let copier = move || sender.send(copy(body, to, config.max_bytes, progress));
        let copied = match std::thread::Builder::new().spawn_scoped(scope, copier) {
            Err(error) => Err(error.into()),
            Ok(_) => loop {
                match result.recv_timeout(POLL) {
                    Ok(copied) => break copied,
                    Err(RecvTimeoutError::Timeout) if !is_interrupted.load(Relaxed) => {}
                    Err(_) => break Err(Failure::Interrupted),
                }
            },
        };
        if copied.is_err() {
            // That also ends the copier, which the scope waits for.
            let _ = curl.kill();
        }
        copied
    });
    let output = curl.wait_with_output()?;
    copied?;
    let status = String::from_utf8_lossy(&output.stderr)
        .trim()
        .parse()
        .unwrap_or(0);
    let is_overdue = config
        .max_seconds
        .is_some_and(|most| started.elapsed().as_secs() >= most);
    match (output.status.code(), status) {
        (Some(0), _) => Ok(()),
        (Some(HTTP_ERROR), 404) | (Some(NO_SUCH_FILE), _) => Err(Failure::NotFound),
        (Some(HTTP_ERROR), 406) | (Some(TOO_LARGE), _) => Err(Failure::TooLarge),
        (Some(HTTP_ERROR), _) => Err(Failure::Refused(status)),
        (Some(TIMED_OUT), _) if is_overdue => Err(Failure::TooSlow),
        (Some(_), _) => Err(Failure::NoAnswer),
        // The terminal sends Ctrl-C to curl too.
        (None, _) => Err(Failure::Interrupted),
    }
}

/// curl holds a server only to the size that it announces, so the bytes are counted here too.
fn copy(
    mut body: impl Read,
    mut to: &File,
    max_bytes: Option<u64>,
    progress: &AtomicU64,
) -> Result<(), Failure> {
    let mut left = max_bytes.unwrap_or(u64::MAX);
    loop {
        let bytes = io::copy(&mut body.by_ref().take(64 << 10), &mut to)?;
        if bytes == 0 {
            return Ok(());
        }
        left = left.checked_sub(bytes).ok_or(Failure::TooLarge)?;
        progress.fetch_add(bytes, Relaxed);
    }
}
