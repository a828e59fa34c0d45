// Decodes a recording into rows, stacks and a call tree.
//
// A *row* is a sample or a complete wait (off-CPU interval). Its stack is a list of *locations*
// (code addresses). A location has one *frame* for its function and one per inlined call.

import { frameKeyOf, isInlinedCall, readColumn, readIndices, symbolOf } from "./data.js";
import { getOrInsert, memo } from "./memo.js";
import { ROOT, Tree } from "./tree.js";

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
    this.callTree = memo((/** @type {boolean} */ withInlined) => new CallTree(this, withInlined));
  }
}

/** The call tree of all rows: the root, then processes, then functions. */
export class CallTree {
  /**
   * @param {Profile} profile
   * @param {boolean} withInlined
   */
  constructor(profile, withInlined) {
    this.profile = profile;
    this.withInlined = withInlined;
    this.tree = new Tree(0);
    /** Leaf node of each row's stack. */
    this.leaf = new Int32Array(profile.rows.count);
    this.#insertRows();
    this.isRecursive = this.tree.findRecursion(profile.symbols.length);
    /** Per leaf node, the node that gets its self weight. */
    this.selfNode = new Int32Array(this.tree.size).map((_, node) => this.#findSelfNode(node));
  }

  #insertRows() {
    const { rows, stacks, frames, threads, threadRows } = this.profile;
    /** @type {Map<number, Int32Array[]>} */
    const byProcess = new Map();
    threads.forEach(({ processSymbol }, thread) => {
      getOrInsert(byProcess, processSymbol, () => []).push(threadRows[thread]);
    });
    // Handle one process at a time, so that flat arrays can cache each stack's node.
    const cachedProcess = new Int32Array(stacks.parent.length).fill(-1);
    const cachedNode = new Int32Array(stacks.parent.length);
    /** @type {number[]} */
    const pending = [];
    for (const [processSymbol, lists] of byProcess) {
      cachedProcess[0] = processSymbol;
      cachedNode[0] = processSymbol === 0 ? ROOT : this.tree.child(ROOT, frameKeyOf(processSymbol));
      for (const list of lists) {
        for (const row of list) {
          let stack = rows.stack[row];
          for (; cachedProcess[stack] !== processSymbol; stack = stacks.parent[stack])
            pending.push(stack);
          let node = cachedNode[stack];
          for (let next = pending.pop(); next !== undefined; next = pending.pop()) {
            const location = stacks.location[next];
            for (let frame = frames.first[location]; frame < frames.first[location + 1]; frame++) {
              if (this.isVisible(frame)) node = this.tree.child(node, frames.frameKey[frame]);
            }
            cachedProcess[next] = processSymbol;
            cachedNode[next] = node;
          }
          this.leaf[row] = node;
        }
      }
    }
  }

  /**
   * Returns the node that gets the self weight of `leaf`. For a wait this is the innermost
   * user-space function, since scheduler frames are uninformative.
   * @param {number} leaf
   */
  #findSelfNode(leaf) {
    if (!this.symbolAt(leaf).isWait) return leaf;
    for (let node = leaf; node !== ROOT; node = this.tree.parent[node]) {
      if (this.symbolAt(node).isUserSpace) return node;
    }
    return this.tree.parent[leaf];
  }

  /** @param {number} node */
  symbolAt(node) {
    return this.profile.symbols[this.tree.symbol(node)];
  }

  /** @param {number} frame Hidden if it is an inlined call and those are switched off. */
  isVisible(frame) {
    return this.withInlined || !isInlinedCall(this.profile.frames.frameKey[frame]);
  }

  /**
   * Returns the symbols of a stack, outermost first.
   * @param {number} innermost
   */
  symbolsOf(innermost) {
    const { stacks, frames } = this.profile;
    const symbols = [];
    for (let stack = innermost; stack !== 0; stack = stacks.parent[stack]) {
      const location = stacks.location[stack];
      for (let frame = frames.first[location + 1] - 1; frame >= frames.first[location]; frame--) {
        if (this.isVisible(frame)) symbols.push(symbolOf(frames.frameKey[frame]));
      }
    }
    return symbols.reverse();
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
