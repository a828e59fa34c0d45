// The data that the Rust half writes into the page, and its unpacking.
//
// It is base64 of gzip of: one line of JSON, then the bytes of all columns. Times are microseconds
// since the recording began. A *call* is a symbol's number times two, plus one if it was inlined.

/** @typedef {[start: number, count: number]} Column LEB128 numbers among the columns' bytes. */
/** @typedef {"samples" | "events" | "microseconds"} Unit */

/**
 * A function, or something like one. Symbol 0 of a recording is the root of its trees.
 * @typedef {object} Sym
 * @property {string} name
 * @property {string} short
 * @property {string} file
 * @property {string} kind One of the keys of `KINDS` in colors.js.
 * @property {boolean} isWait It is no code, but what the code before it waited for.
 * @property {boolean} isUserCode
 * @property {boolean} isProgramCode It is neither a runtime's nor the kernel's.
 */

/**
 * One event, or `wall`.
 * @typedef {object} Measure
 * @property {string} name
 * @property {Unit} unit
 * @property {number[]} factors By event, what its weights are multiplied by.
 * @property {number} unfiltered Its whole weight before the filters of the command line.
 * @property {string[]} quality The Quality lines.
 */

/**
 * @typedef {object} Process
 * @property {number} pid
 * @property {string} name
 * @property {string} commandLine
 * @property {number | null} start
 * @property {number | null} end
 */

/**
 * @typedef {object} Thread
 * @property {number} tid
 * @property {string} name
 * @property {number} process
 * @property {number} owner The symbol that its stacks hang from: its process's name, or the root.
 */

/**
 * @typedef {object} Instruction
 * @property {string} address
 * @property {string} text
 * @property {string | null} target
 * @property {string | null} inlined
 * @property {number | null} path
 * @property {number} line
 * @property {number[]} locations
 * @property {number} skipped How many instructions before it were left out.
 */

/**
 * @typedef {object} Code
 * @property {number} symbol
 * @property {[path: number, line: number, text: string][]} text
 * @property {Instruction[]} instructions
 * @property {string[]} notes Why text is missing.
 * @property {string | null} whyNoInstructions
 */

/**
 * @typedef {object} Recording
 * @property {string} target
 * @property {string | null} recorded
 * @property {string} backend
 * @property {string} kernel
 * @property {number} cpus
 * @property {number} duration 0 if the samples have no times.
 * @property {number} from With `to`, the part that was exported.
 * @property {number | null} to
 * @property {{name: string, unit: Unit, period_ns: number | null}[]} events
 * @property {Measure[]} measures
 * @property {string} measure The one to open with.
 * @property {number} thinning How many samples a row stands for, at most.
 * @property {boolean} noSource
 * @property {boolean} hasCode
 * @property {{processes: Process[], threads: Thread[]}} tasks
 * @property {Record<"parentDistance" | "location", Column>} stacks Numbered from 1; 0 is empty.
 * @property {Record<"count" | "call" | "path" | "line", Column>} frames `count` is by location.
 * @property {Record<RowColumn | WakeColumn, Column>} rows
 * @property {Code[]} code
 * @property {string[]} paths
 * @property {Sym[]} symbols
 */

/** @typedef {"delay" | "thread" | "event" | "stack" | "weight" | "bytes" | "scale"} RowColumn */
/** @typedef {"wakeRow" | "wakeAfter" | "wakeThread" | "wakeStack"} WakeColumn */

/** @typedef {{before: number, after: number, noise: number, isReal: boolean}} Shift */
/** @typedef {{symbol: number, self: Shift, total: Shift}} Change */
/** @typedef {{parent: number, call: number, total: number, shift: Shift}} ChangedBox */

/**
 * @typedef {object} Comparison
 * @property {string} headline
 * @property {string[]} remarks
 * @property {string[][]} files Those before, and those after.
 * @property {Unit | "percent"} unit
 * @property {Change[]} changes
 * @property {ChangedBox[][]} flames In the shape before, and in the shape after.
 * @property {Sym[]} symbols
 */

/** @typedef {{recordings: Recording[], comparison: Comparison | null, bytes: Uint8Array}} Data */

/**
 * @param {string} base64
 * @returns {Promise<Data>}
 */
export async function unpack(base64) {
  const text = atob(base64);
  const packed = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) packed[at] = text.charCodeAt(at);
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"));
  const all = new Uint8Array(await new Response(stream).arrayBuffer());
  const lineEnd = all.indexOf(0x0a);
  const json = JSON.parse(new TextDecoder().decode(all.subarray(0, lineEnd)));
  return { ...json, bytes: all.subarray(lineEnd + 1) };
}

/**
 * @param {Uint8Array} bytes
 * @param {Column} column
 */
export function readColumn(bytes, [start, count]) {
  const numbers = new Float64Array(count);
  let at = start;
  for (let index = 0; index < count; index++) {
    // Shifts stop at 32 bits, and weights do not.
    let number = 0;
    let scale = 1;
    for (; bytes[at] >= 0x80; scale *= 0x80) number += (bytes[at++] - 0x80) * scale;
    numbers[index] = number + bytes[at++] * scale;
  }
  return numbers;
}

/**
 * Like `readColumn`, for numbers that index a table.
 * @param {Uint8Array} bytes
 * @param {Column} column
 */
export function readIndices(bytes, column) {
  return new Int32Array(readColumn(bytes, column));
}
