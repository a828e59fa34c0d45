// SPDX-License-Identifier: GPL-2.0

//! Checks that the kernel module's imports are acyclic.

use std::fs;
use std::path::Path;

/// Each Rust module may import only earlier ones.
const ORDER: &str =
    "abi arch uretprobe sys fp_walk uncached readiness limits timer user_stack config unwind \
     python rings trace handler file_read per_cpu sampler classic proc_file session sysprof_main";

/// Returns the text of a file, or of all files in a directory.
fn source(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(entries) => entries
            .map(|entry| source(&entry.unwrap().path()))
            .collect(),
        Err(_) => fs::read_to_string(path).unwrap(),
    }
}

/// Returns the first segment of each `crate::` path, including paths in braces.
fn imports(source: &str) -> Vec<&str> {
    let first_name = |path: &'_ str| {
        path.find(|c: char| !c.is_alphanumeric() && c != '_')
            .unwrap_or(path.len())
    };
    let mut names = Vec::new();
    for rest in source.split("crate::").skip(1) {
        let paths = match rest.strip_prefix('{') {
            Some(list) => list.split('}').next().unwrap().split(", ").collect(),
            None => vec![rest],
        };
        names.extend(paths.into_iter().map(|path| &path[..first_name(path)]));
    }
    names
}

#[test]
fn modules_import_only_earlier_ones() {
    let rank = |name: &str| {
        let rank = ORDER.split_whitespace().position(|it| it == name);
        rank.unwrap_or_else(|| panic!("{name} is not in the order"))
    };
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("src")).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        for import in imports(&source(&path)) {
            assert!(rank(import) <= rank(name), "{name} imports {import}");
        }
    }
}
