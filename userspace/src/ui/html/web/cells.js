// Table cells, columns and chips shared by the views. Numbers keep their exact value in `data-value`.

import { colorOf, swatch } from "./colors.js";
import { button, el } from "./dom.js";
import { formatWeight, percent } from "./numbers.js";
import { navigate } from "./state.js";

/** @import { Sym } from "./analysis/data.js" */
/** @import { Selection } from "./analysis/selection.js" */
/** @import { State } from "./state.js" */
/** @import { TableColumn } from "./table.js" */

/**
 * @param {number} value
 * @param {string} text
 */
export function numberCell(value, text, className = "") {
  return el("span", { class: `figure ${className}`, "data-value": value }, text);
}

/**
 * Creates a cell showing a percentage of the selection, with a proportional bar.
 * @param {number} weight
 * @param {Pick<Selection, "weight" | "measure">} selection
 * @param {boolean} withWeight
 */
export function shareCell(weight, { weight: whole, measure }, withWeight) {
  const cell = numberCell(weight, "", "share");
  if (weight === 0) return cell;
  cell.style.setProperty("--share", `${(100 * weight) / whole}%`);
  cell.title = formatWeight(weight, measure.unit);
  if (withWeight) cell.append(el("span", "dim", cell.title));
  cell.append(el("span", "percent", percent(weight, whole)));
  return cell;
}

/**
 * @template {{self: number, total: number}} Row
 * @param {"Self" | "Total"} title
 * @param {Selection} selection
 * @param {boolean} withWeight
 * @returns {TableColumn<Row>}
 */
export function shareColumn(title, selection, withWeight) {
  const key = (/** @type {Row} */ row) => (title === "Self" ? row.self : row.total);
  const cell = (/** @type {Row} */ row) => shareCell(key(row), selection, withWeight);
  const width = selection.measure.unit === "microseconds" ? "134px" : "124px";
  return { title, width: withWeight ? width : "66px", isNumeric: true, key, cell };
}

/**
 * Creates a cell with the short name, and the full name as its tooltip.
 * @param {Sym} symbol
 */
export function nameCell(symbol, isInlined = false) {
  // A Python function's name already ends with its file.
  const file = symbol.short.endsWith(`(${symbol.file})`) ? "" : symbol.file;
  return el(
    "span",
    { class: "name", title: symbol.name },
    swatch(colorOf(symbol, isInlined)),
    el("span", "text", symbol.short),
    el("span", "aside", isInlined ? "inlined" : file),
  );
}

/**
 * @template {{symbol: number}} Row
 * @param {string} title
 * @param {Sym[]} symbols
 * @returns {TableColumn<Row>}
 */
export function nameColumn(title, symbols) {
  return {
    title,
    key: (row) => symbols[row.symbol].short.toLowerCase(),
    cell: (row) => nameCell(symbols[row.symbol]),
  };
}

/**
 * Creates the expand/collapse triangle of a tree row.
 * @param {boolean | undefined} isOpen `undefined` for a leaf.
 * @param {number} depth
 */
export function expander(isOpen, depth) {
  const element = el("span", isOpen === undefined ? "indent" : `indent expander ${isOpen}`);
  element.style.marginLeft = `${depth * 12}px`;
  return element;
}

/**
 * Creates a button that names a filter, and removes it.
 * @param {string} id
 * @param {string} text
 * @param {Partial<State>} undo
 */
export function chip(id, text, undo) {
  return button(text, () => navigate(undo), { id, class: "chip", title: `Undo: ${text}` });
}
