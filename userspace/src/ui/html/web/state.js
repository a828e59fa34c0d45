// The UI state: everything but scroll offsets and focus. It is stored in the URL fragment, so that
// links, reloading and the Back button work. The user can edit that, so validate values before use.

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
  /** Comma-separated `side:range/window/tracks` for the sides that are not shown. */
  parked: "",
  /** The selected function, or -1. */
  symbol: -1,
  /** Frame keys from the root to the flame graph box at which it was selected. */
  box: /** @type {number[]} */ ([]),
  /** The `lineKey` of its selected source line, or the index of its selected instruction. */
  line: -1,
  instruction: -1,
  /** The row of any wait at the selected wait site. */
  wait: -1,
  /** Frame keys from the root to the zoomed box, in the top-down and in the inverted graph. */
  zoom: /** @type {number[]} */ ([]),
  invertedZoom: /** @type {number[]} */ ([]),
  inverted: false,
  inlined: true,
  mine: false,
  /** Hidden symbols, and a search for more of them. */
  hide: /** @type {number[]} */ ([]),
  hideMatches: "",
  search: "",
  /** Comma-separated `table:column:direction` for each table that the user has sorted. */
  sort: "",
  /** Comma-separated `row:true` or `row:false` for each row that the user has opened or closed. */
  open: "",
  /** `light`, `dark`, or empty for the system's. */
  theme: "",
};

/** @typedef {typeof DEFAULTS} State */

function parseNumbers(text = "") {
  return (text.match(/\d{1,16}/g) ?? []).map(Number);
}

/** @param {string} fragment */
function parseState(fragment) {
  const params = new URLSearchParams(fragment.slice(1));
  const entries = Object.entries(DEFAULTS).map(([key, fallback]) => {
    const text = params.get(key);
    if (text === null) return [key, fallback];
    if (Array.isArray(fallback)) return [key, parseNumbers(text)];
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
/** @type {{gesture: unknown, before: string} | undefined} What made the current history entry. */
let step;
let isKeyHeld = false;
/** Identifies the clicks of one double click. */
let clickGesture = {};

/** @param {() => void} listener */
export function watchState(listener) {
  onStateChange = listener;
  addEventListener("popstate", () => {
    step = undefined;
    state = parseState(location.hash);
    listener();
  });
  const early = { capture: true };
  addEventListener(
    "mousedown",
    ({ detail }) => {
      if (detail < 2) clickGesture = {};
    },
    early,
  );
  addEventListener(
    "keydown",
    ({ repeat }) => {
      isKeyHeld = repeat;
    },
    early,
  );
  for (const type of ["keyup", "blur"]) {
    addEventListener(type, () => {
      if (isKeyHeld) history.replaceState(null, "", formatState(state));
      isKeyHeld = false;
    });
  }
}

/**
 * Updates the state, as one step for the Back button.
 * @param {Partial<State>} changes
 * @param {unknown} [gesture] Consecutive changes with the same gesture form a single step.
 */
export function navigate(changes, gesture = {}) {
  const before = formatState(state);
  state = { ...state, ...changes };
  const after = formatState(state);
  if (after === before) return;
  // A gesture that ended where it began leaves its history entry to the next one.
  if (!step || (step.gesture !== gesture && step.before !== before)) {
    if (isKeyHeld) history.replaceState(null, "", before);
    history.pushState(null, "", after);
    step = { gesture, before };
  } else {
    step.gesture = gesture;
    // Browsers reject URL updates at the key repeat rate, so a held key updates it on release.
    if (!isKeyHeld) history.replaceState(null, "", after);
  }
  onStateChange();
}

/**
 * Returns the gesture of an event: a single or double click, or moving by keys in one pane.
 * @param {Event} event
 */
export function gestureOf(event) {
  if (event instanceof KeyboardEvent)
    return ["Enter", " "].includes(event.key) ? {} : document.activeElement;
  return clickGesture;
}

/**
 * Returns the changes that select a function, and deselect what was selected within the last one.
 * @param {number} symbol
 * @returns {Partial<State>}
 */
export function selecting(symbol) {
  return { symbol, box: [], line: -1, instruction: -1, wait: -1 };
}

/**
 * @param {number} symbol
 * @param {unknown} gesture
 */
export function selectFunction(symbol, gesture) {
  if (symbol !== state.symbol) navigate(selecting(symbol), gesture);
}

/**
 * Returns the value for `key` in a list of `key:value`.
 * @param {"sort" | "open" | "parked"} list
 * @param {string} key
 */
export function entryOf(list, key) {
  const entry = state[list].split(",").find((it) => it.startsWith(`${key}:`));
  return entry?.slice(key.length + 1);
}

/**
 * @param {"sort" | "open" | "parked"} list
 * @param {string} key
 * @param {string | boolean} value
 */
function withEntry(list, key, value) {
  const others = state[list].split(",").filter((it) => it && !it.startsWith(`${key}:`));
  return [...others, `${key}:${value}`].join();
}

/** @type {(...entry: Parameters<typeof withEntry>) => void} */
export function setEntry(list, key, value) {
  navigate({ [list]: withEntry(list, key, value) });
}

/**
 * Shows another side of a comparison. Symbols are the same on all, but each has its own timeline.
 * @param {string} side
 */
export function goToSide(side) {
  if (side === state.side) return;
  const own = [state.range, state.window, state.tracks].map((it) => it.join("-")).join("/");
  const isWorthKeeping = own !== "//" || entryOf("parked", state.side) !== undefined;
  const parked = isWorthKeeping ? withEntry("parked", state.side, own) : state.parked;
  const texts = entryOf("parked", side)?.split("/") ?? [];
  const [range, window, tracks] = [0, 1, 2].map((index) => parseNumbers(texts[index]));
  navigate({ ...selecting(state.symbol), box: state.box, side, parked, range, window, tracks });
}

/**
 * @param {string} row
 * @param {boolean} byDefault
 */
export function isOpen(row, byDefault) {
  return (entryOf("open", row) ?? String(byDefault)) === "true";
}
