//! Assembles the HTML report's styles, scripts and data into one file.
//!
//! To prevent injection, profile data is embedded only as base64 and rendered only as text nodes.
//! The Content Security Policy allows only the report's own script and style, by hash.

use std::io::Write;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::write::GzEncoder;
use sha2::{Digest, Sha256};

use super::columns::Columns;

const TEMPLATE: &str = include_str!("web/page.html");
const STYLES: [&str; 3] = [
    include_str!("web/theme.css"),
    include_str!("web/layout.css"),
    include_str!("web/views.css"),
];

/// In dependency order.
const MODULES: [&str; 38] = [
    include_str!("web/analysis/data.js"),
    include_str!("web/analysis/memo.js"),
    include_str!("web/analysis/tree.js"),
    include_str!("web/analysis/profile.js"),
    include_str!("web/analysis/call-tree.js"),
    include_str!("web/analysis/selection.js"),
    include_str!("web/analysis/functions.js"),
    include_str!("web/analysis/descendants.js"),
    include_str!("web/analysis/lines.js"),
    include_str!("web/analysis/search.js"),
    include_str!("web/analysis/waits.js"),
    include_str!("web/analysis/blame.js"),
    include_str!("web/analysis/idle-threads.js"),
    include_str!("web/analysis/wait-sites.js"),
    include_str!("web/analysis/tracks.js"),
    include_str!("web/analysis/flame-tree.js"),
    include_str!("web/numbers.js"),
    include_str!("web/time-format.js"),
    include_str!("web/dom.js"),
    include_str!("web/state.js"),
    include_str!("web/view-state.js"),
    include_str!("web/colors.js"),
    include_str!("web/cells.js"),
    include_str!("web/table.js"),
    include_str!("web/track-graph.js"),
    include_str!("web/time-range.js"),
    include_str!("web/timeline-view.js"),
    include_str!("web/flame-layout.js"),
    include_str!("web/flame.js"),
    include_str!("web/flame-view.js"),
    include_str!("web/functions-view.js"),
    include_str!("web/source-view.js"),
    include_str!("web/wait-details.js"),
    include_str!("web/waits-view.js"),
    include_str!("web/changes-view.js"),
    include_str!("web/header.js"),
    include_str!("web/toolbar.js"),
    include_str!("web/main.js"),
];

pub fn write(data: &impl serde::Serialize, columns: &Columns, out: &mut dyn Write) -> Result<()> {
    let mut compressed = GzEncoder::new(Vec::new(), Compression::default());
    // Compact JSON contains no newline, so a newline can terminate it.
    compressed.write_all(&serde_json::to_vec(data)?)?;
    compressed.write_all(b"\n")?;
    compressed.write_all(columns.bytes())?;
    let compressed = BASE64_STANDARD.encode(compressed.finish()?);

    let style = STYLES.concat();
    let script = MODULES.map(without_imports).concat();
    let hash = |text: &str| BASE64_STANDARD.encode(Sha256::digest(text));
    let html = TEMPLATE
        .replace("@STYLE_HASH@", &hash(&style))
        .replace("@SCRIPT_HASH@", &hash(&script))
        .replace("@STYLE@", &style)
        .replace("@SCRIPT@", &script)
        .replace("@DATA@", &compressed);
    Ok(out.write_all(html.as_bytes())?)
}

/// Strips `import` statements, since the modules are concatenated into one scope. Defining a name
/// in two modules is therefore a syntax error.
fn without_imports(module: &str) -> String {
    let mut text = String::new();
    let mut is_in_import = false;
    // Browsers normalise CRLF to LF before hashing a script, and so does `lines`.
    for line in module.lines() {
        if is_in_import || line.starts_with("import ") {
            is_in_import = !line.ends_with(';');
        } else {
            text += line;
            text.push('\n');
        }
    }
    text
}
