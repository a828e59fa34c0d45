//! Downloads one debug file from an HTTP or `file://` debuginfod URL, with size and time limits.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{self, RecvTimeoutError, SyncSender};
use std::time::{Duration, Instant};

use percent_encoding::percent_decode_str;
use ureq::config::RedirectAuthHeaders;
use ureq::http::Uri;

use super::config::Config;
use crate::http;

/// Shorter than the transfer timeout, so that a host that drops packets fails quickly.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Bytes that a server must send within [`Config::timeout`].
const MIN_BYTES: u64 = 100 << 10;
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const CHUNK_BYTES: usize = 64 << 10;

/// A chunk of the file. An empty chunk marks the end.
type Chunk = Result<Vec<u8>, Failure>;

#[derive(Debug, PartialEq)]
pub enum Failure {
    NotFound,
    /// Any other HTTP error status.
    Status(u16),
    NoResponse,
    TooLarge,
    TooSlow,
    Interrupted,
    WrongFile,
    NeedsSignature,
    BadUrl,
    Tls(String),
    Io(String),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Io(error.to_string())
    }
}

impl Failure {
    /// Formats the error without the URL, which may hold a password: the text is saved in the
    /// profile's file.
    pub fn note(&self) -> String {
        let cause = match self {
            Self::NotFound => "No server in DEBUGINFOD_URLS has a debug file".into(),
            Self::Status(status @ (401 | 403)) => {
                format!(
                    "A server in DEBUGINFOD_URLS requires credentials (HTTP {status}; see DEBUGINFOD_HEADERS_FILE)"
                )
            }
            Self::Status(status) => {
                format!("A server in DEBUGINFOD_URLS failed with HTTP {status}")
            }
            Self::NoResponse => "A server in DEBUGINFOD_URLS did not answer".into(),
            Self::TooLarge => "A debug file is larger than DEBUGINFOD_MAXSIZE".into(),
            Self::TooSlow => "A download took longer than DEBUGINFOD_MAXTIME".into(),
            Self::Interrupted => "The download of debug files was interrupted".into(),
            Self::WrongFile => {
                "A server in DEBUGINFOD_URLS sent a file with the wrong build ID".into()
            }
            Self::NeedsSignature => {
                "Servers under ima:enforcing are skipped, as signatures are not checked here \
                 (`debuginfod-find debuginfo FILE` fills the cache)"
                    .into()
            }
            Self::BadUrl => {
                "DEBUGINFOD_URLS has an entry that is not an http, https or file URL".into()
            }
            Self::Tls(why) => format!("A server in DEBUGINFOD_URLS is not used ({why})"),
            Self::Io(error) => format!("A debug file could not be downloaded ({error})"),
        };
        format!("{cause}, so symbols may be missing.")
    }
}

/// Downloads `url` into `to`, adding received bytes to `progress`.
pub fn download(
    url: &str,
    config: &Config,
    mut to: &File,
    progress: &AtomicU64,
    is_interrupted: &AtomicBool,
) -> Result<(), Failure> {
    if is_interrupted.load(Relaxed) {
        return Err(Failure::Interrupted);
    }
    // A blocking read cannot be cancelled, so it runs on a detached thread.
    let (sender, chunks) = mpsc::sync_channel(4);
    let (owned_url, owned_config) = (url.to_owned(), config.clone());
    std::thread::Builder::new().spawn(move || {
        if let Err(failure) = receive(&owned_url, &owned_config, &sender) {
            let _ = sender.send(Err(failure));
        }
    })?;
    let has_elapsed = |since: Instant, seconds: Option<u64>| {
        seconds.is_some_and(|seconds| since.elapsed().as_secs() >= seconds)
    };
    let started = Instant::now();
    let mut bytes = 0;
    // The time and byte count at which the server last met the minimum transfer rate.
    let mut milestone = (started, 0);
    loop {
        match chunks.recv_timeout(POLL_INTERVAL) {
            Ok(chunk) => {
                let chunk = chunk?;
                if chunk.is_empty() {
                    return Ok(());
                }
                bytes += chunk.len() as u64;
                if config.max_bytes.is_some_and(|max| bytes > max) {
                    return Err(Failure::TooLarge);
                }
                to.write_all(&chunk)?;
                progress.fetch_add(chunk.len() as u64, Relaxed);
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return Err(Failure::NoResponse),
        }
        if bytes >= milestone.1 + MIN_BYTES {
            milestone = (Instant::now(), bytes);
        }
        if is_interrupted.load(Relaxed) {
            return Err(Failure::Interrupted);
        } else if has_elapsed(started, config.max_seconds) {
            return Err(Failure::TooSlow);
        } else if has_elapsed(milestone.0, config.timeout) {
            return Err(Failure::NoResponse);
        }
    }
}

/// Sends the file in chunks until it ends or the receiver is dropped.
fn receive(url: &str, config: &Config, chunks: &SyncSender<Chunk>) -> Result<(), Failure> {
    let mut body = match url.strip_prefix("file://") {
        Some(path) => open_file(path)?,
        None => request(url, config)?,
    };
    loop {
        let mut chunk = vec![0; CHUNK_BYTES];
        let bytes = match body.read(&mut chunk) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            outcome => outcome.map_err(|_| Failure::NoResponse)?,
        };
        chunk.truncate(bytes);
        if chunks.send(Ok(chunk)).is_err() || bytes == 0 {
            return Ok(());
        }
    }
}

fn open_file(path: &str) -> Result<Box<dyn Read>, Failure> {
    let path: Vec<u8> =
        percent_decode_str(path.strip_prefix("localhost").unwrap_or(path)).collect();
    match File::open(OsStr::from_bytes(&path)) {
        Ok(file) => Ok(Box::new(file)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Err(Failure::NotFound),
        Err(error) => Err(error.into()),
    }
}

fn request(url: &str, config: &Config) -> Result<Box<dyn Read>, Failure> {
    // elfutils also accepts a bare host name.
    let scheme = if url.contains("://") { "" } else { "http://" };
    let uri = format!("{scheme}{url}").parse::<Uri>().ok();
    let uri = uri.filter(|it| matches!(it.scheme_str(), Some("http" | "https")));
    let uri = uri.ok_or(Failure::BadUrl)?;
    // These timeouts only clean up an abandoned thread, so they expire after the caller's.
    let plus_a_second = |seconds: u64| Duration::from_secs(seconds.min(u32::MAX.into()) + 1);
    let client = http::client(&uri)
        .redirect_auth_headers(RedirectAuthHeaders::SameHost)
        .timeout_connect(Some(CONNECT_TIMEOUT))
        .timeout_per_read(config.timeout.map(plus_a_second))
        .timeout_global(config.max_seconds.map(plus_a_second));
    let is_replaced = |(name, _): &http::Header| config.headers.iter().any(|it| it.0 == *name);
    let authorization = http::basic_authorization(&uri).filter(|it| !is_replaced(it));
    let mut request = client.build().new_agent().get(uri);
    if let Some(bytes) = config.max_bytes {
        // Lets the server reject an oversized file before extracting it.
        request = request.header("X-DEBUGINFOD-MAXSIZE", bytes);
    }
    for (name, value) in config.headers.iter().chain(&authorization) {
        request = request.header(name, value);
    }
    let response = request.call();
    let response =
        response.map_err(|it| http::tls_failure(&it).map_or(Failure::NoResponse, Failure::Tls))?;
    let length = response.body().content_length();
    let is_too_large = length.is_some_and(|it| config.max_bytes.is_some_and(|max| it > max));
    match response.status().as_u16() {
        200 if is_too_large => Err(Failure::TooLarge),
        200 => Ok(Box::new(response.into_body().into_reader())),
        404 => Err(Failure::NotFound),
        406 => Err(Failure::TooLarge),
        status => Err(Failure::Status(status)),
    }
}
