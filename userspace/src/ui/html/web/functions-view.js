// The three panes of sysprof 1.x: all functions, and the selected one's callers and descendants.

import { isInlinedCall } from "./analysis/data.js";
import { descendantsOf } from "./analysis/descendants.js";
import { callersOf, functionsOf } from "./analysis/functions.js";
import { memo } from "./analysis/memo.js";
import { expander, nameCell, nameColumn, numberCell, shareCell, shareColumn } from "./cells.js";
import { el } from "./dom.js";
import { size } from "./numbers.js";
import { isOpen, navigate, selectFunction, selecting, setEntry, state } from "./state.js";
import { Table } from "./table.js";
import { whyAbsent } from "./view-state.js";

/** @import { Branch } from "./analysis/descendants.js" */
/** @import { Cost, FunctionCost } from "./analysis/functions.js" */
/** @import { TableColumn, TableSettings } from "./table.js" */
/** @import { ViewState } from "./view-state.js" */

/** A table of the functions that match the search. */
export class FunctionList {
  /** @param {Pick<TableSettings<FunctionCost>, "id" | "onOpen">} settings */
  constructor(settings) {
    /** @type {Table<FunctionCost>} */
    this.table = new Table({
      label: "Functions",
      sortedBy: ["Self"],
      idOf: ({ symbol }) => symbol,
      onSelect: ({ symbol }, gesture) => selectFunction(symbol, gesture),
      ...settings,
    });
  }

  /**
   * @param {ViewState} viewState
   * @param {TableColumn<FunctionCost>[]} columns
   */
  show(viewState, columns) {
    const { selection, profile, symbol } = viewState;
    this.table.setColumns([...columns, nameColumn("Function", profile.symbols)]);
    this.table.show({
      rows: this.table.sorted(matchingFunctions(viewState)),
      subject: [selection, state.search],
      selected: symbol,
      whyEmpty: "No function matches the search.",
    });
  }
}

/** @param {ViewState} viewState */
export function matchingFunctions({ selection, matches }) {
  return functionsOf(selection).filter((it) => matches?.[it.symbol] ?? true);
}

/** A branch starts open if it has at least this share of the root's weight, up to this depth. */
const OPEN_SHARE = 0.1;
const OPEN_DEPTH = 24;

class Descendants {
  #rootTotal = 0;
  #compute = memo(descendantsOf);
  /** @type {Table<Branch>} */
  table = new Table({
    onSelect: ({ symbol }, gesture) => selectFunction(symbol, gesture),
    id: "descendants",
    label: "Descendants",
    sortedBy: ["Total"],
    idOf: ({ id }) => id,
    selectsOnEnter: true,
    onExpand: (branch) => this.#toggle(branch),
    onKey: (branch, key) => this.#onKey(branch, key),
    attributes: ({ depth }) => ({ "aria-level": depth + 1 }),
  });

  /**
   * @param {ViewState} viewState
   * @param {number} symbol
   */
  show(viewState, symbol) {
    const { selection, profile } = viewState;
    const root = this.#compute(selection, symbol);
    this.#rootTotal = root.total;
    /** @param {Branch} branch */
    const cell = (branch) => {
      const name = nameCell(profile.symbols[branch.symbol], isInlinedCall(branch.frameKey));
      name.prepend(expander(branch.isLeaf ? undefined : this.#isOpen(branch), branch.depth));
      return name;
    };
    this.table.setColumns([
      shareColumn("Total", selection, false),
      shareColumn("Self", selection, false),
      { ...nameColumn("Descendants", profile.symbols), cell },
    ]);
    const rows = [];
    const pending = root.total > 0 ? [root] : [];
    for (let branch = pending.pop(); branch; branch = pending.pop()) {
      rows.push(branch);
      const children = this.#isOpen(branch) ? this.table.sorted(branch.children()) : [];
      for (const child of children.reverse()) pending.push(child);
    }
    const deepest = rows.reduce((max, row) => Math.max(max, row.depth), 0);
    this.table.element.style.setProperty("--min-width", `${300 + 12 * deepest}px`);
    const whyEmpty = rows.length > 0 ? "" : whyAbsent(viewState, symbol);
    this.table.show({ rows, subject: [root], whyEmpty });
  }

  /** @param {Branch} branch */
  #isOpen({ id, depth, total }) {
    return isOpen(`d${id}`, total >= OPEN_SHARE * this.#rootTotal && depth < OPEN_DEPTH);
  }

  /** @param {Branch} branch */
  #toggle(branch) {
    setEntry("open", `d${branch.id}`, !this.#isOpen(branch));
  }

  /**
   * @param {Branch} branch
   * @param {string} key
   */
  #onKey(branch, key) {
    if (key !== "ArrowLeft" && key !== "ArrowRight") return false;
    if (!branch.isLeaf && this.#isOpen(branch) === (key === "ArrowLeft")) this.#toggle(branch);
    else if (key === "ArrowLeft") this.table.moveCursor(branch.parent ?? branch);
    return true;
  }
}

export class FunctionsView {
  #functions = new FunctionList({
    id: "functions",
    onOpen: ({ symbol }, gesture) =>
      navigate({ ...(symbol !== state.symbol && selecting(symbol)), view: "source" }, gesture),
  });
  /** @type {Table<Cost>} */
  #callers = new Table({
    id: "callers",
    label: "Callers",
    sortedBy: ["Total"],
    selectsOnEnter: true,
    idOf: ({ symbol }) => symbol,
    onSelect: ({ symbol }, gesture) => selectFunction(symbol, gesture),
  });
  #callersOf = memo(callersOf);
  #descendants = new Descendants();
  list = this.#functions.table;
  element = el(
    "div",
    "panes three",
    this.list.element,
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
    this.#functions.show(viewState, columns);

    const symbol = Math.max(viewState.symbol, 0); // the root, if no function is selected
    this.#callers.setColumns([
      shareColumn("Self", selection, true),
      shareColumn("Total", selection, true),
      nameColumn("Callers", profile.symbols),
    ]);
    this.#callers.show({
      rows: symbol === 0 ? [] : this.#callers.sorted(this.#callersOf(selection, symbol)),
      subject: [selection, symbol],
      whyEmpty: viewState.symbol < 0 ? "Select a function to see who calls it." : "No callers.",
    });
    this.#descendants.show(viewState, symbol);
  }
}
