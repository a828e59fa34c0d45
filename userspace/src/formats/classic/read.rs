//! Reads sysprof 1.x XML: parses the object and node tables, then follows ids to build the tree.

use std::io::{BufRead, Read, Take};

use anyhow::{Context, Result, bail, ensure};
use quick_xml::escape::resolve_predefined_entity;
use quick_xml::events::{BytesStart, Event};
use rustc_hash::FxHashMap;

use crate::formats::limits::{Budget, MAX_DEPTH, MAX_NODES, Resource};
use crate::formats::symbolic;
use crate::profile::{Builder, EMPTY_STACK, FileKind, Name, Profile, Thread};

const MAX_BYTES: u64 = 16 << 30;
/// Maximum size of one tag, comment or text node, which must fit in memory.
const MAX_TOKEN_BYTES: u64 = 16 << 20;
/// A generous limit: a valid file nests only four elements deep.
const MAX_NESTING: usize = 16;

/// Returns whether `head` is XML. A leading `<` is not enough: folded stacks may have `<module>`.
pub fn recognise(head: &[u8]) -> bool {
    let text = head.strip_prefix("\u{feff}".as_bytes()).unwrap_or(head);
    let text = text.trim_ascii_start();
    let starts: [&[u8]; 6] = [
        b"<profile>",
        b"<profile ",
        b"<profile\n",
        b"<?xml",
        b"<!--",
        b"<!DOCTYPE",
    ];
    starts.iter().any(|start| text.starts_with(start))
}

#[derive(Default)]
struct Node {
    object: u64,
    siblings: u64,
    children: u64,
    self_weight: u64,
}

#[derive(Default)]
struct Tables {
    size: Option<u64>,
    call_tree: u64,
    names: FxHashMap<u64, Vec<u8>>,
    nodes: FxHashMap<u64, Node>,
}

pub fn read(input: impl BufRead, budget: &Budget) -> Result<Profile> {
    let mut reader = quick_xml::Reader::from_reader(input.take(MAX_BYTES).take(0));
    reader.config_mut().expand_empty_elements = true;
    let tables = read_tables(&mut reader, budget);
    let position = reader.buffer_position();
    ensure!(
        reader.get_ref().get_ref().limit() > 0,
        "it is larger than the limit of {} GiB",
        MAX_BYTES >> 30
    );
    build(
        tables.with_context(|| format!("at byte {position}"))?,
        budget,
    )
}

fn read_tables(
    reader: &mut quick_xml::Reader<Take<impl BufRead>>,
    budget: &Budget,
) -> Result<Tables> {
    let mut tables = Tables::default();
    let (mut buffer, mut text) = (Vec::new(), Vec::new());
    let (mut depth, mut id, mut finished, mut latin1) = (0, 0, false, false);
    loop {
        budget.spend(Resource::Tokens, 1)?;
        buffer.clear();
        reader.get_mut().set_limit(MAX_TOKEN_BYTES);
        let event = reader.read_event_into(&mut buffer);
        ensure!(
            reader.get_ref().limit() > 0 && text.len() as u64 <= MAX_TOKEN_BYTES,
            "a tag or a text is longer than the limit of {} MiB",
            MAX_TOKEN_BYTES >> 20
        );
        let mut append = |piece: &[u8]| match latin1 {
            true => text.extend(String::from_iter(piece.iter().map(|&b| char::from(b))).bytes()),
            false => text.extend_from_slice(piece),
        };
        match event? {
            Event::Decl(declaration) => {
                let encoding = declaration.encoding().transpose()?.unwrap_or_default();
                latin1 = encoding.eq_ignore_ascii_case(b"ISO-8859-1");
            }
            Event::Start(element) => {
                let tag = element.local_name().into_inner();
                ensure!(!finished, "there is more after </profile>");
                ensure!(depth < MAX_NESTING, "elements nest too deeply");
                ensure!(
                    depth > 0 || tag == b"profile",
                    "the root element is <{}>, not <profile>",
                    Name::new(tag)
                );
                if depth == 2 && matches!(tag, b"object" | b"node") {
                    budget.spend(Resource::Records, 1)?;
                    id = tables.add_entry(&element)?;
                }
                depth += 1;
                text.clear();
            }
            Event::End(element) => {
                let tag = element.local_name().into_inner();
                if tag == b"name" {
                    budget.spend(Resource::Names, text.len())?;
                }
                (tables.set(depth, id, tag, text.trim_ascii()))
                    .with_context(|| format!("in <{}>", Name::new(tag)))?;
                depth = depth.saturating_sub(1);
                finished = depth == 0;
            }
            Event::Text(piece) => append(&piece),
            Event::CData(piece) => append(&piece),
            Event::GeneralRef(reference) => match reference.resolve_char_ref()? {
                Some(c) => text.extend(c.to_string().bytes()),
                None => {
                    let name = reference.decode()?;
                    let known = resolve_predefined_entity(&name);
                    text.extend(
                        known
                            .with_context(|| format!("&{name}; is unknown"))?
                            .bytes(),
                    );
                }
            },
            Event::Eof if finished => return Ok(tables),
            Event::Eof => bail!("the file is truncated before </profile>"),
            _ => {}
        }
    }
}

fn number(text: &[u8]) -> Result<u64> {
    let parsed: Option<u32> = str::from_utf8(text).ok().and_then(|text| text.parse().ok());
    let quoted = || Name::new(&text[..text.len().min(40)]);
    let parsed = parsed.with_context(|| format!("`{}` is not a plain 32-bit number", quoted()))?;
    Ok(parsed.into())
}

impl Tables {
    fn add_entry(&mut self, element: &BytesStart) -> Result<u64> {
        let id = element
            .try_get_attribute("id")?
            .context("an id is missing")?;
        let id = number(id.value.trim_ascii())?;
        ensure!(
            self.nodes.len() + self.names.len() < MAX_NODES,
            "there are more than the limit of {MAX_NODES} nodes and objects"
        );
        let is_duplicate = match element.local_name().into_inner() {
            b"node" => self.nodes.insert(id, Node::default()).is_some(),
            _ => self.names.insert(id, Vec::new()).is_some(),
        };
        ensure!(!is_duplicate, "id {id} is used twice");
        Ok(id)
    }

    /// Stores the value of an element that closed at `depth`. `id` is the current object or node.
    fn set(&mut self, depth: usize, id: u64, tag: &[u8], text: &[u8]) -> Result<()> {
        match (depth, tag, self.nodes.get_mut(&id)) {
            (2, b"size", _) => self.size = Some(number(text)?),
            (2, b"call_tree", _) => self.call_tree = number(text)?,
            (4, b"name", _) => {
                let bare = text.strip_prefix(b"\"").and_then(|t| t.strip_suffix(b"\""));
                self.names.insert(id, bare.unwrap_or(text).to_vec());
            }
            (4, b"object", Some(node)) => node.object = number(text)?,
            (4, b"siblings", Some(node)) => node.siblings = number(text)?,
            (4, b"children", Some(node)) => node.children = number(text)?,
            (4, b"self", Some(node)) => node.self_weight = number(text)?,
            _ => {}
        }
        Ok(())
    }
}

fn build(mut tables: Tables, budget: &Budget) -> Result<Profile> {
    let size = tables.size.context("<size> is missing")?;
    let mut builder = Builder::new(symbolic::info("classic"));
    let mut locations = FxHashMap::default();
    let mut sum = 0u64;
    // Each entry is a node id with its parent's thread (`None` for a root), stack and depth.
    let mut pending = vec![(tables.call_tree, None, EMPTY_STACK, 0)];
    while let Some((id, thread, parent, depth)) = pending.pop() {
        if id == 0 {
            continue;
        }
        ensure!(
            depth < MAX_DEPTH,
            "the tree is deeper than the limit of {MAX_DEPTH} frames"
        );
        let node = (tables.nodes.remove(&id))
            .with_context(|| format!("node {id} is missing, or is in the tree twice"))?;
        let name = (tables.names.get(&node.object))
            .with_context(|| format!("node {id} refers to missing object {}", node.object))?;
        pending.push((node.siblings, thread, parent, depth));
        sum += node.self_weight;

        let is_root = thread.is_none();
        let bracketed = name.strip_prefix(b"[").and_then(|n| n.strip_suffix(b"]"));
        let process =
            bracketed.filter(|name| is_root && !matches!(*name, b"unknown" | b"truncated"));
        let is_everything = is_root && process.unwrap_or(name).eq_ignore_ascii_case(b"everything");
        let thread = thread.unwrap_or_else(|| {
            let process = Name::new(process.filter(|_| !is_everything).unwrap_or_default());
            builder.thread(Thread {
                name: process.clone(),
                process,
                ..Thread::default()
            })
        });
        let mut stack = parent;
        if process.is_none() && !is_everything {
            let kind = match &name[..] {
                b"in kernel" | b"In kernel" | b"kernel" => FileKind::KERNEL,
                _ => FileKind::ELF,
            };
            let location = *(locations.entry(node.object))
                .or_insert_with(|| symbolic::locate(&mut builder, name, kind, false));
            stack = builder.stack(parent, location);
        }
        (builder.profile.samples).extend(symbolic::samples(thread, stack, node.self_weight));
        budget.check_tables(&builder.profile)?;
        pending.push((
            node.children,
            (!is_everything).then_some(thread),
            stack,
            depth + 1,
        ));
    }
    ensure!(
        sum == size,
        "the samples in the tree add up to {sum}, but <size> says {size}: the file is damaged"
    );
    Ok(builder.profile)
}
