// Computes per-function self and total weight, and callers. Mirrors analysis/functions.rs.

import { symbolOf } from "./data.js";
import { getOrInsert, memo } from "./memo.js";
import { ROOT } from "./tree.js";

/** @import { Selection } from "./selection.js" */

/** @typedef {{symbol: number, self: number, total: number}} Cost */
/**
 * `waiting` is the off-CPU part of `self`.
 * @typedef {Cost & {waiting: number, bytes: number}} FunctionCost
 */

/**
 * @param {string | number} a
 * @param {string | number} b
 */
export function compare(a, b) {
  return Number(a > b) - Number(a < b);
}

/** Returns the costs, indexed by symbol. */
export const costsOf = memo((/** @type {Selection} */ selection) => {
  const { callTree, leafWeight, profile } = selection;
  const { tree, selfNode, leafNode } = callTree;
  const { frameKey, isRecursive } = tree;
  const [selfs, totals, waits] = [1, 2, 3].map(() => new Float64Array(profile.symbols.length));
  for (let node = 0; node < frameKey.length; node++) {
    if (!isRecursive[node]) totals[symbolOf(frameKey[node])] += selection.total(node);
  }
  const isOffCpu = Uint8Array.from(profile.symbols, (it) =>
    Number(it.isWait && it.kind !== "disk"),
  );
  for (let leaf = 0; leaf < leafWeight.length; leaf++) {
    const symbol = symbolOf(frameKey[selfNode[leaf]]);
    selfs[symbol] += leafWeight[leaf];
    if (isOffCpu[symbolOf(frameKey[leafNode[leaf]])]) waits[symbol] += leafWeight[leaf];
  }
  /** @type {FunctionCost[]} */
  const costs = profile.symbols.map((_, symbol) => {
    return { symbol, self: selfs[symbol], total: totals[symbol], waiting: waits[symbol], bytes: 0 };
  });
  for (const [leaf, bytes] of selection.bytes) {
    for (const node of new Set([leafNode[leaf], selfNode[leaf]]))
      costs[tree.symbol(node)].bytes += bytes;
  }
  return costs;
});

/** Returns the functions on the selected stacks, hottest first. */
export const functionsOf = memo((/** @type {Selection} */ selection) => {
  const { symbols } = selection.profile;
  /** @param {FunctionCost} cost */
  const isListed = ({ symbol, self, total, bytes }) => {
    const { kind } = symbols[symbol];
    // A process has self weight only from samples with no frames at all.
    if (kind === "everything" || kind === "process") return self > 0;
    return total > 0 || bytes > 0;
  };
  return costsOf(selection)
    .filter(isListed)
    .sort(
      (a, b) =>
        b.self - a.self ||
        b.total - a.total ||
        compare(symbols[a.symbol].name, symbols[b.symbol].name) ||
        compare(symbols[a.symbol].file, symbols[b.symbol].file),
    );
});

/**
 * Returns the direct callers of `symbol`, heaviest first, each with its part of the symbol's self
 * and total.
 * @param {Selection} selection
 * @param {number} symbol
 */
export function callersOf(selection, symbol) {
  const { callTree, leafWeight, profile } = selection;
  const { tree, selfNode } = callTree;
  /** @type {Map<number, Cost & {end: number}>} `end`: of the last subtree that was counted. */
  const callers = new Map();
  /** @param {number} node */
  const costOf = (node) => {
    const caller = tree.symbol(tree.parent[node]);
    return getOrInsert(callers, caller, () => ({ symbol: caller, self: 0, total: 0, end: 0 }));
  };
  for (const node of callTree.nodesOf(symbol)) {
    if (node === ROOT || selection.total(node) === 0) continue;
    const cost = costOf(node);
    // With recursion, only a caller's outermost call counts.
    if (node < cost.end) continue;
    cost.total += selection.total(node);
    cost.end = tree.end[node];
  }
  const hasSelf = costsOf(selection)[symbol].self > 0;
  for (let leaf = 0; hasSelf && leaf < leafWeight.length; leaf++) {
    const node = selfNode[leaf];
    const isOwn = leafWeight[leaf] > 0 && node !== ROOT && tree.symbol(node) === symbol;
    if (isOwn) costOf(node).self += leafWeight[leaf];
  }
  const name = (/** @type {Cost} */ it) => profile.symbols[it.symbol].name;
  return [...callers.values()].sort(
    (a, b) => b.total - a.total || b.self - a.self || compare(name(a), name(b)),
  );
}
