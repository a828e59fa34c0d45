// Builds the timeline's tracks (horizontal lanes): one per process, with a child track per thread.

import { getOrInsert, memo } from "./memo.js";

/** @import { Profile } from "./profile.js" */

/**
 * @typedef {object} Track
 * @property {number} id -1 for the "All processes" track.
 * @property {string} name
 * @property {string} number PID, TID, or the process count for "All processes".
 * @property {string} commandLine
 * @property {string} arguments Those that set the process apart.
 * @property {number} duration From the process's start to its exit; -1 unless both are known.
 * @property {number[]} threads
 * @property {Track[]} children Empty for a thread or a single-threaded process.
 * @property {boolean} isThread
 * @property {number} start Start of the known lifetime.
 * @property {number} end
 */

export const tracksOf = memo((/** @type {Profile} */ profile) => {
  const { rows, threads, threadRows } = profile;
  /** @type {Track[]} Indexed by ID. */
  const all = [];
  /**
   * @param {string} name
   * @param {number} number
   * @param {number[]} members
   */
  const add = (name, number, members) => {
    /** @type {Track} */
    const track = {
      id: all.length,
      name: name || "[unknown]",
      number: number > 0 ? String(number) : "",
      commandLine: "",
      arguments: "",
      duration: -1,
      threads: members,
      children: [],
      isThread: true,
      start: Infinity,
      end: 0,
    };
    for (const list of members.map((thread) => threadRows[thread]).filter((it) => it.length)) {
      track.start = Math.min(track.start, rows.time[list[0]]);
      const last = list[list.length - 1];
      const length = profile.isWaitEvent[rows.event[last]] ? rows.weight[last] : 0;
      track.end = Math.max(track.end, rows.time[last] + length);
    }
    all.push(track);
    return track;
  };

  /** @type {Map<number, Map<string, number[]>>} Threads by process, then by TID and comm. */
  const members = new Map();
  threads.forEach(({ process, tid, name }, thread) => {
    // A thread that appears only as a waker has no rows (samples or off-CPU intervals).
    if (threadRows[thread].length === 0) return;
    const ofProcess = getOrInsert(members, process, () => new Map());
    getOrInsert(ofProcess, `${tid} ${name}`, () => /** @type {number[]} */ ([])).push(thread);
  });
  const processes = [...members].map(([index, ofProcess]) => {
    const process = profile.recording.tasks.processes[index];
    const groups = [...ofProcess.values()];
    const track = add(process.name, process.pid, groups.flat());
    track.isThread = false;
    track.commandLine = process.commandLine;
    track.arguments = process.arguments;
    if (process.start !== null && process.end !== null)
      track.duration = process.end - process.start;
    track.start = Math.min(track.start, process.start ?? Infinity);
    track.end = Math.max(track.end, process.end ?? 0);
    if (groups.length > 1 || threads[groups[0][0]].name !== process.name) {
      track.children = groups.map((it) => add(threads[it[0]].name, threads[it[0]].tid, it));
    }
    return track;
  });

  /** @type {Track} */
  const everything = {
    id: -1,
    name: "All processes",
    number: String(processes.length),
    commandLine: "",
    arguments: "",
    duration: -1,
    threads: threads.map((_, thread) => thread),
    children: [],
    isThread: false,
    start: profile.span[0],
    end: profile.span[1],
  };
  return { all, processes, everything };
});

/**
 * Returns a per-thread flag for membership in `tracks`. An empty list selects all threads.
 * @param {Profile} profile
 * @param {Track[]} tracks
 */
export function pickThreads(profile, tracks) {
  const isPicked = new Uint8Array(profile.threads.length).fill(tracks.length === 0 ? 1 : 0);
  for (const track of tracks) for (const thread of track.threads) isPicked[thread] = 1;
  return isPicked;
}

/**
 * Returns `picked` with `track` added or, if it is wholly picked, removed. A process stands for its
 * threads exactly if all of them are picked.
 * @param {Profile} profile
 * @param {Track[]} picked
 * @param {Track} track
 */
export function toggleTrack(profile, picked, track) {
  const leavesOf = (/** @type {Track} */ it) => (it.children.length > 0 ? it.children : [it]);
  const leaves = new Set(picked.flatMap(leavesOf));
  const wasPicked = leavesOf(track).every((it) => leaves.has(it));
  for (const leaf of leavesOf(track)) {
    leaves.delete(leaf);
    if (!wasPicked) leaves.add(leaf);
  }
  const whole = tracksOf(profile).processes.filter((it) =>
    leavesOf(it).every((it) => leaves.has(it)),
  );
  const processOf = new Map(
    whole.flatMap((process) => process.children.map((it) => [it, process])),
  );
  return [...new Set([...leaves].map((it) => processOf.get(it) ?? it))];
}
