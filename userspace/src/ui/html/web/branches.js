// Call trees for the flame graph. Nodes are expanded lazily, since a large profile has a hundred
// times as many nodes as there are visible boxes.

import { getOrInsert } from "./memo.js";
import { ROOT } from "./tree.js";

/** @import { DiffBox, Shift } from "./data.js" */
/** @import { Selection } from "./selection.js" */

export class Branch {
  /** @type {Branch[] | undefined} */
  #children;
  /** @type {Shift | undefined} Set only in a comparison. */
  shift;

  /**
   * @param {number} call
   * @param {number} total
   * @param {() => Branch[]} expand
   */
  constructor(call, total, expand) {
    this.call = call;
    this.total = total;
    this.expand = expand;
  }

  /** The children, heaviest first. */
  get children() {
    this.#children ??= this.expand().sort((a, b) => b.total - a.total || a.call - b.call);
    return this.#children;
  }
}

/**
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
 * Builds the inverted tree, from functions with self weight to their callers.
 * @param {Selection} selection
 */
export function bottomUp(selection) {
  const { tree, charged } = selection.calls;
  /**
   * @param {number[]} nodes Each stack's current node on its walk towards the root.
   * @param {number[]} weights
   * @returns {Branch[]}
   */
  const split = (nodes, weights) => {
    /** @type {Map<number, {call: number, total: number, callers: number[], weights: number[]}>} */
    const groups = new Map();
    const create = () => ({ call: -1, total: 0, callers: [], weights: [] });
    nodes.forEach((node, index) => {
      if (node === ROOT) return;
      const group = getOrInsert(groups, tree.symbol(node), create);
      // One box per function. The inlined bit survives only if every call was inlined.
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

/** @param {DiffBox[]} boxes */
export function diffTree(boxes) {
  const children = boxes.map(() => /** @type {Branch[]} */ ([]));
  const branches = boxes.map(({ parent, call, total, shift }, index) => {
    const branch = new Branch(call, total, () => children[index]);
    branch.shift = shift;
    if (index !== ROOT) children[parent].push(branch);
    return branch;
  });
  return branches[ROOT];
}
