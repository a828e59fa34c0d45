//! Tests the agent's uploads to mock servers on loopback. The agent writes and uploads one capture
//! per interval, which its metric names call a "cut".

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::net::TcpListener;
use std::process::Stdio;
use std::time::{Duration, Instant};

use flate2::read::GzDecoder;
use regex_lite::Regex;

use crate::export::pprof_top;
use crate::mock_server::{Request, Server};
use crate::support::agent::AGENT_DIR;
use crate::support::recording::{Running, wait_until};
use crate::support::{Scratch, stdout, succeed, words};

const HELPERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/host/readers");

/// A header that every upload has. The mock server uses it to ignore other requests.
const UPLOAD_HEADER: &str = "content-length: ";

impl Server {
    /// Accepts every request until the agent exits, and returns the bodies.
    fn serve(&self, agent: &mut Running) -> Vec<Vec<u8>> {
        let mut bodies = Vec::new();
        wait_until(|| {
            bodies.extend(self.requests.try_iter().map(Request::accept));
            agent.0.try_wait().unwrap().is_some()
        });
        bodies
    }

    /// Runs an agent that only pushes the queued captures, and returns the request bodies.
    fn push_queued(&self, scratch: &Scratch, protocol: &str) -> Vec<Vec<u8>> {
        let _ = fs::remove_file(scratch.path(AGENT_DIR).join("metrics.prom"));
        let arguments = format!("--every 600 --push {protocol}={} -- cat", self.url);
        let _agent = Running::start(scratch.agent(&arguments).stdin(Stdio::piped()));
        let mut bodies = Vec::new();
        wait_until(|| {
            bodies.extend(self.requests.try_iter().map(Request::accept));
            scratch.metric("pushed_cuts_total") > 0.0 && scratch.metric("queue_cuts") == 0.0
        });
        bodies
    }
}

/// Returns the body followed by the contents of each gzip stream embedded in it.
fn unpack(body: &[u8]) -> String {
    let mut plain = body.to_vec();
    for start in memchr::memmem::find_iter(body, b"\x1f\x8b\x08") {
        // Ignore errors: the gzip magic can also occur inside a stream.
        let _ = GzDecoder::new(&body[start..]).read_to_end(&mut plain);
    }
    String::from_utf8_lossy(&plain).into()
}

#[test]
fn every_capture_arrives_once_despite_failures_a_stall_and_a_kill() {
    let (scratch, app) = Scratch::spinning("known_stacks");
    let server = Server::start(UPLOAD_HEADER);
    let arguments = format!("-p {} --every 0.4 --push otlp={}", app.pid(), server.url);
    let agent = Running::start(&mut scratch.agent(&arguments));
    let first = server.next();
    let failed_at = Instant::now();
    let first = first.answer("503 Busy\r\nRetry-After: 2", "");
    let again = server.next();
    // Without Retry-After, the first retry would come within a second.
    assert!(failed_at.elapsed() > Duration::from_millis(1500));
    assert!(
        again
            .head
            .starts_with("post /v1development/profiles http/1.1")
    );
    let mut arrived = vec![again.accept()];
    assert_eq!(arrived[0], first);

    server.next().answer("500 Broken", "");
    let stalled = server.next();
    wait_until(|| scratch.metric("queue_cuts") >= 3.0);
    drop(agent);

    let silent = Server::start(UPLOAD_HEADER);
    let arguments = format!(
        "-p {} --push otlp={} --push-timeout 0.1",
        app.pid(),
        silent.url
    );
    let agent = Running::start(&mut scratch.agent(&arguments));
    wait_until(|| scratch.log().contains("not answer in time"));
    drop(agent);

    arrived.extend(server.push_queued(&scratch, "otlp"));
    assert_eq!(arrived[1], stalled.body);
    // Without its state file, the agent pushes every capture again.
    fs::remove_file(scratch.path(AGENT_DIR).join(".agent")).unwrap();
    let written = server.push_queued(&scratch, "otlp");
    let log = scratch.log();
    assert!(
        arrived == written && written.len() >= 2,
        "{} of {}: {log}",
        arrived.len(),
        written.len()
    );
    for line in [
        "HTTP 503",
        "HTTP 500",
        "did not end cleanly",
        "not answer in time",
        "accepts captures again",
    ] {
        assert!(log.contains(line), "{line}: {log}");
    }
}

#[test]
fn a_rejected_capture_is_moved_aside_and_secrets_go_only_to_the_server() {
    let (scratch, app) = Scratch::spinning("known_stacks");
    let server = Server::start(UPLOAD_HEADER);
    let write_token =
        |token| scratch.write("headers", format!("\r\nAuthorization: Bearer {token}\r\n"));
    write_token("hunter2old");
    let arguments = format!(
        "-p {} --push otlp={}/ --push-headers headers",
        app.pid(),
        server.url
    );
    let mut command = scratch.agent(&arguments);
    command.env("SYSPROF_PUSH_HEADERS", "X-Scope-OrgID: hunter2org");
    command.env("OTEL_EXPORTER_OTLP_HEADERS", "x-key=hunter2%20key");
    let mut agent = Running::start(&mut command);
    let expired = server.next();
    for line in [
        "authorization: bearer hunter2old",
        "x-scope-orgid: hunter2org",
        "x-key: hunter2 key",
    ] {
        assert!(expired.head.contains(line), "{}", expired.head);
    }
    write_token("hunter2new");
    let first = expired.answer("401 Unauthorized", "hunter2old has expired");
    let renewed = server.next();
    assert!(renewed.head.contains("bearer hunter2new"));
    assert_eq!(
        renewed.answer("400 Bad Request", "no use, hunter2new"),
        first
    );
    assert_ne!(
        server.next().answer("413 Too Large", "over the limit"),
        first
    );
    agent.signal(nix::sys::signal::Signal::SIGTERM);
    server.serve(&mut agent);

    // The directory and the metric for rejected captures are named "refused".
    let rejected = scratch.path(AGENT_DIR).join("refused");
    assert_eq!(rejected.read_dir().unwrap().count(), 2);
    assert_eq!(scratch.metric("refused_cuts_total"), 2.0);
    assert_eq!(
        scratch.stacks(&[]).total() as f64,
        scratch.metric("samples_total")
    );
    let log = scratch.log();
    assert!(
        log.contains("HTTP 413: over the limit") && log.contains("check the credentials"),
        "{log}"
    );
    let report = scratch.run(&["report", AGENT_DIR, "--json", "--by", "process"]);
    assert!(!(log + &report).contains("hunter2"));
}

#[test]
#[ignore = "it needs root"]
fn no_request_contains_command_line_arguments() {
    let scratch = Scratch::with_app("known_stacks");
    let command = ["sh", "-c", "./app spin; true", "--password=hunter2"];
    succeed(scratch.agent("-e cpu,off-cpu --").args(command));
    assert!(scratch.json().to_string().contains("hunter2"));
    let server = Server::start(UPLOAD_HEADER);
    for protocol in ["pyroscope", "otlp"] {
        fs::remove_file(scratch.path(AGENT_DIR).join(".agent")).unwrap();
        let bodies = server.push_queued(&scratch, protocol);
        let text: String = bodies.iter().map(|body| unpack(body)).collect();
        assert!(text.contains("main") && text.contains("off_cpu"), "{text}");
        assert!(
            !text.contains("hunter2") && !text.contains("./app"),
            "{text}"
        );
    }
}

/// The fixture has three captures: one pushed, one rejected and one queued.
#[test]
fn a_version_0_1_directory_is_read_and_its_queue_resumes() {
    let scratch = Scratch::new();
    let dir = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/captures/agent-0.1");
    succeed(scratch.command("cp").args(["-r", dir, AGENT_DIR]));
    assert_eq!(scratch.stacks(&[]).total(), 13);
    let bodies = Server::start(UPLOAD_HEADER).push_queued(&scratch, "otlp");
    assert_eq!(bodies.len(), 1);
    assert!(unpack(&bodies[0]).contains("third"));
    // `folder_cuts` is the number of captures in the directory.
    assert_eq!(scratch.metric("folder_cuts"), 3.0);
    assert!(!scratch.log().contains("warning"), "{}", scratch.log());
}

#[test]
fn queued_captures_dropped_by_the_size_limit_are_counted() {
    let (scratch, app) = Scratch::spinning("known_stacks");
    let server = Server::start(UPLOAD_HEADER);
    let arguments = format!(
        "-p {} --every 0.05 --max-size 6k --push pyroscope={}",
        app.pid(),
        server.url
    );
    let mut agent = Running::start(&mut scratch.agent(&arguments));
    server.next().answer("429 Later\r\nRetry-After: 600", "");
    scratch.wait_for_increase("dropped_cuts_total{limit=\"size\"}", 3);
    agent.terminate();
    let dropped = scratch.metric("dropped_cuts_total{limit=\"size\"}");
    assert_eq!(
        scratch.log().matches("before it was pushed").count() as f64,
        dropped
    );
    assert_eq!(
        scratch.metric("queue_cuts"),
        scratch.agent_captures().len() as f64
    );
}

/// Decodes a C-escaped string from protoc's output.
fn unescape(text: &str) -> Vec<u8> {
    let piece = Regex::new(r"\\[0-7]{3}|\\.|.").unwrap();
    let byte = |piece: &str| match piece.as_bytes() {
        b"\\n" => b'\n',
        b"\\r" => b'\r',
        b"\\t" => b'\t',
        [byte] | [_, byte] => *byte,
        _ => u8::from_str_radix(&piece[1..], 8).unwrap(),
    };
    piece.find_iter(text).map(|it| byte(it.as_str())).collect()
}

#[test]
#[ignore = "it needs root"]
fn protoc_and_pprof_read_the_request_to_pyroscope() {
    let scratch = Scratch::with_app("known_stacks");
    let server = Server::start(UPLOAD_HEADER);
    // "shares" divides its work 6:3:1 among the functions `six`, `three` and `one`.
    let arguments = format!(
        "--every 600 -e cpu,off-cpu --label k8s.zone=b --label service.name=shop --push pyroscope={} -- ./app shares",
        server.url
    );
    let _agent = Running::start(&mut scratch.agent(&arguments));
    let request = server.next();
    assert!(
        request
            .head
            .starts_with("post /push.v1.pusherservice/push http/1.1")
    );
    assert!(request.head.contains("content-type: application/proto\n"));
    scratch.write("body", request.accept());
    let mut protoc = scratch.command("protoc");
    protoc.args(["-I", HELPERS, "--decode", "PushRequest", "push.proto"]);
    let text = stdout(protoc.stdin(File::open(scratch.path("body")).unwrap()));
    assert!(
        !Regex::new(r"(?m)^ *\d+[: ]").unwrap().is_match(&text),
        "an unknown field: {text}"
    );

    let series = text.split("series {").nth(1).unwrap();
    let pair = Regex::new(r#"name: "(.*)"\s+value: "(.*)""#).unwrap();
    let labels: Vec<_> = pair
        .captures_iter(series)
        .map(|it| format!("{}={}", &it[1], &it[2]))
        .collect();
    assert!(labels.is_sorted() && labels.iter().any(|it| it.starts_with("host=")));
    for label in ["__name__=process_cpu", "k8s_zone=b", "service_name=shop"] {
        assert_eq!(
            labels.iter().filter(|it| *it == label).count(),
            1,
            "{labels:?}"
        );
    }
    assert!(
        Regex::new(r#"ID: "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}""#)
            .unwrap()
            .is_match(series)
    );
    let raw = Regex::new(r#"raw_profile: "(.*)""#)
        .unwrap()
        .captures(series)
        .unwrap();
    scratch.write("pushed.pprof", unescape(&raw[1]));

    let report = scratch.run_json(&["report", AGENT_DIR, "-e", "cpu", "--json"]);
    let rows = pprof_top(&scratch, "pushed.pprof", "ns");
    let period = report["period_ns"].as_u64().unwrap();
    for name in ["most", "rest", "main"] {
        let mut functions = report["functions"].as_array().unwrap().iter();
        let function = functions.find(|it| it["name"] == name).unwrap();
        let time = |key: &str| function[key].as_u64().unwrap() * period;
        assert!(
            rows.contains(&(name.into(), time("self"), time("total"))),
            "{function}: {rows:?}"
        );
    }
}

#[test]
fn certificates_are_verified_against_the_configured_cas() {
    let scratch = Scratch::with_app("known_stacks");
    let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem \
        -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
    succeed(scratch.command("openssl").args(words(request)));
    let mut server = scratch.command("python3");
    server.args([&format!("{HELPERS}/sink.py"), "port", "cert.pem", "key.pem"]);
    let _server = Running::ready(server.stderr(Stdio::null()));
    let port = scratch.read("port");
    let arguments = format!("--every 600 --push otlp=https://127.0.0.1:{port} -- ./app spin");
    succeed(&mut scratch.agent(&arguments));
    assert!(
        scratch.log().contains("certificate is not trusted"),
        "{}",
        scratch.log()
    );
    succeed(scratch.agent(&arguments).env("SSL_CERT_FILE", "cert.pem"));
    assert_eq!(
        scratch.metric("pushed_cuts_total"),
        2.0,
        "{}",
        scratch.log()
    );
}

#[test]
#[ignore = "it needs the Collector that `make test-servers` builds"]
fn a_collector_receives_the_stacks_totals_and_labels() {
    let scratch = Scratch::with_app("known_stacks-debug");
    let address = TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap();
    let mut collector = scratch.command(std::env::var_os("SYSPROF_OTELCOL").unwrap());
    let _collector = Running::ready(collector.args([&address.to_string(), "received"]));
    let arguments = format!(
        "-e cpu,off-cpu --label env=prod --label note=café --push otlp=http://{address} --"
    );
    let script = "./app inline; ./app kernel; ./app recurse 50; sleep 0.3";
    succeed(scratch.agent(&arguments).args(["sh", "-c", script]));
    assert!(
        scratch.metric("pushed_cuts_total") >= 3.0 && scratch.metric("queue_cuts") == 0.0,
        "{}",
        scratch.log()
    );

    let host = nix::unistd::gethostname().unwrap().into_string().unwrap();
    let cgroup = &scratch.groups(&[AGENT_DIR, "--by", "cgroup"])[0].0;
    let mut received = BTreeMap::new();
    for line in scratch.read("received").lines() {
        let sample: serde_json::Value = serde_json::from_str(line).unwrap();
        let labels = [
            ("env", "prod"),
            ("note", "café"),
            ("host.name", &host),
            ("process.linux.cgroup", cgroup),
        ];
        assert!(
            labels
                .iter()
                .all(|(key, value)| sample["resource"][key] == *value),
            "{sample}"
        );
        assert!(sample["attributes"]["thread.name"].is_string(), "{sample}");
        let text = |value: &serde_json::Value| value.as_str().unwrap().to_string();
        let stack = format!(
            "{};{}",
            text(&sample["attributes"]["process.executable.name"]),
            text(&sample["stack"])
        );
        *received.entry((text(&sample["type"]), stack)).or_insert(0) +=
            sample["value"].as_u64().unwrap();
    }
    let mut written = BTreeMap::new();
    let suffix = Regex::new(r"_\[[ki]\];").unwrap();
    for (event, kind, factor) in [
        ("cpu", "samples/count", 1),
        ("off-cpu", "off_cpu/nanoseconds", 1000),
    ] {
        for (stack, weight) in scratch.stacks(&["-e", event]).0 {
            let stack = suffix.replace_all(&stack, ";").into_owned();
            *written.entry((kind.to_string(), stack)).or_insert(0) += weight * factor;
        }
    }
    assert_eq!(received, written);
    println!(
        "{} stacks of {} captures are the same",
        written.len(),
        scratch.agent_captures().len()
    );
}
