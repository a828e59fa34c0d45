//! Tests that exports leak neither command-line arguments nor files named by an untrusted profile.

use std::fs;
use std::io::Read;

use base64::Engine;

use crate::support::recording::CAPTURE;
use crate::support::{Scratch, succeed, words};

const SECRET: &str = "hunter2";

fn gunzip(bytes: &[u8]) -> Option<Vec<u8>> {
    let mut plain = Vec::new();
    flate2::read::GzDecoder::new(bytes)
        .read_to_end(&mut plain)
        .ok()?;
    Some(plain)
}

/// Returns a file's text plus any gzip data in it, decompressed. The HTML report has it in base64.
fn contents(scratch: &Scratch, name: &str) -> String {
    let mut bytes = fs::read(scratch.path(name)).unwrap();
    let words = bytes.split(|byte| !(byte.is_ascii_alphanumeric() || b"+/=".contains(byte)));
    let decoded = words.filter_map(|word| base64::prelude::BASE64_STANDARD.decode(word).ok());
    let inside: Vec<_> = decoded
        .chain([bytes.clone()])
        .filter_map(|it| gunzip(&it))
        .collect();
    bytes.extend(inside.concat());
    String::from_utf8_lossy(&bytes).into()
}

#[test]
fn exports_contain_arguments_only_on_request() {
    let scratch = Scratch::with_app("known_stacks");
    let line = format!("./app spin --password={SECRET} src/lex.c {SECRET}; true");
    let command = ["--", "sh", "-c", &line, SECRET];
    succeed(&mut scratch.recorder(&command));
    assert!(
        scratch
            .run(&["report", CAPTURE, "--by", "process", "--json"])
            .contains(SECRET)
    );
    // Returns the default output, and whether the output with `--command-lines` has the secret.
    let check = |arguments: &[&str], rest: &[&str], extension: &str| {
        let name = format!("out.{extension}");
        let text = |flags: &[&str]| {
            scratch.run(&[arguments, &["-o", &name], flags, rest].concat());
            contents(&scratch, &name)
        };
        let by_default = text(&[]);
        assert!(!by_default.contains(SECRET), "{arguments:?} {name}");
        (by_default, text(&["--command-lines"]).contains(SECRET))
    };
    for extension in [
        "html", "svg", "pprof", "json", "syscap", "xml", "folded", "otlp",
    ] {
        let (by_default, with_flag) = check(&["export", CAPTURE], &[], extension);
        assert_eq!(
            with_flag,
            ["html", "svg", "pprof", "json"].contains(&extension),
            "{extension}"
        );
        assert_eq!(
            by_default.contains("app lex.c"),
            ["html", "json"].contains(&extension),
            "{extension}"
        );
    }
    for extension in ["html", "svg", "pprof", "json"] {
        assert!(check(&["record", "-b", "perf"], &command, extension).1);
    }
    let titled = "process.title = 'job ' + process.argv[1]; while (process.cpuUsage().user < 4e5);";
    assert!(
        check(
            &["record", "-b", "perf"],
            &["node", "-e", titled, SECRET],
            "folded"
        )
        .1
    );
    for extension in ["html", "svg", "json", "txt"] {
        assert_eq!(
            check(&["diff", CAPTURE, CAPTURE], &[], extension).1,
            extension == "html"
        );
    }
}

#[test]
fn html_embeds_source_only_for_a_local_capture_or_local_program() {
    const LINE: &str = "NOINLINE void spin";
    let scratch = Scratch::new();
    scratch.shell(r#"cp "$SOURCES/known_stacks.c" "$SOURCES/work.h" ."#);
    scratch.shell("gcc -O1 -g -pthread known_stacks.c -o app");
    succeed(&mut scratch.recorder(&["--", "./app", "spin"]));
    let record = "record -q -g -e cpu-clock -o perf.data ./app spin";
    succeed(scratch.command("perf").args(words(record)));
    scratch.run(&["export", CAPTURE, "-o", "exported.pprof"]);
    let has_source = |input: &str| {
        scratch.run(&["export", input, "-o", "out.html"]);
        contents(&scratch, "out.html").contains(LINE)
    };
    assert!(has_source(CAPTURE) && has_source("perf.data") && has_source("exported.pprof"));

    // Forge a profile whose program exists locally but whose source path is another file.
    let path = scratch.path("known_stacks.c").display().to_string();
    let mut forged = gunzip(&fs::read(scratch.path("exported.pprof")).unwrap()).unwrap();
    let at = forged
        .windows(path.len())
        .position(|it| it == path.as_bytes())
        .unwrap();
    forged[at + path.len() - 1] = b'x';
    scratch.write("forged.pprof", forged);
    let private = format!(
        "yes {SECRET} | head -n 999 >known_stacks.x; touch -r known_stacks.c known_stacks.x"
    );
    scratch.shell(&private);
    scratch.run(&["export", "forged.pprof", "-o", "out.html"]);
    assert!(!contents(&scratch, "out.html").contains(SECRET));

    fs::remove_file(scratch.path("app")).unwrap();
    assert!(has_source(CAPTURE) && !has_source("exported.pprof"));
    assert!(contents(&scratch, "out.html").contains("Source text is left out"));
}
