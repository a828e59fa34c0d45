// Call trees for the flame graph. Nodes are expanded lazily, since a large profile has a hundred
// times as many nodes as there are visible boxes.

import { getOrInsert } from "./memo.js";
import { ROOT } from "./tree.js";

/** @import { DiffBox, Delta } from "./data.js" */
/** @import { Selection } from "./selection.js" */

export class FlameNode {
  /** @type {FlameNode[] | undefined} */
  #children;
  /** @type {Delta | undefined} Set only in a comparison. */
  delta;

  /**
   * @param {number} frameKey
   * @param {number} total
   * @param {() => FlameNode[]} expand
   */
  constructor(frameKey, total, expand) {
    this.frameKey = frameKey;
    this.total = total;
    this.expand = expand;
  }

  /** The children, heaviest first. */
  get children() {
    this.#children ??= this.expand().sort((a, b) => b.total - a.total || a.frameKey - b.frameKey);
    return this.#children;
  }
}

/**
 * @param {Selection} selection
 * @returns {FlameNode}
 */
export function topDown(selection, node = ROOT) {
  const { tree } = selection.callTree;
  return new FlameNode(tree.frameKey[node], selection.total[node], () =>
    tree
      .children(node)
      .filter((child) => selection.total[child] > 0)
      .map((child) => topDown(selection, child)),
  );
}

/** @typedef {{frameKey: number, total: number, callers: number[], weights: number[]}} Group */

/**
 * Builds the inverted tree, from functions with self weight to their callers.
 * @param {Selection} selection
 */
export function bottomUp(selection) {
  const { tree, selfNode } = selection.callTree;
  /**
   * @param {number[]} nodes Each stack's current node on its walk towards the root.
   * @param {number[]} weights
   * @returns {FlameNode[]}
   */
  const split = (nodes, weights) => {
    /** @type {Map<number, Group>} */
    const groups = new Map();
    const create = () => ({ frameKey: -1, total: 0, callers: [], weights: [] });
    nodes.forEach((node, index) => {
      if (node === ROOT) return;
      const group = getOrInsert(groups, tree.symbol(node), create);
      // ANDing from -1 keeps the symbol, and keeps the inlined bit only if every call was inlined.
      group.frameKey &= tree.frameKey[node];
      group.total += weights[index];
      group.callers.push(tree.parent[node]);
      group.weights.push(weights[index]);
    });
    return [...groups.values()].map(
      (group) =>
        new FlameNode(group.frameKey, group.total, () => split(group.callers, group.weights)),
    );
  };
  const nodes = /** @type {number[]} */ ([]);
  const weights = /** @type {number[]} */ ([]);
  selection.selfWeight.forEach((weight, leaf) => {
    if (weight === 0) return;
    nodes.push(selfNode[leaf]);
    weights.push(weight);
  });
  return new FlameNode(tree.frameKey[ROOT], selection.weight, () => split(nodes, weights));
}

/** @param {DiffBox[]} boxes */
export function diffTree(boxes) {
  const children = boxes.map(() => /** @type {FlameNode[]} */ ([]));
  const nodes = boxes.map(({ parent, frameKey, total, delta }, index) => {
    const node = new FlameNode(frameKey, total, () => children[index]);
    node.delta = delta;
    if (index !== ROOT) children[parent].push(node);
    return node;
  });
  return nodes[ROOT];
}
