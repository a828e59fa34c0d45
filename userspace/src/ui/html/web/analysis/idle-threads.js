// Finds the threads that did nothing for the whole time range, such as those of a pool without
// work. Mirrors analysis/idle_threads.rs, which explains the rules and the constants.

import { getOrInsert } from "./memo.js";
import { endOf, isWokenByThread } from "./waits.js";

/** @import { WakerGraph } from "./blame.js" */
/** @import { Selection } from "./selection.js" */
/** @import { Wait } from "./waits.js" */

const MAX_ACTIVE_ONE_IN = 50;
const MAX_ACTIVE_MICROSECONDS = 50_000;
const MIN_OTHERS_ONE_IN = 20;

class Activity {
  first = Infinity;
  last = 0;
  /** CPU time and sleeps. */
  total = 0;
  preempted = 0;
  /** @type {Wait | undefined} */
  longest;
  /** The total of the sleeps that may have a timeout, and how many of those a thread ended. */
  timed = 0;
  wokenCount = 0;

  /**
   * @param {number} start
   * @param {number} end
   */
  extend(start, end) {
    this.first = Math.min(this.first, start);
    this.last = Math.max(this.last, end);
  }

  /** @param {Wait} wait */
  addWait(wait) {
    const { longest } = this;
    if (wait.call?.isTimed) {
      this.timed += wait.length * wait.count;
      this.wokenCount += isWokenByThread(wait) ? wait.count : 0;
    }
    if (!wait.call) this.preempted += wait.length * wait.count;
    else if (!longest || (wait.length - longest.length || longest.thread - wait.thread) > 0) {
      this.longest = wait;
    }
  }

  /** @param {number} length Of the time range. */
  isIdle(length) {
    const asleep = Math.max(this.longest?.length ?? 0, this.wokenCount <= 1 ? this.timed : 0);
    const active = Math.max(this.last - this.first, this.total) - this.preempted - asleep;
    const maxActive = Math.min(Math.floor(asleep / MAX_ACTIVE_ONE_IN), MAX_ACTIVE_MICROSECONDS);
    return asleep >= Math.floor(length / 2) && active <= maxActive;
  }
}

/**
 * @param {Selection} selection
 * @param {Wait[]} waits
 */
function activitiesOf({ profile, filter, threadWeight }, waits) {
  const { rows, threads, threadRows } = profile;
  /** @type {Map<number, Activity>} Keyed by task. */
  const activities = new Map();
  const byThread = threads.map(({ task }) => getOrInsert(activities, task, () => new Activity()));
  /** @param {number} row */
  const isRunning = (row) =>
    filter.ofMeasure.running[row] > 0 && row >= filter.first && row < filter.end;
  byThread.forEach((activity, thread) => {
    if (!filter.isPicked[thread]) return;
    activity.total += threadWeight[thread];
    for (const row of [
      threadRows[thread].find(isRunning),
      threadRows[thread].findLast(isRunning),
    ]) {
      if (row !== undefined) activity.extend(rows.time[row], rows.time[row]);
    }
  });
  for (const wait of waits) {
    const last = wait.fragments?.findLast((row) => filter.overlap(row) > 0) ?? wait.row;
    byThread[wait.thread].extend(
      wait.start,
      Math.min(rows.time[last] + rows.weight[last], filter.to),
    );
    byThread[wait.thread].addWait(wait);
  }
  return activities;
}

/**
 * Returns the idle tasks, or none if there are no others, as in a hung process.
 * @param {Selection} selection
 * @param {Wait[]} waits
 * @param {WakerGraph} graph
 * @returns {Set<number>}
 */
export function idleTasksOf(selection, waits, graph) {
  const { callTree, profile } = selection;
  const { recording } = profile;
  const end = Math.min(selection.filter.to, recording.to ?? Infinity, recording.duration);
  const length = Math.max(end - Math.max(selection.filter.from, recording.from), 0);
  const activities = activitiesOf(selection, waits);
  const sleeps = [...activities.values()].flatMap((it) => (it.isIdle(length) && it.longest) || []);
  /** @param {Wait} wait */
  const ownFunction = ({ stack }) =>
    callTree.symbolsOf(stack).findLast((it) => profile.symbols[it].isOwn);
  const pools = new Set(
    sleeps.filter(({ call }) => !call?.isLock && call?.isCondition).map(ownFunction),
  );
  pools.delete(undefined);
  // A thread that waits for a lock has work to do, unless its pool shares a queue by that lock.
  const stalled = new Set(sleeps.filter((it) => it.call?.isLock && !pools.has(ownFunction(it))));
  const asleep = new Set(sleeps.map((it) => it.task));
  const followed = new Set();
  for (const wait of [...stalled].sort((a, b) => endOf(a) - endOf(b) || a.thread - b.thread)) {
    const blame = followed.has(wait.stack) ? null : graph.heldBy(wait);
    followed.add(wait.stack);
    // Any of the sleepers might be the holder.
    if (blame === "unknown") return new Set();
    if (blame) asleep.delete(profile.threads[blame.thread].task);
  }
  let others = 0;
  for (const [task, { total }] of activities) others += asleep.has(task) ? 0 : total;
  if (others < Math.floor(length / MIN_OTHERS_ONE_IN)) return new Set();
  for (const { task } of stalled) asleep.delete(task);
  return asleep;
}
