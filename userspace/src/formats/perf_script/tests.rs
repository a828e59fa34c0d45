//! Tests on synthetic `perf script` text. The host tests cover real output, with every field.

use super::*;
use crate::formats::limits::MAX_DEPTH;
use crate::formats::testing::as_folded;
use crate::profile::Detail;

pub const TEXT: &str = "\
# ========
# cmdline : perf record -g
my app 2  7/8 [001] 10.000000:     250000 cpu-clock:u:
\tffffffff81000010 ksys_read+0x10 ([kernel.kallsyms])
\t            1190 inner+0x4 (inlined)
\t            1190 _Z5parsei+0x4 (/opt/my (old)/app)
  parse.c:12
\t            2000 [unknown] (/lib/libc.so.6)
\t               1 [unknown] ([unknown])

app     7/7 [000] 10.000500123:     250000 cpu-clock:u:
\t          401000 JS: run (a.js) (/tmp/perf-7.map)
\t            1060 f(int (*)(char))+0x1 (/opt/app)

app     7/7 [000] 10.000600: PERF_RECORD_LOST lost 3
PERF_RECORD_FINISHED_ROUND
app     7/7 [000] 10.000900:         40 cpu_atom/cycles/:      1060 main (/opt/app)
app     7/7 [001] 10.000999:         60 cpu_core/cycles/:      1060 main (/opt/app)
";

const STACKS: &str = "app;[unknown];libc.so.6+0x2000;parse(int);inner_[i];ksys_read_[k] 1\n\
    app;f(int (*)(char));JS: run (a.js)_[j] 1\n";

fn parsed(text: &str) -> Profile {
    assert!(recognise(text.as_bytes()), "{text}");
    read(text.as_bytes(), &ImportOptions::new(Detail::Timeline)).unwrap()
}

fn error_of(text: &str) -> String {
    assert!(recognise(text.as_bytes()), "{text}");
    let outcome = read(text.as_bytes(), &ImportOptions::new(Detail::Totals));
    format!("{:#}", outcome.unwrap_err())
}

fn notes(profile: &Profile) -> String {
    profile.info.notes.iter().map(|note| &**note).collect()
}

#[test]
fn frames_threads_events_and_losses_are_read() {
    let profile = parsed(TEXT);
    assert_eq!(as_folded(&profile), STACKS);
    let samples = profile.samples.iter();
    let samples: Vec<_> = samples
        .map(|s| (s.time, s.cpu, s.event, s.weight))
        .collect();
    assert_eq!(
        samples,
        [
            (0, 1, 0, 1),
            (500, 0, 0, 1),
            (900, 0, 1, 40),
            (999, 1, 1, 60)
        ]
    );
    assert_eq!(&*profile.threads[0].name, "my app 2");
    assert_eq!(profile.info.events[0].period_ns, Some(250_000));
    assert_eq!(&*profile.info.events[1].name, "cycles");
    assert_eq!(profile.info.losses.samples(), 3);
    assert_eq!(notes(&profile), "");
}

#[test]
fn untidy_text_reads_like_clean_text() {
    let unindented: String = (TEXT.replace("  parse.c:12\n", "").lines())
        .flat_map(|line| [line.trim_start(), "\n"])
        .collect();
    for text in [
        format!("\u{feff}{}", TEXT.replace('\n', "\r\n").replace('\t', "  ")),
        TEXT.replace('\n', "\n\n"),
        TEXT.replace("\n\n", "\n"),
        unindented.replace('\n', "\n\n"),
        unindented,
    ] {
        assert_eq!(parsed(&text), parsed(TEXT), "{text}");
    }
}

#[test]
fn a_warning_at_any_byte_changes_nothing_but_the_notes() {
    let text =
        &TEXT[TEXT.find("my app").unwrap()..TEXT.find("app     7/7 [000] 10.000600").unwrap()];
    let text = text.replace("  parse.c:12\n", "");
    for (warning, quoted) in [
        (
            "Warning:\nProcessed 9 events and lost 2 chunks!\n\nCheck IO/CPU overload!\n\n",
            "lost 2 chunks",
        ),
        (
            "Warning:\n5 out of order events recorded.\n",
            "5 out of order",
        ),
        (
            "Failed to open /opt/x, continuing without symbols\n",
            "/opt/x",
        ),
    ] {
        for at in 0..=text.len() {
            let mixed = [&text[..at], warning, &text[at..]].concat();
            let profile = parsed(&mixed);
            assert_eq!(as_folded(&profile), STACKS, "{mixed}");
            assert!(notes(&profile).contains(quoted), "{mixed}");
        }
    }
}

#[test]
fn an_unknown_line_is_skipped_unless_frames_follow() {
    let sample = "a 1 cycles:\n\t1 f (/a)\n\t2 main (/a)\n\n";
    let profile = parsed(&format!(
        "[ perf record: done ]\n{sample}add 3 more\n{sample}"
    ));
    assert_eq!(as_folded(&profile), "a;main;f 2\n");
    assert!(notes(&profile).contains("(2 in all), such as `[ perf record: done ]`"));
    let lone = parsed("a 1 cycles: 1 f (/a)\nadd 3 more\n");
    assert_eq!(as_folded(&lone), "a;f 1\n");
    assert!(recognise(
        b"Failed to open /opt/x, continuing without symbols\n"
    ));
    for rest in ["oops\n\t1 f (/a)\n", "\t1 f (/a)\n"] {
        assert!(error_of(&format!("{sample}{rest}")).contains("no sample header"));
    }
}

#[test]
fn a_thread_may_be_named_like_a_comment_or_an_address() {
    for name in ["#worker", "# 1", "|1 a", "dd", "cc1"] {
        let text = format!("{name} 12345 1.000000: cycles:\n1 f (/a)\n").repeat(2);
        let text = format!("# ========\n{text}");
        assert_eq!(as_folded(&parsed(&text)), format!("{name};f 2\n"));
    }
}

#[test]
fn with_source_lines_the_inlined_mark_follows_its_frame() {
    let text = "a 1 cycles:\n\t1 g+0x1\n  a.c:6 (inlined)\n\t1 f+0x1 (/a)\n  a.c:9\n\n|6        case 1 x: y\n";
    let profile = parsed(text);
    assert_eq!(
        (&*as_folded(&profile), &*notes(&profile)),
        ("a;f;g_[i] 1\n", "")
    );
}

#[test]
fn missing_fields_produce_notes() {
    for (text, note) in [
        ("a 1 cycles: 1 f\nb 2 cycles: 1 f\n", "-F +pid"),
        ("a 1 1.000000: 1 f\n", "-F +event"),
        ("a 1 1.000000: cycles:\n", "-F +ip"),
        (
            "a 1 0.000000: x:\na 1 0.000900: x:\na 1 0.000800: x:\n",
            "--deltatime",
        ),
    ] {
        assert!(notes(&parsed(text)).contains(note), "{text}");
    }
}

#[test]
fn too_few_fields_or_too_many_frames_are_rejected() {
    assert!(error_of("app [001] 1.000000: cycles:\n").contains("-F +tid"));
    assert!(error_of("app \n\t            118f add\n").contains("-F tid,time,ip,sym"));
    assert!(error_of("             app 32628 \n").contains("-F tid,time,ip,sym"));
    let deep = format!("a 1 cycles:\n{}", "\t1 f (/a)\n".repeat(MAX_DEPTH + 1));
    assert!(error_of(&deep).contains("deeper than the limit"));
}

#[test]
fn folded_stacks_are_not_recognised() {
    for line in [
        "main;work 12",
        "worker 2 12",
        "a;b 1 error: 5",
        "Thread 12 worker: idle;b 5",
        "a;b 1\nc 1 error: 5",
        " 2",
    ] {
        assert!(!recognise(line.as_bytes()), "{line}");
    }
}
