// Renders the toolbar (frame filters and options) and the footer (selected function and legend).

import { canHide, isLibraryCode } from "./analysis/call-tree.js";
import { isInlinedCall, symbolOf } from "./analysis/data.js";
import { costsOf } from "./analysis/functions.js";
import { memo } from "./analysis/memo.js";
import { ROOT } from "./analysis/tree.js";
import { chip, numberCell } from "./cells.js";
import { comparedSymbol, describeDelta, diffZoomOf } from "./changes-view.js";
import { colorOf, legend, swatch } from "./colors.js";
import { button, byId, el, segmentedControl, setChildren } from "./dom.js";
import { zoomOf } from "./flame-view.js";
import { percent, weightWithUnit } from "./numbers.js";
import { navigate, selecting, state } from "./state.js";
import { whyAbsent } from "./view-state.js";

/** @import { Comparison, Sym } from "./analysis/data.js" */
/** @import { FlameNode } from "./analysis/flame-tree.js" */
/** @import { Profile } from "./analysis/profile.js" */
/** @import { Selection } from "./analysis/selection.js" */
/** @import { Child } from "./dom.js" */
/** @import { ViewState } from "./view-state.js" */

/**
 * @param {Sym[]} symbols
 * @param {FlameNode | undefined} zoomed
 */
function zoomChip(symbols, zoomed) {
  if (!zoomed) return null;
  return chip("zoom-chip", `Zoom: ${symbols[zoomed.symbol].short}`, { zoom: [], invertedZoom: [] });
}

/** @param {Sym[]} symbols */
function hiddenChip(symbols) {
  const names = [...state.hide.map((it) => symbols[it]?.short), state.hideMatches].filter(Boolean);
  return (
    names.length > 0 &&
    chip("hidden-chip", `Hidden: ${names.join(", ")}`, { hide: [], hideMatches: "" })
  );
}

/**
 * @param {string} text
 * @param {"inverted" | "inlined" | "mine"} flag
 * @param {string} title
 */
function toggle(text, flag, title) {
  // A box's path has no meaning in the other direction.
  const flip = () => navigate({ [flag]: !state[flag], box: flag === "inverted" ? [] : state.box });
  return button(text, flip, { id: flag, class: "toggle", title, "aria-pressed": state[flag] });
}

/** @param {ViewState} viewState */
function hideButton({ profile, symbol, matches }) {
  const hide = () => {
    if (matches) {
      navigate({
        hideMatches: [state.hideMatches, state.search].filter(Boolean).join("|"),
        search: "",
      });
    } else if (symbol >= 0 && canHide(profile.symbols[symbol])) {
      navigate({ ...selecting(-1), hide: [...new Set([...state.hide, symbol])] });
    }
  };
  return button("Hide", hide, {
    id: "hide",
    title: "Hide the search's matches, or else the selected function: callers get their time (h)",
    "aria-disabled": !matches && (symbol < 0 || !canHide(profile.symbols[symbol])),
  });
}

/** Returns the weight of the stacks that contain a search match, within the zoomed box if any. */
const matchedWeight = memo(
  /**
   * @param {Selection} selection
   * @param {boolean[]} matches
   * @param {FlameNode | undefined} zoomed
   */
  (selection, matches, zoomed) => {
    const { callTree, leafWeight } = selection;
    const { tree } = callTree;
    const nodes = [];
    for (let node = 0; node < tree.size; node++) if (matches[tree.symbol(node)]) nodes.push(node);
    const marks = callTree.markLeaves(nodes);
    const leaves = zoomed?.leaves() ?? selection.leavesOf(ROOT);
    return leaves.reduce((sum, leaf) => sum + leafWeight[leaf] * marks[leaf], 0);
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
export function showToolbar(viewState, view) {
  const { profile, selection, matches, symbol } = viewState;
  const { symbols } = profile;
  const { weight, measure } = selection;
  const zoom = view === "flame" ? zoomOf(selection) : undefined;
  const named = zoom?.path.slice(1).at(-1) ?? zoom?.outer;
  setChildren(byId("chips"), zoomChip(symbols, named), hiddenChip(symbols));
  const hasMine = state.mine || (symbols.some((it) => it.isOwn) && symbols.some(isLibraryCode));
  setChildren(
    byId("options"),
    view === "flame" && toggle("Inverted", "inverted", "Start from the leaf functions (i)"),
    profile.hasInlined && toggle("Inlined", "inlined", "Show inlined functions"),
    hasMine &&
      toggle("Mine", "mine", "Show only your own functions, with their libraries' time (m)"),
    hideButton(viewState),
  );
  if (matches) {
    const zoomed = named && zoom?.path.at(-1);
    const matched = matchedWeight(selection, matches, zoomed);
    const share = numberCell(matched, percent(matched, zoomed?.total ?? weight));
    const text = ` of the ${zoomed ? "zoom" : "selection"} matches${matched > 0 ? "; n goes to the next" : ""}`;
    setChildren(byId("legend"), el("span", { id: "matched" }, share, text));
  } else {
    setChildren(byId("legend"), ...legend(colorsOf(profile)));
  }

  const cost = symbol >= 0 ? costsOf(selection)[symbol] : undefined;
  /** @param {number} part */
  const share = (part) =>
    numberCell(part, `${percent(part, weight)} (${weightWithUnit(part, measure.unit)})`);
  const summary = cost?.total
    ? ["Self ", share(cost.self), ", total ", share(cost.total)]
    : [cost ? whyAbsent(viewState, symbol) : null];
  showSelected(symbols[symbol], summary, view);
}

/**
 * @param {Comparison} comparison
 * @param {string} view
 */
export function showComparisonToolbar(comparison, view) {
  const { symbols, changes } = comparison;
  const isFlame = view === "flame";
  /** @type {[string, string][]} */
  const shapes = [
    ["before", "Widths before"],
    ["after", "Widths after"],
  ];
  const pick = (/** @type {string} */ shape) => navigate({ shape });
  setChildren(byId("chips"), isFlame && zoomChip(symbols, diffZoomOf(comparison).slice(1).at(-1)));
  setChildren(byId("options"), isFlame && segmentedControl("Widths", shapes, state.shape, pick));
  const colors = isFlame ? ["much-less", "less", "same", "more", "much-more"] : [];
  setChildren(byId("legend"), ...legend(new Set(colors)));
  const symbol = comparedSymbol(comparison);
  const change = changes.find((it) => it.symbol === symbol);
  showSelected(
    symbols[symbol],
    change ? ["Total ", ...describeDelta(comparison, change.total)] : [],
    view,
  );
}

/** @type {Record<string, string>} Footer hint for each view. */
const HINTS = {
  flame: "Click a box to select its function, and double-click to zoom.",
  functions: "Click a function to select it, and a heading to sort.",
  source: "No function is selected, so this is the hottest. Click a line to find its instructions.",
  waits: "No wait site is selected, so the details are the first one's. Click one.",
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
  const file = el("span", "dim", ` ${symbol.file}`);
  setChildren(
    byId("selected"),
    el(
      "div",
      { class: "full-name", title: symbol.name },
      swatch(colorOf(symbol)),
      symbol.name,
      file,
    ),
    el("div", "figures", ...summary),
  );
}
