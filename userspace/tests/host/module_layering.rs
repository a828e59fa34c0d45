//! Checks the imports of this crate and of the kernel module: each layer imports only
//! lower ones, and no sibling Rust modules import one another in a cycle.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use regex_lite::Regex;

/// Each top-level module may import only earlier ones.
const USERSPACE_LAYERS: &str = "sys http arch profile code runtimes pipeline record analysis formats agent ui diagnose cli lib";
const KMOD_LAYERS: &str = "abi arch uretprobe sys fp_walk uncached readiness limits timer user_stack \
    config unwind python rings trace handler file_read per_cpu sampler classic proc_file session sysprof_main";

type Module = Vec<String>;

/// Returns each pair of a module under `path` and a path that it imports, leaving out tests.
fn imports(path: &Path, module: Module) -> Vec<(Module, Module)> {
    if path.is_dir() {
        let of_entry = |entry: std::io::Result<fs::DirEntry>| {
            let path = entry.unwrap().path();
            let name = path.file_stem().unwrap().to_str().unwrap().to_string();
            let child = module
                .iter()
                .cloned()
                .chain(Some(name).filter(|it| it != "mod"));
            imports(&path, child.collect())
        };
        return path.read_dir().unwrap().flat_map(of_entry).collect();
    }
    let is_test = |name: &String| name.ends_with("tests") || name == "testing" || name == "fuzzing";
    if path.extension().is_none_or(|it| it != "rs") || module.iter().any(is_test) {
        return Vec::new();
    }
    let text = fs::read_to_string(path).unwrap();
    let comments_and_tests = Regex::new(r"//.*|\n#\[cfg\(test\)\]\n.*\{\n(?s:.*?)\n\}").unwrap();
    let code = comments_and_tests.replace_all(&text, "");
    let import = Regex::new(r"\b(crate|super)::((?:\w+::)*)(\w+|\{[^}]*)").unwrap();
    let mut pairs = Vec::new();
    for (_, [root, prefix, names]) in import.captures_iter(&code).map(|it| it.extract()) {
        let base = &module[..if root == "super" { module.len() - 1 } else { 0 }];
        for name in names
            .split(['{', ','])
            .map(str::trim)
            .filter(|it| !it.is_empty())
        {
            let rest = prefix.split_terminator("::").chain(name.split("::"));
            pairs.push((
                module.clone(),
                base.iter().cloned().chain(rest.map(String::from)).collect(),
            ));
        }
    }
    pairs
}

#[test]
fn imports_point_to_lower_layers_and_form_no_cycle() {
    for (dir, layers) in [("src", USERSPACE_LAYERS), ("../kmod/src", KMOD_LAYERS)] {
        let rank = |name: &str| layers.split(' ').position(|it| it == name).expect(name);
        let mut siblings: BTreeMap<Module, BTreeSet<Module>> = BTreeMap::new();
        for (from, to) in imports(&Path::new(env!("CARGO_MANIFEST_DIR")).join(dir), Vec::new()) {
            assert!(rank(&to[0]) <= rank(&from[0]), "{from:?} imports {to:?}");
            if let Some(depth) = from.iter().zip(&to).position(|(a, b)| a != b) {
                let imported = siblings.entry(from[..=depth].into()).or_default();
                imported.insert(to[..=depth].into());
            }
        }
        assert!(siblings.len() > 10);
        // Remove the modules that import none of the rest, until only cycles are left.
        loop {
            let left: BTreeSet<Module> = siblings.keys().cloned().collect();
            siblings.retain(|_, imported| !imported.is_disjoint(&left));
            if siblings.len() == left.len() {
                break;
            }
        }
        assert!(siblings.is_empty(), "{:?}", siblings.keys());
    }
}
