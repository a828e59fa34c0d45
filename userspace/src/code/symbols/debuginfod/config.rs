//! Parses the `DEBUGINFOD_*` environment variables, compatibly with elfutils.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use crate::http::{self, Header};

const DEFAULT_TIMEOUT_SECONDS: u64 = 90;
const DEFAULT_MISS_SECONDS: u64 = 600;

#[derive(Clone)]
pub struct Server {
    /// The base URL, without a trailing slash.
    pub url: String,
    /// The server follows `ima:enforcing` in `DEBUGINFOD_URLS`, so its files must be signed.
    pub needs_signature: bool,
}

#[derive(Clone)]
pub struct Config {
    pub servers: Vec<Server>,
    pub cache: PathBuf,
    /// How long a "not found" result stays cached.
    pub miss_ttl: Duration,
    /// Seconds within which a server must send 100 kB, or the download is abandoned.
    pub timeout: Option<u64>,
    pub max_seconds: Option<u64>,
    pub max_bytes: Option<u64>,
    /// May contain secrets.
    pub headers: Vec<Header>,
}

fn env_path(variable: &str) -> Option<PathBuf> {
    env::var_os(variable)
        .filter(|value| !value.is_empty())
        .map(PathBuf::from)
}

/// Parses a limit from `variable`. Zero or less means no limit.
fn env_limit(variable: &str, default: Option<u64>) -> Result<Option<u64>, String> {
    let text = env::var_os(variable).unwrap_or_default();
    match text.to_string_lossy().trim() {
        "" => Ok(default),
        text => match text.parse::<i64>() {
            Ok(number) => Ok(number.try_into().ok().filter(|&number| number > 0)),
            Err(_) => Err(format!(
                "{variable} is not a whole number, so no debug file is downloaded."
            )),
        },
    }
}

pub fn servers() -> Vec<Server> {
    let mut needs_signature = false;
    let mut servers = Vec::new();
    for word in env::var("DEBUGINFOD_URLS")
        .unwrap_or_default()
        .split_whitespace()
    {
        match word {
            "ima:enforcing" => needs_signature = true,
            "ima:ignore" => needs_signature = false,
            _ if word.starts_with("ima:") => {}
            _ => servers.push(Server {
                url: word.trim_end_matches('/').into(),
                needs_signature,
            }),
        }
    }
    servers
}

fn cache() -> Option<PathBuf> {
    let home = || env_path("HOME");
    let legacy_dir = || Some(home()?.join(".debuginfod_client_cache")).filter(|it| it.is_dir());
    let cache_home = || env_path("XDG_CACHE_HOME").or_else(|| Some(home()?.join(".cache")));
    (env_path("DEBUGINFOD_CACHE_PATH").or_else(legacy_dir))
        .or_else(|| Some(cache_home()?.join("debuginfod_client")))
}

fn headers() -> Result<Vec<Header>, String> {
    let Some(file) = env_path("DEBUGINFOD_HEADERS_FILE") else {
        return Ok(Vec::new());
    };
    let text = fs::read_to_string(file).map_err(|error| {
        format!("DEBUGINFOD_HEADERS_FILE cannot be read ({error}), so no debug file is downloaded.")
    })?;
    // Like elfutils, skip lines that are not headers.
    Ok(http::header_lines(&text).flatten().collect())
}

impl Config {
    /// Reads the configuration. The error is a warning to show in the report.
    pub fn read() -> Result<Self, String> {
        let cache =
            cache().ok_or("debuginfod has no cache directory: set DEBUGINFOD_CACHE_PATH.")?;
        let miss_seconds = fs::read_to_string(cache.join("cache_miss_s")).ok();
        let miss_seconds = miss_seconds.and_then(|text| text.trim().parse().ok());
        Ok(Self {
            servers: servers(),
            cache,
            miss_ttl: Duration::from_secs(miss_seconds.unwrap_or(DEFAULT_MISS_SECONDS)),
            timeout: env_limit("DEBUGINFOD_TIMEOUT", Some(DEFAULT_TIMEOUT_SECONDS))?,
            max_seconds: env_limit("DEBUGINFOD_MAXTIME", None)?,
            max_bytes: env_limit("DEBUGINFOD_MAXSIZE", None)?,
            headers: headers()?,
        })
    }
}
