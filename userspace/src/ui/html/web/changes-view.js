// Views for comparing two profiles: a differential flame graph and a table of per-function changes.

import { isInlinedCall } from "./analysis/data.js";
import { diffTree, followPath } from "./analysis/flame-tree.js";
import { memo } from "./analysis/memo.js";
import { nameCell, nameColumn, numberCell } from "./cells.js";
import { colorOfDelta } from "./colors.js";
import { el } from "./dom.js";
import { Flame } from "./flame.js";
import { formatWeight, withCommas } from "./numbers.js";
import { selectFunction, state } from "./state.js";
import { Table } from "./table.js";
import { matchesOf, selectedSymbol } from "./view-state.js";

/** @import { Change, Comparison, Delta } from "./analysis/data.js" */
/** @import { FlameNode } from "./analysis/flame-tree.js" */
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

/**
 * Returns the symbol under which the comparison counts the selected function, or -1.
 * @param {Comparison} comparison
 */
export function comparedSymbol({ symbols, merged }) {
  return merged.find(([symbol]) => symbol === state.symbol)?.[1] ?? selectedSymbol(symbols);
}

const diffRootOf = memo(diffTree);
const diffZoomPathOf = memo((/** @type {FlameNode} */ root, /** @type {number[]} */ zoom) =>
  followPath(root, zoom, () => false),
);

/**
 * Returns the path from the root to the zoomed box.
 * @param {Comparison} comparison
 */
export function diffZoomOf({ flames }) {
  return diffZoomPathOf(diffRootOf(flames[state.shape === "before" ? 0 : 1]), state.zoom);
}

export class DiffFlameView {
  list = new Flame();
  element = this.list.element;

  /** @param {Comparison} comparison */
  show(comparison) {
    const { symbols } = comparison;
    const zoom = diffZoomOf(comparison);
    this.list.show({
      zoom,
      picked: followPath(zoom[0], state.box, () => false).at(-1),
      isInverted: false,
      subject: [],
      symbols,
      symbol: comparedSymbol(comparison),
      matches: matchesOf(symbols, state.search),
      label: ({ symbol }) => symbols[symbol].short,
      color: ({ delta }) => (delta ? colorOfDelta(delta) : "same"),
      suffix: ({ delta }) => relativeChange(delta),
      tooltipContent: ({ symbol, frameKey, delta }) => [
        nameCell(symbols[symbol], isInlinedCall(frameKey)),
        el("p", "delta", ...(delta ? describeDelta(comparison, delta) : [])),
      ],
    });
  }
}

/** Ranks significant changes in self weight first, then significant changes in total. */
const ranksOf = memo((/** @type {Change[]} */ changes) => {
  /** @param {Change} change */
  const group = ({ self, total }) => (self.isSignificant ? 0 : total.isSignificant ? 1 : 2);
  return new Map(
    changes.toSorted((a, b) => group(a) - group(b)).map((it, index) => [it, index + 1]),
  );
});

export class ChangesView {
  /** @type {Table<Change>} */
  list = new Table({
    id: "changes",
    label: "Changes by function",
    sortedBy: ["Rank"],
    idOf: ({ symbol }) => symbol,
    onSelect: ({ symbol }, gesture) => selectFunction(symbol, gesture),
  });
  element = this.list.element;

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
      return { title, width: "clamp(94px, 8vw, 104px)", isNumeric: true, key, cell };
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
    const ranks = ranksOf(changes);
    const rank = (/** @type {Change} */ change) => ranks.get(change) ?? 0;
    this.list.setColumns([
      {
        title: "Rank",
        width: "60px",
        key: rank,
        cell: (it) => el("span", "dim", withCommas(rank(it))),
      },
      ...columnsOf("Self", "self"),
      { ...column("Noise", (it) => it.self.noise, noise), width: "84px" },
      ...columnsOf("Total", "total"),
      nameColumn("Function", symbols),
    ]);
    const matches = matchesOf(symbols, state.search);
    this.list.show({
      rows: this.list.sorted([...ranks.keys()].filter(({ symbol }) => matches?.[symbol] ?? true)),
      subject: [state.search],
      selected: comparedSymbol(comparison),
      whyEmpty: "No function matches the search.",
    });
  }
}
