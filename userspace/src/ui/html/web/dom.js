// DOM construction helpers. Strings only become text nodes, so a symbol cannot inject markup.

/** @typedef {Node | string | null | false} Child */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string | Record<string, string | number | boolean>} attributes A string is the class.
 * @param {Child[]} children
 */
export function el(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  const all = typeof attributes === "string" ? { class: attributes } : attributes;
  for (const [name, value] of Object.entries(all)) element.setAttribute(name, String(value));
  setChildren(element, ...children);
  return element;
}

/**
 * @param {Element} element
 * @param {Child[]} children
 */
export function setChildren(element, ...children) {
  element.replaceChildren(...children.filter((child) => child !== null && child !== false));
}

/** @param {string} id Must exist in page.html. */
export function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/**
 * @param {string} text
 * @param {() => void} action
 * @param {Record<string, string | boolean>} attributes
 */
export function button(text, action, attributes = {}) {
  const element = el("button", { type: "button", "data-focus": text, ...attributes }, text);
  element.addEventListener("click", action);
  return element;
}

/**
 * Creates a segmented control: a row of buttons with one pressed.
 * @param {string} label
 * @param {[value: string, text: string][]} options
 * @param {string} current
 * @param {(value: string) => void} pick
 */
export function segmentedControl(label, options, current, pick) {
  const buttons = options.map(([value, text]) =>
    button(text, () => pick(value), { "aria-pressed": value === current }),
  );
  return el("div", { class: "choice", role: "group", "aria-label": label }, ...buttons);
}

/**
 * Runs `rebuild` and, if it replaced the focused control, focuses the replacement.
 * @param {() => void} rebuild
 */
export function preserveFocus(rebuild) {
  const before = document.activeElement;
  rebuild();
  if (!(before instanceof HTMLElement) || before.isConnected) return;
  const successor = document.querySelector(
    `[data-focus="${CSS.escape(before.dataset.focus ?? "")}"]`,
  );
  if (successor instanceof HTMLElement) successor.focus({ preventScroll: true });
}

/**
 * Clears a canvas and sizes it in device pixels. The returned context uses CSS pixels.
 * @param {HTMLCanvasElement} canvas
 * @param {number} width
 * @param {number} height
 */
export function prepareCanvas(canvas, width, height) {
  canvas.width = Math.round(width * devicePixelRatio);
  canvas.height = Math.round(height * devicePixelRatio);
  canvas.style.width = `${width}px`;
  canvas.style.height = `${height}px`;
  const context = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  context.scale(devicePixelRatio, devicePixelRatio);
  return context;
}
