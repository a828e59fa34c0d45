// Sums the weights of the rows (samples and off-CPU intervals) in the selected time range and
// threads, like analysis/selection.rs.

import { memo } from "./memo.js";

/** @import { CallTree } from "./call-tree.js" */
/** @import { Measure } from "./data.js" */
/** @import { Profile } from "./profile.js" */

/** Some of a call tree's stacks, with their weights. */
export class Stacks {
  /** The sum of the weights before each leaf. A subtree's leaves are consecutive. */
  #before;

  /**
   * @param {CallTree} callTree
   * @param {Float64Array} leafWeight
   */
  constructor(callTree, leafWeight) {
    this.callTree = callTree;
    this.leafWeight = leafWeight;
    this.#before = prefixSums(leafWeight);
    this.weight = this.#before[leafWeight.length];
  }

  /** @param {number} node */
  self(node) {
    const { firstLeaf } = this.callTree;
    return this.#before[firstLeaf[node + 1]] - this.#before[firstLeaf[node]];
  }

  /** @param {number} node */
  total(node) {
    const { firstLeaf, tree } = this.callTree;
    return this.#before[firstLeaf[tree.end[node]]] - this.#before[firstLeaf[node]];
  }

  /**
   * Returns the leaves in a subtree that have any weight.
   * @param {number} node
   */
  leavesOf(node) {
    const { firstLeaf, tree } = this.callTree;
    const [first, end] = [firstLeaf[node], firstLeaf[tree.end[node]]];
    const leaves = new Int32Array(end - first);
    let count = 0;
    for (let leaf = first; leaf < end; leaf++)
      if (this.leafWeight[leaf] > 0) leaves[count++] = leaf;
    return leaves.subarray(0, count);
  }

  /** @param {Int32Array} leaves The stacks to keep. */
  only(leaves) {
    const leafWeight = new Float64Array(this.leafWeight.length);
    for (const leaf of leaves) leafWeight[leaf] = this.leafWeight[leaf];
    return new Stacks(this.callTree, leafWeight);
  }
}

/** @param {Float64Array} numbers */
function prefixSums(numbers) {
  const sums = new Float64Array(numbers.length + 1);
  for (let index = 0; index < numbers.length; index++)
    sums[index + 1] = sums[index] + numbers[index];
  return sums;
}

/**
 * Returns the first index for which `isBefore` is false, by binary search.
 * @param {number} length
 * @param {(index: number) => boolean} isBefore
 */
export function partitionPoint(length, isBefore) {
  let [low, high] = [0, length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (isBefore(middle)) low = middle + 1;
    else high = middle;
  }
  return low;
}

/** Returns a measure's weight for each row that is no wait, its waits, and its reads from disk. */
const rowsOfMeasure = memo((/** @type {Profile} */ profile, /** @type {Measure} */ { factors }) => {
  const { count, event, weight, multiplicity, bytes } = profile.rows;
  const running = new Float64Array(count);
  const [waits, reads] = [/** @type {number[]} */ ([]), /** @type {number[]} */ ([])];
  for (let row = 0; row < count; row++) {
    if (factors[event[row]] === 0) continue;
    if (bytes[row] > 0) reads.push(row);
    if (profile.isWaitEvent[event[row]]) waits.push(row);
    // After downsampling, a row represents `multiplicity` samples.
    else running[row] = weight[row] * factors[event[row]] * multiplicity[row];
  }
  return { running, waits, reads };
});

/** The rows of a measure in a time range and a set of threads. */
class RowFilter {
  /**
   * @param {Profile} profile
   * @param {Measure} measure
   * @param {number} from
   * @param {number} to
   * @param {Uint8Array} isPicked
   */
  constructor(profile, measure, from, to, isPicked) {
    const { rows } = profile;
    this.rows = rows;
    this.ofMeasure = rowsOfMeasure(profile, measure);
    this.from = from;
    this.to = to;
    this.isPicked = isPicked;
    this.first = partitionPoint(rows.count, (row) => rows.time[row] < from);
    this.end = partitionPoint(rows.count, (row) => rows.time[row] < to);
  }

  /**
   * Returns the length of a wait's part in the time range.
   * @param {number} row
   */
  overlap(row) {
    const { time, weight } = this.rows;
    return Math.max(Math.min(time[row] + weight[row], this.to) - Math.max(time[row], this.from), 0);
  }

  /**
   * Adds the weight of each row that is no wait to its group.
   * @param {Int32Array} groupOfRow
   * @param {Float64Array} sums
   */
  sumRunning(groupOfRow, sums) {
    const {
      first,
      end,
      isPicked,
      rows: { thread },
      ofMeasure: { running },
    } = this;
    for (let row = first; row < end; row++)
      sums[groupOfRow[row]] += running[row] * isPicked[thread[row]];
    return sums;
  }

  /**
   * Adds the weight of each wait to its group.
   * @param {Int32Array} groupOfRow
   * @param {Float64Array} sums
   */
  sumWaits(groupOfRow, sums) {
    const {
      isPicked,
      rows: { thread, multiplicity },
      ofMeasure: { waits },
    } = this;
    for (let index = 0; index < waits.length; index++) {
      const row = waits[index];
      sums[groupOfRow[row]] += this.overlap(row) * multiplicity[row] * isPicked[thread[row]];
    }
    return sums;
  }

  /**
   * @param {Int32Array} groupOfRow
   * @param {Float64Array} sums
   */
  sum(groupOfRow, sums) {
    return this.sumWaits(groupOfRow, this.sumRunning(groupOfRow, sums));
  }
}

export class Selection extends Stacks {
  /**
   * @param {CallTree} callTree
   * @param {Measure} measure
   * @param {number} from
   * @param {number} to Infinity if no range is selected.
   * @param {Uint8Array} isPicked Indexed by thread.
   */
  constructor(callTree, measure, from, to, isPicked) {
    const { profile, leafOfRow, leafNode } = callTree;
    const { rows, isWaitEvent } = profile;
    const filter = new RowFilter(profile, measure, from, to, isPicked);
    super(callTree, filter.sum(leafOfRow, new Float64Array(leafNode.length)));
    this.profile = profile;
    this.measure = measure;
    this.filter = filter;

    const ofAllThreads = new RowFilter(
      profile,
      measure,
      from,
      to,
      isPicked.map(() => 1),
    );
    /** Weight in the time range per thread, including unselected threads: without and with waits. */
    this.threadRunning = ofAllThreads.sumRunning(rows.thread, new Float64Array(isPicked.length));
    this.threadWeight = ofAllThreads.sumWaits(rows.thread, this.threadRunning.slice());
    /** @type {Map<number, number>} Per leaf, the bytes that its stacks read from disk. */
    this.bytes = new Map();
    for (const row of filter.ofMeasure.reads) {
      const isInside = isWaitEvent[rows.event[row]]
        ? filter.overlap(row) > 0
        : row >= filter.first && row < filter.end;
      if (!isInside || !isPicked[rows.thread[row]]) continue;
      const leaf = leafOfRow[row];
      this.bytes.set(leaf, (this.bytes.get(leaf) ?? 0) + rows.bytes[row] * rows.multiplicity[row]);
    }
  }
}
