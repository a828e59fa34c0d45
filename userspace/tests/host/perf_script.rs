//! Tests parsing of real `perf script` output, with each optional field added or removed.

use std::collections::BTreeMap;

use crate::support::Scratch;

/// A program to confuse the parser: `add` and `face` look like hex, and `#worker` like a comment.
const PROGRAM: &str = r##"
#include <pthread.h>
#include <sys/prctl.h>
#include <time.h>
volatile long sum;
__attribute__((noinline)) void add(void) { for (int i = 0; i < 1000000; i++) sum += i; }
__attribute__((noinline)) void face(void) { for (int i = 0; i < 500000; i++) sum ^= i; }
void *work(void *name) {
    struct timespec used;
    prctl(PR_SET_NAME, name);
    do add(), face(), clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    while (used.tv_sec == 0 && used.tv_nsec < 100000000);
    return 0;
}
int main(void) {
    pthread_t threads[2];
    pthread_create(&threads[0], 0, work, "#worker");
    pthread_create(&threads[1], 0, work, "pool 2");
    work("app");
    return pthread_join(threads[0], 0) || pthread_join(threads[1], 0);
}
"##;

fn record(options: &str) -> Scratch {
    let scratch = Scratch::new();
    scratch.write("app.c", PROGRAM);
    scratch.shell("cc -O1 -g -fno-omit-frame-pointer -pthread app.c -o app");
    let fields = "-d -W -I --data-page-size --sample-cpu -k monotonic";
    scratch.shell(&format!(
        "perf record -q -F 500 -e cpu-clock:u {fields} {options} -o perf.data ./app"
    ));
    scratch
}

/// Returns the weight of each stack ending in `add` or `face`, and the rest summed as `other`.
fn stacks(scratch: &Scratch, options: &str, has_comm: bool) -> BTreeMap<String, u64> {
    scratch.shell(&format!("perf script -i perf.data {options} >text"));
    let mut stacks = BTreeMap::new();
    for line in scratch.run(&["report", "text", "-f", "folded"]).lines() {
        let (stack, weight) = line.rsplit_once(' ').unwrap();
        let stack = match has_comm {
            true => stack.into(),
            false => format!("?;{stack}"),
        };
        let is_workload = stack.ends_with(";add") || stack.ends_with(";face");
        let key = if is_workload { stack } else { "other".into() };
        *stacks.entry(key).or_default() += weight.parse::<u64>().unwrap();
    }
    stacks
}

/// The stacks are the same whichever optional fields `perf script -F` prints.
#[test]
fn no_field_changes_the_stacks() {
    for options in ["-g", ""] {
        let scratch = record(options);
        let baseline = stacks(&scratch, "--max-stack 1", true);
        for thread in ["app", "#worker", "pool 2"] {
            assert!(
                baseline.contains_key(&format!("{thread};add")),
                "{baseline:?}"
            );
        }
        let baseline = stacks(&scratch, "", true);
        let all = "+misc,+tod,+addr,+data_src,+weight,+iregs,+insn,+insnlen,+data_page_size";
        let others = [
            "+flags", "+srcline", "+srccode", "-time", "-period", "-cpu", "-symoff",
        ];
        let together = [
            all,
            "-time,-cpu,-period",
            "-time,+misc",
            "-event,-period",
            "-dso,+insn",
        ];
        for fields in all.split(',').chain(others).chain(together) {
            assert_eq!(
                stacks(&scratch, &format!("-F {fields}"), true),
                baseline,
                "{options} {fields}"
            );
        }
        for other in [
            "--Latency",
            "--deltatime",
            "--header",
            "| sed G",
            "| sed 's/^\\s*//'",
        ] {
            assert_eq!(stacks(&scratch, other, true), baseline, "{options} {other}");
        }

        let mut without_comm = BTreeMap::new();
        for (stack, weight) in baseline {
            let stack = stack
                .split_once(';')
                .map_or(stack.clone(), |it| format!("?;{}", it.1));
            *without_comm.entry(stack).or_default() += weight;
        }
        assert_eq!(
            stacks(&scratch, "-F -comm", false),
            without_comm,
            "{options}"
        );
    }
}

#[test]
fn missing_fields_are_rejected_with_advice() {
    for options in ["-g", ""] {
        let scratch = record(options);
        for fields in ["-tid", "-time,-event", "comm,ip,sym", "ip,sym", "comm,tid"] {
            scratch.shell(&format!("perf script -i perf.data -F {fields} >text"));
            let message = scratch.fail(&["report", "text"]);
            assert!(
                message.contains("`perf script`") && message.contains("-F "),
                "{fields}: {message}"
            );
        }
    }
}
