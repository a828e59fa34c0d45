//! Tests debuginfod downloads against mock servers on the loopback interface.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};

use nix::sys::signal::Signal;

use crate::mock_server::Server;
use crate::support::recording::{CAPTURE, Running};
use crate::support::{Scratch, stdout};

const CACHED: &str = "cache/abcdef/debuginfo";
/// Prefix of requests for the tests' build IDs. Other requests, such as for libc, get a 404.
const TEST_FILES: &str = "/buildid/abcde";

/// Builds and records the stripped program `app`, and puts its debug file under `served`.
fn recorded() -> Scratch {
    let scratch = Scratch::new();
    let script = r#"gcc -O1 -g -Wl,--build-id=0xabcdef "$SOURCES/known_stacks.c" -o app; mkdir -p served/buildid/abcdef
        objcopy --only-keep-debug app served/buildid/abcdef/debuginfo; strip app"#;
    scratch.shell(script);
    scratch.record(&["--", "./app", "spin"]);
    scratch
}

fn with_servers(mut command: Command, scratch: &Scratch, urls: &str) -> Command {
    command
        .env("DEBUGINFOD_URLS", urls)
        .env("no_proxy", "127.0.0.1");
    command.env("DEBUGINFOD_CACHE_PATH", scratch.path("cache"));
    command
}

fn report(scratch: &Scratch, urls: &str) -> Command {
    with_servers(scratch.sysprof(&["report", CAPTURE]), scratch, urls)
}

/// Runs `command`, passes its single request to `answer`, and returns the command's stdout.
fn exchange(
    command: &mut Command,
    server: &Server,
    answer: impl FnOnce(String, &mut TcpStream),
) -> String {
    let mut running = Running::start(command.stdout(Stdio::piped()));
    let mut request = server.next();
    answer(request.head, &mut request.stream);
    drop(request.stream);
    std::io::read_to_string(running.0.stdout.take().unwrap()).unwrap()
}

/// Omits Content-Length, so the client can enforce a size limit only by counting bytes.
fn send_debug_file(scratch: &Scratch, stream: &mut TcpStream) {
    let body = fs::read(scratch.path("served/buildid/abcdef/debuginfo")).unwrap();
    let _ = stream.write_all(&[&b"HTTP/1.0 200 OK\r\n\r\n"[..], &body].concat());
}

fn wait_for_hangup(stream: &mut TcpStream) {
    let _ = stream.read(&mut [0]);
}

#[test]
fn a_file_url_is_used_unless_ima_is_enforced_or_debuginfod_is_off() {
    let scratch = recorded();
    let url = format!("file://{}", scratch.path("served").display());
    let off = stdout(report(&scratch, &url).arg("--no-debuginfod"));
    assert!(off.contains("app+0x"), "{off}");
    assert!(!scratch.path("cache").exists());
    let enforcing = stdout(&mut report(&scratch, &format!("ima:enforcing {url}")));
    assert!(
        enforcing.contains("app+0x") && enforcing.contains("ima:enforcing"),
        "{enforcing}"
    );
    assert!(!scratch.path(CACHED).exists());
    let symbolized = stdout(&mut report(
        &scratch,
        &format!("ima:enforcing ima:ignore {url}"),
    ));
    assert!(
        !symbolized.contains("app+0x") && scratch.path(CACHED).exists(),
        "{symbolized}"
    );
}

#[test]
fn limits_and_failures_are_reported_and_never_cached_as_a_miss() {
    let scratch = recorded();
    let server = Server::start(TEST_FILES);
    let mut command = report(&scratch, &server.url);
    command.env("DEBUGINFOD_MAXSIZE", "1000");
    let output = exchange(&mut command, &server, |request, stream| {
        assert!(request.contains("x-debuginfod-maxsize: 1000"), "{request}");
        send_debug_file(&scratch, stream);
    });
    assert!(
        output.contains("larger than DEBUGINFOD_MAXSIZE"),
        "{output}"
    );
    let mut command = report(&scratch, &server.url);
    command.env("DEBUGINFOD_MAXTIME", "2");
    let output = exchange(&mut command, &server, |_, stream| wait_for_hangup(stream));
    assert!(
        output.contains("longer than DEBUGINFOD_MAXTIME"),
        "{output}"
    );
    let output = exchange(&mut report(&scratch, &server.url), &server, |_, stream| {
        stream.write_all(b"HTTP/1.0 503 Busy\r\n\r\n").unwrap();
    });
    assert!(output.contains("HTTP 503"), "{output}");
    assert_eq!(scratch.path("cache/abcdef").read_dir().unwrap().count(), 0);
    exchange(&mut report(&scratch, &server.url), &server, |_, stream| {
        stream.write_all(b"HTTP/1.0 404 Not Found\r\n\r\n").unwrap();
    });
    assert_eq!(fs::metadata(scratch.path(CACHED)).unwrap().len(), 0);
}

#[test]
fn headers_are_sent_and_are_on_no_command_line() {
    let scratch = recorded();
    let server = Server::start(TEST_FILES);
    let secret = format!("to\"k\\en{}", std::process::id());
    scratch.write("headers", format!("\r\nX-Key: {secret}\r\n  \nX-More: 1"));
    let mut command = report(&scratch, &server.url);
    command.env("DEBUGINFOD_HEADERS_FILE", "headers");
    let output = exchange(&mut command, &server, |request, stream| {
        assert!(
            request.contains(&format!("\nx-key: {secret}\nx-more: 1")),
            "{request}"
        );
        let processes = fs::read_dir("/proc").unwrap().flatten();
        let in_scratch = processes.filter(|it| {
            fs::read_link(it.path().join("cwd")).is_ok_and(|it| it == scratch.path(""))
        });
        let lines: String = in_scratch
            .filter_map(|it| fs::read_to_string(it.path().join("cmdline")).ok())
            .collect();
        assert!(
            lines.contains("report") && !lines.contains("X-Key") && !lines.contains("127.0.0.1"),
            "{lines}"
        );
        send_debug_file(&scratch, stream);
    });
    assert!(!output.contains("app+0x"), "{output}");
}

#[test]
fn downloads_run_concurrently_show_progress_and_can_be_interrupted() {
    let scratch = recorded();
    let script = r#"gcc -s -Wl,--build-id=0xabcde0 "$SOURCES/known_stacks.c" -o other"#;
    scratch.shell(script);
    let server = Server::start(TEST_FILES);
    let recorder = scratch.recorder(&["--", "sh", "-c", "./app spin; ./other spin"]);
    let mut recorder = with_servers(recorder, &scratch, &server.url);
    recorder.env("DEBUGINFOD_PROGRESS", "1");
    let mut running = Running::start(recorder.stderr(Stdio::piped()));
    // Neither request is answered, so the second arrives while the first is in flight.
    let _open = [server.next(), server.next()];
    let mut lines = BufReader::new(running.0.stderr.take().unwrap())
        .split(b'\r')
        .map(Result::unwrap);
    assert!(lines.any(|line| String::from_utf8_lossy(&line).contains("downloading debug files")));
    running.signal(Signal::SIGINT);
    lines.for_each(drop);
    assert!(running.0.wait().unwrap().success());
    let output = scratch.run(&["report", CAPTURE]);
    assert!(
        output.contains("app+0x") && output.contains("was interrupted"),
        "{output}"
    );
    assert!(!scratch.path(CACHED).exists());
}
