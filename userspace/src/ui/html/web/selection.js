// Sums the weights of the rows (samples and off-CPU intervals) in the selected time range and
// threads, like analysis/selection.rs.

import { ROOT, totalWeights } from "./tree.js";

/** @import { Measure } from "./data.js" */
/** @import { CallTree } from "./profile.js" */

export class Selection {
  /**
   * @param {CallTree} callTree
   * @param {Measure} measure
   * @param {number} from
   * @param {number} to Infinity if no range is selected.
   * @param {Uint8Array} isPicked Indexed by thread.
   */
  constructor(callTree, measure, from, to, isPicked) {
    const { profile, tree } = callTree;
    const { rows } = profile;
    this.profile = profile;
    this.callTree = callTree;
    this.measure = measure;
    this.from = from;
    /** Weight per row; 0 if the row is not selected. */
    this.rowWeight = new Float64Array(rows.count);
    /** Weight in the time range per thread, including unselected threads. */
    this.threadWeight = new Float64Array(profile.threads.length);
    /** Per node, the weight of the stacks that end there. */
    this.selfWeight = new Float64Array(tree.size);
    /** @type {Map<number, number>} Per node, the bytes that those stacks read from disk. */
    this.bytes = new Map();

    for (let row = 0; row < rows.count && rows.time[row] < to; row++) {
      const factor = measure.factors[rows.event[row]];
      if (factor === 0) continue;
      const time = rows.time[row];
      let weight = rows.weight[row] * factor;
      if (profile.isWaitEvent[rows.event[row]]) {
        // Clip the wait to the time range.
        weight = Math.min(time + weight, to) - Math.max(time, from);
        if (weight <= 0) continue;
      } else if (time < from) {
        continue;
      }
      // After downsampling, a row represents `multiplicity` samples.
      weight *= rows.multiplicity[row];
      this.threadWeight[rows.thread[row]] += weight;
      if (!isPicked[rows.thread[row]]) continue;
      const leaf = callTree.leaf[row];
      this.rowWeight[row] = weight;
      this.selfWeight[leaf] += weight;
      if (rows.bytes[row] > 0) {
        this.bytes.set(
          leaf,
          (this.bytes.get(leaf) ?? 0) + rows.bytes[row] * rows.multiplicity[row],
        );
      }
    }
    /** Inclusive weight per node. */
    this.total = totalWeights(tree.parent, this.selfWeight);
    this.weight = this.total[ROOT];
  }
}
