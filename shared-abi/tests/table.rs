//! Tests unwind table rows (packed rules), the unwind step, and the index of a table page, which
//! holds the rows for 64 kB of a file.
//!
//! The rules named `Link*` are arm64's, for which `bx` holds the link register (LR).

use sysprof_abi::table::*;

const FRAME: Frame = Frame {
    ip: 0x1000,
    sp: 0x8000,
    bp: 0x8040,
    bx: 0x8080,
};

fn offset(base: Base, offset: u32, bp_slot: u8, bx_slot: u8) -> Rule {
    Rule::Offset {
        base,
        offset,
        bp_slot,
        bx_slot,
    }
}

fn arm64(is_from_bp: bool, offset: u32, saved_at: u32) -> Rule {
    Rule::Link {
        is_from_bp,
        offset,
        saved_at,
        saves_bp: saved_at != 0,
    }
}

/// Steps on a stack in which every word is its own address plus one.
fn step(rule: Rule, frame: Frame) -> Step {
    Row::new(0, rule).step(&frame, |address| address.checked_add(1))
}

fn caller(sp: u64) -> Frame {
    Frame {
        ip: sp - 8 + 1,
        sp,
        ..FRAME
    }
}

#[test]
fn a_rule_round_trips_or_becomes_stop() {
    let rules = [
        Rule::Stop,
        Rule::Restart,
        Rule::Outermost,
        Rule::Signal,
        Rule::FramePointer,
        Rule::Plt { pushed_from: 15 },
        offset(Base::Sp, (1 << 24) - 1, 255, 254),
        offset(Base::Bp, 16, 2, 0),
        offset(Base::Bx, 32, 0, 4),
        Rule::LinkSignal,
        Rule::LinkGoroutine { size: 1 << 23 },
        arm64(false, 0, 0),
        arm64(true, 1 << 23, 8),
        arm64(false, 1 << 23, (1 << 23) - 8),
    ];
    for rule in rules {
        let row = Row::new(u16::MAX, rule);
        assert_eq!((row.start(), row.rule()), (u16::MAX, rule));
    }
    for invalid in [
        offset(Base::Sp, 1 << 24, 0, 0),
        Rule::Plt { pushed_from: 16 },
        arm64(false, 1 << 24, 8),
        arm64(false, 1 << 23, 1 << 22),
        arm64(false, 32, 12),
    ] {
        assert_eq!(Row::new(7, invalid), Row::new(7, Rule::Stop));
    }
}

#[test]
fn the_cfa_is_base_plus_offset() {
    for (base, cfa) in [(Base::Sp, 0x8010), (Base::Bp, 0x8050), (Base::Bx, 0x8090)] {
        assert_eq!(
            step(offset(base, 16, 0, 0), FRAME),
            Step::Caller(caller(cfa))
        );
    }
}

#[test]
fn saved_registers_are_restored_unless_they_were_popped() {
    let both = Frame {
        bp: 0x8008 + 1,
        bx: 0x8000 + 1,
        ..caller(0x8018)
    };
    assert_eq!(step(offset(Base::Sp, 24, 2, 3), FRAME), Step::Caller(both));
    let only_bp = Frame {
        bp: 0x8000 + 1,
        ..caller(0x8010)
    };
    assert_eq!(
        step(offset(Base::Sp, 16, 2, 3), FRAME),
        Step::Caller(only_bp)
    );
}

#[test]
fn a_step_must_move_up_a_readable_stack() {
    assert_eq!(step(offset(Base::Sp, 0, 0, 0), FRAME), Step::Broken);
    for bp in [0, 0x7ff0, u64::MAX] {
        let frame = Frame { bp, ..FRAME };
        assert_eq!(step(offset(Base::Bp, 16, 0, 0), frame), Step::Broken);
    }
    let only_the_return_address = |address| (address == 0x8008).then_some(1);
    let row = Row::new(0, offset(Base::Sp, 16, 2, 0));
    assert_eq!(row.step(&FRAME, only_the_return_address), Step::Broken);
}

#[test]
fn lr_is_valid_for_one_step_only() {
    let Step::Caller(first) = step(arm64(false, 0, 0), FRAME) else {
        panic!("no frame");
    };
    assert_eq!((first.ip, first.sp, first.bx), (FRAME.bx, FRAME.sp, 0));
    assert_eq!(step(arm64(false, 16, 0), first), Step::Broken);
    assert_eq!(step(arm64(false, 0, 8), first), Step::Broken);
}

#[test]
fn a_frame_record_may_be_at_either_end_of_a_frame() {
    const SIZE: u32 = 1 << 20;
    for (is_from_bp, base) in [(false, FRAME.sp), (true, FRAME.bp)] {
        let cfa = base + u64::from(SIZE);
        for (saved_at, record) in [(8, cfa - 16), (SIZE - 8, base)] {
            let expected = Frame {
                ip: record + 8 + 1,
                sp: cfa,
                bp: record + 1,
                bx: 0,
            };
            let found = step(arm64(is_from_bp, SIZE, saved_at), FRAME);
            assert_eq!(found, Step::Caller(expected));
        }
    }
}

#[test]
fn a_plt_stubs_cfa_includes_its_push() {
    for (ip, cfa) in [(0x1010, 0x8008), (0x101a, 0x8008), (0x101b, 0x8010)] {
        let found = step(Rule::Plt { pushed_from: 11 }, Frame { ip, ..FRAME });
        assert_eq!(found, Step::Caller(caller(cfa)));
    }
}

#[test]
fn a_frame_pointer_may_lead_to_a_lower_stack() {
    let expected = Frame {
        bp: 0x4000 + 1,
        ..caller(0x4010)
    };
    let frame = Frame {
        bp: 0x4000,
        ..FRAME
    };
    assert_eq!(step(Rule::FramePointer, frame), Step::Caller(expected));
}

#[test]
fn signal_frame_offsets_match_ucontext_t() {
    let Step::Interrupted(frame) = step(Rule::Signal, FRAME) else {
        panic!("no frame");
    };
    let mut source = "#define _GNU_SOURCE\n#include <stddef.h>\n#include <ucontext.h>\n".to_owned();
    for (name, value) in [
        ("RIP", frame.ip),
        ("RSP", frame.sp),
        ("RBP", frame.bp),
        ("RBX", frame.bx),
    ] {
        let offset = value - 1 - FRAME.sp;
        source += &format!("_Static_assert(offsetof(ucontext_t, uc_mcontext.gregs[REG_{name}]) == {offset}, \"{name}\");\n");
    }
    let script = r#"printf '%s' "$0" | cc -m64 -fsyntax-only -xc -"#;
    let status = std::process::Command::new("sh")
        .args(["-c", script, &source])
        .status();
    assert!(status.unwrap().success());
}

#[test]
fn a_table_page_needs_ascending_canonical_rows_from_zero() {
    let row = |start| Row::new(start, Rule::Outermost);
    assert!(PageIndex::new(&[row(0), row(1)]).is_some());
    let invalid: [&[Row]; 6] = [
        &[],
        &[row(1)],
        &[row(0), row(0)],
        &[row(0), row(9), row(8)],
        &[Row(15)],
        &[Row(row(0).0 | 1 << 8)],
    ];
    for rows in invalid {
        assert!(PageIndex::new(rows).is_none(), "{rows:x?}");
    }
}

#[test]
fn only_canonical_rows_are_accepted() {
    for kind in 0..=255 {
        for bit in (8..24).chain(40..64).map(|bit| 1 << bit).chain([0]) {
            let row = Row(kind | bit);
            // Every bit of an arm64 row is meaningful, but some rules have two encodings.
            let is_arm64 = matches!(row.rule(), Rule::Link { .. });
            let is_canonical = is_arm64 || row == Row::new(0, row.rule());
            assert_eq!(PageIndex::new(&[row]).is_some(), is_canonical, "{row:x?}");
        }
    }
}

#[test]
fn the_index_finds_the_row_for_every_offset() {
    for gap in [1, 7, 255, 256, 257, 5000, 65535, 65536] {
        let row = |start: usize| Row::new(start as u16, Rule::Outermost);
        let rows: Vec<_> = (0..1 << 16).step_by(gap).map(row).collect();
        let index = PageIndex::new(&rows).unwrap();
        for offset in 0..=u16::MAX {
            let expected = rows[usize::from(offset) / gap];
            assert_eq!(index.find(&rows, offset), Some(expected));
        }
    }
}
