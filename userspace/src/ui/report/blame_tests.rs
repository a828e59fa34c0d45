//! Tests who is blamed for a wait, and which threads count as idle.

use insta::assert_snapshot;
use serde_json::{Value, json};

use super::tests::format;
use super::timeline_tests::{CPU, OFF_CPU, Recording, SECOND, SLEEP, WAKE, by};
use super::*;
use crate::profile::ThreadId;

const MS: u64 = 1000;
const READ: &str = "refresh;fetch;c:read;k:ksys_read;k:pipe_read;k:schedule;[sleeping]";

fn lock(function: &str) -> String {
    format!("{function};c:pthread_mutex_lock;{SLEEP}")
}

fn add_pool(it: &mut Recording, length: u64) {
    for number in 1..=32 {
        let thread = it.thread(100 + number, &format!("pool-{number}"));
        let stack = format!("await_jobs;c:pthread_cond_wait;{SLEEP}");
        it.add(thread, OFF_CPU, 0, length, &stack);
    }
}

/// From `start`, a holder reads for `length` while four workers queue, and then pass the lock on.
/// The last one waits longest.
fn add_convoy(it: &mut Recording, start: u64, length: u64) -> ThreadId {
    let holder = it.thread(11, "holder");
    it.add(holder, OFF_CPU, start, length, READ);
    let mut waker = (holder, format!("refresh;{WAKE}"));
    for number in 1..=4 {
        let tid = 20 + number as u32;
        let worker = it.thread(tid, &format!("worker-{number}"));
        // The third arrives late, so it mostly did something else.
        let arrival = if number == 3 { length * 9 / 10 } else { 0 };
        let end = start + length + number * MS;
        it.add(worker, OFF_CPU, start, arrival, "serve;c:usleep;[sleeping]");
        it.add(
            worker,
            OFF_CPU,
            start + arrival,
            end - start - arrival,
            &lock("serve"),
        );
        it.wake(end - 10, tid, Some(waker.0), &waker.1);
        waker = (worker, format!("serve;{WAKE}"));
    }
    holder
}

fn slow_server() -> Recording {
    let mut it = Recording::new();
    add_pool(&mut it, 3 * SECOND);
    for round in 0..3 {
        add_convoy(&mut it, round * SECOND, 800 * MS + round);
    }
    it
}

fn waits(it: &Recording, filter: Filter) -> Value {
    it.json(filter, format(Format::Waits))
}

fn held_by(it: &Recording, filter: Filter) -> Value {
    waits(it, filter)["waits"][0]["longest"]["held_by"].take()
}

#[test]
fn the_holder_is_blamed_and_the_idle_pool_is_one_line() {
    let it = slow_server();
    assert_snapshot!(it.text(Filter::default(), format(Format::Waits)));
    let report = waits(&it, Filter::default());
    let longest = &report["waits"][0]["longest"];
    assert_eq!(longest["waker"]["thread"]["name"], "worker-3");
    assert_eq!(longest["held_by"]["thread"]["name"], "holder");
    assert_eq!(longest["held_by"]["stack"][1], "fetch");
    assert_eq!(report["idle_threads"], 32);
    let last = report["waits"].as_array().unwrap().last().unwrap();
    assert_eq!((&last["idle"], &last["count"]), (&json!(true), &json!(32)));
}

#[test]
fn blame_sees_threads_that_the_filters_exclude_and_stops_at_io() {
    let mut it = slow_server();
    let backend = it.thread(12, "backend");
    it.wake(
        2 * SECOND + 800 * MS,
        11,
        Some(backend),
        "c:write;k:pipe_write",
    );
    let filter = Filter {
        threads: vec!["worker-4".into()],
        mine: true,
        ..Filter::default()
    };
    let blame = held_by(&it, filter);
    assert_eq!(blame["thread"]["name"], "holder");
    assert_eq!(blame["stack"], json!(["refresh", "fetch", "[sleeping]"]));
}

#[test]
fn blame_follows_a_second_lock_to_the_function_that_most_samples_share() {
    let mut it = Recording::new();
    let [first, second, third] = [1, 2, 3].map(|tid| it.thread(tid, &format!("t{tid}")));
    it.add(first, OFF_CPU, 0, SECOND, &lock("outer"));
    it.wake(SECOND - 1, 1, Some(second), WAKE);
    it.add(
        second,
        OFF_CPU,
        0,
        900 * MS,
        "inner;c:sem_wait;k:futex_wait;[sleeping]",
    );
    it.wake(900 * MS - 1, 2, Some(third), WAKE);
    for (time, leaf) in [(0, "a"), (300 * MS, "b"), (600 * MS, "c")] {
        it.add(third, CPU, time, 300, &format!("main;rebuild;{leaf}"));
    }
    let blame = held_by(&it, Filter::default());
    assert_eq!(blame["thread"]["name"], "t3");
    assert_eq!(blame["stack"], json!(["main", "rebuild"]));
}

#[test]
fn a_thread_that_ends_the_process_held_nothing_up() {
    let mut it = Recording::new();
    let [stuck, main] = [1, 2].map(|tid| it.thread(tid, "server"));
    it.add(stuck, OFF_CPU, 0, SECOND, &lock("transfer"));
    it.wake(SECOND - 1, 1, Some(main), "c:_exit;k:zap_other_threads");
    assert_eq!(held_by(&it, Filter::default()), Value::Null);
}

#[test]
fn a_hung_process_shows_all_its_threads() {
    let mut it = Recording::new();
    add_pool(&mut it, 3 * SECOND);
    let stuck = it.thread(8, "teller");
    it.add(stuck, OFF_CPU, 0, 3 * SECOND, &lock("transfer"));
    let wrapper = it.thread(9, "sh");
    it.add(wrapper, CPU, 0, 2, "main");
    let report = waits(&it, Filter::default());
    assert_eq!(
        (&report["idle_threads"], &report["waits"][0]["idle"]),
        (&json!(0), &json!(false))
    );
}

#[test]
fn one_long_wait_for_a_lock_is_not_idleness_unless_a_pool_shares_its_queue() {
    let mut it = Recording::new();
    add_pool(&mut it, 3 * SECOND);
    add_convoy(&mut it, 0, 2990 * MS);
    let queued = it.thread(99, "pool-0");
    it.add(queued, OFF_CPU, 0, 2999 * MS, &lock("await_jobs"));
    assert_eq!(waits(&it, Filter::default())["idle_threads"], 33);
}

#[test]
fn a_range_inside_a_stall_keeps_its_waiters_and_its_holder() {
    let filter = Filter {
        time: Some(100 * MS..200 * MS),
        ..Filter::default()
    };
    let report = waits(&slow_server(), filter);
    let blame = &report["waits"][0]["longest"]["held_by"];
    assert_eq!(blame["thread"]["name"], "holder");
    assert_eq!(blame["duration_us"], 100 * MS);
    // The pool, and the worker that has not arrived yet.
    assert_eq!(report["idle_threads"], 33);
}

#[test]
fn a_range_that_ends_in_a_waits_first_fragment_keeps_its_waker() {
    let mut it = Recording::new();
    let [stuck, holder] = [1, 2].map(|tid| it.thread(tid, &format!("t{tid}")));
    it.add(stuck, OFF_CPU, 0, SECOND, &lock("serve"));
    it.add(stuck, OFF_CPU, SECOND, SECOND, &lock("serve")).count = 0;
    it.wake(2 * SECOND - 1, 1, Some(holder), WAKE);
    let filter = Filter {
        time: Some(100 * MS..200 * MS),
        ..Filter::default()
    };
    assert_eq!(held_by(&it, filter)["thread"]["name"], "t2");
}

#[test]
fn a_deadlock_is_not_idleness() {
    let mut it = slow_server();
    let stuck = it.thread(40, "teller");
    it.add(stuck, OFF_CPU, 0, 3 * SECOND, &lock("transfer"));
    let report = waits(&it, Filter::default());
    assert_eq!(report["waits"][1]["stack"][0], "transfer");
}

#[test]
fn a_thread_that_only_times_out_is_idle_but_one_that_is_woken_is_not() {
    let mut it = slow_server();
    let [timed, woken] = [50, 51].map(|tid| it.thread(tid, "poller"));
    let stack = format!("poll_queue;c:pthread_cond_timedwait;{SLEEP}");
    for start in (0..30).map(|round| round * 100 * MS) {
        it.add(timed, OFF_CPU, start, 100 * MS - 20, &stack);
        it.add(woken, OFF_CPU, start, 100 * MS - 20, &stack);
        it.wake(start + 99 * MS, 51, Some(timed), WAKE);
    }
    assert_eq!(waits(&it, Filter::default())["idle_threads"], 33);
}

#[test]
fn gos_scheduler_blames_no_thread() {
    let mut it = Recording::new();
    let [parked, poller] = [1, 2].map(|tid| it.thread(tid, "server"));
    it.add(
        parked,
        OFF_CPU,
        0,
        SECOND,
        "runtime.stopm;runtime.futex;[sleeping]",
    );
    it.wake(SECOND - 1, 1, Some(poller), "runtime.wakep");
    let text = it.text(Filter::default(), format(Format::Waits));
    assert!(
        text.contains("Go's threads") && !text.contains("Held by"),
        "{text}"
    );
}

#[test]
fn hiding_does_not_turn_a_sleep_into_cpu_time() {
    let filter = Filter {
        hide: Some(Regex::new("sleep").unwrap()),
        ..Filter::default()
    };
    let report = waits(&slow_server(), filter);
    let hottest = &report["functions"][0];
    assert_eq!(hottest["name"], "pthread_cond_wait");
    assert_eq!(hottest["sleeping"], hottest["self"]);
}

#[test]
fn thread_names_merge_a_pool() {
    let mut it = slow_server();
    for tid in [30, 31] {
        let thread = it.thread(tid, "sha256");
        it.add(thread, CPU, 0, 1, "hash");
    }
    let report = it.json(Filter::default(), by(GroupBy::ThreadName));
    let row = |it: &Value| format!("{} {}", it["threads"], it["name"].as_str().unwrap());
    let rows: Vec<_> = report["groups"]
        .as_array()
        .unwrap()
        .iter()
        .map(row)
        .collect();
    assert_eq!(rows, ["32 pool-*", "4 worker-*", "1 holder", "2 sha256"]);
}

#[test]
fn an_unread_wait_is_marked_and_is_no_symbolization_defect() {
    let mut it = Recording::new();
    let thread = it.thread(1, "server");
    it.add(thread, OFF_CPU, 0, 900, READ);
    it.add(thread, OFF_CPU, SECOND, 100, "[stack not read];[sleeping]");
    let report = waits(&it, Filter::default());
    assert_eq!(
        (&report["weight"], &report["named_leaves"]),
        (&json!(1000), &json!(1.0))
    );
    let notes = report["notes"].to_string();
    assert!(
        notes.contains("10.0% of the time is under [stack not read]"),
        "{notes}"
    );
}
