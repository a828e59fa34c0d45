//! The reader's folders import only from those above them, and no modules import one another in a
//! circle.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use regex_lite::Regex;

const LAYERS: [&str; 13] = [
    "sys", "http", "arch", "profile", "code", "pipeline", "record", "analysis", "formats", "agent",
    "ui", "diagnose", "cli",
];

/// The source of a file, or of all in a folder, without tests and comments.
fn source(path: &Path) -> String {
    if path.is_dir() {
        let entries = path.read_dir().unwrap();
        return entries.map(|it| source(&it.unwrap().path())).collect();
    }
    let name = path.file_name().unwrap().to_str().unwrap();
    if !name.ends_with(".rs") || name.ends_with("tests.rs") || name == "testing.rs" {
        return String::new();
    }
    let text = fs::read_to_string(path).unwrap();
    let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let lines = code.lines().filter(|it| !it.trim_start().starts_with("//"));
    lines.flat_map(|line| [line, "\n"]).collect()
}

/// For each module in a folder, those beside it that it imports by the path `prefix`.
fn imports(folder: &Path, prefix: &str) -> BTreeMap<String, BTreeSet<String>> {
    let mut modules = BTreeMap::new();
    let import = Regex::new(&format!(r"\b{prefix}::(\w+)")).unwrap();
    for entry in folder.read_dir().unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap().to_string();
        let text = source(&path);
        let used = import.captures_iter(&text).map(|it| it[1].to_string());
        modules.insert(name.clone(), used.filter(|it| *it != name).collect());
    }
    modules
}

/// Takes away the modules that import none of the rest, until only circles are left.
fn in_circles(mut modules: BTreeMap<String, BTreeSet<String>>) -> Vec<String> {
    loop {
        let left: BTreeSet<String> = modules.keys().cloned().collect();
        modules.retain(|_, used| !used.is_disjoint(&left));
        if modules.len() == left.len() {
            return left.into_iter().collect();
        }
    }
}

#[test]
fn imports_point_up_the_list_of_layers() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let modules = imports(&source, "crate");
    assert!(modules["cli"].contains("record"));
    for (depth, layer) in LAYERS.iter().enumerate() {
        for used in &modules[*layer] {
            assert!(LAYERS[..depth].contains(&&**used), "{layer} imports {used}");
        }
    }
}

#[test]
fn the_parts_of_a_layer_and_of_the_module_import_no_circle() {
    let crate_folder = Path::new(env!("CARGO_MANIFEST_DIR"));
    for layer in ["code", "ui", "diagnose"] {
        let folder = crate_folder.join("src").join(layer);
        assert_eq!(
            in_circles(imports(&folder, &format!("crate::{layer}"))),
            [""; 0]
        );
    }
    let module = imports(&crate_folder.join("../kmod/src"), "crate");
    assert!(module["session"].contains("sys"));
    assert_eq!(in_circles(module), [""; 0]);
}
