// A sortable, virtualized table: only the visible rows have DOM elements.
//
// The *selected* row comes from the state. The *cursor* is the row that keys act on.

import { compare } from "./analysis/functions.js";
import { isSame } from "./analysis/memo.js";
import { button, el, setChildren } from "./dom.js";
import { entryOf, gestureOf, setEntry, state } from "./state.js";

/** @import { Child } from "./dom.js" */

/**
 * @template Row
 * @typedef {object} TableColumn
 * @property {string} title
 * @property {(row: Row) => Child} cell
 * @property {(row: Row) => number | string} [key] Sort key, if the column is sortable.
 * @property {boolean} [isNumeric] Right-aligned, and sorted descending by default.
 * @property {string} [width] Defaults to the remaining width.
 * @property {() => Node} [heading] Appended to the title.
 */

/**
 * @template Row
 * @typedef {object} TableSettings
 * @property {string} id
 * @property {string} label
 * @property {(row: Row) => number} idOf Identifies a row wherever it moves.
 * @property {(row: Row) => boolean} [isSelectable] The cursor skips the other rows.
 * @property {string[]} [sortedBy] Column titles. The first that exists is the initial sort column.
 * @property {number} [rowHeight]
 * @property {(row: Row, gesture: unknown, event: MouseEvent | KeyboardEvent) => void} onSelect
 * @property {boolean} [selectsOnEnter] Whether moving the cursor does not select, but Enter does.
 * @property {(row: Row, gesture: unknown) => void} [onOpen] On Enter or a double click.
 * @property {(row: Row) => void} [onExpand] On a click on the row's expander.
 * @property {(row: Row, key: string) => boolean} [onKey] Returns true if it handled the key.
 * @property {(row: Row) => Record<string, string | number | boolean>} [attributes]
 */

/**
 * @template Row
 * @typedef {object} TableContents
 * @property {Row[]} rows
 * @property {unknown[]} subject What the rows are about. A new subject starts at the top.
 * @property {number} [selected] The ID of the selected row.
 * @property {number} [anchor] The ID of the row to scroll to, if that is not the selected one.
 * @property {string} [whyEmpty]
 */

/** Extra rows rendered outside the viewport, so that scrolling shows no gap. */
const OVERSCAN_ROWS = 4;

/** @template Row */
export class Table {
  /** @type {TableColumn<Row>[]} */
  #columns = [];
  /** @type {TableContents<Row>} */
  #contents = { rows: [], subject: [] };
  /** @type {number | undefined} */
  #cursorId;
  #anchorIndex = -1;
  /** @type {Row | undefined} The row under the first click of a double click. */
  #clicked;
  /** The view's height at the last draw. */
  #height = 0;
  #head = el("div", { class: "row head", role: "row" });
  #body = el("div", { class: "body", role: "rowgroup" });
  #note = el("p", "note");

  /** @param {TableSettings<Row>} settings */
  constructor(settings) {
    const { id, label, rowHeight = 24 } = settings;
    this.settings = settings;
    this.rowHeight = rowHeight;
    const attributes = { id, class: "table", role: "grid", tabindex: 0, "aria-label": label };
    this.element = el("div", attributes, this.#head, this.#body, this.#note);
    this.element.style.setProperty("--row", `${rowHeight}px`);
    this.element.addEventListener("scroll", () => this.#draw());
    this.element.addEventListener("keydown", (event) => this.#onKey(event));
    this.#body.addEventListener("click", (event) => this.#onClick(event));
    new ResizeObserver(() => this.#draw()).observe(this.element);
  }

  /** Returns the sort column from the state, and 1 or -1 for the direction. */
  #order() {
    const [title, direction] = entryOf("sort", this.settings.id)?.split(":") ?? [];
    const picked = this.#columns.find((it) => it.key && it.title === title);
    const defaults = (this.settings.sortedBy ?? []).flatMap((title) =>
      this.#columns.filter((it) => it.title === title),
    );
    const column = picked ?? defaults.at(0);
    const isDown = picked ? direction === "down" : column?.isNumeric;
    return { column, sign: isDown ? -1 : 1 };
  }

  /** @param {TableColumn<Row>} column */
  #sortBy(column) {
    const current = this.#order();
    const isDown = current.column?.title === column.title ? current.sign > 0 : column.isNumeric;
    setEntry("sort", this.settings.id, `${column.title}:${isDown ? "down" : "up"}`);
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
    return keyed.sort((a, b) => sign * compare(a.key, b.key)).map(({ row }) => row);
  }

  /** @param {TableColumn<Row>[]} columns */
  setColumns(columns) {
    this.#columns = columns;
    const widths = columns.map((column) => column.width ?? "minmax(0, 1fr)");
    this.element.style.setProperty("--columns", widths.join(" "));
  }

  /** @param {TableContents<Row>} contents */
  show(contents) {
    const { rows, selected, anchor = selected, whyEmpty = "" } = contents;
    const { column, sign } = this.#order();
    const old = this.#contents;
    // A table loses its scroll offset while another view or side is shown.
    const subject = [
      ...contents.subject,
      column?.title,
      sign,
      state.side,
      this.element.dataset.visit,
    ];
    this.#contents = { rows, subject, selected, anchor };
    this.element.ariaRowCount = String(rows.length + 1);
    this.#body.style.height = `${rows.length * this.rowHeight}px`;
    this.#note.textContent = rows.length === 0 ? whyEmpty : "";
    this.#drawHead();

    const isNew = !isSame(subject, old.subject);
    const anchorIndex = this.#indexOf(anchor);
    if (isNew) this.element.scrollTo(0, 0);
    if (isNew || anchor !== old.anchor) this.#cursorId = anchor;
    // In a table whose cursor moves by itself, opening a row must not scroll away from it.
    const hasMoved = anchorIndex !== this.#anchorIndex && !this.settings.selectsOnEnter;
    if (isNew || anchor !== old.anchor || hasMoved) this.#reveal(anchorIndex, isNew);
    this.#anchorIndex = anchorIndex;
    this.#draw();
  }

  #drawHead() {
    const order = this.#order();
    const headings = this.#columns.map((column) => {
      const { title, key, isNumeric, heading } = column;
      const text = key ? button(title, () => this.#sortBy(column)) : title;
      const attributes = { role: "columnheader", class: isNumeric ? "right" : "" };
      const cell = el("div", attributes, text, heading?.() ?? null);
      if (key) cell.id = `${this.settings.id}-${title.replaceAll(" ", "-")}`;
      if (column === order.column) cell.ariaSort = order.sign > 0 ? "ascending" : "descending";
      return cell;
    });
    setChildren(this.#head, ...headings);
  }

  /** @param {number | undefined} id */
  #indexOf(id) {
    return this.#contents.rows.findIndex((row) => this.settings.idOf(row) === id);
  }

  get #viewHeight() {
    return this.element.clientHeight - this.#head.offsetHeight;
  }

  /**
   * Returns the scroll offset nearest to the current one at which a row is in view.
   * @param {number} index
   * @param {number} height
   */
  #nearestOffset(index, height) {
    const top = index * this.rowHeight;
    return Math.min(Math.max(this.element.scrollTop, top + this.rowHeight - height), top);
  }

  /**
   * Scrolls a row into view: minimally if it is near, otherwise to the centre.
   * @param {number} index
   * @param {boolean} withContext Whether to centre it also if few rows would follow it.
   */
  #reveal(index, withContext = false) {
    if (index < 0) return;
    const { element, rowHeight } = this;
    const nearest = this.#nearestOffset(index, this.#viewHeight);
    const isNear = withContext
      ? (index + 3) * rowHeight <= this.#viewHeight
      : Math.abs(nearest - element.scrollTop) <= rowHeight;
    element.scrollTop = isNear ? nearest : (index + 0.5) * rowHeight - this.#viewHeight / 2;
  }

  #draw() {
    const { element, rowHeight, settings } = this;
    if (!element.isConnected) return;
    // Keep the anchor in view when the table shrinks.
    const oldHeight = this.#height;
    this.#height = this.#viewHeight;
    const offset = this.#nearestOffset(this.#anchorIndex, oldHeight);
    if (this.#height < oldHeight && Math.abs(offset - element.scrollTop) < 1) {
      this.#reveal(this.#anchorIndex);
    }
    const { rows, selected } = this.#contents;
    const first = Math.max(Math.floor(element.scrollTop / rowHeight) - OVERSCAN_ROWS, 0);
    const end = Math.ceil((element.scrollTop + this.#height) / rowHeight) + OVERSCAN_ROWS;
    const shown = rows.slice(first, end).map((row, offset) => {
      const index = first + offset;
      const cells = this.#columns.map((it) => el("div", { role: "gridcell" }, it.cell(row)));
      const attributes = {
        id: `${settings.id}-${index}`,
        role: "row",
        "aria-rowindex": index + 2,
        "aria-selected": settings.idOf(row) === selected,
        ...settings.attributes?.(row),
      };
      const shown = el("div", attributes, ...cells);
      shown.classList.add("row");
      shown.classList.toggle("cursor", settings.idOf(row) === this.#cursorId);
      shown.style.top = `${index * rowHeight}px`;
      return shown;
    });
    setChildren(this.#body, ...shown);
    const cursor = shown.find((it) => it.matches(".cursor"));
    element.setAttribute("aria-activedescendant", cursor?.id ?? "");
  }

  /** @param {Row} row */
  moveCursor(row) {
    this.#cursorId = this.settings.idOf(row);
    this.#reveal(this.#indexOf(this.#cursorId));
    this.#draw();
  }

  /**
   * Selects the next or the previous row, wrapping around.
   * @param {number} step
   * @param {KeyboardEvent} event
   */
  selectNext(step, event) {
    const { rows, selected } = this.#contents;
    const index = this.#indexOf(selected);
    const row = rows.at((index < 0 ? Math.min(step, 0) : index + step) % rows.length);
    if (row) this.settings.onSelect(row, gestureOf(event), event);
  }

  /** @param {MouseEvent} event */
  #onClick(event) {
    const { onSelect, onOpen, onExpand } = this.settings;
    const y = event.clientY - this.#body.getBoundingClientRect().top;
    const row = this.#contents.rows[Math.floor(y / this.rowHeight)];
    const selection = getSelection();
    // Selecting text by dragging also ends in a click.
    const isCopying = selection?.isCollapsed === false && this.#body.contains(selection.anchorNode);
    if (!row || isCopying || this.settings.isSelectable?.(row) === false) return;
    const isOn = (/** @type {string} */ part) =>
      event.target instanceof Element && event.target.matches(part);
    if (isOn(".expander")) {
      this.moveCursor(row);
      onExpand?.(row);
    } else if (event.detail < 2 || isOn(".check")) {
      this.#clicked = row;
      this.moveCursor(row);
      onSelect(row, gestureOf(event), event);
    } else if (this.#clicked) {
      // The first click may have moved another row under the pointer.
      onOpen?.(this.#clicked, gestureOf(event));
    }
  }

  /** @param {KeyboardEvent} event */
  #onKey(event) {
    const { idOf, isSelectable, onSelect, onOpen, onKey, selectsOnEnter } = this.settings;
    const rows = this.#contents.rows.filter((row) => isSelectable?.(row) ?? true);
    if (event.altKey || rows.length === 0) return;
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
    const index = rows.findIndex((row) => idOf(row) === this.#cursorId);
    const current = rows[Math.max(index, 0)];
    if (event.key in steps) {
      const row = rows[Math.min(Math.max(index + steps[event.key], 0), rows.length - 1)];
      this.element.focus();
      this.moveCursor(row);
      if (!selectsOnEnter) onSelect(row, gestureOf(event), event);
    } else if (event.target !== this.element) {
      return;
    } else if (!onKey?.(current, event.key)) {
      if (event.key !== "Enter" && event.key !== " ") return;
      ((event.key === "Enter" && onOpen) || onSelect)(current, gestureOf(event), event);
    }
    event.preventDefault();
  }
}
