//! Tests Python's frames where that needs a whole machine.

use crate::support::python::{IN_READV, SPIN, with_shapes};
use crate::support::recording::Running;
use crate::support::sync::{FAULTS, SyncedApp};
use crate::support::{BINARY, Scratch};

#[test]
fn waits_and_disk_reads_have_python_frames() {
    let scratch = Scratch::new();
    let script = "import os, time\n\
                  def load(): open('disk/file', 'rb').read()\n\
                  def nap(): time.sleep(0.1)\n\
                  os.write(0, b'.'); os.read(0, 1); nap(); load()";
    scratch.write("reader.py", script);
    let shell = "mkfs.ext2 -qF /dev/vda 64M && mkdir disk && mount /dev/vda disk && \
                 head -c 1M /dev/zero >disk/file && umount disk && mount /dev/vda disk && \
                 exec \"$0\" record -qb module -e disk,off-cpu -o capture -- /usr/bin/python3 -S reader.py";
    let arguments = ["--mount", "sh", "-c", shell, BINARY];
    scratch.run_synced(scratch.command("unshare").args(arguments));
    let waits = scratch.stacks(&["-e", "off-cpu"]);
    let napping = r"nap \(reader\.py\)_\[p\];.*\[sleeping\]";
    assert!(waits.count(napping) > 0, "{waits}");
    let stacks = scratch.stacks(&["-e", "disk"]);
    let file_reads = stacks.count("/file;$");
    assert!(file_reads > 0, "{stacks}");
    assert_eq!(
        stacks.count(r"load \(reader\.py\)_\[p\];.*/file;$"),
        file_reads,
        "{stacks}"
    );
}

#[test]
fn a_renamed_interpreter_in_a_container_has_python_frames() {
    let scratch = with_shapes();
    let shell = "mkdir -p own && mount -t tmpfs none own && cp /usr/bin/python3 own/app && \
                 PYTHONHOME=/usr exec own/app -S shapes.py";
    let mut command = scratch.command("unshare");
    command.args([
        "--mount",
        "--pid",
        "--kill-child",
        "taskset",
        "1",
        "sh",
        "-c",
        shell,
    ]);
    let mut script = SyncedApp::start_blocked(command.env("FAULTS", "100"));
    script.resume(3);
    let mut record = |arguments: &[&str], faults| {
        let mut recorder = scratch.start_recording(arguments);
        script.resume_when_idle(faults, &recorder);
        recorder.terminate();
        scratch.stacks(&[])
    };
    let in_spin = format!("^app;.*{SPIN};.*{IN_READV}");
    for target in [&["-p", "app"][..], &["-a"]] {
        record(target, FAULTS).assert_fault_samples(&in_spin);
    }
    // With perf, the first samples start the holder and page in its code.
    let stacks = record(&["-b", "perf", "-p", "app"], 2 * FAULTS);
    let read = stacks.count(&in_spin);
    assert!(read >= FAULTS, "{stacks}");
    let unknown = format!("^app;.*unknown Python frames.*{IN_READV}");
    stacks.assert_count(&unknown, 2 * FAULTS - read);
    let stacks = record(&["--runtimes", "off", "-p", "app"], FAULTS);
    stacks.assert_fault_samples(&format!(";_PyEval_.*{IN_READV}"));
    stacks.assert_never(r"_\[p\]");
    assert!(scratch.notes().contains("--runtimes off"));
}

/// Here a holder is sampled itself, at each of its context switches and at many timer ticks.
#[test]
fn a_system_wide_perf_recording_of_waits_does_not_feed_on_itself() {
    let scratch = Scratch::new();
    let script =
        "import time\ndef nap(): time.sleep(0.5)\nprint('ready', flush=True)\nwhile True: nap()";
    let _app = Running::ready(scratch.command("/usr/bin/python3").args(["-Sc", script]));
    let arguments = [
        "-q",
        "-b",
        "perf",
        "-a",
        "-e",
        "wall",
        "-F100",
        "--stack-size",
        "8k",
    ];
    let mut recorder = Running::start(&mut scratch.recorder(&arguments));
    scratch.wait_for_sample(r"^sysprof-rs;.*holder.*\[sleeping\]");
    scratch.wait_for_sample(r"nap \(<string>\)_\[p\];.*\[sleeping\]");
    recorder.terminate();
}
