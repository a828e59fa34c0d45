//! The HTTP client for a Pyroscope or OTLP server: sends one request and classifies the response.

use std::io::{ErrorKind, Read};
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, anyhow, ensure};
use chrono::{DateTime, Utc};
use percent_encoding::percent_decode_str;
use ureq::http::Uri;

use super::requests::Protocol;
use crate::formats::otlp;
use crate::http::{self, Header};

/// Holds `Name: value` lines, like the `--push-headers` file.
pub const HEADERS_VARIABLE: &str = "SYSPROF_PUSH_HEADERS";
/// OpenTelemetry's standard variable: `name=value,..`, with percent-encoded values.
pub const OTLP_HEADERS_VARIABLE: &str = "OTEL_EXPORTER_OTLP_HEADERS";
const MAX_RETRY_AFTER: Duration = Duration::from_secs(3600);
/// How long an idle connection is kept. Consecutive requests share a connection, but one that was
/// idle for longer could be closed by the server just as it is reused.
const MAX_IDLE_TIME: Duration = Duration::from_secs(1);
const MAX_RESPONSE_BYTES: u64 = 64 << 10;
const MAX_QUOTED_CHARS: usize = 300;

#[derive(Debug, PartialEq)]
pub enum Failure {
    /// Permanent: the server will never accept this request.
    Rejected(String),
    Retryable {
        cause: String,
        retry_after: Duration,
    },
}

impl Failure {
    pub fn retryable(cause: String) -> Self {
        let retry_after = Duration::ZERO;
        Self::Retryable { cause, retry_after }
    }
}

pub struct Server {
    pub protocol: Protocol,
    uri: Uri,
    client: ureq::Agent,
    headers_file: Option<PathBuf>,
}

#[derive(Default)]
struct Response {
    status: u16,
    /// In lower case.
    content_type: String,
    retry_after: Duration,
    body: Vec<u8>,
    is_truncated: bool,
}

impl Server {
    /// Validates the settings. Errors never quote `base_url`, as it may contain a password.
    pub fn new(
        protocol: Protocol,
        base_url: &str,
        headers_file: Option<PathBuf>,
        timeout: Duration,
    ) -> Result<Self> {
        ensure!(
            !base_url.contains(['@', '?', '#']),
            "the URL of --push may hold no user, password or query, since `ps` shows it: \
             put credentials in the file of --push-headers, or in {HEADERS_VARIABLE}"
        );
        let base_url = base_url
            .trim_end_matches('/')
            .trim_end_matches(protocol.path());
        let uri = format!("{base_url}{}", protocol.path()).parse::<Uri>().ok();
        let uri = uri.filter(|it| {
            matches!(it.scheme_str(), Some("http" | "https"))
                && it.host().is_some_and(|it| !it.is_empty())
        });
        let uri =
            uri.context("--push needs the server's URL, which begins with http:// or https://")?;
        // Following a redirect could leak the credentials.
        let client = http::client(&uri)
            .max_redirects(0)
            .max_idle_age(MAX_IDLE_TIME);
        let server = Self {
            protocol,
            uri,
            client: client.timeout_global(Some(timeout)).build().new_agent(),
            headers_file,
        };
        server.user_headers()?;
        Ok(server)
    }

    /// Returns the user's headers. Rereads the file for each request, since tokens expire.
    fn user_headers(&self) -> Result<Vec<Header>> {
        let mut headers = Vec::new();
        if self.protocol == Protocol::Otlp {
            let list = env::var(OTLP_HEADERS_VARIABLE).unwrap_or_default();
            for pair in list.split(',').filter(|it| !it.trim().is_empty()) {
                let header = pair.split_once('=').and_then(|(name, value)| {
                    http::header(name, &percent_decode_str(value).collect::<Vec<_>>())
                });
                headers.push(header.with_context(|| {
                    format!("{OTLP_HEADERS_VARIABLE} is not a list of NAME=VALUE")
                })?);
            }
        }
        let mut texts = vec![(
            HEADERS_VARIABLE.to_string(),
            env::var(HEADERS_VARIABLE).unwrap_or_default(),
        )];
        if let Some(path) = &self.headers_file {
            let text = fs::read_to_string(path);
            let text =
                text.with_context(|| format!("cannot read the headers in {}", path.display()))?;
            texts.push((path.display().to_string(), text));
        }
        for (source, text) in texts {
            for header in http::header_lines(&text) {
                let header = header
                    .map_err(|line| anyhow!("line {line} of {source} is not `Name: value`"))?;
                headers.retain(|(name, _)| *name != header.0);
                headers.push(header);
            }
        }
        Ok(headers)
    }

    pub fn send(&self, body: &[u8]) -> Result<(), Failure> {
        let secrets =
            (self.user_headers()).map_err(|error| Failure::retryable(format!("{error:#}")))?;
        let mut request = self.client.post(&self.uri);
        for &(name, value) in self.protocol.headers() {
            request = request.header(name, value);
        }
        for (name, value) in &secrets {
            request = request.header(name, value);
        }
        let response = request.send(body).map_err(transport_failure)?;
        let header = |name| response.headers().get(name)?.to_str().ok();
        let retry_after = header("retry-after").and_then(|it| retry_delay(it, Utc::now()));
        let mut parsed = Response {
            status: response.status().as_u16(),
            content_type: header("content-type").unwrap_or("").to_ascii_lowercase(),
            retry_after: retry_after.unwrap_or_default(),
            ..Response::default()
        };
        let mut reader = response.into_body().into_reader().take(MAX_RESPONSE_BYTES);
        parsed.is_truncated = reader.read_to_end(&mut parsed.body).is_err();
        classify(self.protocol, &parsed, &secrets)
    }
}

fn transport_failure(error: ureq::Error) -> Failure {
    // A 413 sent before the body is uploaded appears only as a closed connection.
    let closed = [ErrorKind::BrokenPipe, ErrorKind::ConnectionReset];
    let advice = match &error {
        ureq::Error::Io(error) if closed.contains(&error.kind()) => {
            "; the server, or a proxy, may limit the size of requests"
        }
        _ => "",
    };
    Failure::retryable(http::explain(&error) + advice)
}

impl Response {
    /// Returns whether a 2xx response is from a profile server rather than, say, a login page.
    fn is_acknowledgement(&self) -> bool {
        let is_text = self.content_type.starts_with("text/");
        match self.body.trim_ascii() {
            _ if self.content_type.contains("proto") => true,
            b"" => !(is_text && self.is_truncated),
            // The JSON form of each protocol's empty response.
            b"{}" | br#"{"partialSuccess":{}}"# => true,
            // Pyroscope's response has no fields, so it also decodes as an OTLP response.
            _ => !is_text && otlp::is_response(&self.body),
        }
    }
}

fn classify(protocol: Protocol, response: &Response, secrets: &[Header]) -> Result<(), Failure> {
    let (status, body) = (response.status, &response.body);
    let is_otlp = protocol == Protocol::Otlp;
    let advice = match status {
        200..=299 if response.is_acknowledgement() => {
            return match otlp::rejected(body).filter(|_| is_otlp) {
                Some((count, why)) => Err(Failure::Rejected(format!(
                    "the server rejected {count} of its profiles{}",
                    quote(&why, secrets)
                ))),
                None => Ok(()),
            };
        }
        200..=299 => {
            " with an unexpected body, such as a login page; \
             check the URL and the credentials"
        }
        // These are configuration errors that affect every request, so retry until they are fixed.
        300..=399 => "; redirects are not followed, so give --push the final URL",
        401 | 403 | 407 => "; check the credentials in --push-headers",
        404 | 405 | 415 if is_otlp => {
            "; check the URL, and that the server has a pipeline for profiles"
        }
        404 | 405 | 415 => "; check the URL",
        408 | 425 | 429 | 500.. => "",
        _ => {
            let why = otlp::status_message(body).filter(|_| is_otlp);
            let why = why.unwrap_or_else(|| String::from_utf8_lossy(body).into());
            let why = quote(&why, secrets);
            return Err(Failure::Rejected(format!(
                "the server rejected it with HTTP {status}{why}"
            )));
        }
    };
    let cause = format!("the server answers HTTP {status}{advice}");
    let retry_after = response.retry_after;
    Err(Failure::Retryable { cause, retry_after })
}

/// Formats a server's error text as a message suffix. Omits the text if it echoes part of a header
/// value, which may be a credential.
fn quote(text: &str, secrets: &[Header]) -> String {
    let values = secrets
        .iter()
        .map(|(_, value)| String::from_utf8_lossy(value.as_bytes()));
    let is_echoed = |value: &str| {
        // Servers escape what they echo, so also search for the alphanumeric runs.
        let mut words = value.split(|c: char| !c.is_ascii_alphanumeric());
        text.contains(value) || words.any(|word| word.len() >= 6 && text.contains(word))
    };
    if text.trim().is_empty() || values.filter(|it| !it.is_empty()).any(|it| is_echoed(&it)) {
        return String::new();
    }
    let shown: String = text.trim().chars().take(MAX_QUOTED_CHARS).collect();
    format!(": {shown}")
}

fn retry_delay(text: &str, now: DateTime<Utc>) -> Option<Duration> {
    let delay = match text.trim().parse() {
        Ok(seconds) => Duration::from_secs(seconds),
        Err(_) => (DateTime::parse_from_rfc2822(text.trim()).ok()?.to_utc() - now)
            .to_std()
            .ok()?,
    };
    Some(delay.min(MAX_RETRY_AFTER))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date_and_at_most_an_hour() {
        let now = DateTime::from_timestamp(0, 0).unwrap();
        let seconds = |text| retry_delay(text, now).map(|it| it.as_secs());
        assert_eq!(seconds("7"), Some(7));
        assert_eq!(seconds("Thu, 01 Jan 1970 00:01:30 GMT"), Some(90));
        assert_eq!(seconds("99999999999"), Some(3600));
        assert_eq!(seconds("soon"), None);
    }

    #[test]
    fn only_errors_about_the_request_itself_are_permanent() {
        let is_rejected = |status, answer: &[u8]| {
            let response = Response {
                status,
                body: answer.into(),
                ..Response::default()
            };
            let outcome = classify(Protocol::Otlp, &response, &[]);
            outcome.err().map(|it| matches!(it, Failure::Rejected(_)))
        };
        for status in [301, 401, 404, 429, 500, 503] {
            assert_eq!(is_rejected(status, b""), Some(false), "{status}");
        }
        for status in [400, 413, 422] {
            assert_eq!(is_rejected(status, b""), Some(true), "{status}");
        }
        // OTLP partial-success responses with zero and two rejected profiles.
        assert_eq!(is_rejected(200, b"\x0a\x00"), None);
        assert_eq!(is_rejected(200, b"\x0a\x02\x08\x02"), Some(true));
    }

    #[test]
    fn a_200_needs_an_empty_or_valid_body() {
        for (content_type, body, is_truncated, is_delivered) in [
            ("", "", false, true),
            ("", "", true, true),
            ("text/html", "", false, true),
            ("application/proto", "", false, true),
            ("application/x-protobuf", "\x0a\x00", false, true),
            ("application/octet-stream", "\x0a\x00", false, true),
            ("application/json", "{}\n", false, true),
            ("text/html; charset=utf-8", "<h1>Sign in</h1>", false, false),
            ("text/html", "", true, false),
            ("text/plain", "Sign in", false, false),
            ("application/json", r#"{"error":"sign in"}"#, false, false),
            ("", "<!doctype html>", false, false),
        ] {
            let response = Response {
                status: 200,
                content_type: content_type.into(),
                body: body.into(),
                is_truncated,
                ..Response::default()
            };
            for protocol in [Protocol::Pyroscope, Protocol::Otlp] {
                match classify(protocol, &response, &[]) {
                    Ok(()) => assert!(is_delivered, "{content_type} {body}"),
                    Err(Failure::Retryable { .. }) => assert!(!is_delivered, "{content_type}"),
                    Err(rejection) => panic!("{rejection:?}"),
                }
            }
        }
    }

    #[test]
    fn a_response_that_echoes_a_header_is_not_quoted() {
        let secrets = [http::header("authorization", b"Basic c2VjcmV0/+==").unwrap()];
        assert_eq!(quote("too old\n", &secrets), ": too old");
        assert_eq!(quote(r"bad token c2VjcmV0\/+", &secrets), "");
    }
}
