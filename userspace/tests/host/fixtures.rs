//! Fixtures for the commands that read profiles: known folded stacks, and a program to record.

use crate::support::Scratch;

/// 1,000 samples in the output format of `report --format folded`.
pub const STACKS: &str = r#"app;main;load;parse;lex 200
app;main;load;parse;parse;alloc 100
app;main;load;read;ksys_read_[k] 100
app;main;render;<script>alert(1)</script> 30
app;main;render;café & "x" 40
app;main;render;layout;alloc 50
app;main;render;layout;measure_[i] 150
app;main;render;paint 300
app;main;render;red\x1b[31m 30
"#;

/// Expected (function, self weight, total weight) for [`STACKS`].
pub const COSTS: [(&str, u64, u64); 15] = [
    ("<script>alert(1)</script>", 30, 30),
    ("alloc", 150, 150),
    ("app", 0, 1000),
    ("café & \"x\"", 40, 40),
    ("ksys_read", 100, 100),
    ("layout", 0, 200),
    ("lex", 200, 200),
    ("load", 0, 400),
    ("main", 0, 1000),
    ("measure", 150, 150),
    ("paint", 300, 300),
    ("parse", 0, 300),
    ("read", 0, 100),
    (r"red\x1b[31m", 30, 30),
    ("render", 0, 600),
];

/// Creates a scratch directory with [`STACKS`] as `in.folded`, using a literal ESC character.
pub fn scratch() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("in.folded", STACKS.replace(r"\x1b", "\x1b"));
    scratch
}

pub fn with_app() -> Scratch {
    let scratch = Scratch::new();
    scratch.shell(r#"cc -O1 -g -fno-omit-frame-pointer -o app "$SOURCES/three_to_one.c""#);
    scratch
}

/// Parses JSON rows into (function, self, total), given the keys of the two numbers.
pub fn parse_costs(rows: &serde_json::Value, keys: [&str; 2]) -> Vec<(String, u64, u64)> {
    let parse = |row: &serde_json::Value| {
        let [self_weight, total] = keys.map(|key| row[key].as_u64().unwrap());
        (row["name"].as_str().unwrap().into(), self_weight, total)
    };
    rows.as_array().unwrap().iter().map(parse).collect()
}

pub fn assert_costs(mut costs: Vec<(String, u64, u64)>) {
    costs.sort();
    assert_eq!(
        costs,
        COSTS.map(|(name, self_weight, total)| (name.to_string(), self_weight, total))
    );
}
