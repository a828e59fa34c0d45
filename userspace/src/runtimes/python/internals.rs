//! Identifies CPython's runtime-internal frames, so that reports can hide them.
//!
//! Internal frames execute bytecode: the eval loop, calls, operators, attribute access and
//! allocation. Their time becomes the Python function's self time. Built-in functions and methods,
//! the garbage collector, the compiler and all code outside the interpreter's binary stay visible.

use super::interpreter::EVAL_LOOP;
use crate::profile::{File, FileId, Function, LocationId, Profile};

/// Name prefixes of internal functions. This lists what to hide, not what to keep, because a
/// program that embeds Python has its own functions in the same binary.
#[rustfmt::skip]
const INTERNAL: &[&str] = &[
    // The C API, which the eval loop also uses.
    "Py", "_Py", "_TAIL_CALL_", "py_trampoline_", "__tls_get_addr",
    // From `main` to the first Python frame, and from an `import` to the module's frame.
    "pymain_", "pyrun_", "run_mod", "run_eval_code_obj", "builtin_exec", "builtin_eval",
    "builtin___import__", "builtin___build_class__", "import_find_and_load", "thread_run",
    "pythread_wrapper",
    // Calls.
    "cfunction_", "method_", "vectorcall_", "call_function", "call_method", "call_unbound",
    "do_call_core", "object_vacall", "trace_call_function", "initialize_locals", "slot_", "wrap_",
    "wrapper", "type_call", "partial_", "property_descr_", "func_", "context_run", "frame_",
    "clear_thread_frame", "clear_gen_frame", "pop_frame", "push_chunk", "take_ownership",
    // Generators and coroutines.
    "gen_", "coro_", "async_gen_", "make_gen", "builtin_next", "task_step", "task_wakeup",
    "TaskStepMethWrapper_",
    // Operators on numbers and containers.
    "binary_op", "binary_iop", "ternary_op", "do_richcompare", "long_add", "long_sub", "long_mul",
    "long_mod", "long_div", "long_true_divide", "long_and", "long_or", "long_xor", "long_bitwise",
    "long_lshift", "long_rshift", "long_richcompare", "long_compare", "long_normalize",
    "long_dealloc", "long_alloc", "long_hash", "l_mod", "l_divmod", "fast_mod", "fast_floor_div",
    "x_add", "x_sub", "x_mul", "k_mul", "x_divrem", "inplace_divrem1", "inplace_rem1",
    "maybe_small_long", "get_small_int", "medium_value", "float_add", "float_sub", "float_mul",
    "float_div", "float_pow", "float_richcompare", "float_dealloc", "range_", "rangeiter_",
    "make_range_object", "compute_range_length", "fast_range_iter", "get_len_of_range",
    "listiter_", "tupleiter_", "dictiter_", "list_subscript", "list_ass_", "list_item",
    "list_resize", "list_dealloc", "tuple_alloc", "tupledealloc", "tuple_dealloc",
    "tuplesubscript", "dict_subscript", "dict_ass_sub", "dict_dealloc", "lookdict",
    "unicodekeys_", "dictkeys_", "do_lookup", "compare_unicode_", "insertdict", "insert_to_",
    "find_empty_slot", "unicode_dealloc", "unicode_hash", "unicode_eq",
    // Objects and their memory.
    "object_", "subtype_", "type_getattro", "find_name_in_mro", "module_getattro", "super_",
    "pymalloc_", "address_in_range", "arena_map_", "allocate_from_new_pool", "new_reference",
    "gc_alloc", "get_state", "has_own_state", "_get_running_loop",
];

/// Exceptions to [`INTERNAL`]: C API functions that do substantial work themselves.
const NOT_INTERNAL: &[&str] = &[
    "Py_Initialize",
    "Py_Finalize",
    "PyGC_",
    "_PyGC_Collect",
    "PyList_Sort",
    "PyMarshal_",
    "PyThread_acquire_lock",
    "PyUnicode_Join",
    "_PyUnicode_JoinArray",
    "_PyAST_Compile",
    "_PyPegen_run_parser",
];

fn is_internal(name: &str) -> bool {
    let has_prefix = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
    has_prefix(INTERNAL) && !has_prefix(NOT_INTERNAL)
}

/// Returns whether a source file belongs to the standard library or to an installed package.
pub fn is_library(file: &File) -> bool {
    const PARTS: [&str; 4] = [
        "/lib/python3",
        "/lib64/python3",
        "/site-packages/",
        "<frozen ",
    ];
    file.kind.is_runtime()
        && PARTS
            .iter()
            .any(|part| file.path.to_string_lossy().contains(part))
}

/// A binary whose eval loop appears in sampled stacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SeenInterpreter {
    pub file: FileId,
    /// Approximate number of stacks that include the eval loop.
    pub stacks: usize,
    pub has_python_frames: bool,
}

/// Finds the Python interpreters in a symbolized profile.
pub fn interpreters(profile: &Profile) -> Vec<SeenInterpreter> {
    let mut found: Vec<SeenInterpreter> = Vec::new();
    if !profile.functions.iter().any(|it| &*it.name == EVAL_LOOP) {
        return found;
    }
    let function_at = |id: LocationId| {
        let frame = profile.locations[id].frames.first()?;
        Some(&profile.functions[frame.function])
    };
    let eval_file = |id| Some(function_at(id).filter(|it| &*it.name == EVAL_LOOP)?.file);
    let is_python = |id| function_at(id).is_some_and(|it| profile.files[it.file].kind.is_runtime());
    for node in &profile.stacks {
        let Some(caller) = profile.stacks.get(node.parent.index()) else {
            continue;
        };
        // Check both directions: Python frames that were read from memory are callees of the eval loop,
        // whereas perf trampolines are its callers.
        for (one, other) in [
            (node.location, caller.location),
            (caller.location, node.location),
        ] {
            let Some(file) = eval_file(one) else {
                continue;
            };
            let index = found.iter().position(|it| it.file == file);
            let index = index.unwrap_or_else(|| {
                found.push(SeenInterpreter {
                    file,
                    stacks: 0,
                    has_python_frames: false,
                });
                found.len() - 1
            });
            found[index].stacks += 1;
            found[index].has_python_frames |= is_python(other);
        }
    }
    found
}

/// Returns, per function, whether it is internal to an interpreter for which Python frames were
/// recorded.
pub fn internal_functions(profile: &Profile) -> Vec<bool> {
    let mut interpreters = interpreters(profile);
    interpreters.retain(|interpreter| interpreter.has_python_frames);
    let is_hidden = |function: &Function| {
        if !interpreters.iter().any(|it| it.file == function.file) {
            // A shared libpython accesses its thread state through the dynamic linker's TLS lookup.
            return !interpreters.is_empty() && &*function.name == "__tls_get_addr";
        }
        if function.has_symbol {
            return is_internal(&function.name);
        }
        // Hide unsymbolized addresses too, since the calling Python function is more useful. Keep
        // them if the binary may be a program that embeds Python.
        let file = profile.files[function.file].short_name();
        file.starts_with("python") || file.starts_with("libpython")
    };
    profile.functions.iter().map(is_hidden).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::{Builder, EMPTY_STACK, FileKind, Language, Name};

    /// Returns the visible frames. A name with `+` is unsymbolized, and one with `(` is Python.
    fn shown(interpreter: &str, stack: &[&str]) -> Vec<String> {
        let mut builder = Builder::default();
        let mut parent = EMPTY_STACK;
        for &name in stack {
            let file = match name {
                _ if name.contains('(') => {
                    File::new(FileKind::runtime(Language::Python, ""), "a.py")
                }
                "PyArray_Dot" => File::new(FileKind::ELF, "numpy.so"),
                _ => File::new(FileKind::ELF, interpreter),
            };
            let function = Function {
                name: Name::new(name),
                file: builder.file(file),
                has_symbol: !name.contains('+'),
            };
            let location = builder.symbolic_location(function, false);
            parent = builder.stack(parent, location);
        }
        let functions = builder.profile.functions.iter();
        let kept = functions.zip(internal_functions(&builder.profile));
        kept.filter(|(_, is_internal)| !is_internal)
            .map(|(function, _)| function.name.to_string())
            .collect()
    }

    #[test]
    fn internal_frames_are_hidden_and_builtins_kept() {
        let stack = [
            "main",
            EVAL_LOOP,
            "f (a.py)",
            "cfunction_call",
            "builtin_sorted",
            "x+0x10",
            "PyArray_Dot",
            "PyObject_Malloc",
        ];
        let work = ["main", "f (a.py)", "builtin_sorted", "PyArray_Dot"];
        assert_eq!(shown("libpython3.12.so", &stack), work);
        assert!(shown("blender", &stack).contains(&"x+0x10".into()));
    }

    #[test]
    fn nothing_is_hidden_without_python_frames() {
        let stack = ["main", EVAL_LOOP, "x+0x10"];
        assert_eq!(shown("python3.9", &stack), stack);
    }
}
