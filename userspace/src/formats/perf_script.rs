//! The text that `perf script` prints: a heading for each sample, then its frames, innermost first.
//!
//! ```text
//! app 4242/4243 [002] 100.001000:    1000000 cpu-clock:pppH:
//!             1190 parse+0x10 (/opt/demo/app)
//!             1060 main+0x10 (/opt/demo/app)
//! ```
//!
//! The fields between the thread's name and the event may each be absent. A sample with no call
//! chain has its one frame at the end of its heading.

use std::io::BufRead;

use anyhow::{Context, Result, bail, ensure};
use rustc_hash::FxHashMap;

use super::names::{self, MAX_DEPTH, MAX_SAMPLES};
use super::text::for_each_line;
use crate::code::symbols::demangle;
use crate::profile::{
    Builder, Detail, EMPTY_STACK, EventKind, File, FileKind, Function, KERNEL, LocationId, Name,
    Profile, Sample, Thread, ThreadId, Totals, UNKNOWN, Unit,
};

const MAX_EVENTS: usize = 255;
/// The kernel's limit on a thread's name. Names may hold blanks and digits.
const MAX_NAME_BYTES: usize = 16;

#[derive(Debug, Default, PartialEq)]
struct Heading<'a> {
    name: &'a str,
    pid: Option<u32>,
    tid: u32,
    cpu: u16,
    /// Microseconds.
    time: Option<u64>,
    period: Option<u64>,
    event: &'a str,
    /// A frame, or a tracepoint's fields.
    rest: &'a str,
}

/// Whether text that starts so is the output of `perf script`.
pub fn recognise(head: &[u8]) -> bool {
    let head = String::from_utf8_lossy(head);
    let head = head.trim_start_matches('\u{feff}');
    // `--header` puts pages of comments first.
    if head.starts_with("# ========") {
        return true;
    }
    let mut lines = head.lines().map(str::trim);
    let first = lines.find(|line| !line.is_empty() && !line.starts_with('#'));
    // A line of folded stacks has no heading's fields before its first `;`.
    first.is_some_and(|line| parse_heading(line).is_some_and(|it| !it.name.contains(';')))
}

/// The first word of `text`, and what follows the blanks after it.
fn split_word(text: &str) -> (&str, &str) {
    let (word, rest) = text.split_once([' ', '\t']).unwrap_or((text, ""));
    (word, rest.trim_start())
}

fn parse_heading(line: &str) -> Option<Heading<'_>> {
    // In `worker 2 4242 100.5: ..` the id could be `2`, and `4242` a period. So take the longest
    // name after which the fields make sense, and prefer fields that hold a time.
    let blanks = line.match_indices(' ').map(|(at, _)| at);
    let ends = blanks.take_while(|&at| at <= 2 * MAX_NAME_BYTES);
    let readings = ends.filter(|&at| !line[..at].ends_with(' '));
    let readings = readings.filter_map(|at| parse_fields(&line[..at], line[at..].trim_start()));
    readings.reduce(|best, other| match (best.time, other.time) {
        (None, Some(_)) => other,
        _ => best,
    })
}

fn parse_fields<'a>(name: &'a str, fields: &'a str) -> Option<Heading<'a>> {
    let mut heading = Heading {
        name,
        ..Heading::default()
    };
    // perf prints -1 for a thread that has exited.
    let id = |text: &str| text.parse::<i32>().ok().map(|id| id.max(0) as u32);
    let (ids, mut rest) = split_word(fields);
    match ids.split_once('/') {
        Some((pid, tid)) => {
            heading.pid = Some(id(pid)?);
            heading.tid = id(tid)?;
        }
        None => heading.tid = id(ids)?,
    }
    let (word, after) = split_word(rest);
    if let Some(cpu) = word.strip_prefix('[').and_then(|it| it.strip_suffix(']')) {
        heading.cpu = cpu.parse().unwrap_or(0);
        rest = after;
    }
    let (word, after) = split_word(rest);
    if let Some(time) = word.strip_suffix(':').and_then(parse_time) {
        heading.time = Some(time);
        rest = after;
    }
    let (word, after) = split_word(rest);
    let is_event = |word: &str| {
        word.ends_with(':') && word.starts_with(|c: char| c.is_ascii_alphabetic())
            || word.starts_with("PERF_RECORD_")
    };
    // An address may look like a period, but no event follows it.
    if let Ok(period) = word.parse()
        && (after.is_empty() && heading.time.is_some() || is_event(split_word(after).0))
    {
        heading.period = Some(period);
        rest = after;
    }
    let (word, after) = split_word(rest);
    if is_event(word) {
        heading.event = word.trim_end_matches(':');
        rest = after;
    }
    heading.rest = rest;
    (heading.time.is_some() || !heading.event.is_empty()).then_some(heading)
}

/// Seconds with six or nine decimals, as microseconds.
fn parse_time(text: &str) -> Option<u64> {
    let (seconds, fraction) = text.split_once('.')?;
    let digits = fraction.get(..6)?;
    let seconds: u64 = seconds.parse().ok()?;
    // No machine has been up for a thousand years, and a capture could not hold such a time.
    (seconds < 1 << 35).then_some(seconds * 1_000_000 + u64::from(digits.parse::<u32>().ok()?))
}

/// `ADDRESS SYMBOL+0xOFFSET (FILE)` gives the address, the symbol and the file.
fn parse_frame(line: &str) -> Option<(u64, &str, &str)> {
    let (address, rest) = split_word(line);
    let address = u64::from_str_radix(address, 16).ok()?;
    // Both a C++ name and a path may hold parentheses, but a file starts in one of these ways.
    let starts = ["(/", "([", "(inlined)"].map(|start| rest.rfind(start));
    let start = starts.into_iter().flatten().max();
    let (symbol, file) = match start.filter(|_| rest.ends_with(')')) {
        Some(at) => (rest[..at].trim_end(), &rest[at + 1..rest.len() - 1]),
        None => (rest, ""),
    };
    let is_hex = |text: &str| text.bytes().all(|byte| byte.is_ascii_hexdigit());
    let without_offset = symbol.rsplit_once("+0x").filter(|(_, it)| is_hex(it));
    Some((address, without_offset.map_or(symbol, |it| it.0), file))
}

struct Reader {
    builder: Builder,
    totals: Option<Totals>,
    /// By a frame's line.
    locations: FxHashMap<Box<str>, LocationId>,
    threads: FxHashMap<(Option<u32>, u32), (Name, ThreadId)>,
    /// By process id, the name of its main thread.
    processes: FxHashMap<u32, Name>,
    /// The sample being read, and its frames so far.
    sample: Option<Sample>,
    frames: Vec<LocationId>,
    /// The frame in its heading, which counts if no call chain follows.
    lone_frame: String,
    span: Option<(u64, u64)>,
    has_chains: bool,
}

pub fn read(input: impl BufRead, detail: Detail) -> Result<Profile> {
    let mut reader = Reader {
        builder: Builder::new(names::info("perf script")),
        totals: (detail == Detail::Totals).then(Totals::default),
        locations: FxHashMap::default(),
        threads: FxHashMap::default(),
        processes: FxHashMap::default(),
        sample: None,
        frames: Vec::new(),
        lone_frame: String::new(),
        span: None,
        has_chains: false,
    };
    reader.builder.profile.info.events.clear();
    for_each_line(input, |line, _| reader.line(&String::from_utf8_lossy(line)))?;
    reader.finish()
}

impl Reader {
    fn line(&mut self, raw: &str) -> Result<()> {
        let line = raw.trim();
        if line.is_empty() {
            return self.end_sample();
        }
        // perf starts a frame with a tab, which an editor may have turned into blanks.
        if !raw.starts_with('\t')
            && let Some(heading) = parse_heading(line)
        {
            self.end_sample()?;
            return self.begin_sample(&heading);
        }
        if line.starts_with('#') || line.starts_with("PERF_RECORD_") {
            return Ok(());
        }
        if !raw.starts_with([' ', '\t']) {
            bail!(
                "it is neither a sample's heading nor a frame: run `perf script` with its usual \
                 fields, and keep its messages out of the file"
            );
        }
        // Other indented lines are source lines, registers, or the rest of a side-band record.
        if self.sample.is_some()
            && let Some(location) = self.locate(line)
        {
            ensure!(
                self.frames.len() < MAX_DEPTH,
                "the stack is deeper than the limit of {MAX_DEPTH} frames"
            );
            self.frames.push(location);
            self.has_chains = true;
        }
        Ok(())
    }

    fn begin_sample(&mut self, heading: &Heading) -> Result<()> {
        if heading.event.starts_with("PERF_RECORD_") {
            let lost = heading.rest.strip_prefix("lost ");
            let lost = lost.and_then(|count| count.parse().ok()).unwrap_or(0);
            let losses = &mut self.builder.profile.info.losses;
            losses.overrun = losses.overrun.saturating_add(lost);
            return Ok(());
        }
        let event = self.event(heading)?;
        let weight = match self.builder.profile.info.events[usize::from(event)].unit {
            Unit::Events => heading.period.unwrap_or(1),
            _ => 1,
        };
        if let Some(time) = heading.time {
            let (first, last) = self.span.unwrap_or((time, time));
            self.span = Some((first.min(time), last.max(time)));
        }
        self.sample = Some(Sample {
            time: heading.time.unwrap_or(0),
            weight,
            cpu: heading.cpu,
            event,
            ..Sample::new(self.thread(heading), EMPTY_STACK)
        });
        heading.rest.clone_into(&mut self.lone_frame);
        Ok(())
    }

    fn event(&mut self, heading: &Heading) -> Result<u8> {
        let name = match heading.event {
            "" => "samples".into(),
            name => names::without_core_kind(name),
        };
        let events = &mut self.builder.profile.info.events;
        if let Some(known) = events.iter().position(|event| *event.name == *name) {
            return Ok(known as u8);
        }
        ensure!(
            events.len() < MAX_EVENTS,
            "it has more than the limit of {MAX_EVENTS} events"
        );
        let is_clock = name.starts_with("cpu-clock") || name.starts_with("task-clock");
        let counts_samples = is_clock || heading.period.is_none();
        events.push(EventKind {
            name: Name::new(&*name),
            unit: if counts_samples {
                Unit::Samples
            } else {
                Unit::Events
            },
            period_ns: heading.period.filter(|_| is_clock),
        });
        Ok(events.len() as u8 - 1)
    }

    fn thread(&mut self, heading: &Heading) -> ThreadId {
        let key = (heading.pid, heading.tid);
        if let Some((name, id)) = self.threads.get(&key)
            && **name == *heading.name
        {
            return *id;
        }
        let name = Name::new(heading.name);
        // By default perf prints the thread's id alone, and then each thread passes for a process.
        let pid = heading.pid.unwrap_or(heading.tid);
        if pid == heading.tid {
            self.processes.insert(pid, name.clone());
        }
        let id = self.builder.thread(Thread {
            pid,
            tid: heading.tid,
            process: self.processes.get(&pid).unwrap_or(&name).clone(),
            name: name.clone(),
            ..Thread::default()
        });
        self.threads.insert(key, (name, id));
        id
    }

    fn locate(&mut self, line: &str) -> Option<LocationId> {
        if let Some(&known) = self.locations.get(line) {
            return Some(known);
        }
        let (address, symbol, path) = parse_frame(line)?;
        let location = self.new_location(address, symbol, path);
        self.locations.insert(line.into(), location);
        Some(location)
    }

    fn new_location(&mut self, address: u64, symbol: &str, path: &str) -> LocationId {
        let is_inlined = path == "inlined";
        let in_kernel_half = address >> 48 == 0xffff;
        let file = match path {
            _ if path.starts_with("[kernel.") || path.contains("/vmlinux") => {
                File::new(FileKind::Kernel, KERNEL)
            }
            "" | "inlined" | UNKNOWN if in_kernel_half => File::new(FileKind::Kernel, KERNEL),
            "" | "inlined" | UNKNOWN => File::new(FileKind::Program, ""),
            _ if in_kernel_half => File::new(FileKind::Kernel, path),
            _ if path.contains("/perf-") && path.ends_with(".map") => {
                File::new(FileKind::Jit, path)
            }
            _ => File::new(FileKind::Program, path),
        };
        let is_named = !matches!(symbol, "" | UNKNOWN);
        let name = match file.kind {
            FileKind::Jit if is_named => Name::new(symbol),
            _ if is_named && symbol.starts_with('_') && !symbol.contains('@') => {
                demangle(symbol.as_bytes())
            }
            _ if is_named => Name::new(symbol),
            FileKind::Kernel => Name::new(KERNEL),
            _ if file.short_name().is_empty() => return self.builder.label(UNKNOWN),
            _ => Name::new(format!("{}+{address:#x}", file.short_name())),
        };
        let function = Function {
            name,
            file: self.builder.file(file),
            named: is_named,
        };
        self.builder.named_location(function, is_inlined)
    }

    fn end_sample(&mut self) -> Result<()> {
        let Some(mut sample) = self.sample.take() else {
            return Ok(());
        };
        if self.frames.is_empty() {
            let line = std::mem::take(&mut self.lone_frame);
            let location = self.locate(&line);
            let location = location.unwrap_or_else(|| self.builder.label(UNKNOWN));
            self.frames.push(location);
        }
        while let Some(location) = self.frames.pop() {
            sample.stack = names::push(&mut self.builder, sample.stack, location)?;
        }
        let samples = match &mut self.totals {
            Some(totals) => {
                totals.add(&sample);
                &totals.samples
            }
            None => {
                self.builder.profile.samples.push(sample);
                &self.builder.profile.samples
            }
        };
        ensure!(
            samples.len() <= MAX_SAMPLES,
            "it has more than the limit of {MAX_SAMPLES} samples"
        );
        Ok(())
    }

    fn finish(mut self) -> Result<Profile> {
        self.end_sample()?;
        let mut profile = self.builder.profile;
        profile.info.events.first().context("it holds no samples")?;
        if let Some(totals) = self.totals {
            profile.samples = totals.samples;
        }
        if let Some((first, last)) = self.span {
            profile.info.duration = last - first + 1;
            for sample in &mut profile.samples {
                sample.time = sample.time.saturating_sub(first);
            }
        }
        if !self.has_chains {
            profile.info.unwind = Name::new("none");
            profile.info.note(names::NO_CALL_STACKS);
        }
        Ok(profile)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formats::testing::{as_folded, survives_mutation};

    const TEXT: &str = "\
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
\t        7f001000 JS:*run (a.js) (/tmp/perf-7.map)
\t            1060 f(int (*)(char))+0x1 (/opt/app)

app     7/7 [000] 10.000600: PERF_RECORD_LOST lost 3
PERF_RECORD_FINISHED_ROUND
app     7/7 [000] 10.000900:         40 cpu_atom/cycles/:      1060 main (/opt/app)
app     7/7 [001] 10.000999:         60 cpu_core/cycles/:      1060 main (/opt/app)
";

    const STACKS: &str = "app;f(int (*)(char));JS:*run (a.js)_[j] 1\n\
        my app 2;[unknown];libc.so.6+0x2000;parse(int);inner_[i];ksys_read_[k] 1\n";

    #[test]
    fn frames_threads_events_and_losses_are_read() {
        assert!(recognise(TEXT.as_bytes()));
        let profile = read(TEXT.as_bytes(), Detail::Timeline).unwrap();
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
        assert_eq!(profile.info.events[0].period_ns, Some(250_000));
        assert_eq!(&*profile.info.events[1].name, "cycles");
        assert_eq!(profile.info.losses.samples(), 3);
    }

    #[test]
    fn untidy_text_reads_like_clean_text() {
        let untidy = format!("\u{feff}{}", TEXT.replace('\n', "\r\n").replace('\t', "  "));
        let profile = read(untidy.as_bytes(), Detail::Totals).unwrap();
        assert_eq!(as_folded(&profile), STACKS);
    }

    #[test]
    fn each_field_of_a_heading_may_be_absent() {
        for (line, name, period, event) in [
            ("cc1 12 cycles:", "cc1", None, "cycles"),
            ("cc1 12 77 cycles:", "cc1", Some(77), "cycles"),
            ("a 3 12 1.000000: 77 cycles:", "a 3", Some(77), "cycles"),
            ("a 12 1.000000: 1060 main (/a)", "a", None, ""),
            ("a 12 [0] 1.000000: sched:x: id=1", "a", None, "sched:x"),
        ] {
            let it = parse_heading(line).unwrap();
            assert_eq!(
                (it.name, it.tid, it.period, it.event),
                (name, 12, period, event)
            );
        }
    }

    #[test]
    fn folded_stacks_are_not_mistaken_for_it() {
        for line in ["main;work 12", "worker 2 12", "a;b 1 error: 5"] {
            assert!(!recognise(line.as_bytes()), "{line}");
        }
    }

    #[test]
    fn a_stray_message_and_a_stack_past_the_limit_are_refused() {
        let refusal =
            |text: &str| format!("{:#}", read(text.as_bytes(), Detail::Totals).unwrap_err());
        assert!(refusal("a 1 cycles:\nWarning: x\n").starts_with("line 2: it is neither"));
        let deep = format!("a 1 cycles:\n{}", "\t1 f (/a)\n".repeat(MAX_DEPTH + 1));
        assert!(refusal(&deep).contains("deeper than the limit"));
    }

    #[test]
    fn mutated_text_never_panics() {
        survives_mutation(TEXT.as_bytes(), |bytes| read(bytes, Detail::Timeline));
    }
}
