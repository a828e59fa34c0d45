// Canvas flame graph widget, root at the top. Handles layout, drawing and hit testing; a
// `FlameSource` supplies the tree, colours and labels.

import { resolveColor } from "./colors.js";
import { symbolOf } from "./data.js";
import { el, prepareCanvas, setChildren } from "./dom.js";
import { applyInput, navigate, state } from "./state.js";

/** @import { FlameNode } from "./flame-tree.js" */
/** @import { Sym } from "./data.js" */
/** @import { Child } from "./dom.js" */

/**
 * @typedef {object} FlameSource
 * @property {FlameNode} root
 * @property {Sym[]} symbols
 * @property {number} symbol The selected symbol, or -1.
 * @property {boolean[] | null} matches Search result per symbol; null without a search.
 * @property {(node: FlameNode) => string} color
 * @property {(node: FlameNode) => string} suffix Text after the name, if it fits.
 * @property {(node: FlameNode) => Child[]} tooltipContent
 */

/** @typedef {{node: FlameNode, parent: Box | null, depth: number, x: number, width: number}} Box */

const BOX_HEIGHT = 20;
const MIN_BOX_WIDTH = 1;
const PADDING_PIXELS = 5;

export class Flame {
  /** @type {FlameSource | undefined} */
  #source;
  /** @type {Box[][]} Indexed by depth, then left to right. */
  #levels = [];
  /** @type {number[]} Frame keys from the root to the keyboard cursor's box. */
  #cursorPath = [];
  #zoomDepth = 0;
  #canvas = el("canvas");
  #scrollArea = el("div", "extent", this.#canvas);
  #tooltip = el("div", { class: "tooltip", role: "status", hidden: true });
  element = el("div", {
    id: "flame",
    tabindex: 0,
    role: "application",
    "aria-label": "Flame graph",
  });

  constructor() {
    const { element } = this;
    element.append(this.#scrollArea, this.#tooltip);
    element.addEventListener("scroll", () => this.#draw());
    element.addEventListener("keydown", (event) => this.#onKey(event));
    element.addEventListener("blur", () => this.#setTooltip(undefined, 0, 0));
    const canvas = this.#canvas;
    canvas.addEventListener("mouseleave", () => this.#setTooltip(undefined, 0, 0));
    canvas.addEventListener("mousemove", (event) => {
      this.#setTooltip(this.#boxAt(event), event.clientX, event.clientY);
    });
    canvas.addEventListener("click", (event) => this.#select(this.#boxAt(event), event));
    canvas.addEventListener("dblclick", (event) => this.#zoom(this.#boxAt(event)));
    new ResizeObserver(() => this.#source && this.show(this.#source)).observe(element);
  }

  /** @param {FlameSource} source */
  show(source) {
    this.#source = source;
    this.#tooltip.hidden = true;
    this.#layOut(source.root, this.#scrollArea.clientWidth);
    this.#scrollArea.style.height = `${this.#levels.length * BOX_HEIGHT}px`;
    this.#draw();
  }

  /**
   * @param {FlameNode} root
   * @param {number} width
   */
  #layOut(root, width) {
    /** @type {Box} */
    let zoomed = { node: root, parent: null, depth: 0, x: 0, width };
    this.#levels = [[zoomed]];
    // After the time range changes, only a prefix of the zoom path may exist.
    for (const frameKey of state.zoom) {
      const node = zoomed.node.children.find((child) => child.frameKey === frameKey);
      if (!node) break;
      zoomed = { node, parent: zoomed, depth: zoomed.depth + 1, x: 0, width };
      this.#levels.push([zoomed]);
    }
    this.#zoomDepth = zoomed.depth;
    const pixelsPerWeight = width / zoomed.node.total;
    for (let level = [zoomed]; level.length > 0; ) {
      /** @type {Box[]} */
      const next = [];
      for (const parent of level) {
        let { x } = parent;
        for (const node of parent.node.children) {
          const width = node.total * pixelsPerWeight;
          if (width < MIN_BOX_WIDTH) break;
          next.push({ node, parent, depth: parent.depth + 1, x, width });
          x += width;
        }
      }
      if (next.length > 0) this.#levels.push(next);
      level = next;
    }
  }

  #draw() {
    const source = this.#source;
    if (!source) return;
    const { scrollTop, clientHeight } = this.element;
    const height = Math.min(clientHeight, this.#levels.length * BOX_HEIGHT);
    const context = prepareCanvas(this.#canvas, this.#scrollArea.clientWidth, height);
    context.font = `12px ${getComputedStyle(this.element).fontFamily}`;
    context.textBaseline = "middle";
    context.translate(0, -scrollTop);
    const first = Math.floor(scrollTop / BOX_HEIGHT);
    const cursor = this.#cursor();
    for (const level of this.#levels.slice(first, first + Math.ceil(height / BOX_HEIGHT) + 1)) {
      for (const box of level) this.#drawBox(context, source, box, box === cursor);
    }
  }

  /**
   * @param {CanvasRenderingContext2D} context
   * @param {FlameSource} source
   * @param {Box} box
   * @param {boolean} isCursor
   */
  #drawBox(context, source, { node, depth, x, width }, isCursor) {
    const symbol = symbolOf(node.frameKey);
    const isSelected = symbol === source.symbol;
    const isFaded = source.matches ? !source.matches[symbol] : depth < this.#zoomDepth;
    const y = depth * BOX_HEIGHT;
    const left = Math.round(x);
    const drawnWidth = Math.max(Math.round(x + width) - left - 1, 0.6);
    context.beginPath();
    context.roundRect(left, y, drawnWidth, BOX_HEIGHT - 1, drawnWidth > 6 ? 3 : 0);
    // Vary the shade per function to distinguish adjacent boxes.
    const shade = node.delta ? 1 : 0.8 + 0.05 * ((symbol * 7) % 5);
    context.globalAlpha = isSelected ? 1 : isFaded ? 0.22 : shade;
    context.fillStyle = resolveColor(isSelected ? "accent" : source.color(node));
    context.fill();
    if (isSelected && isCursor) {
      context.lineWidth = 2;
      context.strokeStyle = resolveColor("text");
      context.strokeRect(left + 1, y + 1, Math.max(drawnWidth - 2, 0), BOX_HEIGHT - 3);
    }

    const maxWidth = drawnWidth - 2 * PADDING_PIXELS;
    if (maxWidth < 16) return;
    const name = fitName(context, source.symbols[symbol].short, maxWidth);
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

  /** @param {MouseEvent} event */
  #boxAt({ clientX, clientY }) {
    const { left, top } = this.#scrollArea.getBoundingClientRect();
    const level = this.#levels[Math.floor((clientY - top) / BOX_HEIGHT)];
    return level?.find(({ x, width }) => clientX - left >= x && clientX - left < x + width);
  }

  /** Returns the box last selected here, or the widest box of a symbol selected elsewhere. */
  #cursor() {
    const symbol = this.#source?.symbol;
    /** @param {Box} box */
    const isSelected = (box) => symbolOf(box.node.frameKey) === symbol;
    const path = this.#cursorPath.join();
    const level = this.#levels[this.#cursorPath.length] ?? [];
    const picked = level.find((box) => isSelected(box) && pathTo(box).join() === path);
    const all = () => this.#levels.flatMap((level) => level.filter(isSelected));
    return picked ?? all().sort((a, b) => b.width - a.width)[0];
  }

  /**
   * @param {Box | undefined} box
   * @param {Event} event
   */
  #select(box, event) {
    this.#cursorPath = box ? pathTo(box) : [];
    applyInput(event, { symbol: box ? symbolOf(box.node.frameKey) : -1 });
  }

  /** @param {Box | undefined} box */
  #zoom(box) {
    if (box) navigate({ zoom: pathTo(box) });
  }

  /**
   * @param {Box | undefined} box
   * @param {number} x
   * @param {number} y
   */
  #setTooltip(box, x, y) {
    const tooltip = this.#tooltip;
    tooltip.hidden = !box;
    if (!box || !this.#source) return;
    setChildren(tooltip, ...this.#source.tooltipContent(box.node));
    const { offsetWidth, offsetHeight } = tooltip;
    const fitsBelow = y + 18 + offsetHeight < innerHeight;
    tooltip.style.left = `${Math.min(x + 12, innerWidth - offsetWidth - 8)}px`;
    tooltip.style.top = `${fitsBelow ? y + 18 : y - offsetHeight - 14}px`;
  }

  /** @param {KeyboardEvent} event */
  #onKey(event) {
    if (event.altKey) return;
    const from = this.#cursor();
    if (event.key === "Enter") {
      this.#zoom(from);
    } else if (event.key === "Backspace") {
      navigate({ zoom: state.zoom.slice(0, Math.max(this.#zoomDepth - 1, 0)) });
    } else if (event.key.startsWith("Arrow")) {
      const to = from
        ? (this.#neighbor(from, event.key) ?? from)
        : this.#levels[this.#zoomDepth][0];
      this.#select(to, event);
      const { element } = this;
      const y = to.depth * BOX_HEIGHT;
      const minScroll = y + 2 * BOX_HEIGHT - element.clientHeight;
      element.scrollTop = Math.min(Math.max(element.scrollTop, minScroll), y);
      const { left, top } = this.#scrollArea.getBoundingClientRect();
      this.#setTooltip(to, left + to.x, top + y + BOX_HEIGHT / 2);
    } else {
      return;
    }
    event.preventDefault();
  }

  /**
   * @param {Box} box
   * @param {string} key
   */
  #neighbor(box, key) {
    if (key === "ArrowUp") return box.parent;
    if (key === "ArrowDown") return this.#levels[box.depth + 1]?.find((it) => it.parent === box);
    const level = this.#levels[box.depth];
    return level[level.indexOf(box) + (key === "ArrowLeft" ? -1 : 1)];
  }
}

/** @param {Box} innermost */
function pathTo(innermost) {
  const path = [];
  for (let box = innermost; box.parent; box = box.parent) path.push(box.node.frameKey);
  return path.reverse();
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
