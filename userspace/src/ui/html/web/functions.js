// Computes per-function self and total weight, callers and descendants. Mirrors
// analysis/functions.rs and analysis/call_tree.rs; the tests check that the results match.

import { getOrInsert, memo } from "./memo.js";
import { ROOT, Tree, totalWeights } from "./tree.js";

/** @import { CallTree } from "./profile.js" */
/** @import { Selection } from "./selection.js" */

/** @typedef {{symbol: number, self: number, total: number}} Cost */
/**
 * `waiting` is the off-CPU part of `self`.
 * @typedef {Cost & {waiting: number, bytes: number}} FunctionCost
 */

/** Returns the costs, indexed by symbol. */
export const costsOf = memo((/** @type {Selection} */ selection) => {
  const { callTree, selfWeight, total } = selection;
  const { tree, selfNode, isRecursive } = callTree;
  /** @type {FunctionCost[]} */
  const costs = selection.profile.symbols.map((_, symbol) => {
    return { symbol, self: 0, total: 0, waiting: 0, bytes: 0 };
  });
  for (let node = 0; node < tree.size; node++) {
    if (total[node] === 0) continue;
    if (!isRecursive[node]) costs[tree.symbol(node)].total += total[node];
    if (selfWeight[node] === 0) continue;
    const cost = costs[tree.symbol(selfNode[node])];
    cost.self += selfWeight[node];
    const { kind } = callTree.symbolAt(node);
    if (kind === "sleeping" || kind === "preempted") cost.waiting += selfWeight[node];
  }
  for (const [leaf, bytes] of selection.bytes) {
    for (const node of new Set([leaf, selfNode[leaf]])) costs[tree.symbol(node)].bytes += bytes;
  }
  return costs;
});

/** Returns the functions on the selected stacks, hottest first. */
export const functionsOf = memo((/** @type {Selection} */ selection) => {
  /** @param {FunctionCost} cost */
  const isListed = ({ symbol, self, total, bytes }) => {
    const { kind } = selection.profile.symbols[symbol];
    // A process has self weight only from samples with no frames at all.
    if (kind === "everything" || kind === "process") return self > 0;
    return total > 0 || bytes > 0;
  };
  return costsOf(selection)
    .filter(isListed)
    .sort((a, b) => b.self - a.self || b.total - a.total);
});

/**
 * Returns the direct callers of `symbol`, each with its part of the symbol's self and total.
 * @param {Selection} selection
 * @param {number} symbol
 */
export function callersOf(selection, symbol) {
  const { tree, selfNode, isRecursive } = selection.callTree;
  /** @type {Map<number, Cost>} */
  const callers = new Map();
  /** @param {number} node */
  const callerOf = (node) => tree.symbol(tree.parent[node]);
  /** @param {number} node */
  const costOf = (node) => {
    const caller = callerOf(node);
    return getOrInsert(callers, caller, () => ({ symbol: caller, self: 0, total: 0 }));
  };
  /**
   * Returns whether an ancestor has the same caller and callee.
   * @param {number} node
   */
  const isRepeatedCall = (node) => {
    for (let outer = tree.parent[node]; outer !== ROOT; outer = tree.parent[outer]) {
      if (tree.symbol(outer) === symbol && callerOf(outer) === callerOf(node)) return true;
    }
    return false;
  };
  for (let node = ROOT + 1; node < tree.size; node++) {
    if (selection.total[node] === 0) continue;
    if (tree.symbol(node) === symbol && !(isRecursive[node] && isRepeatedCall(node))) {
      costOf(node).total += selection.total[node];
    }
    if (
      selection.selfWeight[node] > 0 &&
      selfNode[node] !== ROOT &&
      tree.symbol(selfNode[node]) === symbol
    ) {
      costOf(selfNode[node]).self += selection.selfWeight[node];
    }
  }
  return [...callers.values()];
}

/** @typedef {{tree: Tree, selfWeight: Float64Array, total: Float64Array}} WeightedTree */

/**
 * Merges all subtrees of `symbol` into one tree rooted at it. Recursion is folded: a call to a
 * function already on the path is merged into that ancestor.
 * @param {Selection} selection
 * @param {number} symbol
 * @returns {WeightedTree}
 */
export function descendantsOf(selection, symbol) {
  const { callTree } = selection;
  const { tree } = callTree;
  const folded = new Tree(symbol);
  const selfWeight = new Float64Array(tree.size);
  const foldedNode = new Int32Array(tree.size).fill(-1);
  for (let node = 0; node < tree.size; node++) {
    if (selection.total[node] === 0) continue;
    const parent = node === ROOT ? -1 : foldedNode[tree.parent[node]];
    let target = -1;
    if (parent >= 0) {
      // Two `[unknown]` frames may be different functions, so do not fold them.
      const folds = callTree.isRecursive[node] && callTree.symbolAt(node).kind !== "placeholder";
      if (folds) target = findOnPath(folded, parent, tree.symbol(node));
      if (target < 0) target = folded.child(parent, tree.frameKey[node]);
    } else if (tree.symbol(node) === symbol) {
      target = ROOT;
    }
    if (target >= 0) selfWeight[target] += selection.selfWeight[node];
    foldedNode[node] = target;
  }
  return {
    tree: folded,
    selfWeight,
    total: totalWeights(folded.parent, selfWeight.subarray(0, folded.size)),
  };
}

/**
 * @param {Tree} tree
 * @param {number} innermost
 * @param {number} symbol
 */
function findOnPath(tree, innermost, symbol) {
  for (let node = innermost; ; node = tree.parent[node]) {
    if (tree.symbol(node) === symbol) return node;
    if (node === ROOT) return -1;
  }
}

/**
 * Returns, per node, whether its stack contains a symbol that satisfies `isWanted`.
 * @param {CallTree} callTree
 * @param {(symbol: number) => boolean} isWanted
 */
export function markStacks({ tree }, isWanted) {
  const marks = new Uint8Array(tree.size);
  for (let node = 0; node < tree.size; node++) {
    marks[node] = marks[tree.parent[node]] || isWanted(tree.symbol(node)) ? 1 : 0;
  }
  return marks;
}
