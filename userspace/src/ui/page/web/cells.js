// The cells and columns that several tables have. A figure keeps its exact value in `data-value`.

import { colorOf, swatch } from "./colors.js";
import { el } from "./dom.js";
import { amount, percent } from "./numbers.js";

/** @import { Sym } from "./data.js" */
/** @import { Selection } from "./selection.js" */
/** @import { TableColumn } from "./table.js" */

/**
 * @param {number} value
 * @param {string} text
 */
export function figure(value, text, className = "") {
  return el("span", { class: `figure ${className}`, "data-value": value }, text);
}

/**
 * A share of the selection, over a bar of that length.
 * @param {number} weight
 * @param {Selection} selection
 * @param {boolean} withAmount
 */
export function shareCell(weight, { weight: whole, measure }, withAmount) {
  const cell = figure(weight, "", "share");
  if (weight === 0) return cell;
  cell.style.setProperty("--share", `${(100 * weight) / whole}%`);
  cell.title = amount(weight, measure.unit);
  if (withAmount) cell.append(el("span", "dim", cell.title));
  cell.append(el("span", "percent", percent(weight, whole)));
  return cell;
}

/**
 * @template {{self: number, total: number}} Row
 * @param {"Self" | "Total"} title
 * @param {Selection} selection
 * @param {boolean} withAmount
 * @returns {TableColumn<Row>}
 */
export function shareColumn(title, selection, withAmount) {
  const key = (/** @type {Row} */ row) => (title === "Self" ? row.self : row.total);
  const cell = (/** @type {Row} */ row) => shareCell(key(row), selection, withAmount);
  return { title, width: withAmount ? "124px" : "66px", isFigure: true, key, cell };
}

/**
 * The short name, with the full one as its tooltip.
 * @param {Sym} symbol
 */
export function nameCell(symbol, isInlined = false) {
  // The name of a Python function ends with its file.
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
 * The triangle that opens a row of an outline.
 * @param {boolean | undefined} isOpen Nothing for a row that has no children.
 * @param {number} depth
 */
export function twisty(isOpen, depth) {
  const element = el("span", isOpen === undefined ? "indent" : `indent twisty ${isOpen}`);
  element.style.marginLeft = `${depth * 12}px`;
  return element;
}
