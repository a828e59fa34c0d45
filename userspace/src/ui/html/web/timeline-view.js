// The timeline: a table of tracks for selecting processes, threads and a time range.

import { memo } from "./analysis/memo.js";
import { toggleTrack, tracksOf } from "./analysis/tracks.js";
import { chip, expander, numberCell, shareCell } from "./cells.js";
import { el, setChildren } from "./dom.js";
import { duration, pluralize } from "./numbers.js";
import { isOpen, navigate, setEntry, state } from "./state.js";
import { Table } from "./table.js";
import { shortTime } from "./time-format.js";
import { TimeRange, timeAxis } from "./time-range.js";
import { TrackGraphs } from "./track-graph.js";

/** @import { Track } from "./analysis/tracks.js" */
/** @import { TableColumn } from "./table.js" */
/** @import { ViewState } from "./view-state.js" */

const TRACK_PIXELS = 26;
/** With more processes than this, all start collapsed. */
const MAX_OPEN_PROCESSES = 3;

const graphsOf = memo(
  (/** @type {ConstructorParameters<typeof TrackGraphs>} */ ...all) => new TrackGraphs(...all),
);

export class TimelineView {
  /** @type {ViewState | undefined} */
  #viewState;
  #graphWidth = 0;
  /** @type {Table<Track>} */
  #table = new Table({
    id: "tracks",
    label: "Processes and threads",
    sortedBy: ["On CPU", "Share"],
    rowHeight: TRACK_PIXELS,
    idOf: (track) => track.id,
    selectsOnEnter: true,
    onSelect: (track, _, { target, ctrlKey, metaKey }) => {
      const isOnCheckbox = target instanceof Element && target.matches(".check");
      this.#pick(track, isOnCheckbox || ctrlKey || metaKey);
    },
    onExpand: (track) => this.#toggleOpen(track),
    onKey: (track, key) => this.#onKey(track, key),
    attributes: (track) => ({ class: this.#classOf(track) }),
  });
  range = new TimeRange(this.#table.element);
  #chips = el("div", "chips");
  elements = [this.#table.element, el("div", "filters", this.range.controls, this.#chips)];

  /** @param {ViewState} viewState */
  show(viewState) {
    this.#viewState = viewState;
    const { profile, range, tracks } = viewState;
    const { processes, everything } = tracksOf(profile);
    const table = this.#table;
    table.setColumns(this.#columns(viewState));
    const rows = table
      .sorted(processes)
      .flatMap((track) => [track, ...(this.#isOpen(track) ? table.sorted(track.children) : [])]);
    if (processes.length > 1) rows.unshift(everything);
    const last = tracks.at(-1);
    const anchor = last && rows.findLast((it) => it === last || it.children.includes(last));
    table.show({ rows, subject: [], anchor: anchor?.id });
    // The width is known only after the rows are set, since they may add a scroll bar.
    const width = table.element.querySelector(".axis")?.clientWidth ?? 0;
    if (width !== this.#graphWidth) {
      this.#graphWidth = width;
      table.show({ rows, subject: [], anchor: anchor?.id });
    }

    this.range.controls.hidden = !profile.hasTimes;
    this.range.show(viewState);
    const names =
      tracks.length > 1 ? pluralize(tracks.length, "track") : `${last?.name} ${last?.arguments}`;
    setChildren(
      this.#chips,
      range !== null &&
        chip("range-chip", `Range: ${duration(range[1] - range[0])}`, { range: [], window: [] }),
      tracks.length > 0 && chip("tracks-chip", names.trim(), { tracks: [] }),
    );
  }

  /**
   * @param {ViewState} viewState
   * @returns {TableColumn<Track>[]}
   */
  #columns(viewState) {
    const { profile, selection, overall } = viewState;
    const { processes, everything } = tracksOf(profile);
    /**
     * @param {Track} track
     * @param {Float64Array} weights
     */
    const sum = (track, weights) => track.threads.reduce((all, it) => all + weights[it], 0);
    const allTracks = {
      weight: sum(everything, selection.threadWeight),
      measure: selection.measure,
    };
    /** @type {TableColumn<Track>[]} */
    const columns = [
      {
        title: "Process or thread",
        width: profile.hasTimes ? "var(--track-label)" : undefined,
        key: (track) => `${track.name} ${track.arguments}`.toLowerCase(),
        cell: (track) => this.#label(track),
      },
      {
        title: "Share",
        width: "66px",
        isNumeric: true,
        // Sort by the whole recording, so that the order is stable when the range changes.
        key: (track) => sum(track, overall.threadWeight),
        cell: (track) => shareCell(sum(track, selection.threadWeight), allTracks, false),
      },
    ];
    // All threads have about the same share of wall time, so put the busy ones first.
    if (selection.measure.name === "wall") {
      columns.push({
        title: "On CPU",
        width: "78px",
        isNumeric: true,
        key: (track) => sum(track, overall.threadRunning),
        cell: (track) => {
          const running = sum(track, selection.threadRunning);
          return numberCell(running, running > 0 ? duration(running) : "");
        },
      });
    }
    if (!profile.hasTimes) return columns;
    columns.push({
      title: "Start",
      width: profile.recording.clock === null ? "54px" : "72px",
      key: (track) => track.start,
      cell: (track) => el("span", "figure dim", shortTime(profile.recording, track.start)),
    });
    if (processes.filter((it) => it.duration >= 0).length > 1) {
      columns.push({
        title: "Duration",
        width: "78px",
        isNumeric: true,
        key: (track) => track.duration,
        cell: (track) =>
          track.duration >= 0 && numberCell(track.duration, duration(track.duration)),
      });
    }
    const heading = () => timeAxis(viewState, this.#graphWidth);
    return [...columns, { title: "", heading, cell: (track) => this.#graph(viewState, track) }];
  }

  /**
   * Returns the state of a track's checkbox.
   * @param {Track} track
   */
  #checkOf(track) {
    const picked = this.#viewState?.tracks ?? [];
    if (picked.some((it) => it === track || it.children.includes(track))) return "true";
    const count = track.children.filter((it) => picked.includes(it)).length;
    return count === 0 ? "false" : count < track.children.length ? "mixed" : "true";
  }

  /** @param {Track} track */
  #label(track) {
    const { name, number, commandLine } = track;
    const check = {
      class: "check",
      role: "checkbox",
      "aria-checked": this.#checkOf(track),
      "aria-label": name,
    };
    return el(
      "span",
      { class: "name", title: `${name} ${number}\n${commandLine}`.trim() },
      el("span", check),
      expander(track.children.length > 0 ? this.#isOpen(track) : undefined, track.isThread ? 1 : 0),
      el("span", "text", name),
      el("span", "arguments", track.arguments),
      el("span", "aside", number),
    );
  }

  /**
   * @param {ViewState} viewState
   * @param {Track} track
   */
  #graph({ selection: { callTree, measure }, window, symbol }, track) {
    const canvas = el("canvas");
    if (this.#graphWidth > 0) {
      const graphs = graphsOf(callTree, measure, window[0], window[1], this.#graphWidth);
      graphs.draw(canvas, track, TRACK_PIXELS - 4, symbol);
    }
    return el("div", "graph", canvas);
  }

  /** @param {Track} track */
  #classOf(track) {
    const isLeftOut = this.#viewState?.tracks.length && this.#checkOf(track) === "false";
    return `${track.isThread ? "thread" : "process"} ${isLeftOut ? "left-out" : ""}`;
  }

  /** @param {Track} track */
  #isOpen(track) {
    const count = this.#viewState ? tracksOf(this.#viewState.profile).processes.length : 0;
    const byDefault = count <= MAX_OPEN_PROCESSES || this.#checkOf(track) === "mixed";
    return track.children.length > 0 && isOpen(`${state.side}t${track.id}`, byDefault);
  }

  /** @param {Track} track */
  #toggleOpen(track) {
    if (track.children.length > 0)
      setEntry("open", `${state.side}t${track.id}`, !this.#isOpen(track));
  }

  /**
   * Selects only `track` or, if it is the only one already, all. `isMultiSelect` toggles it instead.
   * @param {Track} track
   * @param {boolean} isMultiSelect
   */
  #pick(track, isMultiSelect) {
    if (!this.#viewState) return;
    const { profile, tracks: picked } = this.#viewState;
    const isOnlyOne = picked.length === 1 && picked[0] === track;
    const tracks = isMultiSelect || isOnlyOne ? toggleTrack(profile, picked, track) : [track];
    navigate({ tracks: track.id < 0 ? [] : tracks.map((it) => it.id) });
    // Deselecting a track must not scroll to another.
    this.#table.moveCursor(track);
  }

  /**
   * @param {Track} track
   * @param {string} key
   */
  #onKey(track, key) {
    if (key === " ") this.#pick(track, true);
    else if (key === (this.#isOpen(track) ? "ArrowLeft" : "ArrowRight")) this.#toggleOpen(track);
    else return false;
    return true;
  }
}
