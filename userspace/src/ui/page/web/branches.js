// The trees that the flame graph draws. They unfold on demand, since a large profile has a hundred
// times as many nodes as there are boxes wide enough to see.

import { entry } from "./memo.js";
import { ROOT } from "./tree.js";

/** @import { ChangedBox, Shift } from "./data.js" */
/** @import { Selection } from "./selection.js" */

export class Branch {
  /** @type {Branch[] | undefined} */
  #children;
  /** @type {Shift | undefined} Only in a comparison. */
  shift;

  /**
   * @param {number} call
   * @param {number} total
   * @param {() => Branch[]} unfold
   */
  constructor(call, total, unfold) {
    this.call = call;
    this.total = total;
    this.unfold = unfold;
  }

  /** Heaviest first. */
  get children() {
    this.#children ??= this.unfold().sort((a, b) => b.total - a.total || a.call - b.call);
    return this.#children;
  }
}

/**
 * From the root to what it calls.
 * @param {Selection} selection
 * @returns {Branch}
 */
export function topDown(selection, node = ROOT) {
  const { tree } = selection.calls;
  return new Branch(tree.call[node], selection.total[node], () =>
    tree
      .children(node)
      .filter((child) => selection.total[child] > 0)
      .map((child) => topDown(selection, child)),
  );
}

/**
 * From the functions that have self weight to their callers.
 * @param {Selection} selection
 */
export function bottomUp(selection) {
  const { tree, charged } = selection.calls;
  /**
   * @param {number[]} nodes Where each of some stacks has got to, on its way to the root.
   * @param {number[]} weights
   * @returns {Branch[]}
   */
  const split = (nodes, weights) => {
    /** @type {Map<number, {call: number, total: number, callers: number[], weights: number[]}>} */
    const groups = new Map();
    const create = () => ({ call: -1, total: 0, callers: [], weights: [] });
    nodes.forEach((node, index) => {
      if (node === ROOT) return;
      const group = entry(groups, tree.symbol(node), create);
      // A function has one box, which counts as inlined only if it always was.
      group.call &= tree.call[node];
      group.total += weights[index];
      group.callers.push(tree.parent[node]);
      group.weights.push(weights[index]);
    });
    return [...groups.values()].map(
      (group) => new Branch(group.call, group.total, () => split(group.callers, group.weights)),
    );
  };
  const nodes = /** @type {number[]} */ ([]);
  const weights = /** @type {number[]} */ ([]);
  selection.own.forEach((weight, leaf) => {
    if (weight === 0) return;
    nodes.push(charged[leaf]);
    weights.push(weight);
  });
  return new Branch(tree.call[ROOT], selection.weight, () => split(nodes, weights));
}

/**
 * The tree of a comparison.
 * @param {ChangedBox[]} boxes
 */
export function changed(boxes) {
  const children = boxes.map(() => /** @type {Branch[]} */ ([]));
  const branches = boxes.map(({ parent, call, total, shift }, index) => {
    const branch = new Branch(call, total, () => children[index]);
    branch.shift = shift;
    if (index !== ROOT) children[parent].push(branch);
    return branch;
  });
  return branches[ROOT];
}
