// What the reader has picked. It lives in the address's fragment, which gives links and Back.
//
// A fragment can be edited, so those who use a value check that it names something.

const DEFAULTS = {
  /** Of a comparison: `before`, `after`, or empty for the change. */
  side: "",
  /** Of a comparison: the side whose widths the flame graph has. */
  shape: "after",
  event: "",
  view: "flame",
  /** The start and end of the time that counts. */
  range: /** @type {number[]} */ ([]),
  /** The start and end of the time that the timeline shows. */
  window: /** @type {number[]} */ ([]),
  tracks: /** @type {number[]} */ ([]),
  /** The selected function. */
  symbol: -1,
  /** The selected place of waits. */
  place: -1,
  /** The calls that lead to the box that fills the flame graph. */
  zoom: /** @type {number[]} */ ([]),
  inverted: false,
  inlined: true,
  search: "",
  /** The order of each table that was sorted, as `table:column:direction`, with blanks between. */
  sort: "",
};

/** @typedef {typeof DEFAULTS} State */

/** @param {string} fragment */
function parseState(fragment) {
  const given = new URLSearchParams(fragment.slice(1));
  const entries = Object.entries(DEFAULTS).map(([key, usual]) => {
    const text = given.get(key);
    if (text === null) return [key, usual];
    if (Array.isArray(usual)) return [key, (text.match(/\d{1,16}/g) ?? []).map(Number)];
    if (typeof usual === "number") return [key, /^\d+$/.test(text) ? Number(text) : usual];
    return [key, typeof usual === "boolean" ? text === "true" : text];
  });
  return /** @type {State} */ (Object.fromEntries(entries));
}

/** @param {State} state */
function formatState(state) {
  /** @param {unknown} value */
  const text = (value) => (Array.isArray(value) ? value.join("-") : String(value));
  const given = new URLSearchParams();
  for (const key of /** @type {(keyof State)[]} */ (Object.keys(DEFAULTS))) {
    if (text(state[key]) !== text(DEFAULTS[key])) given.set(key, text(state[key]));
  }
  return `#${given}`;
}

export let state = parseState(location.hash);

/** @type {() => void} */
let onStateChange = () => {};
let pendingAddress = 0;

/** @param {() => void} listener */
export function watchState(listener) {
  onStateChange = listener;
  addEventListener("popstate", () => {
    clearTimeout(pendingAddress);
    state = parseState(location.hash);
    listener();
  });
}

/**
 * Makes a change that Back undoes.
 * @param {Partial<State>} changes
 */
export function navigate(changes) {
  const before = formatState(state);
  state = { ...state, ...changes };
  if (formatState(state) !== before) {
    clearTimeout(pendingAddress);
    history.replaceState(null, "", before);
    history.pushState(null, "", formatState(state));
  }
  onStateChange();
}

/**
 * Makes a change that is too small to be a step of history, such as a key's.
 * @param {Partial<State>} changes
 */
export function adjust(changes) {
  state = { ...state, ...changes };
  // Browsers refuse a page that rewrites its address as fast as a key repeats.
  clearTimeout(pendingAddress);
  pendingAddress = setTimeout(() => history.replaceState(null, "", formatState(state)), 150);
  onStateChange();
}

/**
 * Makes the change that an event asks for: a click is a step of history, and an arrow key is not.
 * @param {Event} event
 * @param {Partial<State>} changes
 */
export function respond(event, changes) {
  (event instanceof KeyboardEvent ? adjust : navigate)(changes);
}
