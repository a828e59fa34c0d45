//! ABI checks of arm64's link register (LR) unwind rules, which work on every architecture.

use sysprof_abi::table::Rule;

use super::prelude::*;
use super::unwind::{expect_rest, expect_whole, record};
use crate::diagnose::abi_check::scene::{Scene, function, new_file, page};

pub const CHECKS: &[Check] = &[
    check!(
        register,
        "a leaf's return address may be in the link register, and a caller's may not"
    ),
    check!(
        saved,
        "the return address and `bp` may be saved at either end of a frame of any size"
    ),
    check!(
        signal,
        "arm64's signal frame restores the interrupted code's link register"
    ),
    check!(
        goroutine,
        "a cgo call unwinds to its goroutine's stack, or stays on the current one"
    ),
    check!(signed, "a return address has its PAC signature stripped"),
];

fn link(words: u32, saved_words: u32) -> Rule {
    Rule::Link {
        is_from_bp: false,
        offset: 8 * words,
        saved_at: 8 * saved_words,
        saves_bp: saved_words != 0,
    }
}

/// A frame with its frame record at the top, whose CFA is based on the frame pointer.
const FRAMED: Rule = Rule::Link {
    is_from_bp: true,
    offset: 16,
    saved_at: 8,
    saves_bp: true,
};

fn register(cx: &Context) -> Result<()> {
    let run = |caller| {
        let mut scene = Scene::new()?;
        scene.registers.bx = scene.caller(0);
        let record = record(cx, &mut scene, &page(link(0, 0), &[caller]))?;
        anyhow::Ok((scene, record))
    };
    let (scene, record) = run(Rule::Outermost)?;
    expect_whole(&record, &scene.frames(1))?;
    drop(scene);
    let (scene, record) = run(link(2, 0))?;
    let summary = (record.unwind.end, record.unwind.n_unwound);
    equal(
        "(`unwind.end`, `n_unwound`)",
        summary,
        (abi::UNWIND_BROKEN, 1),
    )?;
    equal("the caller's `bx`", record.sample.bx, 0)?;
    equal("its `sp`", record.sample.sp, scene.word(0))
}

fn saved(cx: &Context) -> Result<()> {
    const LARGE: usize = 1 << 17;
    let mut scene = Scene::with(new_file()?, 8 * (2 * LARGE + 16))?;
    let large = LARGE as u32;
    let callers = [link(large, 1), FRAMED, Rule::Stop];
    scene.put(1, scene.caller(0));
    scene.put(2 * LARGE - 2, scene.word(2 * LARGE + 4));
    scene.put(2 * LARGE - 1, scene.caller(1));
    scene.put(2 * LARGE + 5, scene.caller(2));
    let record = record(cx, &mut scene, &page(link(large, large - 1), &callers))?;
    same_words("addresses", &record.trace.addresses, &scene.frames(3))?;
    expect_rest(&scene, &record, abi::UNWIND_NO_RULE, 3, 2 * LARGE + 6)
}

fn signal(cx: &Context) -> Result<()> {
    const TRAMPOLINE: usize = 100;
    // `x0` follows the `siginfo_t`, the start of the `ucontext_t` and `fault_address`.
    const X0: usize = TRAMPOLINE + 16 + 22 + 1;
    let mut scene = Scene::new()?;
    scene.registers.sp = scene.word(TRAMPOLINE);
    scene.registers.bx = scene.caller(0);
    let interrupted = scene.code(function(2));
    scene.put(X0 + 29, scene.word(4));
    scene.put(X0 + 30, scene.caller(3));
    scene.put(X0 + 31, scene.word(2));
    scene.put(X0 + 32, interrupted);
    scene.put(5, scene.caller(4));
    let callers = [
        Rule::LinkSignal,
        Rule::Stop,
        link(0, 0),
        FRAMED,
        Rule::Outermost,
    ];
    let mut frames = scene.frames(1);
    frames.extend([interrupted | 1 << 63, scene.caller(3), scene.caller(4)]);
    expect_whole(
        &record(cx, &mut scene, &page(link(0, 0), &callers))?,
        &frames,
    )
}

fn goroutine(cx: &Context) -> Result<()> {
    const ON_TOP: usize = 100;
    const GOROUTINE: usize = 60;
    const FRAME: usize = 20;
    let by_sp = Rule::Link {
        is_from_bp: false,
        offset: 16,
        saved_at: 16,
        saves_bp: false,
    };
    for (has_switched, caller) in [true, false]
        .into_iter()
        .flat_map(|s| [(s, by_sp), (s, FRAMED)])
    {
        let mut scene = Scene::new()?;
        if has_switched {
            scene.registers.sp = scene.word(ON_TOP);
            scene.put(ON_TOP, scene.word(GOROUTINE));
            scene.put(ON_TOP + 1, 8 * 30);
            scene.put(GOROUTINE + 1, scene.word(FRAME + 30));
        } else {
            scene.registers.sp = scene.word(FRAME - 2);
            scene.put(FRAME - 2, 0);
            scene.put(FRAME - 1, scene.word(FRAME));
        }
        scene.put(FRAME, scene.caller(0));
        scene.put(FRAME + 2, scene.caller(1));
        let rows = page(Rule::LinkGoroutine { size: 16 }, &[caller, Rule::Outermost]);
        expect_whole(&record(cx, &mut scene, &rows)?, &scene.frames(2))?;
    }
    Ok(())
}

fn signed(cx: &Context) -> Result<()> {
    // These bits hold the PAC signature for every arm64 address size. x86 has no equivalent.
    let signature = if cfg!(target_arch = "aarch64") {
        5 << 52
    } else {
        0
    };
    let mut scene = Scene::new()?;
    scene.registers.bx = scene.caller(0) | signature;
    scene.put(0, scene.word(6));
    scene.put(1, scene.caller(1) | signature);
    // Table unwinding stops at function 1, and the frame-pointer walk continues.
    scene.put(7, scene.caller(2) | signature);
    let record = record(cx, &mut scene, &page(link(0, 0), &[link(2, 1), Rule::Stop]))?;
    same_words("addresses", &record.trace.addresses, &scene.frames(3))
}
