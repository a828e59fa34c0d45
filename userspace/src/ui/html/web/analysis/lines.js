// Attributes weight to source lines and instructions. Mirrors analysis/{lines,annotation}.rs.

import { symbolOf } from "./data.js";
import { getOrInsert, memo } from "./memo.js";

/** @import { Code } from "./data.js" */
/** @import { CallTree } from "./call-tree.js" */
/** @import { Profile } from "./profile.js" */
/** @import { Selection } from "./selection.js" */

/** @typedef {{self: number, total: number}} Weights */

/**
 * Packs a file index and a line number into one number that sorts in source order.
 * @param {number} path
 * @param {number} line
 */
export function lineKey(path, line) {
  return path * 2 ** 32 + line;
}

/** @param {number} key */
export function splitLineKey(key) {
  return { path: Math.floor(key / 2 ** 32), line: key % 2 ** 32 };
}

/** Returns the frame that gets each row's self weight, or one past the last frame. */
const selfFramesOf = memo((/** @type {CallTree} */ callTree) =>
  callTree.profile.rows.stack.map((stack) => selfFrame(callTree, stack)),
);

/** Arrays with an element per stack. They are reused, since faulting in new ones is slow. */
const buffersOf = memo((/** @type {Profile} */ { stacks: { parent } }) => {
  return { total: new Float64Array(parent.length), keyed: new Int32Array(parent.length) };
});

/** Returns the selection's total weight per stack and per location, and self weight per frame. */
const stackWeights = memo((/** @type {Selection} */ selection) => {
  const { rows, stacks, frames } = selection.profile;
  const { parent, location } = stacks;
  const { filter, callTree, profile } = selection;
  const total = filter.sum(rows.stack, buffersOf(profile).total.fill(0));
  const frameSelf = filter.sum(
    selfFramesOf(callTree),
    new Float64Array(frames.frameKey.length + 1),
  );
  const locationTotal = new Float64Array(frames.first.length);
  for (let stack = total.length - 1; stack > 0; stack--) {
    total[parent[stack]] += total[stack];
    locationTotal[location[stack]] += total[stack];
  }
  return { total, locationTotal, frameSelf };
});

/**
 * Returns the frame that gets self weight: the innermost one or, for an off-CPU interval, the
 * innermost user-space frame.
 * @param {CallTree} callTree
 * @param {number} innermost
 */
function selfFrame(callTree, innermost) {
  const { stacks, frames, symbols } = callTree.profile;
  let isWait = false;
  let callerOfWait = frames.frameKey.length;
  for (let stack = innermost; stack !== 0; stack = stacks.parent[stack]) {
    const location = stacks.location[stack];
    for (let frame = frames.first[location + 1] - 1; frame >= frames.first[location]; frame--) {
      if (!callTree.isVisible(frame)) continue;
      const symbol = symbols[symbolOf(frames.frameKey[frame])];
      if (isWait ? symbol.isUserSpace : !symbol.isWait) return frame;
      if (isWait && callerOfWait === frames.frameKey.length) callerOfWait = frame;
      isWait = true;
    }
  }
  return callerOfWait;
}

/**
 * Sums self and total per key. A key that recurs in a stack counts once towards its total.
 * @param {Selection} selection
 * @param {number} symbol A function that every location with a key has.
 * @param {(location: number, frame: number) => number} keyOf Returns -1 to skip a frame.
 */
function sumByKey(selection, symbol, keyOf) {
  const { stacks, frames } = selection.profile;
  const { total, locationTotal, frameSelf } = stackWeights(selection);
  /** @type {Map<number, Weights>} */
  const all = new Map();
  /** @param {number} key */
  const weightsOf = (key) => getOrInsert(all, key, () => ({ self: 0, total: 0 }));
  /** @type {Map<number, Set<number>>} By location. */
  const keys = new Map();
  const hasKeys = new Uint8Array(frames.first.length);
  for (let location = 0; location + 1 < frames.first.length; location++) {
    for (let frame = frames.first[location]; frame < frames.first[location + 1]; frame++) {
      const key = selection.callTree.isVisible(frame) ? keyOf(location, frame) : -1;
      if (key < 0) continue;
      getOrInsert(keys, location, () => new Set()).add(key);
      hasKeys[location] = 1;
      weightsOf(key).self += frameSelf[frame];
    }
  }
  const nodes = selection.callTree.nodesOf(symbol);
  // Without recursion, no stack has two of the locations. A hidden function has no nodes.
  if (nodes.length > 0 && !nodes.some((node) => selection.callTree.tree.isRecursive[node])) {
    for (const [location, here] of keys)
      for (const key of here) weightsOf(key).total += locationTotal[location];
    return all;
  }
  // Per stack, its longest prefix that ends at a location with keys.
  const { keyed } = buffersOf(selection.profile);
  const { parent, location } = stacks;
  for (let stack = 1; stack < total.length; stack++) {
    keyed[stack] = hasKeys[location[stack]] ? stack : keyed[parent[stack]];
    if (keyed[stack] !== stack || total[stack] === 0) continue;
    for (const key of keys.get(location[stack]) ?? []) {
      let outer = keyed[parent[stack]];
      while (outer !== 0 && !keys.get(location[outer])?.has(key)) outer = keyed[parent[outer]];
      if (outer === 0) weightsOf(key).total += total[stack];
    }
  }
  return all;
}

/**
 * Returns the weights of a function's lines, keyed by `lineKey`.
 * @param {Selection} selection
 * @param {number} symbol
 */
export function linesOf(selection, symbol) {
  const { frameKey, path, line } = selection.profile.frames;
  return sumByKey(selection, symbol, (_, frame) =>
    symbolOf(frameKey[frame]) === symbol && path[frame] >= 0
      ? lineKey(path[frame], line[frame])
      : -1,
  );
}

/**
 * Returns the weights of instructions, keyed by index.
 * @param {Selection} selection
 * @param {Code} code
 */
export function instructionsOf(selection, { symbol, instructions }) {
  const indices = new Map(
    instructions.flatMap(({ locations }, index) => locations.map((location) => [location, index])),
  );
  return sumByKey(selection, symbol, (location) => indices.get(location) ?? -1);
}

/**
 * Returns the non-inlined functions that contain `symbol`'s machine code, heaviest first.
 * @param {Selection} selection
 * @param {number} symbol
 */
export function physicalFunctionsOf(selection, symbol) {
  const { first, frameKey } = selection.profile.frames;
  const physicalFunctions = sumByKey(selection, symbol, (location, frame) =>
    symbolOf(frameKey[frame]) === symbol ? symbolOf(frameKey[first[location]]) : -1,
  );
  return [...physicalFunctions]
    .filter(([, { total }]) => total > 0)
    .sort(([, a], [, b]) => b.total - a.total)
    .map(([physical]) => physical);
}
