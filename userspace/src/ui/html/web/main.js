// Entry point of the HTML report: renders the views for the current state and handles global keys.

import { ChangesView, DiffFlameView } from "./changes-view.js";
import { switchTheme, watchTheme } from "./colors.js";
import { unpack } from "./data.js";
import { button, byId, el, preserveFocus, segmentedControl, setChildren } from "./dom.js";
import { FlameView } from "./flame-view.js";
import { FunctionsView } from "./functions-view.js";
import { showComparisonHeader, showHeader } from "./header.js";
import { getOrInsert } from "./memo.js";
import { Profile } from "./profile.js";
import { SourceView } from "./source-view.js";
import { navigate, state, updateState, watchState } from "./state.js";
import { toggleTimeZoom } from "./time-range.js";
import { TimelineView } from "./timeline-view.js";
import { showComparisonToolbar, showToolbar } from "./toolbar.js";
import { viewStateOf } from "./view-state.js";
import { WaitsView } from "./waits-view.js";

/** @import { Comparison, Data } from "./data.js" */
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
  #timeline = new TimelineView();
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
    byId("timeline").append(this.#timeline.element, this.#timeline.range.controls);
  }

  show() {
    const { comparison, recordings, bytes } = this.data;
    const side = comparison ? SIDES.indexOf(state.side) : 0;
    if (searchField.value !== state.search) searchField.value = state.search;
    if (comparison) this.#showSides(comparison);
    if (comparison && side < 0) {
      this.#showComparison(comparison);
    } else {
      const decode = () => new Profile(recordings[side], bytes);
      this.#showProfile(viewStateOf(getOrInsert(this.#profiles, side, decode)));
    }
  }

  /** @param {ViewState} viewState */
  #showProfile(viewState) {
    const { profile, selection } = viewState;
    showHeader(viewState);
    const hasTracks = profile.rows.count > 0 && (profile.hasTimes || profile.threads.length > 1);
    byId("timeline").hidden = !hasTracks;
    this.#timeline.range.controls.hidden = !profile.hasTimes;
    if (hasTracks) this.#timeline.show(viewState);
    const hasWaits = profile.hasTimes && profile.isWaitEvent.includes(true);
    const name = showTabs(
      hasWaits ? ["flame", "functions", "source", "waits"] : ["flame", "functions", "source"],
    );
    showToolbar(viewState, name);
    if (selection.weight === 0 && selection.bytes.size === 0) {
      mount(el("p", "note", whyEmpty(viewState)));
    } else {
      mount(this.#views[name].element);
      this.#views[name].show(viewState);
    }
  }

  /** @param {Comparison} comparison */
  #showComparison(comparison) {
    showComparisonHeader(comparison);
    byId("timeline").hidden = true;
    const name = showTabs(["flame", "functions"]);
    showComparisonToolbar(comparison, name);
    mount(this.#changeViews[name].element);
    this.#changeViews[name].show(comparison);
  }

  /** @param {Comparison} comparison */
  #showSides(comparison) {
    /** @param {string} side */
    const symbolsOf = (side) => (this.data.recordings[SIDES.indexOf(side)] ?? comparison).symbols;
    /**
     * Symbol indices differ per side, so the selected function is looked up again by name.
     * @param {string} side
     */
    const pick = (side) => {
      const name = symbolsOf(state.side)[state.symbol]?.name;
      const symbol = symbolsOf(side).findIndex((it) => it.name === name);
      navigate({ side, symbol, range: [], window: [], tracks: [], zoom: [], waitSite: -1 });
    };
    /** @type {[string, string][]} */
    const options = [
      ["", "Change"],
      ["before", "Before"],
      ["after", "After"],
    ];
    setChildren(byId("sides"), segmentedControl("Side", options, state.side, pick));
  }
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
  const tab = (/** @type {Name} */ view) =>
    button(VIEW_TITLES[view], () => navigate({ view }), { "aria-pressed": view === current });
  setChildren(byId("tabs"), ...names.map(tab));
  return current;
}

/** @param {HTMLElement} view */
function mount(view) {
  if (!view.isConnected) setChildren(byId("view"), view);
}

function focusView() {
  /** @type {HTMLElement | null} */ (document.querySelector("#view [tabindex]"))?.focus();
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

/** Clears one of the search, zoom, selected symbol, and range and tracks, in that order. */
function clearOneFilter() {
  if (state.search) navigate({ search: "" });
  else if (state.zoom.length > 0) navigate({ zoom: [] });
  else if (state.symbol >= 0) navigate({ symbol: -1 });
  else navigate({ range: [], window: [], tracks: [] });
}

const helpDialog = /** @type {HTMLDialogElement} */ (byId("help"));

/** @type {Record<string, () => void>} Keep in sync with the help in page.html. */
const KEYS = {
  "/": () => searchField.select(),
  "?": () => helpDialog.showModal(),
  Escape: clearOneFilter,
  c: () => pressNext("sides"),
  d: switchTheme,
  e: () => pressNext("events"),
  i: () => document.getElementById("inverted")?.click(),
  r: () => byId("from").focus(),
  t: () => byId("tracks").focus(),
  z: toggleTimeZoom,
};

/** @param {KeyboardEvent} event */
function onGlobalKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || helpDialog.open) return;
  const tab = byId("tabs").querySelectorAll("button")[Number(event.key) - 1];
  if (event.target instanceof HTMLInputElement) {
    if (event.key === "Escape" || event.key === "Enter") focusView();
    if (event.key === "Escape" && event.target === searchField) navigate({ search: "" });
    return;
  }
  if (tab) {
    tab.click();
    focusView();
  } else if (event.key in KEYS) {
    KEYS[event.key]();
  } else {
    return;
  }
  event.preventDefault();
}

async function start() {
  const app = new App(await unpack(byId("data").textContent ?? ""));
  const show = () => preserveFocus(() => app.show());
  watchState(show);
  watchTheme(show);
  addEventListener("resize", show);
  addEventListener("keydown", onGlobalKey);
  searchField.addEventListener("input", () => {
    // Only the first character of a search adds a history entry.
    (state.search ? updateState : navigate)({ search: searchField.value });
  });
  byId("theme").addEventListener("click", switchTheme);
  byId("keys").addEventListener("click", () => helpDialog.showModal());
  show();
  focusView();
  document.body.ariaBusy = "false";
}

start().catch((error) => {
  const cause = "The file may be truncated, or the browser older than 2024.";
  setChildren(byId("view"), el("p", "note", `The profile cannot be shown (${error}). ${cause}`));
  throw error;
});
