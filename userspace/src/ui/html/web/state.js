// UI state, stored in the URL fragment so that links and the Back button work. The user can edit
// the fragment, so validate values before use.

const DEFAULTS = {
  /** In a comparison: `before`, `after`, or empty for the difference. */
  side: "",
  /** In a comparison: the side whose weights set the widths of the flame graph's boxes. */
  shape: "after",
  event: "",
  view: "flame",
  /** The selected time range, as [start, end]. */
  range: /** @type {number[]} */ ([]),
  /** The time range visible in the timeline. */
  window: /** @type {number[]} */ ([]),
  /** The IDs of the selected processes and threads. */
  tracks: /** @type {number[]} */ ([]),
  /** The symbol index of the selected function, or -1. */
  symbol: -1,
  /** The ID of the selected wait site: a call stack at which threads blocked. */
  waitSite: -1,
  /** Frame keys from the root to the zoomed flame graph box. */
  zoom: /** @type {number[]} */ ([]),
  inverted: false,
  inlined: true,
  search: "",
  /** Space-separated `table:column:direction` for each table that the user has sorted. */
  sort: "",
};

/** @typedef {typeof DEFAULTS} State */

/** @param {string} fragment */
function parseState(fragment) {
  const params = new URLSearchParams(fragment.slice(1));
  const entries = Object.entries(DEFAULTS).map(([key, fallback]) => {
    const text = params.get(key);
    if (text === null) return [key, fallback];
    if (Array.isArray(fallback)) return [key, (text.match(/\d{1,16}/g) ?? []).map(Number)];
    if (typeof fallback === "number") return [key, /^\d+$/.test(text) ? Number(text) : fallback];
    return [key, typeof fallback === "boolean" ? text === "true" : text];
  });
  return /** @type {State} */ (Object.fromEntries(entries));
}

/** @param {State} state */
function formatState(state) {
  /** @param {unknown} value */
  const text = (value) => (Array.isArray(value) ? value.join("-") : String(value));
  const params = new URLSearchParams();
  for (const key of /** @type {(keyof State)[]} */ (Object.keys(DEFAULTS))) {
    if (text(state[key]) !== text(DEFAULTS[key])) params.set(key, text(state[key]));
  }
  return `#${params}`;
}

export let state = parseState(location.hash);

/** @type {() => void} */
let onStateChange = () => {};
let urlTimer = 0;

/** @param {() => void} listener */
export function watchState(listener) {
  onStateChange = listener;
  addEventListener("popstate", () => {
    clearTimeout(urlTimer);
    state = parseState(location.hash);
    listener();
  });
}

/**
 * Updates the state and adds a history entry.
 * @param {Partial<State>} changes
 */
export function navigate(changes) {
  const before = formatState(state);
  state = { ...state, ...changes };
  if (formatState(state) !== before) {
    clearTimeout(urlTimer);
    history.replaceState(null, "", before);
    history.pushState(null, "", formatState(state));
  }
  onStateChange();
}

/**
 * Updates the state without adding a history entry.
 * @param {Partial<State>} changes
 */
export function updateState(changes) {
  state = { ...state, ...changes };
  // Debounce: browsers reject URL updates at the key repeat rate.
  clearTimeout(urlTimer);
  urlTimer = setTimeout(() => history.replaceState(null, "", formatState(state)), 150);
  onStateChange();
}

/**
 * Updates the state, adding a history entry for a click but not for a key press.
 * @param {Event} event
 * @param {Partial<State>} changes
 */
export function applyInput(event, changes) {
  (event instanceof KeyboardEvent ? updateState : navigate)(changes);
}
