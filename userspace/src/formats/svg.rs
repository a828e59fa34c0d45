//! Writes SVG flame graphs by generating folded stacks and rendering them with inferno.

use std::borrow::Cow;
use std::io::Write;

use anyhow::Result;
use inferno::flamegraph::color::{BackgroundColor, Color, PaletteMap};
use inferno::flamegraph::{self, Direction, Options, TextTruncateDirection};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{folded, iso_date};
use crate::analysis::{CallTree, Delta, Kind, NodeId, Omitted, ROOT};
use crate::profile::{Info, Language, Unit};

/// Memory limit for rendering. With long names and deep stacks, it is reached before the limit on
/// the number of boxes (the graph's rectangles).
const MAX_BYTES: usize = 128 << 20;
/// Bytes of memory per byte of a box's name, allowing for escaping and copies.
const NAME_COPIES: usize = 8;
/// Cost of parsing one frame of a folded line, excluding its name, in equivalent bytes.
const FRAME_BYTES: usize = 16;
/// Subtitle placeholder for the legend, which inferno cannot draw. No `Name` can contain it.
const LEGEND_MARK: &str = "\u{2028}";

const KINDS: [(Kind, &str); 7] = [
    (Kind::User, "user"),
    (Kind::Kernel, "kernel"),
    (Kind::Jit, "JIT"),
    (Kind::Runtime(Language::Python), Language::Python.name()),
    (Kind::Sleeping, "waiting"),
    (Kind::Preempted, "waiting"),
    (Kind::Disk, "disk"),
];

const fn rgb(r: u8, g: u8, b: u8) -> Color {
    Color { r, g, b }
}

/// Colours and captions of a differential graph, from largest decrease to largest increase.
const CHANGES: [(Color, &str); 5] = [
    (rgb(80, 150, 240), "down by 25% or more"),
    (rgb(165, 205, 250), "down"),
    (rgb(215, 215, 215), "within noise"),
    (rgb(252, 175, 160), "up"),
    (rgb(245, 95, 80), "up by 25% or more"),
];

/// Writes a flame graph of `call_tree`, which must be grouped by name, using its short names if it
/// has any. Returns a warning if boxes that are wide enough to see had to be omitted.
pub fn write(call_tree: &CallTree, info: &Info, out: &mut dyn Write) -> Result<Option<String>> {
    let mut legend = Vec::new();
    let boxes = Boxes::new(call_tree, |node, label| {
        let kind = call_tree.symbol_at(node).kind;
        legend.extend(KINDS.iter().position(|&(other, _)| other == kind));
        let colour = colour(kind, &label);
        (label, colour)
    });
    legend.sort_unstable();
    legend.dedup_by_key(|index| KINDS[*index].1);
    let entry = |index: usize| (colour(KINDS[index].0, ""), KINDS[index].1);
    let legend: Vec<_> = legend.into_iter().map(entry).collect();
    let mut options = options(call_tree, &boxes.nodes);
    if !info.target.is_empty() {
        options.title = info.target.chars().take(120).collect();
    }
    let mut summary = format!("{} samples", call_tree.samples);
    if &*call_tree.measure.name != "samples" {
        summary += &format!(" of {}", call_tree.measure.name);
    }
    if info.duration > 0 {
        summary += &format!(" over {:.2} s", info.duration as f64 / 1e6);
    }
    if info.started > 0 {
        summary += &format!(", {}", iso_date(info.started));
    }
    options.subtitle = Some(format!(
        "{summary}, {} samples lost. Click to zoom; Ctrl+F to search. {LEGEND_MARK}",
        info.losses.samples()
    ));
    let omitted = boxes.omitted.filter(|it| it.hit_box_limit);
    boxes.draw(options, &legend, out)?;
    Ok(omitted.map(|it| {
        let omission = omission(it);
        format!(
            "the flame graph is too large to draw in full: {omission}; --focus picks a part of it"
        )
    }))
}

/// Formats a message such as `12 boxes of up to 0.01% are left out`.
pub fn omission(omitted: Omitted) -> String {
    let percent = (100.0 * omitted.widest_percent).ceil() / 100.0;
    match omitted.count {
        1 => format!("1 box of up to {percent}% is left out"),
        count => format!("{count} boxes of up to {percent}% are left out"),
    }
}

/// Writes a differential flame graph: `after`, coloured by the change in each node's total.
pub fn write_difference(
    after: &CallTree,
    deltas: &FxHashMap<NodeId, Delta>,
    title: &str,
    out: &mut dyn Write,
) -> Result<()> {
    let boxes = Boxes::new(after, |node, label| {
        let delta = deltas[&node];
        if !delta.is_significant(0.0) {
            return (label, CHANGES[2].0);
        }
        if delta.before == 0.0 {
            return (format!("{label} [new]"), CHANGES[4].0);
        }
        let percent = delta.percent(delta.change());
        let colour_index = match percent {
            ..=-25.0 => 0,
            ..0.0 => 1,
            ..25.0 => 3,
            _ => 4,
        };
        (format!("{label} [{percent:+.0}%]"), CHANGES[colour_index].0)
    });
    let mut options = options(after, &boxes.nodes);
    options.title = title.into();
    options.subtitle = Some(format!("Widths are those after the change. {LEGEND_MARK}"));
    boxes.draw(options, &CHANGES, out)
}

/// The input for inferno: folded lines, and a colour for each frame name.
struct Boxes {
    nodes: FxHashSet<NodeId>,
    omitted: Option<Omitted>,
    lines: Vec<String>,
    palette: PaletteMap,
}

impl Boxes {
    /// Builds the input. `style` maps a node and its name to the box's text and colour.
    fn new(call_tree: &CallTree, mut style: impl FnMut(NodeId, String) -> (String, Color)) -> Self {
        let tree = &call_tree.tree;
        let nodes = fitting_nodes(call_tree);
        let mut lines = Vec::new();
        let mut palette = PaletteMap::default();
        // The root box, which inferno labels `all`.
        palette.insert("", colour(Kind::Everything, ""));
        palette.insert("[other]", colour(Kind::Everything, ""));
        let push_frame = |node: NodeId, line: &mut String| {
            let symbol = call_tree.symbol_at(node);
            let (text, colour) = style(node, label(call_tree, node));
            let mut frame = String::new();
            folded::push_frame(&text, symbol.kind, tree[node].call.inlined(), &mut frame);
            let frame = escape_frame(&frame);
            palette.insert(&frame, colour);
            line.push_str(&frame);
        };
        let add_line = |node: NodeId, stack: &str| {
            let totals = (tree.children(node).filter(|child| nodes.contains(child)))
                .map(|child| tree[child].total);
            let uncovered = tree[node].total - totals.sum::<u64>();
            let stack = if node == ROOT { "[other]" } else { stack };
            if uncovered > 0 {
                lines.push([stack, " ", &uncovered.to_string()].concat());
            }
            Ok::<(), std::convert::Infallible>(())
        };
        let Ok(()) =
            folded::for_each_stack(call_tree, |id| nodes.contains(&id), push_frame, add_line);
        Self {
            omitted: tree.omitted_from(&nodes),
            nodes,
            lines,
            palette,
        }
    }

    fn draw(
        mut self,
        options: Options,
        legend: &[(Color, &str)],
        out: &mut dyn Write,
    ) -> Result<()> {
        let mut options = options;
        options.palette_map = Some(&mut self.palette);
        // In flame chart mode, inferno reads the lines in reverse.
        let lines = self.lines.iter().rev().map(String::as_str);
        let mut svg = Vec::new();
        flamegraph::from_lines(&mut options, lines, &mut svg)?;
        let swatch = |(Color { r, g, b }, caption): &(Color, &str)| {
            format!(r#"<tspan dx="10" fill="rgb({r},{g},{b})">█</tspan> {caption}"#)
        };
        let mut legend: String = legend.iter().map(swatch).collect();
        if let Some(omitted) = self.omitted {
            // The subtitle is full, so put this on a line above the title.
            let omission = omission(omitted);
            legend += &format!(r#"<tspan x="50%" y="9" font-size="10">{omission}</tspan>"#);
        }
        Ok(out.write_all(
            String::from_utf8(svg)?
                .replacen(LEGEND_MARK, &legend, 1)
                .as_bytes(),
        )?)
    }
}

fn label(call_tree: &CallTree, node: NodeId) -> String {
    let symbol = call_tree.symbol_at(node);
    match symbol.kind {
        Kind::Process => symbol.name.to_string(),
        _ => symbol.label(usize::MAX),
    }
}

/// Selects the widest boxes that fit in [`MAX_BYTES`]. Each box that its children do not fully
/// cover needs a folded line, which repeats the names of all its callers.
fn fitting_nodes(call_tree: &CallTree) -> FxHashSet<NodeId> {
    let tree = &call_tree.tree;
    // Per box: the length of its line, and the weight that its children do not cover.
    let mut lines = FxHashMap::from_iter([(ROOT, (0, tree[ROOT].total))]);
    let mut bytes = 0;
    for node in tree.flame_boxes().into_iter().skip(1) {
        let name_len = label(call_tree, node).len();
        let (parent_len, uncovered) = lines.entry(tree[node].parent).or_default();
        let line_len = *parent_len + name_len + FRAME_BYTES;
        *uncovered -= tree[node].total;
        bytes += NAME_COPIES * name_len + line_len - if *uncovered == 0 { *parent_len } else { 0 };
        if bytes > MAX_BYTES {
            break;
        }
        lines.insert(node, (line_len, tree[node].total));
    }
    lines.into_keys().collect()
}

/// Escapes spaces where inferno would parse `worker 2` as having a weight, or `# x` as a comment.
fn escape_frame(frame: &str) -> Cow<'_, str> {
    const NO_BREAK_SPACE: &str = "\u{a0}";
    let is_number = |word: &str| word.bytes().all(|b| b.is_ascii_digit() || b == b'.');
    match frame.rsplit_once(' ') {
        Some((_, last)) if is_number(last) || frame.starts_with("# ") => {
            frame.replace(' ', NO_BREAK_SPACE).into()
        }
        _ => frame.into(),
    }
}

fn options<'a>(call_tree: &CallTree, boxes: &FxHashSet<NodeId>) -> Options<'a> {
    let mut options = Options::default();
    options.count_name = match call_tree.measure.unit {
        Unit::Samples => "samples",
        Unit::Events => "events",
        Unit::Microseconds => "µs",
    }
    .into();
    options.bgcolors = Some(BackgroundColor::Grey);
    // If most names are namespace-qualified, truncate on the left to keep the function name.
    let is_scoped = |id: &NodeId| call_tree.symbol_at(*id).name.contains("::");
    let user_boxes =
        (boxes.iter().copied()).filter(|&id| call_tree.symbol_at(id).kind == Kind::User);
    let scoped = user_boxes.clone().filter(is_scoped).count();
    options.text_truncate_direction = if 2 * scoped > user_boxes.count() {
        TextTruncateDirection::Left
    } else {
        TextTruncateDirection::Right
    };
    options.min_width = 0.0;
    // A browser opens on the top of a tall graph, so put the widest boxes there.
    options.direction = Direction::Inverted;
    // Disable inferno's sort, which puts `f.cold` between `f` and `f;g` and so splits `f`.
    options.flame_chart = true;
    options
}

/// Returns a colour whose hue depends on `kind`, and whose shade is a hash of `name`.
pub fn colour(kind: Kind, name: &str) -> Color {
    let shade = (crc32fast::hash(name.as_bytes()) % 56) as u8;
    let (r, g, b) = match kind {
        Kind::User => (245, 135 + shade + shade / 2, 70 + shade / 2),
        Kind::Kernel => (110 + shade, 165 + shade, 240),
        Kind::Jit => (110 + shade, 205 + shade / 2, 110 + shade),
        Kind::Runtime(_) => (95 + shade, 210 + shade / 3, 195 + shade / 2),
        Kind::Sleeping | Kind::Preempted | Kind::Disk => (190 + shade / 2, 160 + shade, 235),
        Kind::Everything | Kind::Process | Kind::Placeholder => (200, 200, 200),
    };
    Color { r, g, b }
}
