// Groups waits (off-CPU intervals) by wait site and finds their wakers, like analysis/waits.rs. A
// *wait site* is a stack of functions that ends in a sleep. All preemptions form one site, and idle
// threads have sites of their own.

import { WakerGraph } from "./blame.js";
import { idleTasksOf } from "./idle-threads.js";
import { getOrInsert, memo } from "./memo.js";
import { selectedWaits } from "./waits.js";

/** @import { CallTree } from "./call-tree.js" */
/** @import { Measure } from "./data.js" */
/** @import { Selection } from "./selection.js" */
/** @import { Wait } from "./waits.js" */

/** A site's longest wait is a stall if it is this many times the median and at least this long. */
const STALL_RATIO = 20;
const STALL_MICROSECONDS = 1000;
/** With fewer waits than this, the median is not meaningful. */
const MIN_WAITS_FOR_STALL = 5;

/**
 * @typedef {object} WaitSite
 * @property {number} path The same for a site and its idle threads' site.
 * @property {boolean} isPreemption
 * @property {number} idleThreads
 * @property {number[]} symbols Outermost first.
 * @property {Wait[]} waits
 * @property {Wait} longest
 * @property {number} count
 * @property {number} total
 * @property {number} median
 * @property {boolean} hasStall
 */

/**
 * A site's waits that were woken from one stack. `longest` is the longest of them.
 * @typedef {{longest: Wait, threads: Set<number>, count: number, total: number}} Waker
 */

/** Returns a function that numbers stacks from 1 by their functions, whatever their addresses. */
const pathNumbering = memo((/** @type {CallTree} */ callTree) => {
  const byStack = new Int32Array(callTree.profile.stacks.parent.length);
  /** @type {Map<string, number>} */
  const bySymbols = new Map();
  /** @param {number} stack */
  const add = (stack) =>
    getOrInsert(bySymbols, callTree.symbolsOf(stack).join(), () => bySymbols.size + 1);
  return (/** @type {number} */ stack) => {
    if (byStack[stack] === 0) byStack[stack] = add(stack);
    return byStack[stack];
  };
});

const wakerGraphOf = memo(
  (/** @type {CallTree} */ callTree, /** @type {Measure} */ measure) =>
    new WakerGraph(callTree, measure),
);

/**
 * @param {CallTree} callTree
 * @param {number} stack Of a wait.
 */
function pathOfWait(callTree, stack) {
  return callTree.profile.waitCalls.has(stack) ? pathNumbering(callTree)(stack) : 0;
}

/** Returns the sites by descending total, except that those of idle threads come last. */
export const waitSitesOf = memo((/** @type {Selection} */ selection) => {
  const { callTree, measure } = selection;
  const waits = selectedWaits(selection);
  const graph = wakerGraphOf(callTree, measure);
  const idleTasks = idleTasksOf(selection, waits, graph);
  const pathOf = pathNumbering(callTree);
  /** @type {Wait[][]} */
  const groups = [];
  for (const wait of waits) {
    const isIdle = idleTasks.size > 0 && idleTasks.has(wait.task);
    const key = (wait.call ? 2 * pathOf(wait.stack) : 0) + (isIdle ? 1 : 0);
    groups[key] ??= [];
    groups[key].push(wait);
  }
  const sites = groups.filter(Boolean).map((it) => summarizeSite(callTree, it, idleTasks));
  sites.sort(
    (a, b) =>
      Math.sign(a.idleThreads) - Math.sign(b.idleThreads) ||
      b.total - a.total ||
      earlierFirst(a.longest, b.longest),
  );
  return { sites, idleTasks, graph };
});

/**
 * Returns the site of the wait that begins at `row`, even if that wait is outside the time range.
 * @param {Selection} selection
 * @param {number} row
 */
export function siteOfRow(selection, row) {
  const { rows, threads, isWaitEvent } = selection.profile;
  if (!isWaitEvent[rows.event[row]]) return undefined;
  const { sites, idleTasks } = waitSitesOf(selection);
  const path = pathOfWait(selection.callTree, rows.stack[row]);
  const alike = sites.filter((it) => it.path === path);
  return alike.at(idleTasks.has(threads[rows.thread[row]].task) ? -1 : 0);
}

/**
 * @param {Wait} a
 * @param {Wait} b
 */
function earlierFirst(a, b) {
  return a.start - b.start || a.thread - b.thread;
}

/**
 * @param {Wait} a
 * @param {Wait} b
 */
function longerFirst(a, b) {
  return b.length - a.length || earlierFirst(a, b);
}

/**
 * @param {CallTree} callTree
 * @param {Wait[]} waits
 * @param {Set<number>} idleTasks
 * @returns {WaitSite}
 */
function summarizeSite(callTree, waits, idleTasks) {
  const longest = waits.reduce((a, b) => (longerFirst(a, b) <= 0 ? a : b));
  const count = waits.reduce((sum, it) => sum + it.count, 0);
  // A downsampled wait is one of the median's `count` equal candidates.
  const lengths = new Float64Array(count);
  let filled = 0;
  for (const wait of waits)
    for (let copy = 0; copy < wait.count; copy++) lengths[filled++] = wait.length;
  const median = lengths.sort()[(count - 1) >> 1];
  const threshold = Math.max(median * STALL_RATIO, STALL_MICROSECONDS);
  return {
    path: pathOfWait(callTree, longest.stack),
    isPreemption: !longest.call,
    idleThreads: idleTasks.has(longest.task) ? new Set(waits.map((it) => it.task)).size : 0,
    symbols: callTree.symbolsOf(longest.stack),
    waits,
    longest,
    count,
    total: waits.reduce((sum, it) => sum + it.length * it.count, 0),
    median,
    hasStall: count >= MIN_WAITS_FOR_STALL && longest.length >= threshold,
  };
}

/** Groups a site's waits by waker stack, largest total first. */
export const wakersOf = memo((/** @type {CallTree} */ callTree, /** @type {WaitSite} */ site) => {
  const pathOf = pathNumbering(callTree);
  /** @type {Map<number, Waker>} */
  const wakers = new Map();
  for (const wait of site.waits) {
    if (!wait.wake) continue;
    const { thread, stack } = wait.wake;
    const waker = getOrInsert(wakers, 2 * pathOf(stack) + Number(thread < 0), () => {
      return { longest: wait, threads: new Set(), count: 0, total: 0 };
    });
    if (longerFirst(wait, waker.longest) < 0) waker.longest = wait;
    waker.threads.add(thread);
    waker.count += wait.count;
    waker.total += wait.count * wait.length;
  }
  return [...wakers.values()].sort(
    (a, b) => b.total - a.total || longerFirst(a.longest, b.longest),
  );
});
