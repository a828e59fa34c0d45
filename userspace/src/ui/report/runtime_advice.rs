//! Suggests the flags that make a JIT runtime emit symbols. sysprof-rs never adds them itself,
//! because they crash some programs that otherwise run correctly.

use super::numbers::percent;
use crate::analysis::{JitSamples, Quality, Runtime};
use crate::profile::Profile;

/// Without this flag, HotSpot frees compiled methods and reuses their addresses.
const KEEP_METHODS: &str = "-XX:-MethodFlushing";

/// Returns advice for each runtime that has at least `min_samples` unsymbolized samples.
pub fn missing_symbols(quality: &Quality, min_samples: f64) -> Vec<String> {
    let is_affected = |(_, code): &(_, &JitSamples)| code.unsymbolized as f64 >= min_samples;
    let line = |(runtime, code): (&Runtime, &JitSamples)| {
        let (what, remedy) = match runtime {
            Runtime::Jvm => (
                "Java code",
                format!(
                    "run `java -XX:+PreserveFramePointer -XX:+UnlockDiagnosticVMOptions \
                     -XX:+DumpPerfMapAtExit {KEEP_METHODS}` (JDK 16 or later); if it outlives the \
                     recording, also run `jcmd PID Compiler.perfmap` just before the recording ends"
                ),
            ),
            Runtime::Node => (
                "JavaScript",
                "run `node --perf-basic-prof --interpreted-frames-native-stack`; under npm, put \
                 those flags in NODE_OPTIONS"
                    .into(),
            ),
            Runtime::DotNet => (".NET code", "set DOTNET_PerfMapEnabled=1".into()),
            Runtime::Unknown => (
                "JIT code",
                "have its runtime write a perf map or a jitdump".into(),
            ),
        };
        let share = percent(code.unsymbolized, quality.samples);
        format!("{share} of samples are in or under {what} with no symbols: {remedy}.")
    };
    quality.jit.iter().filter(is_affected).map(line).collect()
}

/// Warns that a JVM's symbols may be stale: its perf map is a snapshot, which does not show that an
/// address once held another method.
pub fn stale_symbols(profile: &Profile, quality: &Quality, min_samples: f64) -> Option<String> {
    let is_symbolized = quality.jit.get(&Runtime::Jvm)?.symbolized as f64 >= min_samples;
    let has_flag = (profile.processes.iter()).any(|it| it.command_line.contains(KEEP_METHODS));
    // An imported profile's symbols may not have come from a perf map.
    let is_recorded = !profile.info.unwind.is_empty();
    (is_symbolized && is_recorded && !has_flag).then(|| {
        format!(
            "A JVM's perf map is a snapshot of its compiled methods. Unless the JVM ran with \
             {KEEP_METHODS}, a method that was freed earlier may be misattributed."
        )
    })
}
