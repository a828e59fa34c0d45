// Draws the graph of one process or thread in the timeline. CPU time is stacked by frame kind, with
// runqueue wait on top, and sleep is a line underneath. A *row* is a sample or an off-CPU interval.

import { getOrInsert, memo } from "./analysis/memo.js";
import { tracksOf } from "./analysis/tracks.js";
import { resolveColor } from "./colors.js";
import { prepareCanvas } from "./dom.js";

/** @import { CallTree } from "./analysis/call-tree.js" */
/** @import { Measure } from "./analysis/data.js" */
/** @import { Track } from "./analysis/tracks.js" */

/** The stacked layers' colours, bottom first. */
const STACKED = ["user", "python", "jit", "kernel", "disk", "preempted"];
const ASLEEP = STACKED.length;

const BIN_PIXELS = 2;
const SLEEP_PIXELS = 4;
/** A bin that is much longer than this also shows its peak over this many microseconds. */
const PEAK_TIME = 5e6;
const MAX_PEAK_BINS = 1e6;
/** A track with up to this many subtracks sums their bins, so that each row is read once. */
const MAX_SUMMED_TRACKS = 64;

/** Returns the layer of each row. */
const layersOf = memo((/** @type {CallTree} */ { profile, tree, leafNode, leafOfRow }) => {
  const bySymbol = profile.symbols.map(({ kind }) =>
    kind === "sleeping" ? ASLEEP : Math.max(STACKED.indexOf(kind), 0),
  );
  return new Uint8Array(leafOfRow.length).map(
    (_, row) => bySymbol[tree.symbol(leafNode[leafOfRow[row]])],
  );
});

/** Returns 0 for each row that is stacked, and 1 if it is asleep. */
const statesOf = memo((/** @type {CallTree} */ callTree) =>
  layersOf(callTree).map((layer) => Number(layer === ASLEEP)),
);

const leavesWithSymbol = memo((/** @type {CallTree} */ callTree, /** @type {number} */ symbol) =>
  callTree.markLeaves(callTree.nodesOf(symbol)),
);

/** The track graphs for one time range, each computed on first draw. */
export class TrackGraphs {
  /** @type {Map<Track, {layers: Float32Array[], peaks: Float32Array}>} */
  #bins = new Map();
  #selectedBins = memo(
    (/** @type {number} */ _symbol) => /** @type {Map<Track, Float32Array[]>} */ (new Map()),
  );

  /**
   * @param {CallTree} callTree
   * @param {Measure} measure
   * @param {number} from
   * @param {number} to
   * @param {number} width
   */
  constructor(callTree, measure, from, to, width) {
    this.callTree = callTree;
    this.measure = measure;
    this.from = from;
    this.width = width;
    this.binCount = Math.ceil(width / BIN_PIXELS);
    this.binTime = ((to - from) / width) * BIN_PIXELS;
    const { events } = callTree.profile.recording;
    this.periods = Float64Array.from(events, (event) => (event.period_ns ?? 0) / 1000);
    this.isTimeBased = events.every(
      (event, index) => !measure.factors[index] || event.period_ns || event.unit === "microseconds",
    );
  }

  /** @param {Track} track */
  #binsOf(track) {
    return getOrInsert(this.#bins, track, () => {
      const layers = this.#sumRows(track, layersOf(this.callTree), ASLEEP + 1, 1);
      const peaks = layers[0].map((_, bin) =>
        STACKED.reduce((sum, _, at) => sum + layers[at][bin], 0),
      );
      const parts = Math.floor(Math.min(this.binTime / PEAK_TIME, MAX_PEAK_BINS / this.binCount));
      if (parts > 1) {
        const [fine] = this.#sumRows(track, statesOf(this.callTree), 1, parts);
        for (let index = 0; index < fine.length; index++) {
          const bin = Math.floor(index / parts);
          peaks[bin] = Math.max(peaks[bin], fine[index]);
        }
      }
      return { layers, peaks };
    });
  }

  /**
   * Returns the symbol's part of a track: stacked, and asleep.
   * @param {Track} track
   * @param {number} symbol
   * @returns {Float32Array[]}
   */
  #selectedBinsOf(track, symbol) {
    return getOrInsert(this.#selectedBins(symbol), track, () => {
      const parts = track.id < 0 ? tracksOf(this.callTree.profile).processes : track.children;
      if (parts.length === 0 || parts.length > MAX_SUMMED_TRACKS) {
        const marks = leavesWithSymbol(this.callTree, symbol);
        return this.#sumRows(track, statesOf(this.callTree), 2, 1, marks);
      }
      const add = (/** @type {Float32Array[]} */ sum, /** @type {Float32Array[]} */ part) =>
        sum.map((layer, at) => layer.map((value, bin) => value + part[at][bin]));
      return parts.map((it) => this.#selectedBinsOf(it, symbol)).reduce(add);
    });
  }

  /**
   * Returns the average thread count, per layer and time bin.
   * @param {Track} track
   * @param {Uint8Array} layerOfRow Rows of layers from `layerCount` are skipped.
   * @param {number} layerCount
   * @param {number} parts Into how many bins to divide each.
   * @param {Uint8Array} [isWanted] Per leaf. By default, all are.
   */
  #sumRows(track, layerOfRow, layerCount, parts, isWanted) {
    const { leafOfRow } = this.callTree;
    const { rows, isWaitEvent, threadRows } = this.callTree.profile;
    const { event: events, time, weight, multiplicity } = rows;
    const { from, periods, measure } = this;
    const binsPerTime = parts / this.binTime;
    const layers = Array.from(
      { length: layerCount },
      () => new Float32Array(parts * this.binCount),
    );
    for (const thread of track.threads) {
      const list = threadRows[thread];
      for (let index = 0; index < list.length; index++) {
        const row = list[index];
        if (isWanted !== undefined && isWanted[leafOfRow[row]] === 0) continue;
        if (layerOfRow[row] >= layerCount || measure.factors[events[row]] === 0) continue;
        const layer = layers[layerOfRow[row]];
        const period = periods[events[row]];
        const at = (time[row] - from) * binsPerTime;
        // After downsampling, a row represents `multiplicity` samples.
        if (period > 0) {
          // Spread a sample over the preceding period, so that a busy thread's graph is flat.
          addToBins(layer, at - weight[row] * multiplicity[row] * period * binsPerTime, at, 1);
        } else if (isWaitEvent[events[row]]) {
          addToBins(layer, at, at + weight[row] * binsPerTime, multiplicity[row]);
        } else {
          addToBins(
            layer,
            Math.floor(at),
            Math.floor(at) + 1,
            weight[row] * multiplicity[row] * parts,
          );
        }
      }
    }
    return layers;
  }

  /**
   * Returns the full-scale value: a whole number of CPUs or, for events that are counted instead
   * of timed, the peak of all tracks.
   * @param {Track} track
   */
  #fullScale(track) {
    const { everything } = tracksOf(this.callTree.profile);
    const peak = Math.max(...this.#binsOf(this.isTimeBased ? track : everything).peaks);
    return Math.max(this.isTimeBased ? Math.min(Math.round(peak), track.threads.length) : peak, 1);
  }

  /**
   * @param {HTMLCanvasElement} canvas
   * @param {Track} track
   * @param {number} height
   * @param {number} symbol The symbol to highlight, if positive.
   */
  draw(canvas, track, height, symbol) {
    const context = prepareCanvas(canvas, this.width, height);
    const { layers: bins, peaks } = this.#binsOf(track);
    const hasWaits = this.measure.unit === "microseconds";
    const baseline = hasWaits ? height - SLEEP_PIXELS - 1 : height;
    const fullScale = this.#fullScale(track);
    const x = (/** @type {number} */ time) => ((time - this.from) / this.binTime) * BIN_PIXELS;
    context.fillStyle = resolveColor("lifetime");
    context.fillRect(x(track.start), 0, Math.max(x(track.end) - x(track.start), 1), baseline);
    for (const [start, end] of this.callTree.profile.recording.gaps) {
      context.clearRect(x(start), 0, x(end) - x(start), height);
    }

    /**
     * @param {Float32Array} layer
     * @param {string} color
     * @param {Float32Array} below Pixels already filled in each bin; updated in place.
     */
    const drawLayer = (layer, color, below) => {
      context.fillStyle = resolveColor(color);
      layer.forEach((value, bin) => {
        if (value === 0) return;
        const pixels = Math.max((value / fullScale) * baseline, 0.5);
        below[bin] += pixels;
        context.fillRect(bin * BIN_PIXELS, baseline - below[bin], BIN_PIXELS, pixels);
      });
    };
    /**
     * Draws the sleep line. Its opacity is the fraction of the track's live threads that sleep.
     * @param {Float32Array} layer
     * @param {string} color
     * @param {number} opacity
     */
    const drawSleepLine = (layer, color, opacity) => {
      context.fillStyle = resolveColor(color);
      layer.forEach((value, bin) => {
        if (value === 0) return;
        const live = STACKED.reduce((sum, _, at) => sum + bins[at][bin], bins[ASLEEP][bin]);
        context.globalAlpha = (opacity * value) / Math.max(live, 1);
        context.fillRect(bin * BIN_PIXELS, height - SLEEP_PIXELS, BIN_PIXELS, SLEEP_PIXELS);
      });
      context.globalAlpha = 1;
    };

    const opacity = symbol > 0 ? 0.45 : 1;
    const below = new Float32Array(this.binCount);
    context.globalAlpha = 0.5 * opacity;
    if (this.binTime >= 2 * PEAK_TIME) drawLayer(peaks, "heat-color", below.slice());
    context.globalAlpha = opacity;
    STACKED.forEach((color, layer) => {
      drawLayer(bins[layer], color, below);
    });
    drawSleepLine(bins[ASLEEP], "sleeping", opacity);
    if (symbol <= 0) return;
    const [stacked, asleep] = this.#selectedBinsOf(track, symbol);
    drawLayer(stacked, "accent", below.fill(0));
    drawSleepLine(asleep, "accent", 1);
  }
}

/**
 * Adds `height` to each bin, scaled by the bin's overlap with `start`..`end`.
 * @param {Float32Array} layer
 * @param {number} start
 * @param {number} end
 * @param {number} height
 */
function addToBins(layer, start, end, height) {
  const first = Math.floor(start);
  if (end <= first + 1) {
    if (first >= 0 && first < layer.length) layer[first] += height * (end - start);
    return;
  }
  const last = Math.min(end, layer.length);
  for (let bin = Math.max(first, 0); bin < last; bin++) {
    layer[bin] += height * (Math.min(end, bin + 1) - Math.max(start, bin));
  }
}
