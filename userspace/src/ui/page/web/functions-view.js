// The three panes of sysprof 1.x: all functions, and the selected one's callers and descendants.

import { figure, nameCell, nameColumn, shareCell, shareColumn, twisty } from "./cells.js";
import { el } from "./dom.js";
import { callersOf, descendantsOf, functionsOf } from "./functions.js";
import { memo } from "./memo.js";
import { size } from "./numbers.js";
import { navigate, respond } from "./state.js";
import { Table } from "./table.js";
import { ROOT } from "./tree.js";

/** @import { Cost, FunctionCost, WeighedTree } from "./functions.js" */
/** @import { Scene } from "./scene.js" */
/** @import { TableColumn, TableSettings } from "./table.js" */

/** A table of the functions that match the search. */
export class FunctionList {
  /** @param {Pick<TableSettings<FunctionCost>, "id" | "onOpen">} settings */
  constructor(settings) {
    /** @type {Table<FunctionCost>} */
    this.table = new Table({
      label: "Functions",
      sortedBy: "Self",
      onSelect: ({ symbol }, event) => respond(event, { symbol }),
      ...settings,
    });
  }

  /**
   * @param {Scene} scene
   * @param {TableColumn<FunctionCost>[]} figures
   * @param {number} symbol
   */
  show({ selection, matches, profile }, figures, symbol) {
    this.table.setColumns([...figures, nameColumn("Function", profile.symbols)]);
    const rows = this.table.sorted(
      functionsOf(selection).filter((it) => matches?.[it.symbol] ?? true),
    );
    const cursor = rows.findIndex((row) => row.symbol === symbol);
    this.table.setRows(rows, cursor, "No function matches the search.");
  }
}

/** @typedef {Cost & {node: number, depth: number}} OutlineRow */

/** A node starts expanded if it has this share of the root's weight, up to this depth. */
const OPEN_SHARE = 0.1;
const OPEN_DEPTH = 24;

class Descendants {
  /** @type {WeighedTree | undefined} */
  #weighed;
  /** @type {Set<number>} Nodes toggled from their default expansion state. */
  #toggled = new Set();
  #compute = memo(descendantsOf);
  /** @type {Table<OutlineRow>} */
  table = new Table({
    id: "descendants",
    label: "Descendants",
    sortedBy: "Total",
    onSelect: (row, { target }) => {
      if (target instanceof Element && target.matches(".twisty")) this.#toggle(row);
    },
    onOpen: ({ symbol }) => navigate({ symbol }),
    onKey: (row, { key }) => this.#onKey(row, key),
    attributes: ({ depth }) => ({ "aria-level": depth + 1 }),
  });

  /**
   * @param {Scene} scene
   * @param {number} symbol
   */
  show({ selection, profile }, symbol) {
    const weighed = this.#compute(selection, symbol);
    const isNew = weighed !== this.#weighed;
    if (isNew) this.#toggled.clear();
    this.#weighed = weighed;
    /** @param {OutlineRow} row */
    const cell = (row) => {
      const name = nameCell(profile.symbols[row.symbol], (weighed.tree.call[row.node] & 1) === 1);
      const isLeaf = weighed.tree.firstChild[row.node] === ROOT;
      name.prepend(twisty(isLeaf ? undefined : this.#isOpen(row), row.depth));
      return name;
    };
    this.table.setColumns([
      shareColumn("Total", selection, false),
      shareColumn("Self", selection, false),
      { ...nameColumn("Descendants", profile.symbols), cell },
    ]);
    if (isNew) this.table.element.scrollTo(0, 0);
    this.#list(isNew ? -1 : (this.table.rows[this.table.cursor]?.node ?? -1));
  }

  /** @param {number} current The node under the cursor. */
  #list(current) {
    if (!this.#weighed) return;
    const { tree, own, total } = this.#weighed;
    /**
     * @param {number} node
     * @param {number} depth
     */
    const rowOf = (node, depth) => {
      return { node, depth, symbol: tree.symbol(node), self: own[node], total: total[node] };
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
    const deepest = rows.reduce((most, row) => Math.max(most, row.depth), 0);
    this.table.element.style.setProperty("--least-width", `${300 + 12 * deepest}px`);
    const cursor = rows.findIndex((row) => row.node === current);
    this.table.setRows(rows, cursor, "The function is on none of these stacks.");
  }

  /** @param {OutlineRow} row */
  #isOpen({ node, depth, total }) {
    const isHot = total >= OPEN_SHARE * (this.#weighed?.total[ROOT] ?? 0) && depth < OPEN_DEPTH;
    return isHot !== this.#toggled.has(node);
  }

  /** @param {OutlineRow} row */
  #toggle({ node }) {
    if (!this.#toggled.delete(node)) this.#toggled.add(node);
    this.#list(node);
  }

  /**
   * @param {OutlineRow} row
   * @param {string} key
   */
  #onKey(row, key) {
    if (!this.#weighed || (key !== "ArrowLeft" && key !== "ArrowRight")) return false;
    const { firstChild, parent } = this.#weighed.tree;
    const canToggle = firstChild[row.node] !== ROOT && this.#isOpen(row) === (key === "ArrowLeft");
    if (canToggle) this.#toggle(row);
    else if (key === "ArrowLeft") this.#list(parent[row.node]);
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

  /** @param {Scene} scene */
  show(scene) {
    const { selection, profile } = scene;
    const functions = functionsOf(selection);
    /** @type {TableColumn<FunctionCost>[]} */
    const figures = [shareColumn("Self", selection, true), shareColumn("Total", selection, true)];
    if (selection.measure.name === "wall") {
      const key = (/** @type {FunctionCost} */ row) => row.waiting;
      const cell = (/** @type {FunctionCost} */ row) => shareCell(row.waiting, selection, false);
      figures.splice(1, 0, { title: "Waiting", width: "76px", isFigure: true, key, cell });
    }
    if (functions.some((cost) => cost.bytes > 0)) {
      const key = (/** @type {FunctionCost} */ row) => row.bytes;
      const cell = (/** @type {FunctionCost} */ { bytes }) =>
        figure(bytes, bytes ? size(bytes) : "");
      figures.push({ title: "Read", width: "84px", isFigure: true, key, cell });
    }
    this.#functions.show(scene, figures, scene.symbol);

    const symbol = Math.max(scene.symbol, 0);
    this.#callers.setColumns([
      shareColumn("Self", selection, true),
      shareColumn("Total", selection, true),
      nameColumn("Callers", profile.symbols),
    ]);
    const whyEmpty = symbol === 0 ? "Select a function to see who calls it." : "No callers.";
    this.#callers.setRows(this.#callers.sorted(callersOf(selection, symbol)), -1, whyEmpty);
    this.#descendants.show(scene, symbol);
  }
}
