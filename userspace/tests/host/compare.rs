//! Tests `compare` on the host, where perf may be the only backend.

use crate::support::Scratch;

#[test]
fn each_backend_has_results_or_a_reason_and_command_output_is_hidden() {
    let scratch = Scratch::with_app("known_stacks");
    let line = "echo noise; ./app spin";
    let result = scratch.run_json(&["compare", "-r2", "-fjson", "--", "sh", "-c", line]);
    let list = |name: &str| result[name].as_array().unwrap();
    assert_eq!(list("backends").len() + list("unavailable").len(), 2);
    let perf = list("backends").last().unwrap();
    assert_eq!(perf["backend"], "perf");
    assert!(perf["whole_stacks"].as_f64() > Some(0.9), "{result}");
    assert_eq!(result["functions"][0]["name"], "spin");
}

#[test]
fn a_command_that_fails_is_not_compared() {
    assert!(
        Scratch::new()
            .fail(&["compare", "false"])
            .contains("false failed")
    );
}
