// Merges the fragments of waits (off-CPU intervals), like `merged_waits` in analysis/waits.rs.

import { memo } from "./memo.js";

/** @import { Measure, WaitCall } from "./data.js" */
/** @import { Profile, Wakeup } from "./profile.js" */
/** @import { Selection } from "./selection.js" */

/**
 * @typedef {object} Wait
 * @property {number} row Its first row, which identifies it.
 * @property {number[] | undefined} fragments All its rows, if there are several.
 * @property {number} thread
 * @property {number} task
 * @property {number} stack
 * @property {number} start Timestamp, clipped to the time range.
 * @property {number} length Duration in µs, clipped to the time range.
 * @property {number} count The number of waits that it represents: 1 unless downsampled.
 * @property {WaitCall | undefined} call `undefined` for a preemption.
 * @property {Wakeup | undefined} wake
 */

/** Returns all waits of a measure, by timestamp. */
export const allWaitsOf = memo(
  (/** @type {Profile} */ profile, /** @type {Measure} */ { factors }) => {
    const { rows, isWaitEvent, continuations } = profile;
    /** @type {Wait[]} */
    const waits = [];
    /** @type {Wait[]} Indexed by thread. */
    const latest = new Array(profile.threads.length);
    for (let row = 0; row < rows.count; row++) {
      if (!isWaitEvent[rows.event[row]] || factors[rows.event[row]] === 0) continue;
      const thread = rows.thread[row];
      const previous = latest[thread];
      if (previous && continuations.has(row)) {
        previous.length += rows.weight[row];
        previous.fragments ??= [previous.row];
        previous.fragments.push(row);
        continue;
      }
      latest[thread] = {
        row,
        fragments: undefined,
        thread,
        task: profile.threads[thread].task,
        stack: rows.stack[row],
        start: rows.time[row],
        length: rows.weight[row],
        count: rows.multiplicity[row],
        call: profile.waitCalls.get(rows.stack[row]),
        wake: profile.wakes.get(row),
      };
      waits.push(latest[thread]);
    }
    return waits;
  },
);

/**
 * Returns the selected waits, clipped to the time range.
 * @param {Selection} selection
 */
export function selectedWaits({ profile, measure, filter }) {
  const waits = [];
  for (const wait of allWaitsOf(profile, measure)) {
    if (!filter.isPicked[wait.thread]) continue;
    const length =
      wait.fragments?.reduce((sum, row) => sum + filter.overlap(row), 0) ??
      filter.overlap(wait.row);
    if (length === 0) continue;
    if (length === wait.length) {
      waits.push(wait);
      continue;
    }
    const first = wait.fragments?.find((row) => filter.overlap(row) > 0) ?? wait.row;
    const start = Math.max(profile.rows.time[first], filter.from);
    waits.push({
      ...wait,
      start,
      length,
      wake: wait.wake && wait.wake.time >= start ? wait.wake : undefined,
    });
  }
  return waits;
}

/** @param {Wait} wait */
export function endOf({ start, length }) {
  return start + length;
}

/**
 * Returns whether a thread, as opposed to an IRQ, is known to have ended the wait.
 * @param {Wait} wait
 */
export function isWokenByThread({ wake }) {
  return wake !== undefined && wake.thread >= 0;
}
