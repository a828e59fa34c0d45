//! ABI checks of the kernel module's unwind rules for arm64 (the `Rule::Link*` variants, named
//! after the link register, LR). They work on every architecture, with `bx` standing in for LR.
//! A table page holds the unwind rules for 64 kB of a file.

use sysprof_abi::table::Rule;

use super::prelude::*;
use super::unwind::{expect_complete, expect_copy, expect_end, record};
use crate::diagnose::abi_check::fixture::{Fixture, function, new_memfd, table_page};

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

fn lr_rule(words: u32, saved_words: u32) -> Rule {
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
        let mut fixture = Fixture::new()?;
        fixture.registers.bx = fixture.caller(0);
        let record = record(cx, &mut fixture, &table_page(lr_rule(0, 0), &[caller]))?;
        anyhow::Ok((fixture, record))
    };
    let (fixture, record) = run(Rule::Outermost)?;
    expect_complete(&record, &fixture.frames(1))?;
    drop(fixture);
    let (fixture, record) = run(lr_rule(2, 0))?;
    expect_end(&record, abi::UNWIND_BROKEN, 1)?;
    equal("the caller's `bx`", record.sample.bx, 0)?;
    equal("its `sp`", record.sample.sp, fixture.stack_at(0))
}

fn saved(cx: &Context) -> Result<()> {
    const LARGE: usize = 1 << 17;
    let mut fixture = Fixture::with_file(new_memfd()?, 8 * (2 * LARGE + 16))?;
    let large = LARGE as u32;
    let callers = [lr_rule(large, 1), FRAMED, Rule::Stop];
    fixture.set_word(1, fixture.caller(0));
    fixture.set_word(2 * LARGE - 2, fixture.stack_at(2 * LARGE + 4));
    fixture.set_word(2 * LARGE - 1, fixture.caller(1));
    fixture.set_word(2 * LARGE + 5, fixture.caller(2));
    let rows = table_page(lr_rule(large, large - 1), &callers);
    let record = record(cx, &mut fixture, &rows)?;
    same_words("addresses", &record.trace.addresses, &fixture.frames(3))?;
    expect_copy(&fixture, &record, abi::UNWIND_NO_RULE, 3, 2 * LARGE + 6)
}

fn signal(cx: &Context) -> Result<()> {
    const TRAMPOLINE: usize = 100;
    // `x0` follows the `siginfo_t` (16 words), the start of `ucontext_t` (22) and `fault_address`.
    const X0: usize = TRAMPOLINE + 16 + 22 + 1;
    let mut fixture = Fixture::new()?;
    fixture.registers.sp = fixture.stack_at(TRAMPOLINE);
    fixture.registers.bx = fixture.caller(0);
    let interrupted = fixture.code(function(2));
    // Registers 29 to 32 are the frame pointer, LR, `sp` and `pc`.
    fixture.set_word(X0 + 29, fixture.stack_at(4));
    fixture.set_word(X0 + 30, fixture.caller(3));
    fixture.set_word(X0 + 31, fixture.stack_at(2));
    fixture.set_word(X0 + 32, interrupted);
    fixture.set_word(5, fixture.caller(4));
    let callers = [
        Rule::LinkSignal,
        Rule::Stop,
        lr_rule(0, 0),
        FRAMED,
        Rule::Outermost,
    ];
    let mut frames = fixture.frames(1);
    frames.extend([interrupted | 1 << 63, fixture.caller(3), fixture.caller(4)]);
    let rows = table_page(lr_rule(0, 0), &callers);
    expect_complete(&record(cx, &mut fixture, &rows)?, &frames)
}

fn goroutine(cx: &Context) -> Result<()> {
    const SYSTEM_STACK: usize = 100;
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
        let mut fixture = Fixture::new()?;
        if has_switched {
            fixture.registers.sp = fixture.stack_at(SYSTEM_STACK);
            fixture.set_word(SYSTEM_STACK, fixture.stack_at(GOROUTINE));
            fixture.set_word(SYSTEM_STACK + 1, 8 * 30);
            fixture.set_word(GOROUTINE + 1, fixture.stack_at(FRAME + 30));
        } else {
            fixture.registers.sp = fixture.stack_at(FRAME - 2);
            fixture.set_word(FRAME - 2, 0);
            fixture.set_word(FRAME - 1, fixture.stack_at(FRAME));
        }
        fixture.set_word(FRAME, fixture.caller(0));
        fixture.set_word(FRAME + 2, fixture.caller(1));
        let rows = table_page(Rule::LinkGoroutine { size: 16 }, &[caller, Rule::Outermost]);
        expect_complete(&record(cx, &mut fixture, &rows)?, &fixture.frames(2))?;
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
    let mut fixture = Fixture::new()?;
    fixture.registers.bx = fixture.caller(0) | signature;
    fixture.set_word(0, fixture.stack_at(6));
    fixture.set_word(1, fixture.caller(1) | signature);
    // Table unwinding stops at function 1, and the frame-pointer walk continues.
    fixture.set_word(7, fixture.caller(2) | signature);
    let rows = table_page(lr_rule(0, 0), &[lr_rule(2, 1), Rule::Stop]);
    let record = record(cx, &mut fixture, &rows)?;
    same_words("addresses", &record.trace.addresses, &fixture.frames(3))
}
