// Groups waits (off-CPU intervals) by wait site and finds their wakers, like analysis/waits.rs. A
// *wait site* is a stack of functions that ends in a sleep. All preemptions form one site.

import { getOrInsert, memo } from "./memo.js";

/** @import { CallTree, Wakeup } from "./profile.js" */
/** @import { Selection } from "./selection.js" */

/** A site's longest wait is a stall if it is this many times the median and at least this long. */
const STALL_RATIO = 20;
const STALL_MICROSECONDS = 1000;
/** The ID of the site that holds all preemptions. */
const PREEMPTION = 0;

/**
 * @typedef {object} Wait
 * @property {number} row Index into the profile's table of samples and waits.
 * @property {number} start Timestamp, clipped to the time range.
 * @property {number} length Duration in µs, clipped to the time range.
 * @property {Wakeup | undefined} wake
 */

/**
 * @typedef {object} WaitSite
 * @property {number} id Stable across time ranges.
 * @property {boolean} isPreemption
 * @property {number[]} symbols Outermost first.
 * @property {Wait[]} waits Longest first.
 * @property {number} count
 * @property {number} total
 * @property {number} median
 * @property {boolean} hasStall
 */

/** @typedef {{thread: number, symbols: number[], count: number, total: number}} Waker */

/** Assigns IDs to stacks. Stacks with the same functions share an ID, whatever their addresses. */
const stackIds = memo((/** @type {CallTree} */ callTree) => {
  /** @type {Map<number, number>} */
  const byStack = new Map();
  /** @type {Map<string, number>} */
  const bySymbols = new Map();
  /** @param {number} stack */
  const add = (stack) => {
    const key = callTree.symbolsOf(stack).join();
    byStack.set(
      stack,
      getOrInsert(bySymbols, key, () => bySymbols.size + 1),
    );
  };
  const { rows, wakes, isWaitEvent } = callTree.profile;
  for (let row = 0; row < rows.count; row++) {
    if (isWaitEvent[rows.event[row]] && !byStack.has(rows.stack[row])) add(rows.stack[row]);
  }
  for (const { stack } of wakes.values()) if (!byStack.has(stack)) add(stack);
  return byStack;
});

export const waitSitesOf = memo((/** @type {Selection} */ selection) => {
  const { callTree, profile } = selection;
  const { rows } = profile;
  const ids = stackIds(callTree);
  /** @type {Map<number, Wait[]>} */
  const sites = new Map();
  for (let row = 0; row < rows.count; row++) {
    if (selection.rowWeight[row] === 0 || !profile.isWaitEvent[rows.event[row]]) continue;
    const isPreempted = callTree.symbolAt(callTree.leaf[row]).kind === "preempted";
    const id = isPreempted ? PREEMPTION : (ids.get(rows.stack[row]) ?? PREEMPTION);
    const start = Math.max(rows.time[row], selection.from);
    // After downsampling, a row represents `multiplicity` waits.
    const length = selection.rowWeight[row] / rows.multiplicity[row];
    const wake = profile.wakes.get(row);
    const wait = { row, start, length, wake: wake && wake.time >= start ? wake : undefined };
    getOrInsert(sites, id, () => []).push(wait);
  }
  return [...sites].map(([id, waits]) => summarizeSite(callTree, id, waits));
});

/**
 * @param {CallTree} callTree
 * @param {number} id
 * @param {Wait[]} waits
 * @returns {WaitSite}
 */
function summarizeSite(callTree, id, waits) {
  const { multiplicity, stack } = callTree.profile.rows;
  waits.sort((a, b) => b.length - a.length || a.start - b.start);
  const count = waits.reduce((sum, wait) => sum + multiplicity[wait.row], 0);
  let middle = 0; // index of the median, counting each wait `multiplicity` times
  for (
    let longer = multiplicity[waits[0].row];
    longer <= count / 2;
    longer += multiplicity[waits[middle].row]
  ) {
    middle++;
  }
  const median = waits[middle].length;
  return {
    id,
    isPreemption: id === PREEMPTION,
    symbols: callTree.symbolsOf(stack[waits[0].row]),
    waits,
    count,
    total: waits.reduce((sum, wait) => sum + wait.length * multiplicity[wait.row], 0),
    median,
    hasStall: waits[0].length >= Math.max(median * STALL_RATIO, STALL_MICROSECONDS),
  };
}

/**
 * Groups a site's waits by waker stack, largest total first. A group's `thread` is the waker of
 * its longest wait.
 * @param {CallTree} callTree
 * @param {WaitSite} site
 */
export function wakersOf(callTree, site) {
  /** @type {Map<string, Waker>} */
  const wakers = new Map();
  for (const { row, length, wake } of site.waits) {
    if (!wake) continue;
    const { thread, stack } = wake;
    const waker = getOrInsert(wakers, `${thread < 0} ${stackIds(callTree).get(stack)}`, () => {
      return { thread, symbols: callTree.symbolsOf(stack), count: 0, total: 0 };
    });
    waker.count += callTree.profile.rows.multiplicity[row];
    waker.total += callTree.profile.rows.multiplicity[row] * length;
  }
  return [...wakers.values()].sort((a, b) => b.total - a.total);
}
