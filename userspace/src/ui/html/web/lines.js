// Attributes weight to source lines and instructions. Mirrors analysis/{lines,annotation}.rs.

import { getOrInsert, memo } from "./memo.js";
import { inclusiveWeights } from "./tree.js";

/** @import { Instruction } from "./data.js" */
/** @import { Calls } from "./profile.js" */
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
  const own = new Float64Array(stacks.parent.length);
  for (let row = 0; row < rows.count; row++) own[rows.stack[row]] += selection.rowWeight[row];
  const frameSelf = new Float64Array(frames.call.length);
  for (let stack = 1; stack < own.length; stack++) {
    const frame = own[stack] > 0 ? chargedFrame(selection.calls, stack) : -1;
    if (frame >= 0) frameSelf[frame] += own[stack];
  }
  return { total: inclusiveWeights(stacks.parent, own), frameSelf };
});

/**
 * Returns the frame charged with self weight: the innermost, or a wait's innermost user frame.
 * @param {Calls} calls
 * @param {number} innermost
 */
function chargedFrame(calls, innermost) {
  const { stacks, frames, symbols } = calls.profile;
  let isWait = false;
  let callerOfWait = -1;
  for (let stack = innermost; stack !== 0; stack = stacks.parent[stack]) {
    const location = stacks.location[stack];
    for (let frame = frames.first[location + 1] - 1; frame >= frames.first[location]; frame--) {
      if (!calls.shows(frame)) continue;
      const symbol = symbols[frames.call[frame] >> 1];
      if (isWait ? symbol.isUserCode : !symbol.isWait) return frame;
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
function tally(selection, keyOf) {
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
      const key = selection.calls.shows(frame) ? keyOf(location, frame) : -1;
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
  const { call, path, line } = selection.profile.frames;
  return tally(selection, (_, frame) =>
    call[frame] >> 1 === symbol && path[frame] >= 0 ? lineKey(path[frame], line[frame]) : -1,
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
  return tally(selection, (location) => indices.get(location) ?? -1);
}

/**
 * Returns the functions that contain `symbol`'s machine code, inlined or not, heaviest first.
 * @param {Selection} selection
 * @param {number} symbol
 */
export function hostsOf(selection, symbol) {
  const { first, call } = selection.profile.frames;
  const hosts = tally(selection, (location, frame) =>
    call[frame] >> 1 === symbol ? call[first[location]] >> 1 : -1,
  );
  return [...hosts].sort(([, a], [, b]) => b.total - a.total).map(([host]) => host);
}
