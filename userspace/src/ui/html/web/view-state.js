// Validates the URL state against the profile and resolves it into the `ViewState` that the views
// render.

import { CallTree, canHide, isLibraryCode } from "./analysis/call-tree.js";
import { frameKeyOf } from "./analysis/data.js";
import { memo } from "./analysis/memo.js";
import { findMatches } from "./analysis/search.js";
import { Selection } from "./analysis/selection.js";
import { pickThreads, tracksOf } from "./analysis/tracks.js";
import { state } from "./state.js";

/** @import { Measure, Sym } from "./analysis/data.js" */
/** @import { Profile } from "./analysis/profile.js" */
/** @import { Track } from "./analysis/tracks.js" */

/**
 * @typedef {object} ViewState
 * @property {Profile} profile
 * @property {Selection} selection
 * @property {Selection} overall The same event without the time and thread filters.
 * @property {number[] | null} range The selected time range, as [start, end].
 * @property {number[]} window The time range visible in the timeline.
 * @property {Track[]} tracks The selected processes and threads.
 * @property {number} symbol -1 if none is selected.
 * @property {boolean[] | null} matches Search result per symbol; null without a search.
 */

const callTreeOf = memo(
  /**
   * @param {Profile} profile
   * @param {boolean} withInlined
   * @param {boolean} isMine
   * @param {number[]} hide
   * @param {string} hideMatches
   */
  (profile, withInlined, isMine, hide, hideMatches) => {
    const hidden = new Set(hide);
    const matches = findMatches(profile.symbols, hideMatches);
    const isHidden = profile.symbols.map(
      (it, symbol) =>
        canHide(it) && ((isMine && isLibraryCode(it)) || matches?.[symbol] || hidden.has(symbol)),
    );
    return new CallTree(profile, withInlined, isHidden);
  },
);

const selectAll = memo((/** @type {CallTree} */ callTree, /** @type {Measure} */ measure) => {
  return new Selection(callTree, measure, 0, Infinity, pickThreads(callTree.profile, []));
});

const selectPart = memo(
  /**
   * @param {Selection} overall
   * @param {number} from
   * @param {number} to
   * @param {Track[]} tracks
   */
  ({ callTree, measure, profile }, from, to, tracks) => {
    return new Selection(callTree, measure, from, to, pickThreads(profile, tracks));
  },
);

/**
 * @param {Profile} profile
 * @returns {ViewState}
 */
export function viewStateOf(profile) {
  const { measures, measure: fallback } = profile.recording;
  /** @param {string} name */
  const named = (name) => measures.find((measure) => measure.name === name);
  const overall = selectAll(
    callTreeOf(profile, state.inlined, state.mine, state.hide, state.hideMatches),
    named(state.event) ?? named(fallback) ?? measures[0],
  );
  const range = clampRange(profile, state.range);
  const tracks = state.tracks.flatMap((id) => tracksOf(profile).all[id] ?? []);
  const [from, to] = range ?? [0, Infinity];
  return {
    profile,
    selection: range || tracks.length > 0 ? selectPart(overall, from, to, tracks) : overall,
    overall,
    range,
    window: clampRange(profile, state.window) ?? profile.span,
    tracks,
    symbol: selectedSymbol(profile.symbols),
    matches: matchesOf(profile.symbols, state.search),
  };
}

/**
 * Returns the part of a time range that is inside the profile, or null if there is none.
 * @param {Profile} profile
 * @param {number[]} range
 */
export function clampRange({ hasTimes, span }, range) {
  const [from, to] = [Math.max(range[0], span[0]), Math.min(range[1], span[1])];
  return hasTimes && from < to ? [from, to] : null;
}

/** @param {Sym[]} symbols */
export function selectedSymbol(symbols) {
  return state.symbol < symbols.length ? state.symbol : -1;
}

export const matchesOf = memo(findMatches);

/**
 * Explains why a symbol is on none of the selected stacks.
 * @param {ViewState} viewState
 * @param {number} symbol
 */
export function whyAbsent({ profile, selection, overall }, symbol) {
  const { callTree, measure } = selection;
  if (callTree.isHidden[symbol]) {
    const isByMine = state.mine && isLibraryCode(profile.symbols[symbol]);
    return isByMine ? "It is not one of your functions, so Mine hides it." : "It is hidden.";
  }
  const nodes = callTree.nodesOf(symbol);
  if (nodes.some((node) => overall.total(node) > 0)) {
    return "It has no samples in the selected range and tracks.";
  }
  if (!callTree.withInlined && profile.frames.frameKey.includes(frameKeyOf(symbol, true))) {
    return "It is inlined, and Inlined is off.";
  }
  return nodes.length > 0
    ? `It has no samples of ${measure.name}.`
    : "This side has no samples of it.";
}
