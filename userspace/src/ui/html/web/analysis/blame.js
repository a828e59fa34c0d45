// Finds the thread that held up a wait, by following its wakers back along the critical path.
// Mirrors analysis/blame.rs, which explains the rules.

import { compare } from "./functions.js";
import { getOrInsert } from "./memo.js";
import { partitionPoint } from "./selection.js";
import { allWaitsOf, endOf, isWokenByThread } from "./waits.js";

/** @import { CallTree } from "./call-tree.js" */
/** @import { Measure, Sym } from "./data.js" */
/** @import { Wakeup } from "./profile.js" */
/** @import { Wait } from "./waits.js" */

/** @typedef {{thread: number, duration: number, symbols: number[]}} Blame */
/** @typedef {{wake: Wakeup, start: number, end: number}} Segment A part of the critical path. */

/** Every thread's waits and CPU samples, whatever range and tracks are selected. */
export class WakerGraph {
  /** @type {Map<number, number[]>} */
  #threadsOfTask = new Map();
  /** @type {Map<number, Wait[]>} */
  #waitsOfTask = new Map();

  /**
   * @param {CallTree} callTree
   * @param {Measure} measure
   */
  constructor(callTree, measure) {
    this.callTree = callTree;
    this.profile = callTree.profile;
    for (const wait of allWaitsOf(this.profile, measure)) {
      getOrInsert(this.#waitsOfTask, wait.task, () => []).push(wait);
    }
    this.profile.threads.forEach(({ task }, thread) => {
      getOrInsert(this.#threadsOfTask, task, () => []).push(thread);
    });
  }

  /**
   * Returns null unless a thread ended the wait, and "unknown" if the export lacks rows that the
   * answer depends on.
   * @param {Wait} wait
   * @returns {Blame | "unknown" | null}
   */
  heldBy(wait) {
    const path = this.#criticalPath(wait);
    if (path === "unknown") return path;
    /** @type {Map<number, Segment[]>} */
    const byTask = new Map();
    for (const segment of path) {
      getOrInsert(byTask, this.profile.threads[segment.wake.thread].task, () => []).push(segment);
    }
    const candidates = [...byTask].map(([task, segments]) => {
      return { task, segments, duration: segments.reduce((sum, it) => sum + it.end - it.start, 0) };
    });
    const [holder] = candidates.sort((a, b) => b.duration - a.duration || b.task - a.task);
    if (!holder) return null;
    const { wake } = holder.segments[0];
    const stacks = this.#stacksIn(holder.task, holder.segments);
    if (stacks.size === 0) stacks.set(wake.stack, 1);
    const paths = [...stacks].map(([stack, weight]) => {
      return { symbols: this.callTree.symbolsOf(stack), weight };
    });
    const symbols = majorityPath(this.profile.symbols, paths);
    return { thread: wake.thread, duration: holder.duration, symbols };
  }

  /**
   * Returns the segments latest first.
   * @param {Wait} wait
   */
  #criticalPath(wait) {
    const { threads, recording } = this.profile;
    /** @type {Segment[]} */
    const segments = [];
    let next = wait.call?.isGoScheduler ? undefined : wait.wake;
    while (next && next.time > wait.start && next.thread >= 0) {
      const wake = next;
      const { task, isFiltered } = threads[wake.thread];
      const isCutOff = wake.time > (recording.to ?? Infinity);
      if (isFiltered || isCutOff || recording.downsampling > 1) return "unknown";
      /** @param {Wait} earlier */
      const onlyPassesOn = (earlier) =>
        isWokenByThread(earlier) &&
        (earlier.wake?.time ?? 0) < wake.time &&
        (earlier.call?.isFutex || earlier.call?.kernelPath === wait.call?.kernelPath);
      next = this.#waitsIn(task, wait.start, wake.time).findLast(onlyPassesOn)?.wake;
      const start = Math.max(next?.time ?? 0, wait.start);
      // The time range may end before the wait does.
      const end = Math.min(wake.time, endOf(wait));
      if (start < end) segments.push({ wake, start, end });
    }
    return segments;
  }

  /**
   * Returns the time that a task spent at each stack during `segments`.
   * @param {number} task
   * @param {Segment[]} segments
   */
  #stacksIn(task, segments) {
    const { rows, threadRows, isWaitEvent, recording } = this.profile;
    const wall = recording.measures.find((it) => it.name === "wall");
    /** @type {Map<number, number>} */
    const stacks = new Map();
    /**
     * @param {number} stack
     * @param {number} weight
     */
    const add = (stack, weight) => stacks.set(stack, (stacks.get(stack) ?? 0) + weight);
    for (const { start, end } of segments) {
      for (const wait of this.#waitsIn(task, start, end)) {
        const overlap = Math.max(Math.min(endOf(wait), end) - Math.max(wait.start, start), 0);
        // Preemption only delays whatever the thread was doing.
        add(wait.stack, wait.call ? overlap : Math.min(overlap, 1));
      }
      for (const thread of this.#threadsOfTask.get(task) ?? []) {
        const list = threadRows[thread];
        const before = (/** @type {number} */ time) =>
          partitionPoint(list.length, (index) => rows.time[list[index]] < time);
        for (const row of list.subarray(before(start), before(end))) {
          const factor = isWaitEvent[rows.event[row]] ? 0 : wall?.factors[rows.event[row]];
          if (factor) add(rows.stack[row], rows.weight[row] * factor);
        }
      }
    }
    return stacks;
  }

  /**
   * @param {number} task
   * @param {number} start
   * @param {number} end
   */
  #waitsIn(task, start, end) {
    const waits = this.#waitsOfTask.get(task) ?? [];
    return waits.slice(
      partitionPoint(waits.length, (index) => endOf(waits[index]) <= start),
      partitionPoint(waits.length, (index) => waits[index].start < end),
    );
  }
}

/**
 * Returns the longest call path that has at least half of the weight, or else the heaviest root.
 * @param {Sym[]} symbols
 * @param {{symbols: number[], weight: number}[]} paths
 */
function majorityPath(symbols, paths) {
  const total = paths.reduce((sum, it) => sum + it.weight, 0);
  /** @type {number[]} */
  const path = [];
  for (let rest = paths; ; ) {
    /** @type {Map<number, number>} */
    const callees = new Map();
    for (const { symbols, weight } of rest) {
      const callee = symbols[path.length];
      if (callee !== undefined) callees.set(callee, (callees.get(callee) ?? 0) + weight);
    }
    const [heaviest] = [...callees].sort(
      ([a, ofA], [b, ofB]) => ofB - ofA || compare(symbols[a].name, symbols[b].name),
    );
    if (!heaviest || (2 * heaviest[1] < total && path.length > 0)) return path;
    rest = rest.filter((it) => it.symbols[path.length] === heaviest[0]);
    path.push(heaviest[0]);
  }
}
