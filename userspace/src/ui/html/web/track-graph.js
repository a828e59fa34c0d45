// Draws the graph of one process or thread in the timeline. CPU time is stacked by frame kind, with
// runqueue wait on top, and sleep is a line underneath. A *row* is a sample or an off-CPU interval.

import { resolveColor } from "./colors.js";
import { prepareCanvas } from "./dom.js";
import { markStacks } from "./functions.js";
import { getOrInsert, memo } from "./memo.js";
import { tracksOf } from "./tracks.js";

/** @import { Measure } from "./data.js" */
/** @import { CallTree } from "./profile.js" */
/** @import { Track } from "./tracks.js" */

/** The stacked layers' colours, bottom first. */
const STACKED = ["user", "python", "jit", "kernel", "disk", "preempted"];
const ASLEEP = STACKED.length;
/** Two more layers highlight the selected function: its stacked time, and its time asleep. */
const SELECTED = ASLEEP + 1;
const SELECTED_ASLEEP = ASLEEP + 2;

const BIN_PIXELS = 2;
const SLEEP_PIXELS = 4;

/** Returns the layer of each leaf node. */
const layersOf = memo((/** @type {CallTree} */ callTree) => {
  const bySymbol = callTree.profile.symbols.map(({ kind }) =>
    kind === "sleeping" ? ASLEEP : Math.max(STACKED.indexOf(kind), 0),
  );
  return new Uint8Array(callTree.tree.size).map((_, node) => bySymbol[callTree.tree.symbol(node)]);
});

/** The track graphs for one time range, each computed on first draw. */
export class TrackGraphs {
  /** @type {Map<Track, Float32Array[]>} Average thread count, per layer and time bin. */
  #bins = new Map();

  /**
   * @param {CallTree} callTree
   * @param {Measure} measure
   * @param {number} from
   * @param {number} to
   * @param {number} width
   * @param {number} symbol The selected symbol, or -1.
   */
  constructor(callTree, measure, from, to, width, symbol) {
    this.callTree = callTree;
    this.measure = measure;
    this.from = from;
    this.width = width;
    this.binCount = Math.ceil(width / BIN_PIXELS);
    this.binTime = ((to - from) / width) * BIN_PIXELS;
    this.hasSymbol = symbol > 0 ? markStacks(callTree, (other) => other === symbol) : null;
    const { events } = callTree.profile.recording;
    this.periods = events.map((event) => (event.period_ns ?? 0) / 1000);
    this.isTimeBased = events.every(
      (event, index) => !measure.factors[index] || event.period_ns || event.unit === "microseconds",
    );
  }

  /** @param {Track} track */
  #binsOf(track) {
    return getOrInsert(this.#bins, track, () => {
      const bins = Array.from(
        { length: SELECTED_ASLEEP + 1 },
        () => new Float32Array(this.binCount),
      );
      for (const thread of track.threads)
        this.#addRows(this.callTree.profile.threadRows[thread], bins);
      return bins;
    });
  }

  /**
   * @param {Int32Array} rowIndices
   * @param {Float32Array[]} bins
   */
  #addRows(rowIndices, bins) {
    const { rows, isWaitEvent } = this.callTree.profile;
    const { binTime, hasSymbol, periods } = this;
    const layers = layersOf(this.callTree);
    for (const row of rowIndices) {
      const event = rows.event[row];
      if (!this.measure.factors[event]) continue;
      let start = (rows.time[row] - this.from) / binTime;
      let end = start;
      let height = 1;
      if (isWaitEvent[event]) {
        end += rows.weight[row] / binTime;
        // After downsampling, a row represents `multiplicity` samples.
        height = rows.multiplicity[row];
      } else if (periods[event] > 0) {
        // Spread a sample over the preceding period, so that a busy thread's graph is flat.
        start -= (rows.weight[row] * rows.multiplicity[row] * periods[event]) / binTime;
      } else {
        start = Math.floor(start);
        end = start + 1;
        height = rows.weight[row] * rows.multiplicity[row];
      }
      const leaf = this.callTree.leaf[row];
      addToBins(bins[layers[leaf]], start, end, height);
      if (hasSymbol?.[leaf]) {
        addToBins(bins[layers[leaf] === ASLEEP ? SELECTED_ASLEEP : SELECTED], start, end, height);
      }
    }
  }

  /**
   * Returns the full-scale value: a whole number of CPUs or, for events that are counted instead
   * of timed, the peak of all tracks.
   * @param {Track} track
   */
  #fullScale(track) {
    const bins = this.#binsOf(
      this.isTimeBased ? track : tracksOf(this.callTree.profile).everything,
    );
    const heights = bins[0].map((_, bin) => STACKED.reduce((sum, _, at) => sum + bins[at][bin], 0));
    const peak = Math.max(...heights);
    return Math.max(this.isTimeBased ? Math.min(Math.round(peak), track.threads.length) : peak, 1);
  }

  /**
   * @param {HTMLCanvasElement} canvas
   * @param {Track} track
   * @param {number} height
   */
  draw(canvas, track, height) {
    const context = prepareCanvas(canvas, this.width, height);
    const bins = this.#binsOf(track);
    const hasWaits = this.measure.unit === "microseconds";
    const baseline = hasWaits ? height - SLEEP_PIXELS - 1 : height;
    const fullScale = this.#fullScale(track);
    const x = (/** @type {number} */ time) => ((time - this.from) / this.binTime) * BIN_PIXELS;
    context.fillStyle = resolveColor("lifetime");
    context.fillRect(x(track.start), 0, Math.max(x(track.end) - x(track.start), 1), baseline);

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

    const opacity = this.hasSymbol ? 0.45 : 1;
    const below = new Float32Array(this.binCount);
    context.globalAlpha = opacity;
    STACKED.forEach((color, layer) => {
      drawLayer(bins[layer], color, below);
    });
    drawSleepLine(bins[ASLEEP], "sleeping", opacity);
    drawLayer(bins[SELECTED], "accent", below.fill(0));
    drawSleepLine(bins[SELECTED_ASLEEP], "accent", 1);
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
  const last = Math.min(end, layer.length);
  for (let bin = Math.max(Math.floor(start), 0); bin < last; bin++) {
    layer[bin] += height * (Math.min(end, bin + 1) - Math.max(start, bin));
  }
}
