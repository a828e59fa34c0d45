// Renders the toolbar (active filters and options) and the footer (selected function and legend).

import { numberCell } from "./cells.js";
import { describeDelta } from "./changes-view.js";
import { colorOf, legend, swatch } from "./colors.js";
import { isInlinedCall, symbolOf } from "./data.js";
import { button, byId, el, segmentedControl, setChildren } from "./dom.js";
import { costsOf, markStacks } from "./functions.js";
import { memo } from "./memo.js";
import { percent, pluralize, weightWithUnit } from "./numbers.js";
import { navigate, state } from "./state.js";

/** @import { Comparison, Sym } from "./data.js" */
/** @import { Child } from "./dom.js" */
/** @import { Profile } from "./profile.js" */
/** @import { ViewState } from "./view-state.js" */
/** @import { Selection } from "./selection.js" */
/** @import { State } from "./state.js" */

/**
 * @param {string} text
 * @param {Partial<State>} undo
 */
function chip(text, undo) {
  return button(text, () => navigate(undo), { class: "chip", title: "Undo this" });
}

function zoomChip() {
  return state.zoom.length > 0 && chip("Zoomed", { zoom: [] });
}

/**
 * @param {string} text
 * @param {"inverted" | "inlined"} flag
 */
function toggle(text, flag) {
  // The zoom path and the wait site ID are not valid in the other tree.
  const flip = () => navigate({ [flag]: !state[flag], zoom: [], waitSite: -1 });
  return button(text, flip, { id: flag, class: "toggle", "aria-pressed": state[flag] });
}

/** Returns the weight of the stacks that contain a search match. */
const matchedWeight = memo(
  (/** @type {Selection} */ selection, /** @type {boolean[]} */ matches) => {
    const marks = markStacks(selection.callTree, (symbol) => matches[symbol]);
    return selection.selfWeight.reduce((sum, weight, node) => sum + weight * marks[node], 0);
  },
);

const colorsOf = memo((/** @type {Profile} */ { frames, symbols }) => {
  const distinct = [...new Set(frames.frameKey)];
  return new Set(
    distinct.map((frameKey) => colorOf(symbols[symbolOf(frameKey)], isInlinedCall(frameKey))),
  );
});

/**
 * @param {ViewState} viewState
 * @param {string} view
 */
export function showToolbar({ profile, selection, overall, range, tracks, matches, symbol }, view) {
  const { weight, measure } = selection;
  const names = tracks.length > 1 ? pluralize(tracks.length, "track") : tracks[0]?.name;
  setChildren(
    byId("picked"),
    numberCell(weight, weightWithUnit(weight, measure.unit)),
    selection !== overall && el("span", "dim", `${percent(weight, overall.weight)} of all`),
    range !== null && chip("Range", { range: [], window: [] }),
    tracks.length > 0 && chip(names, { tracks: [] }),
    view === "flame" && zoomChip(),
  );
  setChildren(
    byId("options"),
    view === "flame" && toggle("Inverted", "inverted"),
    profile.hasInlined && toggle("Inlined", "inlined"),
  );
  const matched = matches ? matchedWeight(selection, matches) : 0;
  setChildren(byId("matched"), matches && numberCell(matched, percent(matched, weight)));
  setChildren(byId("legend"), ...legend(colorsOf(profile)));

  const cost = costsOf(selection)[symbol];
  /** @param {number} part */
  const share = (part) => `${percent(part, weight)} (${weightWithUnit(part, measure.unit)})`;
  const summary = cost ? [`Self ${share(cost.self)}, total ${share(cost.total)}`] : [];
  showSelected(profile.symbols[symbol], summary, view);
}

/**
 * @param {Comparison} comparison
 * @param {string} view
 */
export function showComparisonToolbar(comparison, view) {
  const isFlame = view === "flame";
  /** @type {[string, string][]} */
  const shapes = [
    ["before", "Widths before"],
    ["after", "Widths after"],
  ];
  const pick = (/** @type {string} */ shape) => navigate({ shape });
  setChildren(byId("picked"), isFlame && zoomChip());
  setChildren(byId("options"), isFlame && segmentedControl("Widths", shapes, state.shape, pick));
  setChildren(byId("matched"));
  const colors = isFlame ? ["much-less", "less", "same", "more", "much-more"] : [];
  setChildren(byId("legend"), ...legend(new Set(colors)));
  const change = comparison.changes.find(({ symbol }) => symbol === state.symbol);
  const summary = change ? ["Total ", ...describeDelta(comparison, change.total)] : [];
  showSelected(comparison.symbols[state.symbol], summary, view);
}

/** @type {Record<string, string>} Footer hint for each view. */
const HINTS = {
  flame: "Click a box to select its function, and double-click to zoom.",
  functions: "Click a function to select it, and a heading to sort.",
  source: "Click a line to find its instructions.",
  waits: "Click a wait site to see its longest wait.",
};

/**
 * @param {Sym | undefined} symbol
 * @param {Child[]} summary
 * @param {string} view
 */
function showSelected(symbol, summary, view) {
  if (!symbol) {
    setChildren(byId("selected"), el("span", "dim", HINTS[view]));
    return;
  }
  setChildren(
    byId("selected"),
    el(
      "div",
      "full-name",
      swatch(colorOf(symbol)),
      symbol.name,
      el("span", "dim", ` ${symbol.file}`),
    ),
    el("div", "figures", ...summary),
  );
}
