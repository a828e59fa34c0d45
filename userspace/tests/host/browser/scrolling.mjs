// Checks that what matters is in view, and that the focus stays where the keys are wanted.

import assert from "node:assert/strict";
import { test } from "node:test";
import { BOX_HEIGHT } from "./browser.mjs";
import { browser, select, selected } from "./harness.mjs";
import "./profiles.mjs";

const assertInView = async (selector) => assert.ok(await browser.isInView(selector), selector);

test("coming back to a list shows the selected row", async () => {
  await browser.open("app.html", "#view=functions");
  await browser.press("End", "PageUp", "1", "2");
  await assertInView("#functions [aria-selected=true]");
  await browser.click("#tabs button", "Source");
  await assertInView("#hottest [aria-selected=true]");
  await browser.back();
  await assertInView("#functions [aria-selected=true]");
  await browser.resize(1280, 560);
  await assertInView("#functions [aria-selected=true]");
});

test("new contents start at the top", async () => {
  await browser.open("app.html", "#view=functions");
  const changes = [
    () => browser.click("#functions-Function button"),
    () => browser.drag(0.1, 0.9),
    () => browser.press("/", "e"),
  ];
  for (const change of changes) {
    await browser.scroll("#functions", 400);
    await change();
    assert.equal(await browser.scrollTop("#functions"), 0);
  }
  await browser.open("app.html", "#view=functions");
  await browser.click("#functions .text", "alloc");
  await browser.scroll("#callers", 400);
  await browser.click("#functions .text", "hash");
  assert.equal(await browser.scrollTop("#callers"), 0);
});

test("the flame graph opens below the start-up frames, and scrolls to a zoom or its top", async () => {
  await browser.resize(1366, 650);
  await browser.open("app.html");
  assert.equal(await browser.boxAt(0.1, 0), "main");
  assert.ok((await browser.rectangle("#flame")).height >= 18 * BOX_HEIGHT);
  await browser.click(".to-top");
  assert.equal(await browser.boxAt(0.1, 0), "[everything]");

  await select("level30");
  await browser.press("1", "Enter");
  await browser.reload();
  assert.deepEqual(
    [await browser.boxAt(0.1, 1), await browser.boxAt(0.9, 2)],
    ["level30", "level31"],
  );
  await browser.press("i");
  assert.equal(await browser.boxAt(0.1, 1), "level59");
});

test("the flame graph scrolls to a match, and n goes to the next", async () => {
  await browser.open("app.html");
  await browser.click("#search");
  await browser.type("level50");
  const top = await browser.scrollTop("#flame");
  assert.equal(await browser.boxAt(0.1, 61 - top / BOX_HEIGHT), "level50");
  await browser.press("Escape", "/");
  await browser.type("needle");
  await browser.press("Enter");
  for (const [key, weight] of [
    ["n", 200],
    ["n", 50],
    ["n", 200],
    ["N", 50],
  ]) {
    await browser.press(key);
    assert.equal((await browser.values(".tooltip"))[0], weight);
    await assertInView("#flame .outline");
  }
  await browser.press("2", "/");
  await browser.type("level5");
  await browser.press("Enter", "n", "n");
  assert.match(await selected(), /^level5 /);
});

test("the tooltip follows a scroll", async () => {
  await browser.open("app.html");
  await browser.scroll("#flame", 200);
  const { x, y } = await browser.rectangle("#flame");
  const shown = await browser.text(".tooltip .text");
  await browser.page.mouse.move(Math.round(x + 21), Math.round(y + 45));
  assert.match(shown, /^level[1-9]/);
  assert.equal(await browser.text(".tooltip .text"), shown);
});

test("a copied address reveals the picked track", async () => {
  await browser.open("build.html");
  await browser.press("t", "End");
  const rows = await browser.rows("tracks");
  const last = rows.findLastIndex((it) => it.short === "indexer");
  await browser.press(
    ...Array(rows.length - 1 - last).fill("ArrowUp"),
    "ArrowRight",
    "ArrowDown",
    "Enter",
  );
  await browser.open("build.html", await browser.fragment());
  await assertInView("#tracks .thread [aria-checked=true]");
});

test("Source keeps its place, and opens an inlined function at its own instructions", async () => {
  await browser.open("wall.html");
  await select("search::Index::add");
  await browser.press("3");
  await browser.scroll(
    "#instructions",
    (await browser.scrollTop("#instructions")) > 100 ? -100 : 100,
  );
  const place = await browser.scrollTop("#instructions");
  await browser.resize(1200, 800);
  assert.equal(await browser.scrollTop("#instructions"), place);

  await select("std::lock_guard::lock_guard");
  await browser.press("3");
  assert.match(
    await browser.text("#instructions .head"),
    /lock_guard, inlined in search::Index::add/,
  );
  await assertInView("#instructions .cursor.code");
  assert.match((await browser.texts("#instructions .code")).join(), /pthread_mutex_lock/);
  await browser.click("#instructions .cursor");
  await browser.reload();
  await assertInView("#instructions [aria-selected=true]");
  await assertInView("#source .linked");
});

test("Enter on a function or a chip leaves the focus in the view", async () => {
  await browser.open("app.html", "#view=functions&range=100000-900000");
  await browser.press("ArrowDown", "Enter");
  assert.equal(await browser.focused(), "hottest");
  await browser.press("r", "Tab", "Tab", "Enter");
  assert.equal(await browser.text(".range button:focus"), "Zoom out");
  await browser.press("Tab");
  assert.equal(await browser.focused(), "range-chip");
  await browser.press("Enter");
  assert.deepEqual([await browser.range(), await browser.focused()], [["", ""], "hottest"]);
});

test("after a click on a button, arrows move in the view", async () => {
  await browser.open("app.html", "#view=functions");
  await browser.click("#functions-Total button");
  await browser.press("ArrowDown");
  assert.deepEqual(await browser.texts("#functions [aria-selected=true] .text"), ["_start"]);
  await browser.click("#theme");
  await browser.press("ArrowDown");
  assert.deepEqual(await browser.texts("#functions [aria-selected=true] .text"), ["init0"]);
});

test("a click on an inner frame in Waits leaves its list open", async () => {
  await browser.open("wall.html", "#view=waits&search=pause");
  await browser.click("#waits-0");
  await browser.click("#waited-in-inner");
  const frames = await browser.texts("#waited-in .text");
  await browser.click("#waited-in-inner + button");
  assert.deepEqual(await browser.texts("#waited-in .text"), frames);
  assert.deepEqual(await browser.texts("#waited-in :focus[aria-pressed=true] .text"), [frames[1]]);
});
