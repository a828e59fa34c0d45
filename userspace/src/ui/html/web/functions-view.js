// The three panes of sysprof 1.x: all functions, and the selected one's callers and descendants.

import { expander, nameCell, nameColumn, numberCell, shareCell, shareColumn } from "./cells.js";
import { el } from "./dom.js";
import { callersOf, descendantsOf, functionsOf } from "./functions.js";
import { memo } from "./memo.js";
import { size } from "./numbers.js";
import { applyInput, navigate } from "./state.js";
import { Table } from "./table.js";
import { ROOT } from "./tree.js";

/** @import { Cost, FunctionCost, WeightedTree } from "./functions.js" */
/** @import { ViewState } from "./view-state.js" */
/** @import { TableColumn, TableSettings } from "./table.js" */

/** A table of the functions that match the search. */
export class FunctionList {
  /** @param {Pick<TableSettings<FunctionCost>, "id" | "onOpen">} settings */
  constructor(settings) {
    /** @type {Table<FunctionCost>} */
    this.table = new Table({
      label: "Functions",
      sortedBy: "Self",
      onSelect: ({ symbol }, event) => applyInput(event, { symbol }),
      ...settings,
    });
  }

  /**
   * @param {ViewState} viewState
   * @param {TableColumn<FunctionCost>[]} columns
   * @param {number} symbol
   */
  show({ selection, matches, profile }, columns, symbol) {
    this.table.setColumns([...columns, nameColumn("Function", profile.symbols)]);
    const rows = this.table.sorted(
      functionsOf(selection).filter((it) => matches?.[it.symbol] ?? true),
    );
    const cursor = rows.findIndex((row) => row.symbol === symbol);
    this.table.setRows(rows, cursor, "No function matches the search.");
  }
}

/** @typedef {Cost & {node: number, depth: number}} TreeRow */

/** A node starts expanded if it has at least this share of the root's weight, up to this depth. */
const OPEN_SHARE = 0.1;
const OPEN_DEPTH = 24;

class Descendants {
  /** @type {WeightedTree | undefined} */
  #weighted;
  /** @type {Set<number>} Nodes toggled from their default expansion state. */
  #toggled = new Set();
  #compute = memo(descendantsOf);
  /** @type {Table<TreeRow>} */
  table = new Table({
    id: "descendants",
    label: "Descendants",
    sortedBy: "Total",
    onSelect: (row, { target }) => {
      if (target instanceof Element && target.matches(".expander")) this.#toggle(row);
    },
    onOpen: ({ symbol }) => navigate({ symbol }),
    onKey: (row, { key }) => this.#onKey(row, key),
    attributes: ({ depth }) => ({ "aria-level": depth + 1 }),
  });

  /**
   * @param {ViewState} viewState
   * @param {number} symbol
   */
  show({ selection, profile }, symbol) {
    const weighted = this.#compute(selection, symbol);
    const isNew = weighted !== this.#weighted;
    if (isNew) this.#toggled.clear();
    this.#weighted = weighted;
    /** @param {TreeRow} row */
    const cell = (row) => {
      const name = nameCell(profile.symbols[row.symbol], weighted.tree.isInlined(row.node));
      const isLeaf = weighted.tree.firstChild[row.node] === ROOT;
      name.prepend(expander(isLeaf ? undefined : this.#isOpen(row), row.depth));
      return name;
    };
    this.table.setColumns([
      shareColumn("Total", selection, false),
      shareColumn("Self", selection, false),
      { ...nameColumn("Descendants", profile.symbols), cell },
    ]);
    if (isNew) this.table.element.scrollTo(0, 0);
    this.#showRows(isNew ? -1 : (this.table.rows[this.table.cursor]?.node ?? -1));
  }

  /** @param {number} cursorNode The node under the cursor. */
  #showRows(cursorNode) {
    if (!this.#weighted) return;
    const { tree, selfWeight, total } = this.#weighted;
    /**
     * @param {number} node
     * @param {number} depth
     */
    const rowOf = (node, depth) => {
      return { node, depth, symbol: tree.symbol(node), self: selfWeight[node], total: total[node] };
    };
    const rows = [];
    const pending = total[ROOT] > 0 ? [rowOf(ROOT, 0)] : [];
    for (let row = pending.pop(); row; row = pending.pop()) {
      rows.push(row);
      if (!this.#isOpen(row)) continue;
      const depth = row.depth + 1;
      const children = this.table.sorted(tree.children(row.node).map((it) => rowOf(it, depth)));
      for (const child of children.reverse()) pending.push(child);
    }
    const deepest = rows.reduce((max, row) => Math.max(max, row.depth), 0);
    this.table.element.style.setProperty("--min-width", `${300 + 12 * deepest}px`);
    const cursor = rows.findIndex((row) => row.node === cursorNode);
    this.table.setRows(rows, cursor, "The function is on none of these stacks.");
  }

  /** @param {TreeRow} row */
  #isOpen({ node, depth, total }) {
    const isHot = total >= OPEN_SHARE * (this.#weighted?.total[ROOT] ?? 0) && depth < OPEN_DEPTH;
    return isHot !== this.#toggled.has(node);
  }

  /** @param {TreeRow} row */
  #toggle({ node }) {
    if (!this.#toggled.delete(node)) this.#toggled.add(node);
    this.#showRows(node);
  }

  /**
   * @param {TreeRow} row
   * @param {string} key
   */
  #onKey(row, key) {
    if (!this.#weighted || (key !== "ArrowLeft" && key !== "ArrowRight")) return false;
    const { firstChild, parent } = this.#weighted.tree;
    const canToggle = firstChild[row.node] !== ROOT && this.#isOpen(row) === (key === "ArrowLeft");
    if (canToggle) this.#toggle(row);
    else if (key === "ArrowLeft") this.#showRows(parent[row.node]);
    return true;
  }
}

export class FunctionsView {
  #functions = new FunctionList({
    id: "functions",
    onOpen: ({ symbol }) => navigate({ symbol, view: "source" }),
  });
  /** @type {Table<Cost>} */
  #callers = new Table({
    id: "callers",
    label: "Callers",
    sortedBy: "Total",
    onOpen: ({ symbol }) => navigate({ symbol }),
  });
  #descendants = new Descendants();
  element = el(
    "div",
    "panes three",
    this.#functions.table.element,
    this.#callers.element,
    this.#descendants.table.element,
  );

  /** @param {ViewState} viewState */
  show(viewState) {
    const { selection, profile } = viewState;
    const functions = functionsOf(selection);
    /** @type {TableColumn<FunctionCost>[]} */
    const columns = [shareColumn("Self", selection, true), shareColumn("Total", selection, true)];
    if (selection.measure.name === "wall") {
      const key = (/** @type {FunctionCost} */ row) => row.waiting;
      const cell = (/** @type {FunctionCost} */ row) => shareCell(row.waiting, selection, false);
      columns.splice(1, 0, { title: "Waiting", width: "76px", isNumeric: true, key, cell });
    }
    if (functions.some((cost) => cost.bytes > 0)) {
      const key = (/** @type {FunctionCost} */ row) => row.bytes;
      const cell = (/** @type {FunctionCost} */ { bytes }) =>
        numberCell(bytes, bytes ? size(bytes) : "");
      columns.push({ title: "Read", width: "84px", isNumeric: true, key, cell });
    }
    this.#functions.show(viewState, columns, viewState.symbol);

    const symbol = Math.max(viewState.symbol, 0); // the root, if no function is selected
    this.#callers.setColumns([
      shareColumn("Self", selection, true),
      shareColumn("Total", selection, true),
      nameColumn("Callers", profile.symbols),
    ]);
    const whyEmpty = symbol === 0 ? "Select a function to see who calls it." : "No callers.";
    this.#callers.setRows(this.#callers.sorted(callersOf(selection, symbol)), -1, whyEmpty);
    this.#descendants.show(viewState, symbol);
  }
}
