//! Tests debuginfod downloads against mock servers on the loopback interface.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver};

use nix::sys::signal::Signal;

use crate::programs::SOURCES;
use crate::support::recording::{CAPTURE, Running};
use crate::support::{Scratch, TIMEOUT, stdout, succeed};

const CACHED: &str = "cache/abcdef/debuginfo";

/// Builds and records the stripped program `app`, and puts its debug file under `served`.
fn recorded() -> Scratch {
    let scratch = Scratch::new();
    let script = r#"gcc -O1 -g -Wl,--build-id=0xabcdef "$0/shapes.c" -o app; mkdir -p served/buildid/abcdef
        objcopy --only-keep-debug app served/buildid/abcdef/debuginfo; strip app"#;
    succeed(scratch.command("sh").args(["-ec", script, SOURCES]));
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

/// Starts a mock server. Returns its URL and a channel of requests for the tests' build IDs, each
/// with its connection. Other requests, such as for libc, get a 404.
fn server() -> (String, Receiver<(String, TcpStream)>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let (sender, requests) = mpsc::channel();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let request = request.join("\n");
            if !request.contains("/buildid/abcde") {
                let _ = stream.write_all(b"HTTP/1.0 404 Not Found\r\n\r\n");
            } else if sender.send((request, stream)).is_err() {
                return;
            }
        }
    });
    (url, requests)
}

/// Runs `command`, passes its single request to `answer`, and returns the command's stdout.
fn exchange(
    command: &mut Command,
    requests: &Receiver<(String, TcpStream)>,
    answer: impl FnOnce(String, &mut TcpStream),
) -> String {
    let mut running = Running::start(command.stdout(Stdio::piped()));
    let (request, mut stream) = next_request(requests);
    answer(request, &mut stream);
    drop(stream);
    let mut output = String::new();
    let mut pipe = running.0.stdout.take().unwrap();
    pipe.read_to_string(&mut output).unwrap();
    output
}

fn next_request(requests: &Receiver<(String, TcpStream)>) -> (String, TcpStream) {
    requests.recv_timeout(TIMEOUT).expect("a request")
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
    let (url, requests) = server();
    let mut command = report(&scratch, &url);
    let output = exchange(
        command.env("DEBUGINFOD_MAXSIZE", "1000"),
        &requests,
        |request, stream| {
            assert!(request.contains("x-debuginfod-maxsize: 1000"), "{request}");
            send_debug_file(&scratch, stream);
        },
    );
    assert!(
        output.contains("larger than DEBUGINFOD_MAXSIZE"),
        "{output}"
    );
    let mut command = report(&scratch, &url);
    let output = exchange(
        command.env("DEBUGINFOD_MAXTIME", "2"),
        &requests,
        |_, stream| wait_for_hangup(stream),
    );
    assert!(
        output.contains("longer than DEBUGINFOD_MAXTIME"),
        "{output}"
    );
    let output = exchange(&mut report(&scratch, &url), &requests, |_, stream| {
        stream.write_all(b"HTTP/1.0 503 Busy\r\n\r\n").unwrap();
    });
    assert!(output.contains("HTTP 503"), "{output}");
    assert_eq!(scratch.path("cache/abcdef").read_dir().unwrap().count(), 0);
    exchange(&mut report(&scratch, &url), &requests, |_, stream| {
        stream.write_all(b"HTTP/1.0 404 Not Found\r\n\r\n").unwrap();
    });
    assert_eq!(fs::metadata(scratch.path(CACHED)).unwrap().len(), 0);
}

#[test]
fn headers_are_sent_and_are_on_no_command_line() {
    let scratch = recorded();
    let (url, requests) = server();
    let secret = format!("to\"k\\en{}", std::process::id());
    fs::write(
        scratch.path("headers"),
        format!("\r\nX-Key: {secret}\r\n  \nX-More: 1"),
    )
    .unwrap();
    let mut command = report(&scratch, &url);
    command.env("DEBUGINFOD_HEADERS_FILE", "headers");
    let output = exchange(&mut command, &requests, |request, stream| {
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
    let script = r#"gcc -s -Wl,--build-id=0xabcde0 "$0/shapes.c" -o other"#;
    succeed(scratch.command("sh").args(["-ec", script, SOURCES]));
    let (url, requests) = server();
    let recorder = scratch.recorder(&["--", "sh", "-c", "./app spin; ./other spin"]);
    let mut recorder = with_servers(recorder, &scratch, &url);
    let mut running = Running::start(
        recorder
            .env("DEBUGINFOD_PROGRESS", "1")
            .stderr(Stdio::piped()),
    );
    // Neither request is answered, so the second arrives while the first is in flight.
    let _open = [next_request(&requests), next_request(&requests)];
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
