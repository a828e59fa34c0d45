// Views for comparing two profiles: a differential flame graph and a table of per-function changes.

import { nameCell, nameColumn, numberCell } from "./cells.js";
import { colorOfDelta } from "./colors.js";
import { isInlinedCall, symbolOf } from "./data.js";
import { el } from "./dom.js";
import { Flame } from "./flame.js";
import { diffTree } from "./flame-tree.js";
import { memo } from "./memo.js";
import { formatWeight } from "./numbers.js";
import { applyInput, state } from "./state.js";
import { Table } from "./table.js";
import { matchesOf, selectedSymbol } from "./view-state.js";

/** @import { Change, Comparison, Delta } from "./data.js" */
/** @import { TableColumn } from "./table.js" */

/**
 * @param {Comparison} comparison
 * @param {number} value
 */
function formatValue({ unit }, value) {
  if (unit === "percent") return `${value.toFixed(1)}%`;
  return value === 0 ? "0" : formatWeight(value, unit);
}

/**
 * Formats a difference. Differences of percentages are in points.
 * @param {Comparison} comparison
 * @param {string} sign
 * @param {number} value
 */
function formatDelta(comparison, sign, value) {
  if (value === 0) return "0";
  return sign + formatValue(comparison, Math.abs(value)).replace("%", " pt");
}

/**
 * @param {Comparison} comparison
 * @param {Delta} delta
 */
function changeCell(comparison, { before, after, isSignificant }) {
  const isMore = after > before;
  const text = formatDelta(comparison, isMore ? "+" : "−", after - before);
  return numberCell(after - before, text, isSignificant ? (isMore ? "more" : "less") : "dim");
}

/** @param {Delta | undefined} delta */
function relativeChange(delta) {
  if (!delta?.isSignificant) return "";
  const { before, after } = delta;
  if (before === 0 || after === 0) return before === 0 ? "new" : "gone";
  return `${after > before ? "+" : "−"}${((100 * Math.abs(after - before)) / before).toFixed(0)}%`;
}

/**
 * @param {Comparison} comparison
 * @param {Delta} delta
 */
export function describeDelta(comparison, delta) {
  const sides = [delta.before, delta.after].map((value) => formatValue(comparison, value));
  const margin = formatDelta(comparison, "±", delta.noise);
  const noise = `${delta.isSignificant ? "" : "within "}noise ${margin}`;
  return [`${sides.join(" → ")} `, changeCell(comparison, delta), el("span", "dim", ` (${noise})`)];
}

export class DiffFlameView {
  #flame = new Flame();
  #rootOf = memo(diffTree);
  element = this.#flame.element;

  /** @param {Comparison} comparison */
  show(comparison) {
    const { symbols, flames } = comparison;
    this.#flame.show({
      root: this.#rootOf(flames[state.shape === "before" ? 0 : 1]),
      symbols,
      symbol: selectedSymbol(symbols),
      matches: matchesOf(symbols, state.search),
      color: ({ delta }) => (delta ? colorOfDelta(delta) : "same"),
      suffix: ({ delta }) => relativeChange(delta),
      tooltipContent: ({ frameKey, delta }) => [
        nameCell(symbols[symbolOf(frameKey)], isInlinedCall(frameKey)),
        el("p", "delta", ...(delta ? describeDelta(comparison, delta) : [])),
      ],
    });
  }
}

export class ChangesView {
  /** @type {Table<Change>} */
  #table = new Table({
    id: "changes",
    label: "Changes by function",
    onSelect: ({ symbol }, event) => applyInput(event, { symbol }),
  });
  element = this.#table.element;

  /** @param {Comparison} comparison */
  show(comparison) {
    const { symbols, changes } = comparison;
    /**
     * @param {string} title
     * @param {(change: Change) => number} key
     * @param {(change: Change) => Node} [cell]
     * @returns {TableColumn<Change>}
     */
    const column = (
      title,
      key,
      cell = (it) => numberCell(key(it), formatValue(comparison, key(it))),
    ) => {
      return { title, width: "104px", isNumeric: true, key, cell };
    };
    /**
     * @param {string} title
     * @param {"self" | "total"} part
     */
    const columnsOf = (title, part) => [
      column(`${title} before`, (it) => it[part].before),
      column(`${title} after`, (it) => it[part].after),
      column(
        `${title} change`,
        (it) => it[part].after - it[part].before,
        (it) => changeCell(comparison, it[part]),
      ),
    ];
    /** @param {Change} change */
    const noise = ({ self }) =>
      numberCell(self.noise, formatDelta(comparison, "±", self.noise), "dim");
    this.#table.setColumns([
      ...columnsOf("Self", "self"),
      { ...column("Noise", (it) => it.self.noise, noise), width: "84px" },
      ...columnsOf("Total", "total"),
      nameColumn("Function", symbols),
    ]);
    const matches = matchesOf(symbols, state.search);
    /**
     * Ranks significant changes in self weight first, then significant changes in total.
     * @param {Change} change
     */
    const rank = ({ self, total }) => (self.isSignificant ? 0 : total.isSignificant ? 1 : 2);
    const found = changes.filter(({ symbol }) => matches?.[symbol] ?? true);
    const rows = this.#table.sorted(found.sort((a, b) => rank(a) - rank(b)));
    const cursor = rows.findIndex(({ symbol }) => symbol === state.symbol);
    this.#table.setRows(rows, cursor, "No function matches the search.");
  }
}
