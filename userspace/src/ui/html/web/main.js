// Entry point of the HTML report: renders the views for the current state and handles global keys.

import { unpack } from "./analysis/data.js";
import { getOrInsert } from "./analysis/memo.js";
import { Profile } from "./analysis/profile.js";
import { ChangesView, DiffFlameView } from "./changes-view.js";
import { applyTheme, prefersDark, switchTheme } from "./colors.js";
import { button, byId, el, segmentedControl, setChildren } from "./dom.js";
import { FlameView } from "./flame-view.js";
import { FunctionsView } from "./functions-view.js";
import { showComparisonHeader, showHeader } from "./header.js";
import { SourceView } from "./source-view.js";
import { goToSide, navigate, selecting, state, watchState } from "./state.js";
import { TimelineView } from "./timeline-view.js";
import { showComparisonToolbar, showToolbar } from "./toolbar.js";
import { viewStateOf } from "./view-state.js";
import { WaitsView } from "./waits-view.js";

/** @import { Comparison, Data } from "./analysis/data.js" */
/** @import { ViewState } from "./view-state.js" */

const VIEW_TITLES = {
  flame: "Flame graph",
  functions: "Functions",
  source: "Source",
  waits: "Waits",
};
const SIDES = ["before", "after"];
const searchField = /** @type {HTMLInputElement} */ (byId("search"));

class App {
  /** @type {Map<number, Profile>} Decoded on first use. */
  #profiles = new Map();
  timeline = new TimelineView();
  /** @type {{selectNext(step: number, event: KeyboardEvent): void} | undefined} Of the view. */
  list;
  #note = el("p", "note");
  #views = {
    flame: new FlameView(),
    functions: new FunctionsView(),
    source: new SourceView(),
    waits: new WaitsView(),
  };
  #changeViews = { flame: new DiffFlameView(), functions: new ChangesView() };

  /** @param {Data} data */
  constructor(data) {
    this.data = data;
    byId("timeline").append(...this.timeline.elements);
  }

  show() {
    const { comparison, recordings, bytes } = this.data;
    const side = comparison ? SIDES.indexOf(state.side) : 0;
    const focused = document.activeElement;
    applyTheme();
    if (searchField.value !== state.search) searchField.value = state.search;
    if (comparison) showSides();
    if (comparison && side < 0) {
      this.#showComparison(comparison);
    } else {
      const decode = () => new Profile(recordings[side], bytes);
      this.#showProfile(viewStateOf(getOrInsert(this.#profiles, side, decode)));
    }
    if (!focused?.checkVisibility()) focusView();
  }

  /** @param {ViewState} viewState */
  #showProfile(viewState) {
    const { profile, selection } = viewState;
    showHeader(viewState);
    const hasTracks = profile.rows.count > 0 && (profile.hasTimes || profile.threads.length > 1);
    byId("timeline").hidden = !hasTracks;
    if (hasTracks) this.timeline.show(viewState);
    const hasWaits = profile.hasTimes && profile.isWaitEvent.includes(true);
    const name = showTabs(
      hasWaits ? ["flame", "functions", "source", "waits"] : ["flame", "functions", "source"],
    );
    showToolbar(viewState, name);
    if (selection.weight === 0 && selection.bytes.size === 0) {
      this.#note.textContent = whyEmpty(viewState);
      this.#mount({ element: this.#note });
    } else {
      this.#mount(this.#views[name]);
      this.#views[name].show(viewState);
    }
  }

  /** @param {Comparison} comparison */
  #showComparison(comparison) {
    showComparisonHeader(comparison);
    byId("timeline").hidden = true;
    const name = showTabs(["flame", "functions"]);
    showComparisonToolbar(comparison, name);
    this.#mount(this.#changeViews[name]);
    this.#changeViews[name].show(comparison);
  }

  /** @param {{element: HTMLElement, list?: App["list"]}} view */
  #mount({ element, list }) {
    this.list = list;
    if (element.isConnected) return;
    byId("view").replaceChildren(element);
    // Its panes lost their scroll offsets while they were detached. A new visit tells them so.
    for (const pane of byId("view").querySelectorAll("[tabindex]")) {
      pane.setAttribute("data-visit", String(Number(pane.getAttribute("data-visit")) + 1));
    }
  }
}

function showSides() {
  /** @type {[string, string][]} */
  const options = [
    ["", "Change"],
    ["before", "Before"],
    ["after", "After"],
  ];
  setChildren(byId("sides"), segmentedControl("Side", options, state.side, goToSide));
}

/** @param {ViewState} viewState */
function whyEmpty({ overall }) {
  if (overall.measure.unfiltered === 0) return "No samples were recorded for this event.";
  if (overall.weight === 0) return "No samples pass the filters that were applied on export.";
  return "No samples in the selected range and tracks.";
}

/**
 * Renders the tabs and returns the active view's name.
 * @template {keyof typeof VIEW_TITLES} Name
 * @param {Name[]} names
 */
function showTabs(names) {
  const current = names.find((name) => name === state.view) ?? names[0];
  /** @param {Name} view */
  const open = (view) => {
    if (view !== current) navigate({ view });
    focusView();
  };
  const tab = (/** @type {Name} */ view) =>
    button(VIEW_TITLES[view], () => open(view), { "aria-pressed": view === current });
  setChildren(byId("tabs"), ...names.map(tab));
  return current;
}

function focusView() {
  const pane = byId("view").querySelector("[tabindex]") ?? byId("view");
  /** @type {HTMLElement} */ (pane).focus({ preventScroll: true });
}

/**
 * Presses a button, and returns whether it is there.
 * @param {string} id
 */
function press(id) {
  const element = document.getElementById(id);
  element?.click();
  return element !== null;
}

/**
 * Presses the next button of the segmented control in the element `id`.
 * @param {string} id
 */
function pressNext(id) {
  const buttons = [...byId(id).querySelectorAll("button")];
  const pressed = buttons.findIndex((it) => it.ariaPressed === "true");
  buttons[(pressed + 1) % buttons.length]?.click();
}

/** Clears the first there is of: the search, zoom, selection, range and tracks, hidden frames. */
function clearOneFilter() {
  if (state.search) navigate({ search: "" });
  else if (press("zoom-chip")) return;
  else if (state.symbol >= 0 || state.wait >= 0) navigate(selecting(-1));
  else if (state.range.length + state.window.length + state.tracks.length > 0) {
    navigate({ range: [], window: [], tracks: [] });
  } else press("hidden-chip");
}

const helpDialog = /** @type {HTMLDialogElement} */ (byId("help"));

/** @type {Record<string, (app: App, event: KeyboardEvent) => void>} As in the help in page.html. */
const KEYS = {
  "/": () => searchField.focus(),
  "?": () => helpDialog.showModal(),
  Escape: clearOneFilter,
  c: () => pressNext("sides"),
  d: switchTheme,
  e: () => pressNext("events"),
  h: () => press("hide"),
  i: () => press("inverted"),
  m: () => press("mine"),
  n: (app, event) => app.list?.selectNext(1, event),
  N: (app, event) => app.list?.selectNext(-1, event),
  r: () => byId("from").focus(),
  t: () => byId("tracks").focus(),
  z: (app) => app.timeline.range.toggleZoom(),
};

/**
 * @param {App} app
 * @param {KeyboardEvent} event
 */
function onGlobalKey(app, event) {
  if (event.ctrlKey || event.metaKey || event.altKey || helpDialog.open) return;
  const tab = byId("tabs").querySelectorAll("button")[Number(event.key) - 1];
  if (event.target instanceof HTMLInputElement) {
    if (event.key === "Escape" && event.target === searchField) navigate({ search: "" });
    if (event.key !== "Escape" && event.key !== "Enter") return;
    focusView();
  } else if (tab) {
    tab.click();
  } else if (event.key.startsWith("Arrow") && !document.activeElement?.closest("#tracks, #view")) {
    // After a click on a button, arrows are still meant for the view.
    focusView();
    document.activeElement?.dispatchEvent(new KeyboardEvent("keydown", { key: event.key }));
  } else if (Object.hasOwn(KEYS, event.key)) {
    // These toggle, so holding one would only flicker and flood the history.
    if (!event.repeat || event.key.toLowerCase() === "n") KEYS[event.key](app, event);
  } else {
    return;
  }
  event.preventDefault();
}

async function start() {
  const app = new App(await unpack(byId("data").textContent ?? ""));
  const show = () => app.show();
  watchState(show);
  prefersDark.addEventListener("change", show);
  addEventListener("resize", show);
  addEventListener("keydown", (event) => onGlobalKey(app, event));
  /** Each visit to the search field is one step for the Back button. */
  let typing = {};
  searchField.addEventListener("focus", () => {
    typing = {};
    searchField.select();
  });
  searchField.addEventListener("input", () => navigate({ search: searchField.value }, typing));
  byId("theme").addEventListener("click", switchTheme);
  byId("keys").addEventListener("click", () => helpDialog.showModal());
  show();
  focusView();
  document.body.ariaBusy = "false";
}

start().catch((error) => {
  const cause = "The file may be truncated, or the browser older than 2024.";
  byId("view").replaceChildren(el("p", "note", `The profile cannot be shown (${error}). ${cause}`));
  throw error;
});
