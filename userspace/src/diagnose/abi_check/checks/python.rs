//! ABI checks of the kernel module's Python stack walker, using a fake interpreter. The walker adds
//! Python frames to a trace (raw sample).

use std::fs::File;
use std::os::unix::fs::FileExt;

use sysprof_abi::python::*;

use super::prelude::*;

pub const CHECKS: &[Check] = &[
    check!(
        needs_flag,
        "SET_PYTHON is EINVAL on a classic (1.x) session, and EOPNOTSUPP without PYTHON"
    ),
    check!(
        arguments,
        "an unknown style or flag, and an offset that is too large or misaligned, are EINVAL"
    ),
    check!(
        payload_ring,
        "with PYTHON a payload ring has at least 256 kB"
    ),
    check!(
        frames,
        "a trace has its thread's frames, and the first trace also describes their code objects"
    ),
    check!(
        private,
        "no other session, and none after PYTHON_NONE, gets a process's frames"
    ),
];

const CODE_TYPE: u64 = 0x7777;
const NAME: u64 = u64::from_le_bytes(*b"made_up\0");

fn layout(pid: i32, runtime: u64) -> SysprofPython {
    let mut layout = SysprofPython {
        pid: pid as u32,
        style: PYTHON_FRAME_OBJECTS,
        runtime,
        code_type: CODE_TYPE,
        ..SysprofPython::default()
    };
    for (field, offset) in [
        (Field::FirstThread, 8),
        (Field::ThreadId, 8),
        (Field::ThreadFrame, 16),
        (Field::FrameCode, 8),
        (Field::FrameInstruction, 16),
        (Field::CodeName, 24),
        (Field::CodeFile, 24),
        (Field::CodeLines, 32),
        (Field::CodeFirstLine, 40),
        (Field::AsciiText, 40),
    ] {
        layout.offsets[field as usize] = offset;
    }
    layout
}

fn with_python() -> Setup {
    timer().flags(abi::CONFIG_PYTHON)
}

/// Starts a workload with two Python frames of one fake function. Also returns its struct layout.
fn interpreter() -> Result<(Workload, SysprofPython)> {
    let thread_offset = 2 * page_size();
    let heap = Memory::low(page_size())?;
    let at = |object: u64| heap.address() + 64 * object;
    let workload = Workload::new(BUSY_LOOP.thread_pointer(thread_offset))?;
    // A runtime, an interpreter, a thread state, two frames, a code object and its name.
    let objects: [&[u64]; 7] = [
        &[at(1)],
        &[0, at(2)],
        &[0, workload.registers.thread_pointer, at(3)],
        &[at(4), at(5), 1],
        &[0, at(5), 2],
        &[1, CODE_TYPE, 0, at(6), 0, 7],
        &[1, 0, 7, 0, 0x64, NAME],
    ];
    // Write through `/proc`: the thread pointer is known only after the child has been forked.
    let memory = File::options()
        .write(true)
        .open(format!("/proc/{}/mem", workload.pid()));
    let memory = memory.map_err(|_| skip("cannot write to a child's memory"))?;
    for (object, words) in (0..).zip(objects) {
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        memory.write_all_at(&bytes, at(object))?;
    }
    let layout = layout(workload.pid(), at(0));
    Ok((workload, layout))
}

/// Returns the header and words of the Python stack ("part") in the workload's next trace, if any.
fn next_part(
    cx: &Context,
    session: &mut RingReader,
    workload: &Workload,
) -> Result<Option<(SysprofPythonPart, Vec<u64>)>> {
    session.drain()?;
    session.start()?;
    // Take the first trace, even if taken in the kernel: only it describes the code object.
    let record = cx.wait_for("a trace of a busy process", || {
        let mut records = session.drain()?.into_iter();
        Ok(records.find(|it| it.trace.addresses.contains(&workload.addresses[0])))
    })?;
    session.stop()?;
    let ring = session.rings.iter().find(|ring| ring.cpu == record.cpu);
    let ring = ring.context("a record's CPU has no ring")?.view();
    let part = ring.python(record.number);
    let words = ring
        .payload(part.payload, part.bytes())
        .iter()
        .map(Word::get);
    Ok((record.sample.flags & abi::SAMPLE_PYTHON != 0).then(|| (part, words.collect())))
}

fn needs_flag(cx: &Context) -> Result<()> {
    let configured = cx.configured(&timer())?.device;
    for (device, errno) in [(cx.open()?, Errno::EINVAL), (configured, Errno::EOPNOTSUPP)] {
        fails_with("SET_PYTHON", device.set_python(layout(1, 0)), errno)?;
    }
    Ok(())
}

fn arguments(cx: &Context) -> Result<()> {
    type Change = fn(&mut SysprofPython);
    let device = cx.configured(&with_python())?.device;
    let invalid: [(&str, Change); 7] = [
        ("pid 0", |it| it.pid = 0),
        ("an unknown style", |it| it.style = 4),
        ("an unknown flag", |it| it.flags = 2),
        ("padding", |it| it.padding = 1),
        ("a far field", |it| {
            it.offsets[Field::CodeName as usize] = 256
        }),
        ("a misaligned field", |it| {
            it.offsets[Field::FrameCode as usize] = 4
        }),
        ("an unknown field", |it| {
            it.offsets[N_PYTHON_OFFSETS - 1] = 8
        }),
    ];
    for (what, change) in invalid {
        let mut changed = layout(1, 0);
        change(&mut changed);
        fails_with(what, device.set_python(changed), Errno::EINVAL)?;
    }
    Ok(device.set_python(layout(1, 0))?)
}

fn payload_ring(cx: &Context) -> Result<()> {
    let ring_bytes = cx.configured(&with_python())?.config.ring_bytes;
    let payload_bytes = ring_bytes - abi::PAYLOAD_OFFSET as u64;
    equal(
        "the default",
        payload_bytes,
        MIN_PYTHON_PAYLOAD_BYTES.into(),
    )?;
    let mut setup = with_python();
    setup.payload_bytes = MIN_PYTHON_PAYLOAD_BYTES / 2;
    fails_with("half of it", setup.apply(&cx.open()?), Errno::EINVAL)
}

fn frames(cx: &Context) -> Result<()> {
    let (workload, layout) = interpreter()?;
    let mut session = cx.configured(&with_python())?;
    // Discard one trace, so that the next sample is certain to be in the loop.
    next_part(cx, &mut session, &workload)?;
    session.device.set_python(layout)?;
    let (part, words) = next_part(cx, &mut session, &workload)?.context("no Python part")?;
    equal("`end`", part.end, PYTHON_END_WHOLE)?;
    equal("`n_frames`", part.n_frames, 2)?;
    let key = words[0];
    let code = SysprofPythonCode {
        key,
        first_line: 7,
        style: PYTHON_FRAME_OBJECTS as u16,
        name_width: 1,
        file_width: 1,
        name_bytes: 7,
        file_bytes: 7,
        line_bytes: 0,
    };
    let frames = [key, 2 | PYTHON_IS_ENTRY, key, 4 | PYTHON_IS_ENTRY];
    let expected = [&frames[..], &code.to_words(), &[NAME, NAME]].concat();
    same_words("the Python part", &words, &expected)
}

fn private(cx: &Context) -> Result<()> {
    let (workload, mut layout) = interpreter()?;
    let mut enabled = cx.configured(&with_python())?;
    let mut other = cx.configured(&with_python())?;
    enabled.device.set_python(layout)?;
    let has_part = |session: &mut _| anyhow::Ok(next_part(cx, session, &workload)?.is_some());
    ensure!(
        has_part(&mut enabled)?,
        "the session with SET_PYTHON has no frames"
    );
    ensure!(!has_part(&mut other)?, "another session has frames");
    layout.style = PYTHON_NONE;
    enabled.device.set_python(layout)?;
    ensure!(
        !has_part(&mut enabled)?,
        "there are frames after PYTHON_NONE"
    );
    Ok(())
}
