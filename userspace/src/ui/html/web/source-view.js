// The source view: a function's source and disassembly, annotated with each line's share.

import { shareColumn } from "./cells.js";
import { el, setChildren } from "./dom.js";
import { functionsOf } from "./functions.js";
import { FunctionList } from "./functions-view.js";
import { instructionsOf, lineKey, linesOf, physicalFunctionsOf, splitLineKey } from "./lines.js";
import { pluralize } from "./numbers.js";
import { Table } from "./table.js";

/** @import { Code } from "./data.js" */
/** @import { Weights } from "./lines.js" */
/** @import { ViewState } from "./view-state.js" */
/** @import { Selection } from "./selection.js" */

/**
 * A source line, an instruction or a heading.
 * @typedef {object} CodeText
 * @property {"code" | "heading"} kind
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
  return { kind: "heading", number, text, lines: [], self: 0, total: 0 };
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
    rows.push({ kind: "code", number: String(here.line), text, lines: [key], self, total });
    last = here;
  }
  return rows;
}

/**
 * @param {Selection} selection
 * @param {Code} code
 */
function instructionRows(selection, code) {
  const { frames, recording } = selection.profile;
  const weights = instructionsOf(selection, code.instructions);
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
    for (const location of instruction.locations) {
      for (let frame = frames.first[location]; frame < frames.first[location + 1]; frame++) {
        lines.push(lineKey(frames.path[frame], frames.line[frame]));
      }
    }
    const text = target ? `${instruction.text} <${target}>` : instruction.text;
    const { self = 0, total = 0 } = weights.get(index) ?? {};
    rows.push({ kind: "code", number: address, text, lines, self, total });
  });
  return rows;
}

class CodePane {
  /** @type {number[]} The lines under the other pane's cursor. */
  #linked = [];
  #peak = 1;
  #notes = el("div", "notes");

  /**
   * @param {string} id
   * @param {(row: CodeRow) => void} onSelect
   */
  constructor(id, onSelect) {
    /** @type {Table<CodeRow>} */
    this.table = new Table({
      id,
      label: id,
      rowHeight: 20,
      onSelect,
      attributes: (row) => ({ class: `${row.kind} ${this.#isLinked(row) ? "linked" : ""}` }),
    });
    this.element = el("div", "code-pane", this.#notes, this.table.element);
  }

  /** @param {CodeRow} row */
  #isLinked(row) {
    return row.lines.some((line) => line >= 0 && this.#linked.includes(line));
  }

  /** @param {(row: CodeRow) => boolean} isWanted */
  #revealHottest(isWanted) {
    const { rows } = this.table;
    const [hottest] = rows.filter(isWanted).sort((a, b) => b.self - a.self || b.total - a.total);
    this.table.reveal(rows.indexOf(hottest));
    this.table.draw();
  }

  /** @param {number[]} lines */
  link(lines) {
    this.#linked = lines;
    this.#revealHottest((row) => this.#isLinked(row));
  }

  /**
   * @param {Selection} selection
   * @param {string} title
   * @param {CodeRow[]} rows
   * @param {string} whyEmpty
   * @param {string[]} notes
   */
  show(selection, title, rows, whyEmpty, notes) {
    /** @param {(row: CodeRow) => number} getValue */
    const max = (getValue) => rows.reduce((most, row) => Math.max(most, getValue(row)), 1);
    this.#peak = max((row) => row.total);
    this.#linked = [];
    const digits = max((row) => row.number.length);
    const minWidth = 160 + 7.5 * (digits + max((row) => row.text.length));
    this.table.element.style.setProperty("--min-width", `${minWidth}px`);
    /** @param {CodeRow} row */
    const cell = ({ number, text, total }) => {
      const line = el("span", "line", el("span", "dim", number.padStart(digits)), "  ", text);
      line.style.setProperty("--heat", `${total > 0 ? 6 + (50 * total) / this.#peak : 0}%`);
      return line;
    };
    this.table.setColumns([
      { ...shareColumn("Self", selection, false), key: undefined },
      { ...shareColumn("Total", selection, false), key: undefined },
      { title, cell },
    ]);
    setChildren(this.#notes, ...notes.map((note) => el("p", {}, note)));
    this.table.setRows(rows, -1, whyEmpty);
    this.#revealHottest(() => true);
  }
}

export class SourceView {
  #functions = new FunctionList({ id: "hottest" });
  /** @type {CodePane} */
  #source = new CodePane("source", (row) => this.#instructions.link(row.lines));
  /** @type {CodePane} */
  #instructions = new CodePane("instructions", (row) => this.#source.link(row.lines));
  element = el(
    "div",
    "panes code",
    this.#functions.table.element,
    this.#source.element,
    this.#instructions.element,
  );

  /** @param {ViewState} viewState */
  show(viewState) {
    const { selection, profile } = viewState;
    const { code: embedded, noSource } = profile.recording;
    const symbol =
      viewState.symbol >= 0 ? viewState.symbol : (functionsOf(selection)[0]?.symbol ?? 0);
    this.#functions.show(viewState, [shareColumn("Self", selection, false)], symbol);
    /** @param {number} wanted */
    const codeOf = (wanted) => embedded.find((code) => code.symbol === wanted);
    /** @param {string} format */
    const whyMissing = (format) =>
      noSource
        ? "This report was written with --no-source."
        : `This is included only for the hottest functions: try report -f ${format} --function.`;

    const code = codeOf(symbol);
    const lines = sourceRows(selection, symbol, code);
    const physicalFunctions = physicalFunctionsOf(selection, symbol).flatMap(
      (physical) => codeOf(physical) ?? [],
    );
    const physical = physicalFunctions.find((it) => it.instructions.length > 0);
    const isTextMissing = lines.length > 0 && !code?.text.length;
    const whyNoText = code ? "The source file was not found, or has changed." : whyMissing("lines");
    const notes = isTextMissing && !code?.notes.length ? [whyNoText] : [];
    this.#source.show(
      selection,
      `Source of ${profile.symbols[symbol].short}`,
      lines,
      profile.symbols[symbol].isRuntime
        ? "The profile holds only this function's name."
        : "The profile has no source lines for it: build with -g, or install the debug package.",
      lines.length > 0 ? [...notes, ...(code?.notes ?? [])] : [],
    );
    this.#instructions.show(
      selection,
      `Instructions of ${profile.symbols[physical?.symbol ?? symbol].short}`,
      physical ? instructionRows(selection, physical) : [],
      physicalFunctions[0]?.whyNoInstructions ?? whyMissing("annotate"),
      [],
    );
  }
}
