// The timeline: a table of tracks for selecting processes, threads and a time range.

import { expander, shareCell } from "./cells.js";
import { el } from "./dom.js";
import { memo } from "./memo.js";
import { navigate } from "./state.js";
import { Table } from "./table.js";
import { TimeRange, ticks } from "./time-range.js";
import { TrackGraphs } from "./track-graph.js";
import { tracksOf } from "./tracks.js";

/** @import { ViewState } from "./view-state.js" */
/** @import { TableColumn } from "./table.js" */
/** @import { Track } from "./tracks.js" */

const TRACK_PIXELS = 28;
/** With more processes than this, all start collapsed. */
const MAX_OPEN_PROCESSES = 3;

const graphsOf = memo(
  (/** @type {ConstructorParameters<typeof TrackGraphs>} */ ...all) => new TrackGraphs(...all),
);

export class TimelineView {
  /** @type {ViewState | undefined} */
  #viewState;
  /** @type {Set<Track>} Processes toggled from their default expansion state. */
  #toggled = new Set();
  #axis = el("div", "graph axis");
  /** @type {Table<Track>} */
  #table = new Table({
    id: "tracks",
    label: "Processes and threads",
    sortedBy: "Share",
    rowHeight: TRACK_PIXELS,
    onSelect: (track, event) => event instanceof MouseEvent && this.#onClick(track, event),
    onKey: (track, event) => this.#onKey(track, event),
    attributes: (track) => ({ class: this.#classOf(track) }),
  });
  element = this.#table.element;
  range = new TimeRange(this.element);

  /** @param {ViewState} viewState */
  show(viewState) {
    this.#viewState = viewState;
    const { processes, everything } = tracksOf(viewState.profile);
    const table = this.#table;
    const current = table.rows[table.cursor];
    table.setColumns(this.#columns(viewState));
    const rows = table
      .sorted(processes)
      .flatMap((track) => [track, ...(this.#isOpen(track) ? table.sorted(track.children) : [])]);
    if (processes.length > 1) rows.unshift(everything);
    table.setRows(rows, rows.indexOf(current));
    // The width is known only after the rows are set, since they may add a scroll bar.
    this.#axis.replaceChildren(...ticks(viewState.window, this.#axis.clientWidth));
    this.range.show(viewState);
  }

  /**
   * @param {ViewState} viewState
   * @returns {TableColumn<Track>[]}
   */
  #columns(viewState) {
    const { selection, overall } = viewState;
    /**
     * @param {Track} track
     * @param {Float64Array} weights
     */
    const sum = (track, weights) => track.threads.reduce((all, it) => all + weights[it], 0);
    const inRange = sum(tracksOf(viewState.profile).everything, selection.threadWeight);
    const allTracks = { ...selection, weight: inRange };
    /** @type {TableColumn<Track>[]} */
    const columns = [
      {
        title: "Process or thread",
        width: viewState.profile.hasTimes ? "var(--track-label)" : undefined,
        key: (track) => track.name.toLowerCase(),
        cell: (track) => this.#label(track),
      },
      {
        title: "Share",
        width: "72px",
        isNumeric: true,
        // Sort by the whole recording, so that the order is stable when the range changes.
        key: (track) => sum(track, overall.threadWeight),
        cell: (track) => shareCell(sum(track, selection.threadWeight), allTracks, false),
      },
    ];
    if (!viewState.profile.hasTimes) return columns;
    const cell = (/** @type {Track} */ track) => this.#graph(viewState, track);
    return [
      ...columns,
      { title: "Start", width: "54px", key: (track) => track.start, cell: startCell },
      { title: "", heading: this.#axis, cell },
    ];
  }

  /** @param {Track} track */
  #label(track) {
    const { name, number, commandLine } = track;
    const isPicked = this.#viewState?.tracks.includes(track) ?? false;
    return el(
      "span",
      { class: "name", title: `${name} ${number}\n${commandLine}`.trim() },
      el("span", {
        class: "check",
        role: "checkbox",
        "aria-checked": isPicked,
        "aria-label": name,
      }),
      expander(track.children.length > 0 ? this.#isOpen(track) : undefined, track.isThread ? 1 : 0),
      el("span", "text", name),
      el("span", "number", number),
      commandLine.includes(" ") && argumentsOf(commandLine),
    );
  }

  /**
   * @param {ViewState} viewState
   * @param {Track} track
   */
  #graph({ selection, window, symbol }, track) {
    const canvas = el("canvas");
    const width = this.#axis.clientWidth;
    if (width > 0) {
      const { callTree, measure } = selection;
      const graphs = graphsOf(callTree, measure, window[0], window[1], width, symbol);
      graphs.draw(canvas, track, TRACK_PIXELS - 4);
    }
    return el("div", "graph", canvas);
  }

  /** @param {Track} track */
  #classOf(track) {
    const picked = this.#viewState?.tracks ?? [];
    const isRelated = (/** @type {Track} */ it) =>
      it === track || it.children.includes(track) || track.children.includes(it);
    const isLeftOut = picked.length > 0 && !picked.some(isRelated);
    return `${track.isThread ? "thread" : "process"} ${isLeftOut ? "left-out" : ""}`;
  }

  /** @param {Track} track */
  #isOpen(track) {
    const count = this.#viewState ? tracksOf(this.#viewState.profile).processes.length : 0;
    return count <= MAX_OPEN_PROCESSES !== this.#toggled.has(track);
  }

  /** @param {Track} track */
  #toggleOpen(track) {
    if (!this.#toggled.delete(track)) this.#toggled.add(track);
    if (this.#viewState) this.show(this.#viewState);
  }

  /**
   * @param {Track} track
   * @param {boolean} isMultiSelect
   */
  #pick(track, isMultiSelect) {
    const picked = this.#viewState?.tracks ?? [];
    const others = picked.filter((it) => it !== track);
    const wasPicked = picked.includes(track) && (isMultiSelect || others.length === 0);
    const tracks = [...(isMultiSelect ? others : []), ...(wasPicked ? [] : [track])];
    navigate({ tracks: track.id < 0 ? [] : tracks.map((it) => it.id) });
  }

  /**
   * @param {Track} track
   * @param {MouseEvent} event
   */
  #onClick(track, event) {
    const target = /** @type {Element} */ (event.target);
    if (target.matches(".expander")) this.#toggleOpen(track);
    else this.#pick(track, target.matches(".check") || event.ctrlKey || event.metaKey);
  }

  /**
   * @param {Track} track
   * @param {KeyboardEvent} event
   */
  #onKey(track, { key }) {
    if (key === " " || key === "Enter") this.#pick(track, key === " ");
    else if (key === (this.#isOpen(track) ? "ArrowLeft" : "ArrowRight")) this.#toggleOpen(track);
    else return false;
    return true;
  }
}

/** @param {Track} track */
function startCell({ start }) {
  return el("span", "figure dim", (start / 1e6).toFixed(2));
}

/**
 * Shows a command line's arguments, starting at the first source file if there is one: that usually
 * distinguishes compiler invocations, and comes late in the line.
 * @param {string} commandLine
 */
function argumentsOf(commandLine) {
  const words = commandLine.split(" ").slice(1);
  const source = words.findIndex((word) =>
    /^[^-].*\.(c|cc|cpp|cxx|rs|go|s|java|py|js)$/i.test(word),
  );
  return el("span", "aside", source > 0 ? `… ${words.slice(source).join(" ")}` : words.join(" "));
}
