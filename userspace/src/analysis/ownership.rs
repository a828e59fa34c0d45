//! Decides which functions are the user's *own*, as opposed to those of standard libraries,
//! dependencies, system libraries and the kernel.
//!
//! The evidence is, in this order: the binary's path, the function's source path, and its name.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::profile::name::CANDIDATE_SEPARATOR;
use crate::profile::{File, FileId, FileKind, Function, Name, Profile};
use crate::runtimes::python::is_library;

/// Name prefixes of C libraries and language runtimes, wherever they are installed.
#[rustfmt::skip]
const RUNTIME_LIBS: &[&str] = &[
    "libc.", "libc-", "libm.", "libpthread", "ld-", "libstdc++", "libc++", "libgcc_s", "libgomp",
    "libstd-", "libpython", "libjvm.", "libnode.", "[vdso]",
];
/// Programs that only run the user's code. A version may follow the name.
const INTERPRETERS: &[&str] = &["python", "node", "java"];
/// Path prefixes of system libraries.
const SYSTEM_DIRS: &[&str] = &["/lib/", "/lib32/", "/lib64/", "/usr/", "/nix/store/"];
/// Parts of the paths of dependencies, both sources and shared libraries.
#[rustfmt::skip]
const DEPENDENCY_DIRS: &[&str] = &[
    // Rust
    "/rustc/", "/rust/deps/", "/toolchains/", "/rustlib/", "/registry/src/", "/git/checkouts/",
    // C and C++
    "/usr/include/", "/usr/local/include/", "/include/c++/", "/lib/gcc/", "/lib/clang/",
    "/sysroot/", "/sysdeps/", "/libstdc++-v3/", "/libgcc/", "/_deps/", "/subprojects/", "/.conan",
    "/vcpkg", "/nix/store/",
    // Python and conda
    "/lib/python3", "/lib64/python3", "/site-packages/", "/envs/", "/conda/", "conda3/", "forge3/",
    // Go, and any language
    "/pkg/mod/", "/vendor/", "/third_party/", "/third-party/", "/3rdparty/",
];
/// Name prefixes of the runtime functions that are linked into a program.
#[rustfmt::skip]
const RUNTIME_PREFIXES: &[&str] = &[
    "_", "std::", "core::", "alloc::", "runtime.", "pthread_", "operator new", "operator delete",
];
/// The hottest functions of a static libc that have no such prefix.
#[rustfmt::skip]
const LIBC_FUNCTIONS: &[&str] = &[
    "start_thread", "clone", "clone3", "malloc", "calloc", "realloc", "free", "cfree", "sysmalloc",
    "malloc_consolidate", "unlink_chunk", "memcpy", "memmove", "memset", "memcmp", "strlen",
    "strcmp", "qsort", "qsort_r", "msort_with_tmp", "read", "write", "syscall",
];

#[derive(Clone, Debug, Default)]
pub struct Ownership {
    /// Indexed by `FunctionId`.
    pub is_own: Vec<bool>,
    /// The binaries whose own functions have no source lines, and so no inlined functions either.
    pub without_debug_info: FxHashMap<FileId, Toolchain>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Toolchain {
    Rust,
    Other,
}

/// What a binary's functions reveal about how it was built.
#[derive(Default)]
struct Build<'a> {
    is_dependency: bool,
    is_rust: bool,
    /// The first words of the Rust program's crate name, which a workspace's crates tend to share.
    crate_prefixes: FxHashSet<&'a str>,
    /// `GOROOT/src/`. It is empty with `-trimpath`.
    go_root: Option<&'a str>,
    /// The first component of the source paths of Go's package `main`.
    go_module: Option<&'a str>,
    has_own_source: bool,
}

impl Ownership {
    pub fn of(profile: &Profile) -> Self {
        let sources = source_paths(profile);
        let functions = || profile.functions.iter().zip(sources.iter().copied());
        let mut builds: Vec<Build> = profile.files.iter().map(Build::new).collect();
        for (function, source) in functions() {
            builds[function.file.index()].observe(&function.name, source);
        }
        let mut by_path = FxHashMap::default();
        let mut judge_by_source = |(function, source): (&Function, Option<_>)| {
            let (build, path) = (&mut builds[function.file.index()], source?);
            let is_own = by_path.entry((function.file, path));
            let is_own = *is_own.or_insert_with(|| build.is_own_source(path));
            build.has_own_source |= is_own;
            Some(is_own)
        };
        let by_source: Vec<Option<bool>> = functions().map(&mut judge_by_source).collect();
        let mut ownership = Self::default();
        for (function, by_source) in profile.functions.iter().zip(by_source) {
            let build = &builds[function.file.index()];
            // If the program has debug info, a function without any is from a static library,
            // unless ICF merged it with others.
            let by_name = || {
                (!build.has_own_source || function.name.contains(CANDIDATE_SEPARATOR))
                    && (function.name.split(CANDIDATE_SEPARATOR)).any(|it| build.is_own_name(it))
            };
            let is_own = !build.is_dependency && by_source.unwrap_or_else(by_name);
            ownership.is_own.push(is_own);
            let is_elf = profile.files[function.file].kind.is_elf();
            if is_elf && !build.is_dependency && !build.has_own_source && by_source.is_none() {
                let toolchain = match build.is_rust {
                    true => Toolchain::Rust,
                    false => Toolchain::Other,
                };
                (ownership.without_debug_info).insert(function.file, toolchain);
            }
        }
        ownership
    }
}

/// Returns each function's source path. A macro or an `#include` can put some of its lines in
/// another file, so this takes the majority, by Boyer and Moore's vote.
pub fn source_paths(profile: &Profile) -> Vec<Option<&str>> {
    let mut votes: Vec<Option<(&Name, usize)>> = vec![None; profile.functions.len()];
    for frame in profile.locations.iter().flat_map(|it| &it.frames) {
        let Some((path, _)) = &frame.source else {
            continue;
        };
        match &mut votes[frame.function.index()] {
            Some((leader, lead)) if *leader == path => *lead += 1,
            Some((_, lead @ 1..)) => *lead -= 1,
            vote => *vote = Some((path, 1)),
        }
    }
    votes.into_iter().map(|it| Some(&**it?.0)).collect()
}

fn is_in_dependency_dir(path: &str) -> bool {
    // A relative path may begin with such a directory.
    let path = format!("/{path}");
    DEPENDENCY_DIRS.iter().any(|dir| path.contains(dir))
}

/// Returns whether a file holds none of the user's functions, whatever their source paths.
fn is_dependency(file: &File) -> bool {
    let (path, name) = (file.name(), file.short_name());
    let unversioned = name.split(|c: char| c.is_ascii_digit()).next();
    match file.kind {
        FileKind::Elf { .. } => {
            let is_installed = || {
                // Container images commonly keep the application in `/usr/src`.
                SYSTEM_DIRS.iter().any(|dir| path.starts_with(dir))
                    && !path.starts_with("/usr/src/")
                    || is_in_dependency_dir(&path)
            };
            RUNTIME_LIBS.iter().any(|it| name.starts_with(it))
                || unversioned.is_some_and(|it| INTERPRETERS.contains(&it))
                || name.contains(".so") && is_installed()
        }
        FileKind::Runtime { .. } => is_library(file),
        FileKind::Jit { .. } => false,
        FileKind::Kernel { .. } | FileKind::Pseudo | FileKind::Data => true,
    }
}

/// Returns `my` for `my_app::main` and for `<&my_app::Parser as Iterator>::next`.
fn first_word(name: &str) -> &str {
    let name = name.trim_start_matches(['<', '&']);
    let name = name.strip_prefix("mut ").unwrap_or(name);
    name.split([':', '_', '-', '.']).next().unwrap_or(name)
}

impl<'a> Build<'a> {
    fn new(file: &'a File) -> Self {
        let name = file.path.file_name().and_then(|name| name.to_str());
        let name = name.map(|it| it.strip_prefix("lib").unwrap_or(it));
        Self {
            is_dependency: is_dependency(file),
            crate_prefixes: name.map(first_word).into_iter().collect(),
            ..Self::default()
        }
    }

    fn observe(&mut self, name: &'a str, source: Option<&'a str>) {
        if self.is_dependency {
            return;
        }
        // Every Rust thread starts in one of these.
        let unqualified = name.trim_start_matches('<');
        self.is_rust |= ["std::rt::", "std::sys::", "std::sys_common::"]
            .iter()
            .any(|it| unqualified.starts_with(it));
        let path = name.split_once("::").map(|(_, path)| path);
        if path.is_some_and(|it| it == "main" || it.starts_with("main::")) {
            self.crate_prefixes.insert(first_word(name));
        }
        let Some(source) = source.filter(|it| it.ends_with(".go") || it.ends_with(".s")) else {
            return;
        };
        if name.starts_with("runtime.") {
            let dir = source.rsplit_once('/').map(|(dir, _)| dir);
            let root = dir.and_then(|it| it.strip_suffix("runtime"));
            self.go_root = self.go_root.or(root);
        } else if name.starts_with("main.") {
            self.go_module = source.split('/').next();
        }
    }

    fn is_own_source(&self, path: &str) -> bool {
        let is_go_library = match self.go_root {
            None => false,
            // The Go compiler's wrappers and the like.
            Some(_) if path.starts_with('<') => true,
            // Only a dependency's path has a version, and only a module's a host name.
            Some("") => {
                let first = path.split('/').next();
                path.contains('@')
                    || first != self.go_module && first.is_none_or(|it| !it.contains('.'))
            }
            Some(root) => path.starts_with(root),
        };
        !is_go_library && !is_in_dependency_dir(path)
    }

    fn is_own_name(&self, name: &str) -> bool {
        if self.is_rust {
            return name.contains("::") && self.crate_prefixes.contains(first_word(name));
        }
        let name = name.trim_start_matches('<');
        !RUNTIME_PREFIXES.iter().any(|it| name.starts_with(it))
            && !LIBC_FUNCTIONS.contains(&name)
            && !name.ends_with("@plt")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::Builder;

    /// Takes lines of `BINARY|FUNCTION|SOURCE`. Checks that those that start with `+` are own.
    #[track_caller]
    fn check(lines: &str) -> Vec<Toolchain> {
        let mut builder = Builder::default();
        for line in lines.lines() {
            let fields: Vec<&str> = line.trim_start()[1..].split('|').collect();
            let function = Function {
                file: builder.file(File::new(FileKind::ELF, fields[0])),
                name: Name::new(fields[1]),
                has_symbol: true,
            };
            let location = builder.symbolic_location(function, false);
            builder.profile.locations[location.index()].frames[0].source =
                fields.get(2).map(|path| (Name::new(path), 1));
        }
        let ownership = Ownership::of(&builder.profile);
        for (line, &is_own) in lines.lines().zip(&ownership.is_own) {
            assert_eq!(is_own, line.trim_start().starts_with('+'), "{line}");
        }
        ownership.without_debug_info.into_values().collect()
    }

    #[test]
    fn rust_is_judged_by_source_path() {
        let lines = "+/w/app|app::main|/w/src/main.rs
            +/w/app|geometry::area|/w/crates/geometry/src/lib.rs
            +/w/app|<alloc::vec::Vec<T> as app::Ext>::sum|/w/src/ext.rs
            -/w/app|rayon::join|/home/me/.cargo/registry/src/index-1/rayon-1.10.0/src/lib.rs
            -/w/app|tokio::spawn|/opt/cargo/git/checkouts/tokio-1/2/src/lib.rs
            -/w/app|std::rt::lang_start|/rustc/0123/library/std/src/rt.rs
            -/w/app|hashbrown::find|/rust/deps/hashbrown-0.15.2/src/raw/mod.rs
            -/w/app|ZSTD_compress
            +/w/app|alloc::vec::Vec::len or app::Stack::depth
            -/w/app|core::fmt::u64 or core::fmt::usize
            -/lib/libc.so.6|malloc|./malloc/malloc.c";
        assert_eq!(check(lines), []);
    }

    #[test]
    fn rust_without_debug_info_is_judged_by_crate() {
        let lines = "+/w/my-app|my_app::run
            +/w/my-app|<&mut my_core::Parser as core::iter::Iterator>::next
            +/w/my-app|server::main
            -/w/my-app|rayon::iter::plumbing::bridge_producer_consumer::helper
            -/w/my-app|<alloc::vec::Vec<my_app::Row> as core::ops::Drop>::drop
            -/w/my-app|main
            -/w/my-app|std::rt::lang_start_internal|/rustc/0123/library/std/src/rt.rs";
        assert_eq!(check(lines), [Toolchain::Rust]);
    }

    #[test]
    fn c_and_cpp_are_judged_by_binary_and_source_path() {
        let lines = "+/usr/bin/app|_parse|/usr/src/app/parse.c
            +/usr/src/app/libmine.so|helper|helper.c
            -/usr/bin/app|std::sort|/usr/include/c++/12/bits/stl_algo.h
            -/usr/bin/app|fmt::format|/usr/src/app/build/_deps/fmt-src/format.h
            -/usr/bin/app|inflate|third_party/zlib/inflate.c
            -/usr/lib/libz.so.1|deflate|./deflate.c
            -/opt/py/bin/python3.12|list_sort|/tmp/build/Objects/listobject.c
            -/w/.venv/lib/python3.12/site-packages/numpy/umath.so|add";
        assert_eq!(check(lines), []);
        let lines = "+/w/static|parse
            -/w/static|__memmove_avx_unaligned
            -/w/static|std::vector<int>::push_back(int)
            -/w/static|strlen@plt
            -/w/static|malloc";
        assert_eq!(check(lines), [Toolchain::Other]);
    }

    #[test]
    fn go_is_judged_by_its_root_with_and_without_trimpath() {
        let lines = "+/w/app|main.main|/w/src/net/main.go
            -/w/app|sort.Sort|/opt/go1.22/src/sort/sort.go
            -/w/app|runtime.goexit|/opt/go1.22/src/runtime/asm_amd64.s
            -/w/app|main.(*T).Len|<autogenerated>
            -/w/app|example.com/y.F|/home/me/go/pkg/mod/example.com/y@v1.0.0/y.go
            +/w/trimmed|main.main|app/cmd/main.go
            +/w/trimmed|app/store.Get|app/store/get.go
            +/w/trimmed|example.com/mine.Get|example.com/mine/get.go
            -/w/trimmed|net/http.Serve|net/http/server.go
            -/w/trimmed|runtime.main|runtime/proc.go
            -/w/trimmed|example.com/y.F|example.com/y@v1.0.0/y.go";
        assert_eq!(check(lines), []);
    }
}
