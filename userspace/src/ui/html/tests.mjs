// Runs the page's analysis on the fixtures that tests.rs wrote, and compares it with `report`'s JSON.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { CallTree, canHide, isLibraryCode } from "./web/analysis/call-tree.js";
import { unpack } from "./web/analysis/data.js";
import { descendantsOf } from "./web/analysis/descendants.js";
import { bottomUp, topDown } from "./web/analysis/flame-tree.js";
import { callersOf, functionsOf } from "./web/analysis/functions.js";
import { linesOf, splitLineKey } from "./web/analysis/lines.js";
import { Profile } from "./web/analysis/profile.js";
import { Selection } from "./web/analysis/selection.js";
import { waitSitesOf, wakersOf } from "./web/analysis/wait-sites.js";

async function decode(data) {
  const { recordings, bytes } = await unpack(data);
  return new Profile(recordings[0], bytes);
}

function select(profile, { event, time, tids = [], hide, mine, noInline }) {
  const isHidden = profile.symbols.map(
    (it) => (mine && isLibraryCode(it)) || (canHide(it) && it.name.includes(hide)),
  );
  const isPicked = profile.threads.map(
    ({ tid }) => tids.length === 0 || tids.includes(String(tid)),
  );
  const measure = profile.recording.measures.find((it) => it.name === event);
  const callTree = new CallTree(profile, !noInline, isHidden);
  return new Selection(callTree, measure, ...(time ?? [0, Infinity]), Uint8Array.from(isPicked));
}

/** Returns the `waits` of `report --json`. */
function waitsAsJson(selection) {
  const { profile, callTree } = selection;
  const { sites, graph } = waitSitesOf(selection);
  const names = (symbols) => symbols.map((it) => profile.symbols[it].name);
  const thread = (index) => {
    if (index < 0) return null;
    const { name, tid, process } = profile.threads[index];
    return { name, tid, pid: profile.recording.tasks.processes[process].pid };
  };
  const waker = (wake) => ({
    thread: thread(wake.thread),
    stack: names(callTree.symbolsOf(wake.stack)),
  });
  const holder = (blame) =>
    blame?.symbols
      ? { thread: thread(blame.thread), stack: names(blame.symbols), duration_us: blame.duration }
      : blame;
  return sites.map((site) => ({
    stack: names(site.symbols),
    preempted: site.isPreemption,
    idle: site.idleThreads > 0,
    count: site.count,
    total_us: site.total,
    median_us: site.median,
    stall: site.hasStall,
    longest: {
      start_us: site.longest.start,
      duration_us: site.longest.length,
      thread: thread(site.longest.thread),
      waker: site.longest.wake ? waker(site.longest.wake) : null,
      held_by: site.idleThreads > 0 ? null : holder(graph.heldBy(site.longest)),
    },
    wakers: wakersOf(callTree, site).map((it) => ({
      ...waker(it.longest.wake),
      other_threads: it.threads.size - 1,
      count: it.count,
      total_us: it.total,
      longest_us: it.longest.length,
    })),
  }));
}

function assertFunctions(selection, { flat, callers, lines, descendants }) {
  const { symbols } = selection.profile;
  const find = (name) => symbols.findIndex((it) => it.name === name);
  assert.equal(selection.weight, flat.weight);
  assert.deepEqual(
    functionsOf(selection).map((it) => [
      symbols[it.symbol].name,
      symbols[it.symbol].file,
      it.self,
      it.total,
      it.waiting,
      it.bytes,
    ]),
    flat.functions.map((it) => [
      it.name,
      it.file,
      it.self,
      it.total,
      (it.sleeping ?? 0) + (it.preempted ?? 0),
      it.bytes ?? 0,
    ]),
  );
  for (const expected of callers?.callers ?? []) {
    const found = callersOf(selection, find(expected.function));
    const asJson = ({ symbol, self, total }) => ({ name: symbols[symbol].name, self, total });
    assert.deepEqual(found.map(asJson), expected.callers);
  }
  for (const expected of lines?.lines ?? []) {
    const found = [...linesOf(selection, find(expected.function))].filter(([, it]) => it.total > 0);
    assert.deepEqual(
      found.map(([key, it]) => ({ file: "server.c", line: splitLineKey(key).line, ...it })),
      expected.lines.filter((it) => it.total > 0),
    );
  }
  const outline = (branch, above) => {
    const path = [symbols[branch.symbol].name, ...above];
    const below = branch.children().flatMap((it) => outline(it, path));
    return branch.total > 0 ? [`${path.join("<")} ${branch.self} ${branch.total}`, ...below] : [];
  };
  for (const [name, expected] of Object.entries(descendants)) {
    assert.deepEqual(outline(descendantsOf(selection, find(name)), []).sort(), expected.sort());
  }
}

/** The inverted graph has each function's self weight, and below it its callers' parts of that. */
function assertFlames(selection) {
  const weights = (nodes, key) =>
    new Map(nodes.filter((it) => it[key] > 0 && it.symbol > 0).map((it) => [it.symbol, it[key]]));
  const inverted = bottomUp(selection);
  assert.deepEqual(weights(inverted.children, "total"), weights(functionsOf(selection), "self"));
  for (const box of inverted.children) {
    assert.deepEqual(
      weights(box.children, "total"),
      weights(callersOf(selection, box.symbol), "self"),
    );
    assert.equal(topDown(selection.only(box.leaves())).total, box.total);
  }
}

const seen = {
  stalls: 0,
  holders: 0,
  indirectHolders: 0,
  idleSites: 0,
  unknownHolders: 0,
  knownHolders: 0,
};

for (const { data, cases, filtered } of JSON.parse(readFileSync(process.argv[2], "utf8"))) {
  const profile = await decode(data);
  for (const expected of cases) {
    const selection = select(profile, expected);
    assertFunctions(selection, expected);
    assertFlames(selection);
    if (!expected.waits) continue;
    assert.equal(waitSitesOf(selection).idleTasks.size, expected.waits.idle_threads);
    assert.deepEqual(waitsAsJson(selection), expected.waits.waits);
    for (const { stall, idle, longest } of expected.waits.waits) {
      seen.stalls += stall;
      seen.idleSites += idle;
      seen.holders += longest.held_by !== null;
      seen.indirectHolders +=
        longest.held_by !== null && longest.held_by.thread.tid !== longest.waker.thread.tid;
    }
  }

  // A filtered export may lack what a holder did. It must then name none, and never a wrong one.
  const selection = select(await decode(filtered.data), { event: "wall" });
  assertFunctions(selection, filtered.expected);
  const waits = filtered.expected.waits.waits.filter((it) => !it.idle).map((it) => it.longest);
  for (const { longest } of waitsAsJson(selection)) {
    const expected = waits.find(
      (it) => it.start_us === longest.start_us && it.thread.tid === longest.thread.tid,
    );
    if (longest.held_by === "unknown") seen.unknownHolders++;
    else if (expected) assert.deepEqual(longest, expected);
    seen.knownHolders += Boolean(expected && longest.held_by?.stack);
  }
}
assert.ok(
  Object.values(seen).every((count) => count > 0),
  `the fixtures lack a case: ${JSON.stringify(seen)}`,
);
