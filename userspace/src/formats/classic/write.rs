//! Writes a call tree as sysprof 1.x XML.

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::Result;
use quick_xml::escape::partial_escape;

use crate::analysis::{CallTree, NodeId, ROOT, SymbolId};
use crate::formats::rounding::WeightRounder;

pub fn write(call_tree: &CallTree, out: &mut dyn Write) -> Result<Option<String>> {
    let tree = &call_tree.tree;
    // sysprof 1.x stores counts as C `int`.
    let max_count = i32::MAX as u64 - 1;
    let mut rounder = WeightRounder::new(
        call_tree.measure.unit,
        call_tree.total_weight(),
        1,
        max_count,
    );
    let self_weight: Vec<u64> = tree
        .ids()
        .map(|id| rounder.round(tree[id].self_weight))
        .collect();
    let mut total = self_weight.clone();
    for id in tree.ids().skip(1).rev() {
        total[tree[id].parent as usize] += total[id as usize];
    }
    // Nodes keep their ids, so the root gets 0, the format's null, and is omitted. If the root has
    // self weight it must be written, so all ids then move up by one.
    let id_offset = u64::from(self_weight[ROOT as usize] > 0);
    let node_id = |id: NodeId| u64::from(id) + id_offset;
    let object_id = |symbol: SymbolId| tree.ids().len() as u64 + 1 + u64::from(symbol);
    let is_written = |&id: &NodeId| total[id as usize] > 0 && node_id(id) > 0;
    let nodes = || tree.ids().filter(is_written);

    let mut objects: BTreeMap<SymbolId, (u64, u64)> = BTreeMap::new();
    let mut next_sibling = vec![0; total.len()];
    let mut first_child = vec![0; total.len()];
    for id in nodes().rev() {
        let sums = objects.entry(tree[id].call.symbol()).or_default();
        if !call_tree.is_recursive(id) {
            sums.0 += total[id as usize];
        }
        sums.1 += self_weight[id as usize];
        if id != ROOT {
            let first = &mut first_child[tree[id].parent as usize];
            next_sibling[id as usize] = std::mem::replace(first, node_id(id));
        }
    }

    let first_root = nodes().next().map_or(0, node_id);
    writeln!(out, "<profile>\n  <size>{}</size>", total[ROOT as usize])?;
    writeln!(out, "  <call_tree>{first_root}</call_tree>\n  <objects>")?;
    for (&symbol, (total, self_weight)) in &objects {
        writeln!(
            out,
            "    <object id=\"{}\"><name>\"{}\"</name><total>{total}</total><self>{self_weight}</self></object>",
            object_id(symbol),
            partial_escape(call_tree.symbol(symbol).full_name()),
        )?;
    }
    writeln!(out, "  </objects>\n  <nodes>")?;
    for id in nodes() {
        let index = id as usize;
        let parent = (id != ROOT).then(|| tree[id].parent);
        let fields = [
            ("object", object_id(tree[id].call.symbol())),
            ("siblings", next_sibling[index]),
            ("children", first_child[index]),
            ("parent", parent.map_or(0, node_id)),
            ("total", total[index]),
            ("self", self_weight[index]),
            ("toplevel", u64::from(!call_tree.is_recursive(id))),
        ];
        write!(out, "    <node id=\"{}\">", node_id(id))?;
        for (tag, value) in fields {
            write!(out, "<{tag}>{value}</{tag}>")?;
        }
        writeln!(out, "</node>")?;
    }
    writeln!(out, "  </nodes>\n</profile>")?;
    Ok(rounder.note())
}
