// Attributes weight to source lines and instructions. Mirrors analysis/{lines,annotation}.rs.

import { symbolOf } from "./data.js";
import { getOrInsert, memo } from "./memo.js";
import { totalWeights } from "./tree.js";

/** @import { Instruction } from "./data.js" */
/** @import { CallTree } from "./profile.js" */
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

/** Returns the selection's total weight per stack and self weight per frame. */
const stackWeights = memo((/** @type {Selection} */ selection) => {
  const { rows, stacks, frames } = selection.profile;
  const selfWeight = new Float64Array(stacks.parent.length);
  for (let row = 0; row < rows.count; row++)
    selfWeight[rows.stack[row]] += selection.rowWeight[row];
  const frameSelf = new Float64Array(frames.frameKey.length);
  for (let stack = 1; stack < selfWeight.length; stack++) {
    const frame = selfWeight[stack] > 0 ? selfFrame(selection.callTree, stack) : -1;
    if (frame >= 0) frameSelf[frame] += selfWeight[stack];
  }
  return { total: totalWeights(stacks.parent, selfWeight), frameSelf };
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
  let callerOfWait = -1;
  for (let stack = innermost; stack !== 0; stack = stacks.parent[stack]) {
    const location = stacks.location[stack];
    for (let frame = frames.first[location + 1] - 1; frame >= frames.first[location]; frame--) {
      if (!callTree.isVisible(frame)) continue;
      const symbol = symbols[symbolOf(frames.frameKey[frame])];
      if (isWait ? symbol.isUserSpace : !symbol.isWait) return frame;
      if (isWait && callerOfWait < 0) callerOfWait = frame;
      isWait = true;
    }
  }
  return callerOfWait;
}

/**
 * Sums self and total per key. A key that recurs in a stack counts once towards its total.
 * @param {Selection} selection
 * @param {(location: number, frame: number) => number} keyOf Returns -1 to skip a frame.
 */
function sumByKey(selection, keyOf) {
  const { stacks, frames } = selection.profile;
  const { total, frameSelf } = stackWeights(selection);
  /** @type {Map<number, Weights>} */
  const all = new Map();
  /** @param {number} key */
  const weightsOf = (key) => getOrInsert(all, key, () => ({ self: 0, total: 0 }));
  /** @type {(Set<number> | undefined)[]} Indexed by location. */
  const keys = new Array(frames.first.length).fill(undefined);
  for (let location = 0; location + 1 < frames.first.length; location++) {
    for (let frame = frames.first[location]; frame < frames.first[location + 1]; frame++) {
      const key = selection.callTree.isVisible(frame) ? keyOf(location, frame) : -1;
      if (key < 0) continue;
      keys[location] = (keys[location] ?? new Set()).add(key);
      weightsOf(key).self += frameSelf[frame];
    }
  }
  for (let stack = 1; stack < total.length; stack++) {
    const here = keys[stacks.location[stack]];
    if (!here || total[stack] === 0) continue;
    for (const key of here) {
      let outer = stacks.parent[stack];
      while (outer !== 0 && !keys[stacks.location[outer]]?.has(key)) outer = stacks.parent[outer];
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
  return sumByKey(selection, (_, frame) =>
    symbolOf(frameKey[frame]) === symbol && path[frame] >= 0
      ? lineKey(path[frame], line[frame])
      : -1,
  );
}

/**
 * Returns the weights of instructions, keyed by index.
 * @param {Selection} selection
 * @param {Instruction[]} instructions
 */
export function instructionsOf(selection, instructions) {
  const indices = new Map(
    instructions.flatMap(({ locations }, index) => locations.map((location) => [location, index])),
  );
  return sumByKey(selection, (location) => indices.get(location) ?? -1);
}

/**
 * Returns the non-inlined functions that contain `symbol`'s machine code, heaviest first.
 * @param {Selection} selection
 * @param {number} symbol
 */
export function physicalFunctionsOf(selection, symbol) {
  const { first, frameKey } = selection.profile.frames;
  const physicalFunctions = sumByKey(selection, (location, frame) =>
    symbolOf(frameKey[frame]) === symbol ? symbolOf(frameKey[first[location]]) : -1,
  );
  return [...physicalFunctions]
    .sort(([, a], [, b]) => b.total - a.total)
    .map(([physical]) => physical);
}
