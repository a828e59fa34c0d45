// Validates the URL state against the profile and resolves it into the `ViewState` that the views
// render.

import { memo } from "./memo.js";
import { Selection } from "./selection.js";
import { state } from "./state.js";
import { pickThreads, tracksOf } from "./tracks.js";

/** @import { Measure, Sym } from "./data.js" */
/** @import { CallTree, Profile } from "./profile.js" */
/** @import { Track } from "./tracks.js" */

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

const selectAll = memo((/** @type {CallTree} */ callTree, /** @type {Measure} */ measure) => {
  return new Selection(callTree, measure, 0, Infinity, pickThreads(callTree.profile, []));
});

const selectPart = memo(
  /**
   * @param {Selection} overall
   * @param {number} from
   * @param {number} to
   * @param {string} trackIds Comma-separated, so that `memo` can compare them by value.
   */
  ({ callTree, measure, profile }, from, to, trackIds) => {
    const ids = new Set(trackIds.split(","));
    const tracks = tracksOf(profile).all.filter((track) => ids.has(String(track.id)));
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
    profile.callTree(state.inlined),
    named(state.event) ?? named(fallback) ?? measures[0],
  );
  /** @param {number[]} times */
  const checked = ([from, to]) => (profile.hasTimes && from < to ? [from, to] : null);
  const range = checked(state.range);
  const tracks = state.tracks.flatMap((id) => tracksOf(profile).all[id] ?? []);
  const [from, to] = range ?? [0, Infinity];
  const trackIds = tracks.map((track) => track.id).join();
  return {
    profile,
    selection: range || trackIds ? selectPart(overall, from, to, trackIds) : overall,
    overall,
    range,
    window: checked(state.window) ?? profile.span,
    tracks,
    symbol: selectedSymbol(profile.symbols),
    matches: matchesOf(profile.symbols, state.search),
  };
}

/** @param {Sym[]} symbols */
export function selectedSymbol(symbols) {
  return state.symbol < symbols.length ? state.symbol : -1;
}

export const matchesOf = memo((/** @type {Sym[]} */ symbols, /** @type {string} */ search) => {
  // Symbols are full of regex metacharacters, so only `|` is special.
  const words = search.split("|").map((word) => word.trim().toLowerCase());
  const wanted = words.filter((word) => word !== "");
  if (wanted.length === 0) return null;
  return symbols.map(({ name, short, file }) => {
    const text = `${name}\n${short}\n${file}`.toLowerCase();
    return wanted.some((word) => text.includes(word));
  });
});
