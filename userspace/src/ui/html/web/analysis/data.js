// Types and decoding for the profile data that the Rust exporter embeds in the HTML report.
//
// The data is one line of JSON followed by the column bytes, gzipped and base64-encoded. Timestamps
// are µs since the start of the recording. A *row* is a sample or a complete wait (off-CPU
// interval). A *frame key* is `symbol index << 1 | isInlined`.

/** @typedef {[start: number, count: number]} Column LEB128 numbers in the column bytes. */
/** @typedef {"samples" | "events" | "microseconds"} Unit */

/**
 * A function or pseudo-frame. Symbol 0 is the root of all trees.
 * @typedef {object} Sym
 * @property {number} number Its index, which is the same on all sides of a comparison.
 * @property {string} name
 * @property {string} short The name without template arguments or parameters.
 * @property {string} file
 * @property {string} kind Such as `user` or `kernel`; `colorOf` in colors.js maps it to a colour.
 * @property {boolean} isWait A pseudo-frame for the reason of a wait, such as `[sleeping]`.
 * @property {boolean} isUserSpace Any user-space code, including libraries and JIT code.
 * @property {boolean} isRuntime A function that a runtime executes, such as Python's.
 * @property {boolean} isOwn One of the user's own functions, which `--mine` keeps.
 * @property {string} [source] The path of its source file.
 * @property {string} [whyNoLines] Set if it has none.
 */

/**
 * A measure is the metric that the user selects: one perf event, or `wall`.
 * @typedef {object} Measure
 * @property {string} name
 * @property {Unit} unit
 * @property {number[]} factors Weight multiplier for each event; 0 excludes the event.
 * @property {number} unfiltered Total weight before the command-line filters.
 * @property {string[]} quality The lines of the report's Quality section.
 * @property {boolean} isSound Whether they report no defect.
 * @property {number[][]} spikes The [start, end] of each, if the recording has a `clock`.
 */

/**
 * @typedef {object} Process
 * @property {number} pid
 * @property {string} name
 * @property {string} commandLine
 * @property {string} arguments Those that set it apart from the other processes.
 * @property {number | null} start
 * @property {number | null} end
 */

/**
 * @typedef {object} Thread
 * @property {number} tid
 * @property {string} name
 * @property {number} task The same for all comms of one thread.
 * @property {boolean} isFiltered Whether a filter on export dropped any of the task's rows.
 * @property {number} process Index into `tasks.processes`.
 * @property {number} processSymbol Root of its stacks: the process's pseudo-frame, or symbol 0.
 */

/**
 * The call in which a thread blocked: see analysis/wait_call.rs.
 * @typedef {Record<"isGoScheduler" | "isFutex" | "isLock" | "isCondition" | "isTimed", boolean>
 *   & {kernelPath: number}} WaitCall
 */

/**
 * @typedef {object} Instruction
 * @property {string} address
 * @property {string} text
 * @property {string | null} target The function that it calls or jumps to.
 * @property {string | null} inlined The inlined function that it was compiled from.
 * @property {number | null} path Index into `Recording.paths`.
 * @property {number} line
 * @property {number[]} locations The sampled locations at this address.
 * @property {number} skipped Number of omitted instructions before this one.
 */

/**
 * The embedded source text and disassembly of one function.
 * @typedef {object} Code
 * @property {number} symbol
 * @property {[path: number, line: number, text: string][]} text
 * @property {Instruction[]} instructions
 * @property {string[]} notes Reasons why source text is missing.
 * @property {string | null} whyNoInstructions
 */

/**
 * @typedef {object} Recording
 * @property {string} target The profiled command or processes.
 * @property {string} fileName
 * @property {string | null} recorded Description of the recording: its date, host and labels.
 * @property {string} backend
 * @property {string} kernel
 * @property {number} cpus
 * @property {number} duration 0 if the samples have no timestamps.
 * @property {number | null} clock For a directory of recordings, its start in µs since 1970.
 * @property {number[][]} gaps The [start, end] of each time that none of them covers.
 * @property {number} from Start of the exported time range.
 * @property {number | null} to
 * @property {{name: string, unit: Unit, period_ns: number | null}[]} events
 * @property {Measure[]} measures
 * @property {string} measure The initially selected measure.
 * @property {number} downsampling Downsampling factor: the maximum number of samples per row.
 * @property {boolean} noSource
 * @property {boolean} hasCode
 * @property {boolean} hasAddresses
 * @property {boolean} hasWakeups
 * @property {[stack: number, call: WaitCall][]} waitCalls For all waits but preemptions.
 * @property {{processes: Process[], threads: Thread[]}} tasks
 * @property {Record<"parentDistance" | "location", Column>} stacks A prefix tree; 0 is empty.
 *   `parentDistance` is a node's index minus its parent's.
 * @property {Record<FrameColumn, Column>} frames
 * @property {Record<RowColumn | WakeColumn | "continuations", Column>} rows `continuations` lists
 *   the rows that continue their thread's previous wait.
 * @property {Code[]} code
 * @property {string[]} paths
 * @property {Sym[]} symbols
 */

/** @typedef {"count" | "frameKey" | "path" | "line"} FrameColumn `count`: frames per location. */
/**
 * `multiplicity` is the number of samples or waits that a row represents: 1 unless downsampled.
 * @typedef {"timeDelta" | "thread" | "event" | "stack" | "weight" | "bytes" | "multiplicity"
 * } RowColumn
 */
/** @typedef {"wakeRow" | "wakeTimeOffset" | "wakeThread" | "wakeStack"} WakeColumn */

/**
 * A weight before and after. `isSignificant`: the change exceeds `noise`, its margin of error.
 * @typedef {{before: number, after: number, noise: number, isSignificant: boolean}} Delta
 */
/** @typedef {{symbol: number, self: Delta, total: Delta}} Change */
/**
 * A node (rectangle) of a differential flame graph.
 * @typedef {{parent: number, frameKey: number, total: number, delta: Delta}} DiffBox
 */

/**
 * @typedef {object} Comparison
 * @property {string} headline
 * @property {string[]} notes
 * @property {string[][]} files File names: [before, after].
 * @property {Unit | "percent"} unit
 * @property {Change[]} changes
 * @property {DiffBox[][]} flames Flame graphs sized by [before, after].
 * @property {Sym[]} symbols
 * @property {[symbol: number, into: number][]} merged Namesakes, which count as one function.
 */

/** @typedef {{recordings: Recording[], comparison: Comparison | null, bytes: Uint8Array}} Data */

/**
 * @param {number} symbol
 * @param {boolean} isInlined
 */
export function frameKeyOf(symbol, isInlined = false) {
  return (symbol << 1) | Number(isInlined);
}

/** @param {number} frameKey */
export function symbolOf(frameKey) {
  return frameKey >> 1;
}

/**
 * Returns whether the function was inlined into its caller.
 * @param {number} frameKey
 */
export function isInlinedCall(frameKey) {
  return (frameKey & 1) === 1;
}

/**
 * @param {string} base64
 * @returns {Promise<Data>}
 */
export async function unpack(base64) {
  const text = atob(base64);
  const compressed = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) compressed[at] = text.charCodeAt(at);
  const stream = new Blob([compressed]).stream().pipeThrough(new DecompressionStream("gzip"));
  const all = new Uint8Array(await new Response(stream).arrayBuffer());
  const lineEnd = all.indexOf(0x0a);
  const json = JSON.parse(new TextDecoder().decode(all.subarray(0, lineEnd)));
  indexSymbols(json);
  return { ...json, bytes: all.subarray(lineEnd + 1) };
}

/**
 * Indexes each side's symbols by number, and fills in those that only the other sides have.
 * @param {Omit<Data, "bytes">} data
 */
function indexSymbols({ recordings, comparison }) {
  /** @type {Sym[]} */
  const all = [];
  for (const side of recordings) for (const symbol of side.symbols) all[symbol.number] = symbol;
  if (comparison) {
    for (const symbol of comparison.symbols) {
      all[symbol.number] = { ...symbol, ...all[symbol.number], short: symbol.short };
    }
    comparison.symbols = all;
  }
  for (const side of recordings) {
    const own = side.symbols;
    side.symbols = [...all];
    for (const symbol of own) side.symbols[symbol.number] = symbol;
  }
}

/**
 * @param {Uint8Array} bytes
 * @param {Column} column
 */
export function readColumn(bytes, [start, count]) {
  const numbers = new Float64Array(count);
  let at = start;
  for (let index = 0; index < count; index++) {
    // Multiply, since JavaScript shifts are 32-bit and weights can be larger.
    let number = 0;
    let scale = 1;
    for (; bytes[at] >= 0x80; scale *= 0x80) number += (bytes[at++] - 0x80) * scale;
    numbers[index] = number + bytes[at++] * scale;
  }
  return numbers;
}

/**
 * Like `readColumn`, but returns 32-bit integers for use as indices.
 * @param {Uint8Array} bytes
 * @param {Column} column
 */
export function readIndices(bytes, column) {
  return new Int32Array(readColumn(bytes, column));
}
