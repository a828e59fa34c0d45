//! Tests that the overview leads to the user's own code, and that its advice can be acted on.

use insta::assert_snapshot;
use serde_json::Value;

use super::timeline_tests::{CPU, Recording, SECOND, cpu_only};
use super::*;
use crate::profile::{Info, Name, ReadFailure, SymbolStatus, UnwindStatus};

/// A Rust program without debug info, whose own functions are all callers of libraries.
fn rayon_program() -> Recording {
    let mut it = Recording::new();
    it.0.profile.info.events.truncate(1);
    let thread = it.thread(1, "server");
    for (stack, weight) in [
        ("rayon::helper", 430),
        ("server::tally;hashbrown::find", 200),
        ("server::tally;c:malloc;k:clear_page", 150),
        ("server::rank;core::sort;server::compare", 100),
        ("server::rank;core::sort", 120),
    ] {
        it.add(
            thread,
            CPU,
            0,
            weight,
            &format!("std::rt::lang_start;{stack}"),
        );
    }
    (it.0.profile.files.iter_mut()).for_each(|it| it.symbol_status = SymbolStatus::Found);
    it
}

fn mine() -> Filter {
    Filter {
        mine: true,
        ..cpu_only()
    }
}

#[test]
fn the_overview_adds_own_functions_and_says_that_inlined_ones_are_hidden() {
    assert_snapshot!(rayon_program().text(cpu_only(), Options::default()));
}

#[test]
fn mine_agrees_with_the_overview_and_loses_no_time() {
    let it = rayon_program();
    let weights = |filter, key: &str| -> Vec<String> {
        let report = it.json(filter, Options::default());
        let functions = report["functions"].as_array().unwrap().iter();
        let row = |it: &Value| Some(format!("{} {}", it["name"].as_str()?, it[key].as_u64()?));
        itertools::sorted(functions.filter_map(row)).collect()
    };
    let own = [
        "server::compare 100",
        "server::rank 120",
        "server::tally 350",
    ];
    assert_eq!(weights(cpu_only(), "mine"), own);
    assert_eq!(
        weights(mine(), "self"),
        [&["[server] 430"], &own[..]].concat()
    );
    assert!(
        it.text(mine(), Options::default())
            .contains("43.0% has no function of yours")
    );
}

#[test]
fn an_own_function_on_top_does_not_hide_a_second_that_calls_libraries() {
    let mut it = Recording::new();
    let thread = it.thread(1, "server");
    it.add(thread, CPU, 0, 66, "main;checksum");
    it.add(thread, CPU, 0, 34, "main;encode;c:sprintf");
    let text = it.text(cpu_only(), Options::default());
    assert!(text.contains("34.0%       34  encode"), "{text}");
}

#[test]
fn own_functions_on_top_are_not_repeated() {
    let mut it = Recording::new();
    let thread = it.thread(1, "server");
    it.add(thread, CPU, 0, 60, "main;parse");
    it.add(thread, CPU, 0, 35, "main;paint");
    it.add(thread, CPU, 0, 5, "main;c:memcpy");
    assert!(!it.text(cpu_only(), Options::default()).contains("--mine"));
}

/// Returns the advice on 25 samples in three seconds, all with too deep a stack.
fn advice(change: impl Fn(&mut Info)) -> String {
    let mut it = Recording::new();
    let thread = it.thread(1, "server");
    it.add(thread, CPU, 0, 25, "[unknown Python frames];parse")
        .status = UnwindStatus::PastStackCopy;
    let info = &mut it.0.profile.info;
    info.events.truncate(1);
    info.backend = Name::new("perf");
    (info.setup.rate, info.setup.stack_bytes) = (1000, 65_528);
    (info.usage.cpu_ns, info.usage.sampled_ns) = (25_000_000, 25_000_000);
    change(info);
    it.json(cpu_only(), Options::default())["notes"].to_string()
}

#[test]
fn an_idle_target_leads_to_its_waits() {
    let idle = advice(|_| {});
    assert!(idle.contains("99.2% idle"), "{idle}");
    assert!(
        idle.contains("`record -e wall`, then `report -f waits`"),
        "{idle}"
    );
    assert!(!advice(|info| info.usage.cpu_ns = 1000 * SECOND).contains("idle"));
    assert!(!advice(|info| info.target = Name::new("all processes")).contains("idle"));
}

#[test]
fn the_module_is_offered_only_where_it_can_load() {
    for lacks_module in [false, true] {
        let text = advice(|info| {
            info.setup.lacks_module = lacks_module;
            info.setup.clock_per_thread = true;
            (info.usage.cpu_ns, info.usage.threads_started) = (1000 * SECOND, 2000);
            info.failed_reads.insert(ReadFailure::Crowded, 25);
        });
        assert_eq!(
            text.matches("module").count(),
            if lacks_module { 0 } else { 3 },
            "{text}"
        );
    }
}

#[test]
fn a_larger_stack_copy_is_offered_only_below_the_limit() {
    for (backend, limit, remedy) in [
        ("perf", 65_528, "--stack-size"),
        ("module", 256 << 10, "--stack-size"),
        ("perf.data", 65_528, "dwarf,65528"),
    ] {
        let offers = |size| {
            let change =
                |it: &mut Info| (it.backend, it.setup.stack_bytes) = (Name::new(backend), size);
            advice(change).contains(remedy)
        };
        assert_eq!([8192, limit].map(offers), [true, false], "{backend}");
    }
}
