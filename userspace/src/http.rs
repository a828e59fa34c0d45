//! HTTP client set-up shared by all requests: root certificates, proxies and headers. URLs and
//! header values may hold secrets, so no error message from here quotes them.

use std::net::IpAddr;
use std::sync::{Arc, LazyLock};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ipnet::IpNet;
use percent_encoding::percent_decode_str;
use ureq::config::ConfigBuilder;
use ureq::http::{HeaderName, HeaderValue, Uri};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::typestate::AgentScope;
use ureq::{Agent, Error, Proxy};

pub type Header = (HeaderName, HeaderValue);

/// TLS configuration. `SSL_CERT_FILE` and `SSL_CERT_DIR` override the system's trust store.
static TLS: LazyLock<TlsConfig> = LazyLock::new(|| {
    let found = rustls_native_certs::load_native_certs().certs;
    let roots = found.iter().map(|it| Certificate::from_der(it).to_owned());
    #[expect(
        deprecated,
        reason = "ring has no post-quantum key exchange, but is far smaller than aws-lc"
    )]
    let provider = rustls::crypto::ring::default_provider();
    TlsConfig::builder()
        .root_certs(RootCerts::Specific(Arc::new(roots.collect())))
        .unversioned_rustls_crypto_provider(Arc::new(provider))
        .build()
});

/// Returns the client configuration for `uri`. No HTTP status is treated as an error.
pub fn client(uri: &Uri) -> ConfigBuilder<AgentScope> {
    Agent::config_builder()
        .http_status_as_error(false)
        .user_agent(concat!("sysprof-rs/", env!("CARGO_PKG_VERSION")))
        .tls_config(TLS.clone())
        .proxy(proxy(uri))
}

/// Selects the proxy as curl does. ureq would use any scheme's proxy variable for all schemes.
fn proxy(uri: &Uri) -> Option<Proxy> {
    let host = uri.host()?.trim_matches(['[', ']']);
    let is_local = host == "localhost" || host.parse().is_ok_and(|it: IpAddr| it.is_loopback());
    let exempt = std::env::var("no_proxy").or_else(|_| std::env::var("NO_PROXY"));
    if is_local || is_listed(host, &exempt.unwrap_or_default()) {
        return None;
    }
    let by_scheme: &[&str] = match uri.scheme_str() {
        Some("https") => &["https_proxy", "HTTPS_PROXY"],
        _ => &["http_proxy"],
    };
    let mut variables = by_scheme.iter().chain(&["all_proxy", "ALL_PROXY"]);
    variables.find_map(|name| Proxy::new(&std::env::var(name).ok()?).ok())
}

/// Matches `host` against a `no_proxy` list. Unlike ureq, supports parent domains and CIDR ranges.
fn is_listed(host: &str, list: &str) -> bool {
    let address = host.parse::<IpAddr>().ok();
    let dotted = format!(".{}", host.trim_end_matches('.').to_ascii_lowercase());
    let mut entries = list.split([',', ' ']).filter(|it| !it.is_empty());
    entries.any(|entry| match address {
        _ if entry == "*" => true,
        Some(address) => {
            entry.parse() == Ok(address)
                || entry.parse().is_ok_and(|it: IpNet| it.contains(&address))
        }
        None => {
            let domain = entry.trim_matches(['*', '.']).to_ascii_lowercase();
            dotted.ends_with(&format!(".{domain}"))
        }
    })
}

/// Builds the header for a URL's `user:password@`, which ureq would send still percent-encoded.
pub fn basic_authorization(uri: &Uri) -> Option<Header> {
    let (credentials, _) = uri.authority()?.as_str().rsplit_once('@')?;
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let pair: Vec<u8> = percent_decode_str(&format!("{user}:{password}")).collect();
    header(
        "authorization",
        format!("Basic {}", STANDARD.encode(pair)).as_bytes(),
    )
}

pub fn header(name: &str, value: &[u8]) -> Option<Header> {
    let name = HeaderName::from_bytes(name.trim().as_bytes()).ok()?;
    let mut value = HeaderValue::from_bytes(value.trim_ascii()).ok()?;
    value.set_sensitive(true);
    Some((name, value))
}

/// Parses `Name: value` lines, skipping empty and `#` lines. A malformed line yields its number.
pub fn header_lines(text: &str) -> impl Iterator<Item = Result<Header, usize>> {
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    let lines = (1..)
        .zip(lines)
        .filter(|(_, it)| !it.is_empty() && !it.starts_with('#'));
    lines.map(|(number, line)| {
        let parts = line.split_once(':');
        (parts.and_then(|(name, value)| header(name, value.as_bytes()))).ok_or(number)
    })
}

pub fn tls_failure(error: &Error) -> Option<String> {
    let cause = match error {
        Error::Rustls(cause) => cause,
        Error::Io(error) => error.get_ref()?.downcast_ref()?,
        _ => return None,
    };
    Some(match cause {
        rustls::Error::InvalidCertificate(rustls::CertificateError::UnknownIssuer) => {
            "its certificate is not trusted; set SSL_CERT_FILE to trust a private CA".into()
        }
        rustls::Error::InvalidCertificate(_) => {
            "its certificate is not valid for this name or at this time".into()
        }
        cause => format!("TLS failed: {cause}"),
    })
}

/// Describes why a request got no response.
pub fn explain(error: &Error) -> String {
    tls_failure(error).unwrap_or_else(|| match error {
        Error::Timeout(_) => "it did not answer in time".into(),
        Error::Io(error) => error.to_string(),
        Error::BadUri(_) => "its URL is not valid".into(),
        Error::Protocol(_) => "its response is not HTTP".into(),
        other => other.to_string(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_takes_domains_addresses_and_networks() {
        let list = "Corp.example, .inner.test,10.0.0.0/8,192.0.2.1";
        for host in [
            "corp.example",
            "a.corp.example",
            "inner.test",
            "10.1.2.3",
            "192.0.2.1",
        ] {
            assert!(is_listed(host, list), "{host}");
        }
        for host in ["notcorp.example", "example", "11.1.2.3", "192.0.2.10"] {
            assert!(!is_listed(host, list), "{host}");
        }
        assert!(is_listed("any.example", "*") && !is_listed("any.example", ""));
    }

    #[test]
    fn a_password_in_a_url_is_decoded() {
        let header_of = |url: &str| basic_authorization(&url.parse().unwrap());
        assert_eq!(
            header_of("http://me:p%40ss@host.example"),
            header("authorization", b"Basic bWU6cEBzcw==")
        );
        assert_eq!(header_of("http://host.example/a@b"), None);
    }

    #[test]
    fn a_socks_proxy_that_is_down_is_an_error() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let hang_up = std::thread::spawn(move || drop(listener.accept()));
        let uri = format!("http://{address}").parse().unwrap();
        let proxy = Proxy::new(&format!("socks5h://{address}")).ok();
        let client = client(&uri).proxy(proxy).build().new_agent();
        assert!(client.get(uri).call().is_err());
        hang_up.join().unwrap();
    }

    #[test]
    fn header_lines_accept_crlf_blank_lines_and_comments() {
        let text = "\u{feff}# a comment\r\n\r\n X-Key :  a: b \r\nno header\n";
        let lines: Vec<_> = header_lines(text).collect();
        assert_eq!(lines, [Ok(header("x-key", b"a: b").unwrap()), Err(4)]);
    }
}
