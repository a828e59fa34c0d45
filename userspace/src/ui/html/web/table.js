// A sortable, virtualized table with a cursor: only the visible rows have DOM elements.

import { button, el, setChildren } from "./dom.js";
import { state, updateState } from "./state.js";

/**
 * @template Row
 * @typedef {object} TableColumn
 * @property {string} title
 * @property {(row: Row) => Node | string} cell
 * @property {(row: Row) => number | string} [key] Sort key, if the column is sortable.
 * @property {boolean} [isNumeric] Right-aligned, and sorted descending by default.
 * @property {string} [width] Defaults to the remaining width.
 * @property {Node} [heading] Appended to the title.
 */

/**
 * @template Row
 * @typedef {object} TableSettings
 * @property {string} id
 * @property {string} label
 * @property {string} [sortedBy] Title of the initial sort column.
 * @property {number} [rowHeight]
 * @property {(row: Row, event: MouseEvent | KeyboardEvent) => void} [onSelect] On a cursor move.
 * @property {(row: Row) => void} [onOpen] On Enter or a double click.
 * @property {(row: Row, event: KeyboardEvent) => boolean} [onKey] Returns true if handled.
 * @property {(row: Row) => Record<string, string | number | boolean>} [attributes]
 */

/** Extra rows rendered outside the viewport, so that scrolling shows no gap. */
const OVERSCAN_ROWS = 4;

/** @template Row */
export class Table {
  /** @type {TableColumn<Row>[]} */
  columns = [];
  /** @type {Row[]} */
  rows = [];
  cursor = -1;
  #head = el("div", { class: "row head", role: "row" });
  #body = el("div", { class: "body", role: "rowgroup" });
  #note = el("p", "note");

  /** @param {TableSettings<Row>} settings */
  constructor(settings) {
    const { id, label, rowHeight = 24 } = settings;
    this.settings = settings;
    this.rowHeight = rowHeight;
    this.element = el("div", {
      id,
      class: "table",
      role: "grid",
      tabindex: 0,
      "aria-label": label,
    });
    this.element.append(this.#head, this.#body, this.#note);
    this.element.style.setProperty("--row", `${rowHeight}px`);
    this.element.addEventListener("scroll", () => this.draw());
    this.element.addEventListener("keydown", (event) => this.#onKey(event));
    this.#body.addEventListener("click", (event) => this.#onClick(event));
    new ResizeObserver(() => this.draw()).observe(this.element);
  }

  /** Returns the sort column from the state, and 1 or -1 for the direction. */
  #order() {
    const orders = state.sort.split(" ").map((order) => order.split(":"));
    const [, index, direction] = orders.find(([id]) => id === this.settings.id) ?? [];
    const column =
      this.columns[Number(index)] ?? this.columns.find((it) => it.title === this.settings.sortedBy);
    const isDown = direction ? direction === "down" : column?.isNumeric;
    return { column, sign: isDown ? -1 : 1 };
  }

  /** @param {TableColumn<Row>} column */
  #sortBy(column) {
    const { id } = this.settings;
    const current = this.#order();
    const isDown = current.column === column ? current.sign > 0 : column.isNumeric;
    const others = state.sort.split(" ").filter((order) => order && !order.startsWith(`${id}:`));
    const order = `${id}:${this.columns.indexOf(column)}:${isDown ? "down" : "up"}`;
    updateState({ sort: [...others, order].join(" ") });
  }

  /**
   * Returns the rows in the table's sort order. Call `setColumns` first.
   * @param {Row[]} rows
   */
  sorted(rows) {
    const { column, sign } = this.#order();
    const key = column?.key;
    if (!key) return rows;
    const keyed = rows.map((row) => ({ row, key: key(row) }));
    keyed.sort((a, b) => sign * (Number(a.key > b.key) - Number(a.key < b.key)));
    return keyed.map(({ row }) => row);
  }

  /** @param {TableColumn<Row>[]} columns */
  setColumns(columns) {
    this.columns = columns;
    const widths = columns.map((column) => column.width ?? "minmax(0, 1fr)");
    this.element.style.setProperty("--columns", widths.join(" "));
    const order = this.#order();
    const headings = columns.map((column) => {
      const { title, key, isNumeric, heading = null } = column;
      const focus = { "data-focus": `${this.settings.id} ${title}` };
      const text = key ? button(title, () => this.#sortBy(column), focus) : title;
      const cell = el(
        "div",
        { role: "columnheader", class: isNumeric ? "right" : "" },
        text,
        heading,
      );
      if (column === order.column) cell.ariaSort = order.sign > 0 ? "ascending" : "descending";
      return cell;
    });
    setChildren(this.#head, ...headings);
  }

  /**
   * @param {Row[]} rows
   * @param {number} cursor -1 for none.
   * @param {string} whyEmpty
   */
  setRows(rows, cursor, whyEmpty = "") {
    const hasMoved = cursor !== this.cursor;
    this.rows = rows;
    this.cursor = cursor;
    this.element.ariaRowCount = String(rows.length + 1);
    this.#body.style.height = `${rows.length * this.rowHeight}px`;
    this.#note.textContent = rows.length === 0 ? whyEmpty : "";
    if (hasMoved) this.reveal(cursor);
    this.draw();
  }

  get #viewHeight() {
    return this.element.clientHeight - this.#head.offsetHeight;
  }

  /**
   * Scrolls a row into view: minimally if it is near, otherwise to the centre.
   * @param {number} index
   */
  reveal(index) {
    if (index < 0) return;
    const { element, rowHeight } = this;
    const maxScroll = index * rowHeight;
    const minScroll = maxScroll + rowHeight - this.#viewHeight;
    const nearest = Math.min(Math.max(element.scrollTop, minScroll), maxScroll);
    const isNear = Math.abs(nearest - element.scrollTop) <= rowHeight;
    element.scrollTop = isNear ? nearest : (minScroll + maxScroll) / 2;
  }

  draw() {
    if (!this.element.isConnected) return;
    const { scrollTop, clientHeight } = this.element;
    const first = Math.max(Math.floor(scrollTop / this.rowHeight) - OVERSCAN_ROWS, 0);
    const end = Math.ceil((scrollTop + clientHeight) / this.rowHeight) + OVERSCAN_ROWS;
    const shown = this.rows.slice(first, end).map((row, offset) => {
      const index = first + offset;
      const cells = this.columns.map((column) => el("div", { role: "gridcell" }, column.cell(row)));
      const attributes = {
        id: `${this.settings.id}-${index}`,
        role: "row",
        "aria-rowindex": index + 2,
        "aria-selected": index === this.cursor,
        ...this.settings.attributes?.(row),
      };
      const element = el("div", attributes, ...cells);
      element.classList.add("row");
      element.style.top = `${index * this.rowHeight}px`;
      return element;
    });
    setChildren(this.#body, ...shown);
    this.element.setAttribute("aria-activedescendant", `${this.settings.id}-${this.cursor}`);
  }

  /**
   * @param {number} index
   * @param {MouseEvent | KeyboardEvent} event
   */
  #select(index, event) {
    this.cursor = index;
    this.reveal(index);
    this.draw();
    this.settings.onSelect?.(this.rows[index], event);
  }

  /** @param {MouseEvent} event */
  #onClick(event) {
    const y = event.clientY - this.#body.getBoundingClientRect().top;
    const index = Math.floor(y / this.rowHeight);
    // A text selection drag also ends in a click, and redrawing would clear the selection.
    const isCopying = event.detail < 2 && getSelection()?.isCollapsed === false;
    if (!(index in this.rows) || isCopying) return;
    // The first click replaces the row's element, so `dblclick` never fires.
    const isOnExpander = event.target instanceof Element && event.target.matches(".expander");
    if (event.detail === 2 && this.settings.onOpen && !isOnExpander) {
      this.settings.onOpen(this.rows[index]);
    } else {
      this.#select(index, event);
    }
  }

  /** @param {KeyboardEvent} event */
  #onKey(event) {
    if (event.target !== this.element || event.altKey || this.rows.length === 0) return;
    const pageRows = Math.max(Math.floor(this.#viewHeight / this.rowHeight) - 1, 1);
    /** @type {Record<string, number>} */
    const steps = {
      ArrowUp: -1,
      ArrowDown: 1,
      PageUp: -pageRows,
      PageDown: pageRows,
      Home: -Infinity,
      End: Infinity,
    };
    const row = this.rows[this.cursor];
    if (event.key in steps) {
      const index = this.cursor + steps[event.key];
      this.#select(Math.min(Math.max(index, 0), this.rows.length - 1), event);
    } else if (row && event.key === "Enter" && this.settings.onOpen) {
      this.settings.onOpen(row);
    } else if (!(row && this.settings.onKey?.(row, event))) {
      return;
    }
    event.preventDefault();
  }
}
