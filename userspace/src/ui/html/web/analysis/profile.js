// Decodes a recording into rows and stacks.
//
// A *row* is a sample or a complete wait (off-CPU interval). Its stack is a list of *locations*
// (code addresses). A location has one *frame* for its function and one per inlined call.

import { isInlinedCall, readColumn, readIndices } from "./data.js";

/** @import { Recording } from "./data.js" */
/** @typedef {{time: number, thread: number, stack: number}} Wakeup `thread` is -1 for an IRQ. */

export class Profile {
  /**
   * @param {Recording} recording
   * @param {Uint8Array} bytes
   */
  constructor(recording, bytes) {
    const { rows, stacks, frames } = recording;
    this.recording = recording;
    this.symbols = recording.symbols;
    this.threads = recording.tasks.threads;
    this.hasTimes = recording.duration > 0;
    /** Per event, whether its rows are waits. A wait's weight is its duration. */
    this.isWaitEvent = recording.events.map((event) => event.unit === "microseconds");
    this.rows = {
      count: rows.timeDelta[1],
      time: runningSums(readColumn(bytes, rows.timeDelta)),
      thread: readIndices(bytes, rows.thread),
      event: readIndices(bytes, rows.event),
      stack: readIndices(bytes, rows.stack),
      weight: readColumn(bytes, rows.weight),
      bytes: readColumn(bytes, rows.bytes),
      /** The number of original rows that each row represents: 1 unless downsampled. */
      multiplicity: readIndices(bytes, rows.multiplicity),
    };
    this.stacks = {
      parent: withZeroFirst(readIndices(bytes, stacks.parentDistance)).map(
        (distance, id) => id - distance,
      ),
      location: withZeroFirst(readIndices(bytes, stacks.location)),
    };
    this.frames = {
      /** Index of each location's first (outermost) frame; the next entry marks its end. */
      first: runningSums(withZeroFirst(readIndices(bytes, frames.count))),
      frameKey: readIndices(bytes, frames.frameKey),
      /** -1 where the source is unknown. */
      path: readIndices(bytes, frames.path).map((path) => path - 1),
      line: readColumn(bytes, frames.line),
    };
    this.hasInlined = this.frames.frameKey.some(isInlinedCall);
    /** @type {Map<number, Wakeup>} Wake-ups, keyed by the row of the wait. */
    this.wakes = new Map();
    const wakeDelay = readColumn(bytes, rows.wakeTimeOffset);
    const thread = readIndices(bytes, rows.wakeThread);
    const stack = readIndices(bytes, rows.wakeStack);
    readIndices(bytes, rows.wakeRow).forEach((row, index) => {
      const time = this.rows.time[row] + wakeDelay[index];
      this.wakes.set(row, { time, thread: thread[index] - 1, stack: stack[index] });
    });
    this.threadRows = groupByThread(this.rows.thread, this.threads.length);
    const end = Math.max(recording.duration, (this.rows.time.at(-1) ?? 0) + 1);
    /** The [start, end] timestamps of the profile. */
    this.span = [recording.from, Math.max(Math.min(recording.to ?? end, end), recording.from + 1)];
    /** The call of each wait's stack. A preemption has none. */
    this.waitCalls = new Map(recording.waitCalls);
    /** The rows that continue their thread's previous wait. */
    this.continuations = new Set(readIndices(bytes, rows.continuations));
  }
}

/**
 * @template {Float64Array | Int32Array} Numbers
 * @param {Numbers} numbers Modified in place.
 */
function runningSums(numbers) {
  for (let index = 1; index < numbers.length; index++) numbers[index] += numbers[index - 1];
  return numbers;
}

/** @param {Int32Array} numbers */
function withZeroFirst(numbers) {
  const longer = new Int32Array(numbers.length + 1);
  longer.set(numbers, 1);
  return longer;
}

/**
 * @param {Int32Array} threadOfRow
 * @param {number} threadCount
 */
function groupByThread(threadOfRow, threadCount) {
  const counts = new Int32Array(threadCount);
  for (const thread of threadOfRow) counts[thread]++;
  const lists = Array.from(counts, (count) => new Int32Array(count));
  for (let row = threadOfRow.length - 1; row >= 0; row--) {
    const thread = threadOfRow[row];
    lists[thread][--counts[thread]] = row;
  }
  return lists;
}
