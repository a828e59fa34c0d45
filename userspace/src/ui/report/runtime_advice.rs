//! The flags with which a runtime names the code that it generates. We never add them: they crash
//! some programs that run well without.

use super::numbers::percent;
use crate::analysis::{GeneratedCode, Quality, Runtime};
use crate::profile::Profile;

/// Without it HotSpot frees compiled methods, and gives their addresses to others.
const KEEP_METHODS: &str = "-XX:-MethodFlushing";

/// A line for each runtime whose code lacks names in at least `least` samples.
pub fn missing_names(quality: &Quality, least: f64) -> Vec<String> {
    let lacking = quality
        .generated
        .iter()
        .filter(|(_, code)| code.unnamed as f64 >= least);
    let line = |(runtime, code): (&Runtime, &GeneratedCode)| {
        let (what, remedy) = match runtime {
            Runtime::Jvm => (
                "Java code",
                format!(
                    "run `java -XX:+PreserveFramePointer -XX:+UnlockDiagnosticVMOptions \
                     -XX:+DumpPerfMapAtExit {KEEP_METHODS}` (JDK 16 or later); if it outlives the \
                     recording, also `jcmd PID Compiler.perfmap` just before that ends"
                ),
            ),
            Runtime::Node => (
                "JavaScript",
                "run `node --perf-basic-prof --interpreted-frames-native-stack`; behind npm, put \
                 those flags in NODE_OPTIONS"
                    .into(),
            ),
            Runtime::DotNet => (".NET code", "set DOTNET_PerfMapEnabled=1".into()),
            Runtime::Unknown => (
                "generated code",
                "have its runtime write a perf map or a jitdump".into(),
            ),
        };
        let share = percent(code.unnamed, quality.samples);
        format!("{share} of samples are in or under {what} with no name: {remedy}.")
    };
    lacking.map(line).collect()
}

/// A JVM's map has no history, so nothing in it shows that an address was reused.
pub fn stale_names(profile: &Profile, quality: &Quality, least: f64) -> Option<String> {
    let is_named = quality.generated.get(&Runtime::Jvm)?.named as f64 >= least;
    let has_flag = (profile.processes.iter()).any(|it| it.command_line.contains(KEEP_METHODS));
    // Names that were imported may have come by any means.
    let is_ours = !profile.info.unwind.is_empty();
    (is_named && is_ours && !has_flag).then(|| {
        format!(
            "A JVM's perf map has the methods of the moment at which it was written. Unless the JVM \
             ran with {KEEP_METHODS}, a method that was freed by then shows under another's name."
        )
    })
}
