// DOM helpers. Strings only become text nodes, so a symbol cannot inject markup.
//
// Views describe their contents with `el`, and `setChildren` updates the document to match. The
// elements stay, so rendering drops neither the focus nor a click that has begun.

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
  element.append(...present(children));
  return element;
}

/** @param {Child[]} children */
function present(children) {
  return children.filter((child) => child !== null && child !== false);
}

/**
 * Makes the children of `parent` equal to `children`. An existing child is kept for a new one of
 * the same tag and ID, except that a canvas is replaced.
 * @param {Element} parent
 * @param {Child[]} children
 */
export function setChildren(parent, ...children) {
  /** @param {Node} node */
  const keyOf = (node) => `${node.nodeName} ${node instanceof Element ? node.id : ""}`;
  const unused = Map.groupBy(parent.childNodes, keyOf);
  const nodes = present(children).map((child) => {
    const fresh = typeof child === "string" ? new Text(child) : child;
    const kept = fresh.nodeName === "CANVAS" ? undefined : unused.get(keyOf(fresh))?.shift();
    if (kept) copyNode(fresh, kept);
    return kept ?? fresh;
  });
  for (const stale of [...unused.values()].flat()) stale.remove();
  /** @type {Node | null} */
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/**
 * @param {Node} from
 * @param {Node} to
 */
function copyNode(from, to) {
  if (!(from instanceof HTMLElement && to instanceof HTMLElement)) {
    if (to.nodeValue !== from.nodeValue) to.nodeValue = from.nodeValue;
    return;
  }
  // A button's action and a canvas's pixels do not show in a comparison.
  if (!from.onclick && from.isEqualNode(to) && !from.querySelector("button, canvas")) return;
  for (const name of to.getAttributeNames()) if (!from.hasAttribute(name)) to.removeAttribute(name);
  for (const { name, value } of from.attributes) {
    if (to.getAttribute(name) === value) continue;
    // The Content Security Policy forbids setting the `style` attribute.
    if (name === "style") to.style.cssText = value;
    else to.setAttribute(name, value);
  }
  to.onclick = from.onclick;
  setChildren(to, ...from.childNodes);
}

/** @param {string} id Must exist in page.html. */
export function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/**
 * @param {Child} content
 * @param {() => void} action
 * @param {Record<string, string | boolean>} attributes
 */
export function button(content, action, attributes = {}) {
  const element = el("button", { type: "button", ...attributes }, content);
  element.onclick = () => action();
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
