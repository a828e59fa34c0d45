// Call trees for the flame graph. Nodes are expanded lazily, since a large profile has a hundred
// times as many nodes as there are visible boxes.

import { symbolOf } from "./data.js";
import { ROOT } from "./tree.js";

/** @import { DiffBox, Delta } from "./data.js" */
/** @import { Stacks } from "./selection.js" */

export class FlameNode {
  /** @type {FlameNode[] | undefined} */
  #children;
  /** @type {Delta | undefined} Set only in a comparison. */
  delta;

  /**
   * @param {number} frameKey
   * @param {number} total
   * @param {() => FlameNode[]} expand
   * @param {() => Int32Array} leaves Returns the call tree's leaf for each stack in the box.
   */
  constructor(frameKey, total, expand, leaves) {
    this.frameKey = frameKey;
    this.symbol = symbolOf(frameKey);
    this.total = total;
    this.expand = expand;
    this.leaves = leaves;
  }

  /** The children, heaviest first. */
  get children() {
    this.#children ??= this.expand().sort((a, b) => b.total - a.total || a.frameKey - b.frameKey);
    return this.#children;
  }
}

/**
 * @param {Stacks} stacks
 * @returns {FlameNode}
 */
export function topDown(stacks, node = ROOT) {
  const { tree } = stacks.callTree;
  const expand = () =>
    tree
      .children(node)
      .filter((child) => stacks.total(child) > 0)
      .map((child) => topDown(stacks, child));
  return new FlameNode(tree.frameKey[node], stacks.total(node), expand, () =>
    stacks.leavesOf(node),
  );
}

/**
 * Builds the inverted tree, from functions with self weight to their callers. Each box is a range
 * of one array of stacks, and expanding it sorts that range by the next caller.
 * @param {Stacks} stacks
 */
export function bottomUp(stacks) {
  const { callTree, leafWeight } = stacks;
  const { frameKey, parent } = callTree.tree;
  const order = stacks.leavesOf(ROOT);
  /** Each stack's current node on its walk towards the root. */
  const current = new Int32Array(order.length);
  for (let index = 0; index < order.length; index++)
    current[index] = callTree.selfNode[order[index]];
  const [oldOrder, callers, oldKeys] = [1, 2, 3].map(() => new Int32Array(order.length));
  const symbolCount = callTree.profile.symbols.length;
  const [counts, keys, nextIndex] = [1, 2, 3].map(() => new Int32Array(symbolCount));
  const totals = new Float64Array(symbolCount);
  /**
   * @param {number} key
   * @param {number} total
   * @param {number} start
   * @param {number} end
   */
  const box = (key, total, start, end) =>
    new FlameNode(
      key,
      total,
      () => split(start, end),
      () => order.subarray(start, end),
    );
  /**
   * @param {number} start
   * @param {number} end
   * @returns {FlameNode[]}
   */
  const split = (start, end) => {
    // Read the tree in a loop of its own, where the cache misses overlap.
    for (let index = start; index < end; index++) {
      callers[index] = parent[current[index]];
      oldKeys[index] = frameKey[current[index]];
    }
    const symbols = [];
    for (let index = start; index < end; index++) {
      oldOrder[index] = order[index];
      const key = oldKeys[index];
      const symbol = symbolOf(key);
      if (counts[symbol]++ === 0) {
        symbols.push(symbol);
        totals[symbol] = 0;
        keys[symbol] = key;
      }
      // The inlined bit stays only if every call was inlined.
      keys[symbol] &= key;
      totals[symbol] += leafWeight[order[index]];
    }
    const children = [];
    let first = start;
    for (const symbol of symbols) {
      nextIndex[symbol] = first;
      first += counts[symbol];
      counts[symbol] = 0;
      if (symbol !== 0) children.push(box(keys[symbol], totals[symbol], nextIndex[symbol], first));
    }
    for (let index = start; index < end; index++) {
      const target = nextIndex[symbolOf(oldKeys[index])]++;
      order[target] = oldOrder[index];
      current[target] = callers[index];
    }
    return children;
  };
  return box(frameKey[ROOT], stacks.weight, 0, order.length);
}

/** @param {DiffBox[]} boxes */
export function diffTree(boxes) {
  const children = boxes.map(() => /** @type {FlameNode[]} */ ([]));
  const noLeaves = () => new Int32Array();
  const nodes = boxes.map(({ parent, frameKey, total, delta }, index) => {
    const node = new FlameNode(frameKey, total, () => children[index], noLeaves);
    node.delta = delta;
    if (index !== ROOT) children[parent].push(node);
    return node;
  });
  return nodes[ROOT];
}

/** The number of nodes to search for the next frame of a path. */
const MAX_SEARCHED = 1000;

/**
 * Returns the nodes from `root` along as much of a path as this tree has.
 * @param {FlameNode} root
 * @param {number[]} frameKeys
 * @param {(frameKey: number) => boolean} mayBeOmitted Whether the path may lack such a frame,
 *   because it was hidden when the path was taken.
 */
export function followPath(root, frameKeys, mayBeOmitted) {
  const path = [root];
  for (const frameKey of frameKeys) {
    /** @type {FlameNode[][]} Depth first, heaviest first. */
    const detours = [[]];
    let found;
    for (let count = 0; count < MAX_SEARCHED && !found; count++) {
      const detour = detours.pop();
      if (!detour) break;
      const { children } = detour.at(-1) ?? path[path.length - 1];
      found =
        children.find((it) => it.frameKey === frameKey) ??
        children.find((it) => it.symbol === symbolOf(frameKey));
      if (found) path.push(...detour, found);
      for (const child of found ? [] : children.toReversed()) {
        if (mayBeOmitted(child.frameKey)) detours.push([...detour, child]);
      }
    }
    if (!found) break;
  }
  return path;
}
