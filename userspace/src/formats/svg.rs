//! Flame graphs, drawn by inferno from folded lines that are prepared to suit it.

use std::borrow::Cow;
use std::io::{self, Write};

use anyhow::Result;
use inferno::flamegraph::color::{BackgroundColor, Color, PaletteMap};
use inferno::flamegraph::{self, Options, TextTruncateDirection};

use super::folded;
use crate::analysis::{Calls, Kind, NodeId, ROOT, match_nodes};
use crate::profile::{Info, Unit};

/// Boxes narrower than one part in this many are left out: a tenth of a pixel, until zoomed.
const RESOLUTION: u64 = 10_000;

pub fn write(calls: &Calls, info: &Info, out: &mut dyn Write) -> Result<()> {
    let mut palette = PaletteMap::default();
    // The box that inferno calls `all`.
    palette.insert("", colour(Kind::Everything, ""));
    let mut lines = Vec::new();
    for_each_box(calls, |node, stack, weight| {
        let frame = stack.rsplit(';').next().unwrap_or(stack);
        palette.insert(frame, colour(calls.symbol_at(node).kind, frame));
        if weight > 0 {
            lines.push(format!("{stack} {weight}"));
        }
    })?;
    let mut options = options(calls);
    options.palette_map = Some(&mut palette);
    if !info.target.is_empty() {
        options.title = info.target.chars().take(120).collect();
    }
    options.subtitle = Some(format!(
        "{}, {} samples lost. Click to zoom; Ctrl+F to search.",
        calls.measure.name,
        info.losses.samples()
    ));
    draw(options, &lines, out)
}

/// The shape of `after`, coloured by how each box's share of self weight differs from `before`.
pub fn write_difference(before: &Calls, after: &Calls, out: &mut dyn Write) -> Result<()> {
    let partners = match_nodes(before, after);
    let scale = after.weight() as f64 / before.weight().max(1) as f64;
    let mut lines = Vec::new();
    for_each_box(after, |node, stack, weight| {
        let was = partners[node as usize].map_or(0, |partner| before.tree[partner].own);
        let was = (was as f64 * scale).round() as u64;
        // What was too narrow to draw is in `weight`, and has to cancel out.
        let narrow = weight - after.tree[node].own;
        let was = was.saturating_add(narrow).min(i64::MAX as u64);
        lines.push(format!("{stack} {was} {}", weight.min(i64::MAX as u64)));
    })?;
    let mut options = options(after);
    options.title = "Differential flame graph".into();
    options.subtitle = Some(
        "Widths are the second profile's. Red has more self time than before, blue less.".into(),
    );
    draw(options, &lines, out)
}

/// Visits each box that is wide enough, with its folded stack and the weight that no child covers.
fn for_each_box(calls: &Calls, mut visit: impl FnMut(NodeId, &str, u64)) -> io::Result<()> {
    let tree = &calls.tree;
    let floor = (calls.weight() / RESOLUTION).max(1);
    folded::for_each_stack(calls, floor, |node, stack| {
        let totals = tree.children(node).map(|child| tree[child].total);
        let weight = tree[node].total - totals.filter(|&total| total >= floor).sum::<u64>();
        match node {
            ROOT if weight == 0 => {}
            ROOT => visit(ROOT, "[other]", weight),
            _ => visit(node, &disarm(stack), weight),
        }
        Ok(())
    })
}

/// inferno would take the end of `worker 2` for a weight, and `# x` for a comment.
fn disarm(stack: &str) -> String {
    const NO_BREAK_SPACE: &str = "\u{a0}";
    let is_number = |word: &str| word.bytes().all(|b| b.is_ascii_digit() || b == b'.');
    let frames = stack.split(';').map(|frame| match frame.rsplit_once(' ') {
        Some((_, last)) if is_number(last) || frame.starts_with("# ") => {
            Cow::from(frame.replace(' ', NO_BREAK_SPACE))
        }
        _ => Cow::from(frame),
    });
    frames.collect::<Vec<_>>().join(";")
}

fn options<'a>(calls: &Calls) -> Options<'a> {
    let mut options = Options::default();
    options.count_name = match calls.measure.unit {
        Unit::Samples => "samples",
        Unit::Events => "events",
        Unit::Microseconds => "µs",
    }
    .into();
    options.bgcolors = Some(BackgroundColor::Grey);
    options.text_truncate_direction = TextTruncateDirection::Right;
    options.min_width = 0.0;
    // Keeps our order. inferno's own sorting puts `f.cold` between `f` and `f;g`, and splits `f`.
    options.flame_chart = true;
    options
}

fn draw(mut options: Options, lines: &[String], out: &mut dyn Write) -> Result<()> {
    // A flame chart reads its lines from last to first.
    let lines = lines.iter().rev().map(String::as_str);
    Ok(flamegraph::from_lines(&mut options, lines, out)?)
}

/// A hue for each kind of code, and a shade of it that a name always keeps.
pub fn colour(kind: Kind, name: &str) -> Color {
    let shade = (crc32fast::hash(name.as_bytes()) % 56) as u8;
    let (r, g, b) = match kind {
        Kind::User => (245, 135 + shade + shade / 2, 70 + shade / 2),
        Kind::Kernel => (110 + shade, 165 + shade, 240),
        Kind::Jit => (110 + shade, 205 + shade / 2, 110 + shade),
        Kind::Sleeping | Kind::Preempted | Kind::Disk => (190 + shade / 2, 160 + shade, 235),
        Kind::Everything | Kind::Process | Kind::Remark => (200, 200, 200),
    };
    Color { r, g, b }
}
