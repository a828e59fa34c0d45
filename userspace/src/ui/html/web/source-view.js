// The source view: a function's source and disassembly, annotated with each line's share.

import { symbolOf } from "./analysis/data.js";
import { costsOf } from "./analysis/functions.js";
import {
  instructionsOf,
  lineKey,
  linesOf,
  physicalFunctionsOf,
  splitLineKey,
} from "./analysis/lines.js";
import { memo } from "./analysis/memo.js";
import { shareColumn } from "./cells.js";
import { el, setChildren } from "./dom.js";
import { FunctionList, matchingFunctions } from "./functions-view.js";
import { pluralize } from "./numbers.js";
import { navigate, selecting, state } from "./state.js";
import { Table } from "./table.js";
import { whyAbsent } from "./view-state.js";

/** @import { Code } from "./analysis/data.js" */
/** @import { Weights } from "./analysis/lines.js" */
/** @import { Selection } from "./analysis/selection.js" */
/** @import { ViewState } from "./view-state.js" */

/**
 * A source line, an instruction or a heading.
 * @typedef {object} CodeText
 * @property {"code" | "foreign" | "heading"} kind `foreign` instructions surround an inlined call.
 * @property {number} id A line's `lineKey` or an instruction's index. -1 for a heading.
 * @property {string} number Line number or address.
 * @property {string} text
 * @property {number[]} lines Its source lines, as `lineKey`s, which link the two panes.
 */

/** @typedef {CodeText & Weights} CodeRow */

/**
 * @param {string} text
 * @returns {CodeRow}
 */
function headingRow(text, number = "") {
  return { kind: "heading", id: -1, number, text, lines: [], self: 0, total: 0 };
}

/**
 * @param {Selection} selection
 * @param {number} symbol
 * @param {Code | undefined} code
 */
function sourceRows(selection, symbol, code) {
  const weights = linesOf(selection, symbol);
  const texts = new Map(code?.text.map(([path, line, text]) => [lineKey(path, line), text]));
  // Show only the embedded lines that adjoin this function's sampled lines. The others belong to
  // inlined code, and are embedded for the disassembly pane.
  const keys = new Set();
  for (const key of weights.keys()) {
    keys.add(key);
    for (const step of [-1, 1]) {
      for (let near = key + step; texts.has(near) && !keys.has(near); near += step) keys.add(near);
    }
  }
  /** @type {CodeRow[]} */
  const rows = [];
  let last = { path: -1, line: 0 };
  for (const key of [...keys].sort((a, b) => a - b)) {
    const here = splitLineKey(key);
    if (here.path !== last.path)
      rows.push(headingRow(selection.profile.recording.paths[here.path]));
    else if (here.line > last.line + 1 && texts.size > 0) rows.push(headingRow("", "⋮"));
    const text = texts.get(key) ?? "";
    const { self = 0, total = 0 } = weights.get(key) ?? {};
    rows.push({
      kind: "code",
      id: key,
      number: String(here.line),
      text,
      lines: [key],
      self,
      total,
    });
    last = here;
  }
  return rows;
}

/**
 * @param {Selection} selection
 * @param {number} symbol `code`'s function, or one that was inlined into it.
 * @param {Code} code
 * @param {Set<number>} ownLines The lines of `symbol`.
 */
function instructionRows(selection, symbol, code, ownLines) {
  const { frames, recording } = selection.profile;
  const weights = instructionsOf(selection, code);
  const texts = new Map(code.text.map(([path, line, text]) => [lineKey(path, line), text]));
  /** @type {CodeRow[]} */
  const rows = [];
  let lastKey = -1;
  code.instructions.forEach((instruction, index) => {
    const { address, target, inlined, path, line, skipped } = instruction;
    if (skipped > 0) rows.push(headingRow(pluralize(skipped, "instruction"), "⋮"));
    const key = path === null ? -1 : lineKey(path, line);
    if (path !== null && (key !== lastKey || skipped > 0)) {
      const position = `${recording.paths[path].split("/").at(-1)}:${line}`;
      const source = texts.get(key)?.trim() ?? "";
      rows.push(headingRow(`${position}${inlined ? ` in ${inlined}` : ""}  ${source}`));
    }
    lastKey = key;
    // A sampled instruction also belongs to the call sites at which it was inlined.
    const lines = [key];
    let isOwn = symbol === code.symbol || (instruction.locations.length === 0 && ownLines.has(key));
    for (const location of instruction.locations) {
      for (let frame = frames.first[location]; frame < frames.first[location + 1]; frame++) {
        lines.push(lineKey(frames.path[frame], frames.line[frame]));
        isOwn ||= symbolOf(frames.frameKey[frame]) === symbol;
      }
    }
    const text = target ? `${instruction.text} <${target}>` : instruction.text;
    const { self = 0, total = 0 } = weights.get(index) ?? {};
    rows.push({
      kind: isOwn ? "code" : "foreign",
      id: index,
      number: address,
      text,
      lines,
      self,
      total,
    });
  });
  return rows;
}

/** @typedef {{title: string, rows: CodeRow[], whyEmpty: string, notes: string[]}} Listing */

/** Returns a function's source and its instructions. */
const listingsOf = memo((/** @type {Selection} */ selection, /** @type {number} */ symbol) => {
  const { symbols, recording } = selection.profile;
  const { short, kind, whyNoLines } = symbols[symbol];
  /** @param {number} wanted */
  const codeOf = (wanted) => recording.code.find((code) => code.symbol === wanted);
  /** @param {string} format */
  const whyOmitted = (format) =>
    recording.noSource
      ? "This report was written with --no-source."
      : `This is included only for the hottest functions: try report -f ${format} --function.`;

  const code = codeOf(symbol);
  const lines = sourceRows(selection, symbol, code);
  const whyNoText = code ? "The source file was not found, or has changed." : whyOmitted("lines");
  const notes = code?.text.length || code?.notes.length ? code.notes : [whyNoText];
  const source = {
    title: `Source of ${short}`,
    rows: lines,
    whyEmpty: whyNoLines ?? "The selected samples are in a part of it that has no source lines.",
    notes: lines.length > 0 ? notes : [],
  };

  const containers = physicalFunctionsOf(selection, symbol).flatMap((it) => codeOf(it) ?? []);
  const physical = containers.find((it) => it.instructions.length > 0);
  const container = physical && physical.symbol !== symbol && symbols[physical.symbol];
  const hasCode = recording.hasAddresses && (kind === "user" || kind === "kernel");
  const instructions = {
    title: `Instructions of ${short}${container ? `, inlined in ${container.short}` : ""}`,
    rows: physical
      ? instructionRows(selection, symbol, physical, new Set(lines.map((it) => it.id)))
      : [],
    whyEmpty: hasCode
      ? (containers[0]?.whyNoInstructions ?? whyOmitted("annotate"))
      : "The profile holds no machine code for it.",
    notes: [],
  };
  return [source, instructions];
});

class CodePane {
  /** @type {number[]} The lines of the other pane's selected row. */
  #linked = [];
  #symbol = 0;
  #notes = el("div", "notes");

  /**
   * @param {string} id
   * @param {"line" | "instruction"} field The part of the state that holds its selected row.
   */
  constructor(id, field) {
    /** @type {Table<CodeRow>} */
    this.table = new Table({
      id,
      label: id,
      rowHeight: 20,
      idOf: (row) => row.id,
      isSelectable: (row) => row.kind !== "heading",
      onSelect: (row, gesture) => {
        const within =
          this.#symbol === state.symbol ? { line: -1, instruction: -1 } : selecting(this.#symbol);
        navigate({ ...within, [field]: row.id }, gesture);
      },
      attributes: (row) => ({ class: `${row.kind} ${this.#isLinked(row) ? "linked" : ""}` }),
    });
    this.element = el("div", "code-pane", this.#notes, this.table.element);
  }

  /** @param {CodeRow} row */
  #isLinked(row) {
    return row.lines.some((line) => line >= 0 && this.#linked.includes(line));
  }

  /**
   * @param {Selection} selection
   * @param {number} symbol
   * @param {Listing} listing
   * @param {CodeRow | undefined} selected
   * @param {CodeRow | undefined} linked The other pane's selected row.
   */
  show(selection, symbol, { title, rows, whyEmpty, notes }, selected, linked) {
    /** @param {(row: CodeRow) => number} getValue */
    const max = (getValue) => rows.reduce((most, row) => Math.max(most, getValue(row)), 1);
    const peak = max((row) => (row.kind === "code" ? row.total : 0));
    this.#symbol = symbol;
    this.#linked = linked?.lines ?? [];
    const digits = max((row) => row.number.length);
    const minWidth = 160 + 7.5 * (digits + max((row) => row.text.length));
    this.table.element.style.setProperty("--min-width", `${minWidth}px`);
    /** @param {CodeRow} row */
    const cell = ({ kind, number, text, total }) => {
      const line = el("span", "line", el("span", "dim", number.padStart(digits)), "  ", text);
      const heat = kind === "code" && total > 0 ? 6 + (50 * total) / peak : 0;
      line.style.setProperty("--heat", `${heat}%`);
      return line;
    };
    this.table.setColumns([
      { ...shareColumn("Self", selection, false), key: undefined },
      { ...shareColumn("Total", selection, false), key: undefined },
      { title, cell },
    ]);
    setChildren(this.#notes, ...notes.map((note) => el("p", {}, note)));
    /** @param {(row: CodeRow) => boolean} isWanted */
    const hottest = (isWanted) =>
      rows.filter(isWanted).sort((a, b) => b.self - a.self || b.total - a.total)[0];
    const anchor =
      selected ?? hottest((it) => this.#isLinked(it)) ?? hottest((it) => it.kind === "code");
    this.table.show({
      rows,
      subject: [symbol, title],
      selected: selected?.id,
      anchor: anchor?.id,
      whyEmpty,
    });
  }
}

export class SourceView {
  #functions = new FunctionList({
    id: "hottest",
    onOpen: () => this.#source.table.element.focus(),
  });
  #source = new CodePane("source", "line");
  #instructions = new CodePane("instructions", "instruction");
  list = this.#functions.table;
  element = el(
    "div",
    "panes code",
    this.list.element,
    this.#source.element,
    this.#instructions.element,
  );

  /** @param {ViewState} viewState */
  show(viewState) {
    const { selection } = viewState;
    this.#functions.show(viewState, [shareColumn("Self", selection, false)]);
    const symbol =
      viewState.symbol >= 0 ? viewState.symbol : (matchingFunctions(viewState)[0]?.symbol ?? 0);
    const isAbsent = costsOf(selection)[symbol].total === 0;
    const [source, instructions] = listingsOf(selection, symbol).map((listing) =>
      isAbsent
        ? { ...listing, rows: [], notes: [], whyEmpty: whyAbsent(viewState, symbol) }
        : listing,
    );
    const line = source.rows.find((it) => it.id >= 0 && it.id === state.line);
    const instruction = instructions.rows.find((it) => it.id >= 0 && it.id === state.instruction);
    this.#source.show(selection, symbol, source, line, instruction);
    this.#instructions.show(selection, symbol, instructions, instruction, line);
  }
}
