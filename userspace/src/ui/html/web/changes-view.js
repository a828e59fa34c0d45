// Views for comparing two profiles: a differential flame graph and a table of per-function changes.

import { diffTree } from "./branches.js";
import { nameCell, nameColumn, numberCell } from "./cells.js";
import { colorOfShift } from "./colors.js";
import { el } from "./dom.js";
import { Flame } from "./flame.js";
import { memo } from "./memo.js";
import { amount } from "./numbers.js";
import { matchesOf, selectedSymbol } from "./scene.js";
import { applyInput, state } from "./state.js";
import { Table } from "./table.js";

/** @import { Change, Comparison, Shift } from "./data.js" */
/** @import { TableColumn } from "./table.js" */

/**
 * @param {Comparison} comparison
 * @param {number} value
 */
function formatValue({ unit }, value) {
  if (unit === "percent") return `${value.toFixed(1)}%`;
  return value === 0 ? "0" : amount(value, unit);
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
 * @param {Shift} shift
 */
function changeCell(comparison, { before, after, isReal }) {
  const isMore = after > before;
  const text = formatDelta(comparison, isMore ? "+" : "−", after - before);
  return numberCell(after - before, text, isReal ? (isMore ? "more" : "less") : "dim");
}

/** @param {Shift | undefined} shift */
function relativeChange(shift) {
  if (!shift?.isReal) return "";
  const { before, after } = shift;
  if (before === 0 || after === 0) return before === 0 ? "new" : "gone";
  return `${after > before ? "+" : "−"}${((100 * Math.abs(after - before)) / before).toFixed(0)}%`;
}

/**
 * @param {Comparison} comparison
 * @param {Shift} shift
 */
export function describeShift(comparison, shift) {
  const sides = [shift.before, shift.after].map((value) => formatValue(comparison, value));
  const noise = `${shift.isReal ? "" : "within "}noise ${formatDelta(comparison, "±", shift.noise)}`;
  return [`${sides.join(" → ")} `, changeCell(comparison, shift), el("span", "dim", ` (${noise})`)];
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
      color: ({ shift }) => (shift ? colorOfShift(shift) : "same"),
      suffix: ({ shift }) => relativeChange(shift),
      describe: ({ call, shift }) => [
        nameCell(symbols[call >> 1], (call & 1) === 1),
        el("p", "shift", ...(shift ? describeShift(comparison, shift) : [])),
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
    /** @param {Change} change Ranks significant self changes first, then total ones. */
    const rank = ({ self, total }) => (self.isReal ? 0 : total.isReal ? 1 : 2);
    const found = changes.filter(({ symbol }) => matches?.[symbol] ?? true);
    const rows = this.#table.sorted(found.sort((a, b) => rank(a) - rank(b)));
    const cursor = rows.findIndex(({ symbol }) => symbol === state.symbol);
    this.#table.setRows(rows, cursor, "No function matches the search.");
  }
}
