// Checks that each view says what `report` says.

import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import { test } from "node:test";
import {
  assertCallers,
  assertFunctions,
  assertWaits,
  boxAfter,
  browser,
  rangeFlags,
  report,
  run,
  sameSet,
  select,
  selected,
  selectedRows,
} from "./harness.mjs";
import "./profiles.mjs";

const { page } = browser;

async function assertCode(name, ...args) {
  const sampled = async (id) =>
    (await browser.rows(id))
      .filter((row) => row.values[1] > 0)
      .map((row) => [row.line.split(" ")[0], row.values]);
  const [{ lines }] = report("-f", "lines", "--function", name, ...args).lines;
  sameSet(
    await sampled("source"),
    lines.filter((it) => it.file).map((it) => [it.line, it.self, it.total]),
  );
  const [{ instructions }] = report("-f", "annotate", "--function", name, ...args).annotations;
  const expected = instructions.filter((it) => it.total > 0);
  assert.ok(expected.length > 0);
  sameSet(
    await sampled("instructions"),
    expected.map((it) => [it.address.slice(2), it.self, it.total]),
  );
}

test("the header and the tracks match the recording", async () => {
  await browser.open("wall.html");
  assert.match(await browser.text("#title"), /indexer 300/);
  assert.match(
    await browser.text("#facts"),
    /^wall.sysprofRecorded 20.*perf backend.*Includes code/,
  );
  const text = run("report", "wall.sysprof").replace(/\s+/g, " ");
  assert.ok(text.includes(await browser.text("#quality")));
  assert.deepEqual(await browser.texts("#advice li"), report("wall.sysprof").notes);

  const [process, ...threads] = await browser.rows("tracks");
  assert.match(process.name, /\n.*indexer 300 pool$/);
  sameSet(
    threads.map((row) => [row.short, row.values[0]]),
    report("wall.sysprof", "--by", "thread").groups.map((it) => [it.name, it.weight]),
  );
  const { groups, period_ns } = report("wall.sysprof", "--by", "thread", "-e", "cpu");
  sameSet(
    threads.filter((row) => row.values[1] > 0).map((row) => [row.short, row.values[1]]),
    groups.map((it) => [it.name, it.weight * Math.round(period_ns / 1000)]),
  );
  sameSet(
    threads.slice(0, 2).map((row) => row.short),
    ["parser", "ranker"],
  );
  const hasColor = await page.$$eval("#tracks canvas", (canvases) => {
    const probe = document.body.appendChild(document.createElement("i"));
    return ["user", "sleeping"].map((color) => {
      probe.style.color = `var(--${color})`;
      const wanted = getComputedStyle(probe).color.match(/\d+/g).map(Number);
      return canvases.some((canvas) => {
        // Chromium warns if a canvas is read back twice, so read a copy.
        const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
        copy.drawImage(canvas, 0, 0);
        const { data } = copy.getImageData(0, 0, canvas.width, canvas.height);
        return data.some((_, at) => at % 4 === 0 && wanted.every((it, n) => data[at + n] === it));
      });
    });
  });
  assert.deepEqual(hasColor, [true, true], "running and sleeping each have their colour");
});

test("a range, a thread and an event filter every view", async () => {
  await browser.open("wall.html", "#view=functions");
  await assertFunctions("wall.sysprof");
  await browser.drag(0.15, 0.8);
  const inRange = ["wall.sysprof", ...(await rangeFlags())];
  await assertFunctions(...inRange);
  await browser.press("4");
  await assertWaits(...inRange);

  await browser.click("#tracks .text", "ranker");
  const inThread = [...inRange, "-t", "ranker"];
  await assertWaits(...inThread);
  const name = await select("search::score");
  await assertFunctions(...inThread);
  await assertCallers(name, ...inThread);
  await browser.press("3");
  await assertCode(name, ...inThread);
  assert.match(await browser.text("#source"), /the hot line of <score>/);

  await browser.press("e", "2");
  await assertFunctions(...inThread, "-e", "cpu");
  await browser.click("#inlined");
  await assertFunctions(...inThread, "-e", "cpu", "--no-inline");
  await browser.press("Escape", "1");
  const { weight, functions } = report(...inThread, "-e", "cpu", "--no-inline");
  assert.deepEqual(await boxAfter(...Array(30).fill("ArrowUp")), ["[everything]", weight]);
  assert.equal((await boxAfter("i", "ArrowDown"))[1], functions[0].self);
});

test("Waits names the holder, sets idle threads apart and links to a wait's time range", async () => {
  await browser.open("wall.html", "#view=waits");
  const waits = await assertWaits("wall.sysprof");
  const { idle_threads } = report("wall.sysprof", "-f", "waits");
  assert.equal(Number.parseInt((await browser.texts("#idle"))[0] ?? "0", 10), idle_threads);
  assert.ok(waits.some((it) => it.longest.held_by));
  for (const { longest } of waits) {
    await browser.press("ArrowDown");
    const { thread } = longest.held_by ?? {};
    const headings = await browser.texts("#held-by h2");
    assert.deepEqual(headings, thread ? [`Held by ${thread.name} (${thread.tid})`] : []);
  }
  await browser.click("#waits-Total button");
  const isIdle = (await browser.rows("waits")).map((it) => /\d idle/.test(it.text));
  assert.deepEqual(isIdle, isIdle.toSorted(), "last in any order");
  await browser.back();

  await browser.click("#waits-0");
  await browser.click(".longest button");
  const { start_us, duration_us } = waits[0].longest;
  assert.deepEqual(
    await browser.range(),
    [start_us, start_us + duration_us].map((it) => String(it / 1e6)),
  );
  await assertWaits("wall.sysprof", ...(await rangeFlags()));
});

test("Mine and Hide match --mine and --hide", async () => {
  await browser.open("wall.html", "#view=functions");
  await browser.click("#mine");
  await assertFunctions("wall.sysprof", "--mine");
  await select("search::score");
  await browser.click("#hide");
  await assertFunctions("wall.sysprof", "--mine", "--hide", "^search::score");
  await browser.press("4");
  await assertWaits("wall.sysprof", "--mine", "--hide", "^search::score");

  await browser.open("app.html", "#view=functions");
  await browser.press("/");
  await browser.type("level|step");
  await browser.press("Enter", "h");
  await assertFunctions("new.txt", "--hide", "level|step");
  assert.equal(await browser.text("#hidden-chip"), "Hidden: level|step");
  await browser.click("#hidden-chip");
  await assertFunctions("new.txt");
});

test("Source gives the true reason for missing lines", async () => {
  const reasons = async (short) => {
    if (short) await select(short);
    await browser.press("3");
    return browser.texts(".code-pane .note");
  };
  await browser.open("wall.html");
  assert.deepEqual(await reasons("[sleeping]"), [
    "This is a pseudo-frame, which has no code.",
    "The profile holds no machine code for it.",
  ]);
  assert.match((await reasons("schedule"))[0], /--vmlinux/);
  assert.equal((await reasons("std::lock_guard::lock_guard"))[0], "");
  await browser.click("#inlined");
  assert.equal((await reasons())[0], "It is inlined, and Inlined is off.");
  await reasons("search::score");
  await browser.click("#tracks .text", "parser");
  assert.equal((await reasons())[0], "It has no samples in the selected range and tracks.");
  await browser.open("half.html");
  assert.match((await reasons("lex"))[0], /the imported file holds none/);
});

test("an import is named after its file, and its truncated stacks are a warning", async () => {
  await browser.open("half.html");
  assert.equal(await browser.text("#title"), "half.txt");
  assert.match(await browser.text("#quality.warned"), /50.0% complete stacks/);
  await browser.open("app.html");
  assert.match(await browser.text("#quality.sound"), /100.0% complete stacks/);
});

test("a search finds a source file", async () => {
  await browser.open("wall.html", "#view=functions");
  await browser.click("#search");
  await browser.type("indexer.cc");
  const found = (await browser.rows("functions")).map((it) => it.short);
  assert.ok(found.includes("search::score") && !found.includes("_start"), found.join());
});

test("command-line filters apply, and record can write HTML", async () => {
  await browser.open("part.html", "#view=functions");
  await assertFunctions("wall.sysprof", "--time", "0.1..0.4", "--hide", "^std::", "--user");
  assert.match(await browser.text("#facts"), /Filtered on export/);
  await browser.press("3");
  assert.match(await browser.text("#instructions"), /written with --no-source/);
  assert.ok((await browser.rows("source")).every((row) => /^\d*$/.test(row.line ?? "")));

  await browser.open("recorded.html", "#view=functions");
  assert.ok((await browser.rows("functions")).some((row) => row.short === "search::score"));
});

test("the flame graph zooms, inverts and searches, and names are escaped", async () => {
  await browser.open("names.html");
  assert.deepEqual(await boxAfter(...Array(4).fill("ArrowDown")), ["render", 600]);
  assert.deepEqual(await boxAfter("ArrowRight", "ArrowDown"), ["parse", 300]);
  assert.equal(await browser.boxAt(0.1, 4), "paint");
  await browser.clickAt(...(await browser.flamePoint(0.9, 3)), { count: 2 });
  assert.deepEqual([await browser.boxAt(0.74, 4), await browser.boxAt(0.76, 4)], ["parse", "read"]);
  await browser.press("Backspace");
  assert.equal(await browser.boxAt(0.1, 4), "paint");
  await browser.press("Escape", "Escape", "i");
  assert.deepEqual([await browser.boxAt(0.4, 1), await browser.boxAt(0.4, 2)], ["lex", "parse"]);
  await browser.press("/");
  await browser.type("PARSE|alloc");
  assert.deepEqual(await browser.values("#matched"), [350]);

  await browser.press("Escape", "2");
  await assertFunctions("in.folded");
  await select("<script>alert(1)</script>");
  assert.equal(await selected(), "<script>alert(1)</script>");
  assert.equal((await page.$$("script")).length, 2);
  assert.ok(!readFileSync("names.html", "utf8").includes("alert(1)"));
  await select("load");
  const outline = (await browser.rows("descendants")).map((it) => [it.level, it.short, it.values]);
  assert.equal(
    outline.join(" "),
    "1,load,400,0 2,parse,300,0 3,lex,200,200 3,alloc,100,100 2,read,100,0 3,ksys_read,100,100",
  );
});

test("percentages round ties as report does", async () => {
  writeFileSync("ties.folded", "main;a 1\nmain;b 3\nmain;c 25\nmain;d 75\nmain;e 296\n");
  run("export", "ties.folded", "-o", "ties.html");
  await browser.open("ties.html", "#view=functions");
  const text = run("report", "ties.folded", "-f", "flat");
  for (const { short, percents } of await browser.rows("functions")) {
    assert.match(text, new RegExp(` ${percents[1]} .* ${short}\\b`));
  }
});

test("a comparison shows the changes of diff, and each side", async () => {
  await browser.open("change.html");
  const sides = ["in.folded", "after.folded"];
  assert.ok(run("diff", ...sides).startsWith(await browser.text("#title")));
  assert.deepEqual(await boxAfter(...Array(5).fill("ArrowDown")), ["paint", 600]);
  await browser.press("2");
  const values = ({ self, total }) => [
    ...[self.before, self.after, self.change, self.noise],
    ...[total.before, total.after, total.change],
  ];
  const rows = await browser.rows("changes");
  sameSet(
    rows.map((row) => [row.name, row.values]),
    JSON.parse(run("diff", "-f", "json", ...sides)).functions.map((it) => [
      it.name,
      values(it.time),
    ]),
  );
  assert.ok(rows[0].name === "paint" && rows[0].isSelected);
  for (const side of sides) {
    await browser.press("c");
    await assertFunctions(side);
    assert.deepEqual(await selectedRows("functions"), ["paint"]);
  }
});

test("empty and single-sample profiles are shown", async () => {
  await browser.open("empty.html");
  for (const key of "123") {
    await browser.press(key, "ArrowDown", "Enter");
    assert.match(await browser.text("#view"), /^No samples pass the filters/);
  }
  await browser.open("one.html");
  assert.equal(await browser.text("#picked"), "1 sample");
  assert.deepEqual(await boxAfter("ArrowDown", "ArrowDown"), ["main", 1]);
  await browser.press("3", "2");
  await assertFunctions("one.folded");
});

test("the CSP blocks every request", async () => {
  await browser.open("wall.html");
  const isBlocked = await page.evaluate(async () => {
    const violation = new Promise((resolve) =>
      addEventListener("securitypolicyviolation", resolve),
    );
    return (await fetch("data:,").catch(() => violation)) instanceof Event;
  });
  assert.ok(isBlocked);
  await browser.settle();
  browser.errors = browser.errors.filter((it) => !/Content.Security.Policy/.test(it));
});
