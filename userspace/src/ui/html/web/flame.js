// Canvas flame graph widget. Handles drawing, scrolling and input; a `FlameSource` supplies the
// tree, colours and labels.

import { isSame, memo } from "./analysis/memo.js";
import { resolveColor } from "./colors.js";
import { button, el, prepareCanvas, setChildren } from "./dom.js";
import { FlameLayout, pathTo } from "./flame-layout.js";
import { pluralize } from "./numbers.js";
import { gestureOf, navigate, selecting } from "./state.js";

/** @import { Sym } from "./analysis/data.js" */
/** @import { FlameNode } from "./analysis/flame-tree.js" */
/** @import { Child } from "./dom.js" */
/** @import { Box } from "./flame-layout.js" */

/**
 * @typedef {object} FlameSource
 * @property {FlameNode[]} zoom From the root to the zoomed box.
 * @property {FlameNode | undefined} picked The box at which the symbol was selected.
 * @property {boolean} isInverted
 * @property {unknown[]} subject What the tree is about, apart from the time range.
 * @property {Sym[]} symbols
 * @property {number} symbol The selected symbol, or -1.
 * @property {boolean[] | null} matches Search result per symbol; null without a search.
 * @property {(node: FlameNode) => string} label
 * @property {(node: FlameNode) => string} color
 * @property {(node: FlameNode) => string} suffix Text after the label, if it fits.
 * @property {(node: FlameNode) => Child[]} tooltipContent
 */

const BOX_HEIGHT = 18;
const PADDING_PIXELS = 5;

export class Flame {
  /** @type {{source: FlameSource, layout: FlameLayout, cursor: Box | undefined} | undefined} */
  #shown;
  /** @type {unknown[]} */
  #subject = [];
  #layOut = memo(
    (/** @type {FlameNode[]} */ zoom, /** @type {number} */ width) => new FlameLayout(zoom, width),
  );
  /** The scroll offset at which the graph opened, and its height at the last draw. */
  #opening = { scrollTop: 0, height: 0 };
  /** @type {MouseEvent | "cursor" | undefined} What the tooltip describes the box under. */
  #tooltipAt;
  /** @type {Box | undefined} The box under the first click of a double click. */
  #clicked;
  #canvas = el("canvas");
  #outline = el("div", { class: "outline", role: "img" });
  #extent = el("div", "extent", this.#canvas, this.#outline);
  #scroller = el(
    "div",
    { id: "flame", tabindex: 0, role: "application", "aria-label": "Flame graph" },
    this.#extent,
  );
  #toTop = button("", () => this.#scroller.scrollTo(0, 0), { class: "to-top", tabindex: "-1" });
  #tooltip = el("div", { class: "tooltip", role: "status", hidden: true });
  element = el("div", "flame-pane", this.#scroller, this.#toTop, this.#tooltip);

  constructor() {
    const [scroller, canvas] = [this.#scroller, this.#canvas];
    scroller.addEventListener("scroll", () => this.#draw());
    scroller.addEventListener("keydown", (event) => this.#onKey(event));
    scroller.addEventListener("blur", () => this.#setTooltip(undefined));
    canvas.addEventListener("mouseleave", () => this.#setTooltip(undefined));
    canvas.addEventListener("mousemove", (event) => this.#setTooltip(event));
    canvas.addEventListener("click", (event) => {
      if (event.detail > 1) return this.#zoom(this.#clicked, event);
      this.#clicked = this.#boxAt(event);
      this.#select(this.#clicked, event);
    });
    this.#toTop.addEventListener("click", () => scroller.focus());
    new ResizeObserver(() => this.#shown && this.show(this.#shown.source)).observe(scroller);
  }

  /** @param {FlameSource} source */
  show(source) {
    const [old, scroller] = [this.#shown, this.#scroller];
    if (!scroller.isConnected) return;
    const layout = this.#layOut(source.zoom, this.#extent.clientWidth);
    const own = layout.boxesOf((symbol) => symbol === source.symbol);
    const picked = own.find((box) => box.node === source.picked);
    const cursor = picked ?? own[0];
    const wasInView = old?.cursor && this.#isInView(old.cursor, this.#opening.height);
    const isUntouched = Math.abs(scroller.scrollTop - this.#opening.scrollTop) < 1;
    this.#shown = { source, layout, cursor };
    this.#extent.style.height = `${layout.levels.length * BOX_HEIGHT}px`;

    const zoom = source.zoom.map((it) => it.frameKey);
    const subject = [...source.subject, source.isInverted, zoom, scroller.dataset.visit];
    const isNew = !isSame(subject, this.#subject);
    this.#subject = subject;
    const opens = isNew || (isUntouched && layout !== old?.layout);
    if (opens) {
      const isAtRoot = layout.zoomDepth === 0 && !source.isInverted;
      const depth = isAtRoot ? layout.openingDepth(source.symbols) : layout.zoomDepth - 1;
      scroller.scrollTop = depth * BOX_HEIGHT;
      this.#opening.scrollTop = scroller.scrollTop;
    }
    const { matches } = source;
    if (matches && (opens || matches !== old?.source.matches)) {
      this.#reveal(layout.boxesOf((symbol) => matches[symbol])[0]);
    }
    const isSearching = !opens && matches !== null && matches !== old?.source.matches;
    // The callers of an inverted graph repeat all over it, so only a picked one is worth a scroll.
    if (!isSearching && (opens || wasInView || cursor !== old?.cursor)) {
      this.#reveal(source.isInverted ? picked : cursor);
    }
    this.#draw();
  }

  /**
   * @param {Box} box
   * @param {number} height
   */
  #isInView({ depth }, height) {
    const top = depth * BOX_HEIGHT - this.#scroller.scrollTop;
    return top > -1 && top + BOX_HEIGHT < height + 1;
  }

  /**
   * Scrolls a box into view: minimally if it is near, otherwise to the upper third.
   * @param {Box | undefined} box
   */
  #reveal(box) {
    if (!box) return;
    const { scrollTop, clientHeight } = this.#scroller;
    const top = box.depth * BOX_HEIGHT;
    const nearest = Math.min(Math.max(scrollTop, top + BOX_HEIGHT - clientHeight), top);
    const isNear = Math.abs(nearest - scrollTop) <= BOX_HEIGHT;
    const context = Math.floor(clientHeight / BOX_HEIGHT / 3) * BOX_HEIGHT;
    this.#scroller.scrollTop = isNear ? nearest : top - context;
  }

  #draw() {
    if (!this.#shown) return;
    const { source, layout, cursor } = this.#shown;
    const { scrollTop, clientHeight } = this.#scroller;
    this.#opening.height = clientHeight;
    const height = Math.min(clientHeight, layout.levels.length * BOX_HEIGHT);
    const context = prepareCanvas(this.#canvas, layout.width, height);
    context.font = `12px ${getComputedStyle(this.element).fontFamily}`;
    context.textBaseline = "middle";
    context.translate(0, -scrollTop);
    const first = Math.floor(scrollTop / BOX_HEIGHT);
    for (const level of layout.levels.slice(first, first + Math.ceil(height / BOX_HEIGHT) + 1)) {
      for (const box of level) drawBox(context, source, box, box.depth < layout.zoomDepth);
    }
    this.#toTop.hidden = first === 0;
    this.#toTop.textContent = `↑ ${pluralize(first, "row")}`;
    this.#outline.hidden = !cursor;
    if (cursor) {
      const { x, depth, width, node } = cursor;
      this.#outline.ariaLabel = source.label(node);
      const size = `width: ${Math.max(width - 1, 4)}px; height: ${BOX_HEIGHT - 1}px`;
      this.#outline.style.cssText = `left: ${x}px; top: ${depth * BOX_HEIGHT}px; ${size}`;
    }
    this.#setTooltip(this.#tooltipAt);
  }

  /** @param {MouseEvent} event */
  #boxAt({ clientX, clientY }) {
    const { left, top } = this.#extent.getBoundingClientRect();
    const level = this.#shown?.layout.levels[Math.floor((clientY - top) / BOX_HEIGHT)];
    return level?.find(({ x, width }) => clientX - left >= x && clientX - left < x + width);
  }

  /**
   * @param {Box | undefined} box
   * @param {Event} event
   */
  #select(box, event) {
    if (event instanceof KeyboardEvent) this.#tooltipAt = "cursor";
    navigate(
      { ...selecting(box?.node.symbol ?? -1), box: box ? pathTo(box) : [] },
      gestureOf(event),
    );
    this.#reveal(box);
    this.#setTooltip(this.#tooltipAt);
  }

  /**
   * @param {Box | null | undefined} box
   * @param {Event} event
   */
  #zoom(box, event) {
    const gesture = event instanceof MouseEvent ? gestureOf(event) : undefined;
    const zoom = this.#shown?.source.isInverted ? "invertedZoom" : "zoom";
    // At the root, only the zoom of the other direction is left to undo.
    const isAtRoot = this.#shown?.layout.zoomDepth === 0 && box?.depth === 0;
    if (box) navigate(isAtRoot ? { zoom: [], invertedZoom: [] } : { [zoom]: pathTo(box) }, gesture);
  }

  /**
   * Selects the next or the previous box that matches the search, widest first.
   * @param {number} step
   * @param {KeyboardEvent} event
   */
  selectNext(step, event) {
    if (!this.#shown) return;
    const { source, layout, cursor } = this.#shown;
    const boxes = layout.boxesOf((symbol) => source.matches?.[symbol] ?? symbol === source.symbol);
    const index = cursor ? boxes.indexOf(cursor) : -1;
    const box = boxes.at((index < 0 ? Math.min(step, 0) : index + step) % boxes.length);
    if (box) this.#select(box, event);
  }

  /** @param {MouseEvent | "cursor" | undefined} at */
  #setTooltip(at) {
    const tooltip = this.#tooltip;
    const box = at === "cursor" ? this.#shown?.cursor : at && this.#boxAt(at);
    this.#tooltipAt = at;
    tooltip.hidden = !box || (at === "cursor" && !this.#isInView(box, this.#opening.height));
    if (!at || !box || !this.#shown) return;
    setChildren(tooltip, ...this.#shown.source.tooltipContent(box.node));
    const { x, y } = at === "cursor" ? this.#outline.getBoundingClientRect() : at;
    const { offsetWidth, offsetHeight } = tooltip;
    const fitsBelow = y + 22 + offsetHeight < innerHeight;
    tooltip.style.left = `${Math.min(x + 12, innerWidth - offsetWidth - 8)}px`;
    tooltip.style.top = `${fitsBelow ? y + 22 : y - offsetHeight - 14}px`;
  }

  /** @param {KeyboardEvent} event */
  #onKey(event) {
    if (event.altKey || !this.#shown) return;
    const { layout, cursor } = this.#shown;
    const [zoomed] = layout.levels[layout.zoomDepth];
    if (event.key === "Enter") {
      this.#zoom(cursor, event);
    } else if (event.key === "Backspace") {
      this.#zoom(zoomed.parent ?? zoomed, event);
    } else if (event.key.startsWith("Arrow")) {
      const top = Math.max(Math.ceil(this.#scroller.scrollTop / BOX_HEIGHT), layout.zoomDepth);
      this.#select(
        cursor ? (layout.neighbor(cursor, event.key) ?? cursor) : layout.levels[top][0],
        event,
      );
    } else {
      return;
    }
    event.preventDefault();
  }
}

/**
 * @param {CanvasRenderingContext2D} context
 * @param {FlameSource} source
 * @param {Box} box
 * @param {boolean} isAboveZoom
 */
function drawBox(context, source, { node, depth, x, width }, isAboveZoom) {
  const { symbol } = node;
  const isSelected = symbol === source.symbol;
  const isFaded = source.matches ? !source.matches[symbol] : isAboveZoom;
  const y = depth * BOX_HEIGHT;
  const left = Math.round(x);
  const drawnWidth = Math.max(Math.round(x + width) - left - 1, 0.6);
  // Vary the shade per function to distinguish adjacent boxes.
  const shade = node.delta ? 1 : 0.8 + 0.05 * ((symbol * 7) % 5);
  context.globalAlpha = isSelected ? 1 : isFaded ? 0.22 : shade;
  context.fillStyle = resolveColor(isSelected ? "accent" : source.color(node));
  if (drawnWidth <= 6) return context.fillRect(left, y, drawnWidth, BOX_HEIGHT - 1);
  context.beginPath();
  context.roundRect(left, y, drawnWidth, BOX_HEIGHT - 1, 3);
  context.fill();

  const maxWidth = drawnWidth - 2 * PADDING_PIXELS;
  if (maxWidth < 16) return;
  const name = fitName(context, source.label(node), maxWidth);
  const middle = y + BOX_HEIGHT / 2;
  context.globalAlpha = isFaded && !isSelected ? 0.55 : 1;
  context.fillStyle = resolveColor(isSelected ? "on-accent" : "on-box");
  context.fillText(name, left + PADDING_PIXELS, middle);
  const suffix = source.suffix(node);
  const suffixX = context.measureText(name).width + 8;
  if (suffixX + context.measureText(suffix).width > maxWidth) return;
  context.globalAlpha *= 0.7;
  context.fillText(suffix, left + PADDING_PIXELS + suffixX, middle);
}

/**
 * Shortens a name to fit, dropping leading scopes first since the last part matters most.
 * @param {CanvasRenderingContext2D} context
 * @param {string} name
 * @param {number} maxWidth
 */
function fitName(context, name, maxWidth) {
  /** @param {string} text */
  const fits = (text) => context.measureText(text).width <= maxWidth;
  let rest = name;
  if (fits(rest)) return rest;
  // Stop at the first bracket: a later `::` may belong to an argument.
  for (let scope = /^[^<(]*?::/.exec(rest); scope; scope = /^[^<(]*?::/.exec(rest)) {
    rest = rest.slice(scope[0].length);
    if (fits(`…${rest}`)) return `…${rest}`;
  }
  if (fits(rest)) return rest;
  let length = Math.floor((rest.length * maxWidth) / context.measureText(rest).width);
  while (length > 0 && !fits(`${rest.slice(0, length)}…`)) length--;
  return length > 1 ? `${rest.slice(0, length)}…` : "";
}
