//! Tests that symbolization never blocks recording, using an unresponsive debuginfod server.

use std::net::TcpListener;

use crate::support::recording::Running;
use crate::support::{Scratch, stdout, succeed};

#[test]
fn top_goes_on_counting_while_a_download_hangs() {
    let scratch = Scratch::with_app("known_stacks");
    succeed(scratch.command("strip").arg("app"));
    let app = Running::ready(scratch.command("./app").arg("forever"));
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut top = scratch.sysprof(&["top", "-bperf", "-n3", "-p", &app.pid()]);
    let url = format!("http://{}", server.local_addr().unwrap());
    top.env("DEBUGINFOD_URLS", url)
        .env("DEBUGINFOD_CACHE_PATH", scratch.path("cache"))
        .env("DEBUGINFOD_TIMEOUT", "3600");
    let text = stdout(&mut top);
    let last = text.split_terminator("\n\n").last().unwrap();
    let rate = last.split_whitespace().next().unwrap();
    assert!(rate != "0" && last.contains("[reading names]"), "{text}");
}
