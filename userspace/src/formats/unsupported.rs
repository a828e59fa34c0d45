//! Detects unsupported profile formats, so that the error can name the format and a remedy.

const TO_FOLDED: &str = "convert it to folded stacks or pprof";
const RECORD_INSTEAD: &str = "record the program with `sysprof-rs record` instead";

/// Formats identified by their first bytes, as (prefix, name, remedy).
const BY_PREFIX: [(&[u8], &str, &str); 14] = [
    (
        b"FLR\0",
        "a Java Flight Recorder (JFR) recording",
        "convert it to folded stacks or pprof, as async-profiler's jfrconv does",
    ),
    (b"gmon\x01", "gprof's gmon.out", RECORD_INSTEAD),
    (b"Nettrace", "a .NET nettrace file", TO_FOLDED),
    (b"SIMPLEPERF", "a simpleperf report", TO_FOLDED),
    (b"JAVA PROFILE 1.0", "a Java HPROF file", TO_FOLDED),
    (b"v8-version,", "a V8 --prof log", TO_FOLDED),
    (b"# callgrind format", CALLGRIND, RECORD_INSTEAD),
    (b"heap profile: ", LEGACY_PPROF, TO_PROTO),
    (b"heap_v2/", LEGACY_PPROF, TO_PROTO),
    (b"goroutine profile: ", LEGACY_PPROF, TO_PROTO),
    (b"--- contention:", LEGACY_PPROF, TO_PROTO),
    (b"--- mutex:", LEGACY_PPROF, TO_PROTO),
    // The header words of gperftools' CPU profiler: 0, 3, 0.
    (
        b"\0\0\0\0\0\0\0\0\x03\0\0\0\0\0\0\0\0",
        LEGACY_PPROF,
        TO_PROTO,
    ),
    (
        b"PERFFILE",
        "a perf.data of version 1",
        "give the output of `perf script` instead",
    ),
];
const CALLGRIND: &str = "a callgrind or cachegrind profile";
const LEGACY_PPROF: &str = "a profile in one of pprof's legacy formats";
const TO_PROTO: &str = "convert it with `pprof -proto`";

/// Text formats identified by the prefix of an early line.
const BY_LINE: [(&[&str], &str, &str); 6] = [
    (
        &["events: ", "creator: callgrind", "creator: xdebug"],
        CALLGRIND,
        RECORD_INSTEAD,
    ),
    (&["time_unit: "], "a massif heap profile", TO_FOLDED),
    (
        &["# Overhead ", "# Children ", "# Total Lost Samples: "],
        "the text of `perf report`",
        "give the perf.data, or the output of `perf script`",
    ),
    (
        &["@["],
        "the output of bpftrace",
        "fold it with stackcollapse-bpftrace.pl",
    ),
    (&["Flat profile:"], "the output of gprof", RECORD_INSTEAD),
    (
        &["<!DOCTYPE html", "<!doctype html", "<html"],
        "an HTML page",
        "give the profile that it was made from",
    ),
];

/// JSON formats by an early key, in priority order: a Chrome trace may embed a `.cpuprofile`.
const BY_KEY: [(&[&str], &str); 4] = [
    (
        &["speedscope.app", "\"speedscope@", "\"shared\""],
        "a speedscope profile",
    ),
    (&["\"traceEvents\"", "\"ph\""], "a Chrome trace"),
    (
        &["\"callFrame\"", "\"functionName\""],
        "a V8 profile (.cpuprofile or .heapprofile)",
    ),
    (
        &["\"preprocessedProfileVersion\"", "\"meta\"", "\"libs\""],
        "a Firefox Profiler profile",
    ),
];

/// Returns the format's name and a remedy if `head` is the start of a known unsupported format.
pub fn identify(head: &[u8]) -> Option<(&'static str, &'static str)> {
    let head = head.strip_prefix("\u{feff}".as_bytes()).unwrap_or(head);
    if let Some(&(_, name, remedy)) = BY_PREFIX.iter().find(|it| head.starts_with(it.0)) {
        return Some((name, remedy));
    }
    if head.contains(&0) {
        return None;
    }
    let text = String::from_utf8_lossy(head);
    // Folded stacks may start with `{main}` or `[unknown]`.
    let start: String = text
        .split_whitespace()
        .flat_map(str::chars)
        .take(3)
        .collect();
    if start.starts_with("{\"") || start == "[{\"" {
        let format = BY_KEY
            .iter()
            .find(|it| it.0.iter().any(|key| text.contains(key)));
        return Some((format.map_or("JSON", |it| it.1), TO_FOLDED));
    }
    // Stop at a `;` outside a comment: it suggests folded stacks, whose frames may have any name.
    let mut lines = (text.lines())
        .take_while(|it| it.starts_with(['#', '<']) || !it.contains(';') || it.contains(": "));
    lines.find_map(|line| {
        let format = BY_LINE
            .iter()
            .find(|it| it.0.iter().any(|start| line.starts_with(start)));
        let is_stack = line.contains(';') && line.ends_with(|c: char| c.is_ascii_digit());
        format.filter(|_| !is_stack).map(|it| (it.1, it.2))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unsupported_formats_are_identified() {
        for (head, name) in [
            ("FLR\0\0\x02\0\x01", "JFR"),
            (
                "\u{feff}{\r\n  \"$schema\": \"https://www.speedscope.app/",
                "speedscope",
            ),
            ("{\"nodes\":[{\"id\":1,\"callFrame\":{", ".cpuprofile"),
            ("[\n {\"name\": \"a\", \"ph\": \"B\"", "Chrome trace"),
            ("{ \"meta\": {\"interval\": 1", "Firefox"),
            ("{\n\"a\": 1\n}", "JSON"),
            ("# callgrind format\n", "callgrind"),
            (
                "version: 1\ncmd: sh -c a;b\nevents: Ir\nfn=main\n16 20\n",
                "callgrind",
            ),
            ("# ========\n#\n# Overhead  Command\n", "perf report"),
            ("Attaching 1 probe...\n\n@[\n    f+1\n]: 2\n", "bpftrace"),
        ] {
            let found = identify(head.as_bytes());
            assert!(found.is_some_and(|it| it.0.contains(name)), "{head}");
        }
    }

    #[test]
    fn folded_stacks_are_not_misidentified() {
        for head in [
            "{main};f 1\n",
            "[unknown];f 1\n",
            "events: 2;f 1\n",
            "a;b 1\n@[x] 2\n",
        ] {
            assert_eq!(identify(head.as_bytes()), None, "{head}");
        }
    }
}
