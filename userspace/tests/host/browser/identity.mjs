// Checks that the state holds identities, survives a reload, and goes back one step at a time.

import assert from "node:assert/strict";
import { test } from "node:test";
import {
  boxAfter,
  browser,
  report,
  select,
  selected,
  selectedRows,
  typeRange,
} from "./harness.mjs";
import "./profiles.mjs";

const names = async (table) => (await browser.rows(table)).map((it) => it.short);

test("a function stays selected on every side, whatever its namesakes", async () => {
  const onEachSide = async () => {
    const all = [];
    for (const side of ["After", "Change", "Before"]) {
      await browser.click("#sides button", side);
      all.push(await selected());
    }
    return all;
  };
  await browser.open("sides.html", "#side=before");
  await select("_start", (row) => row.text.includes("app-1"));
  assert.deepEqual(await onEachSide(), ["_start app-2", "_start app-2", "_start app-1"]);
  const loader = "_start ld-linux-x86-64.so.2";
  await select("_start", (row) => row.text.includes("ld-linux"));
  // The comparison counts both as one function.
  assert.deepEqual(await onEachSide(), [loader, "_start app-2", loader]);
  await select("futex_wait");
  assert.deepEqual(await onEachSide(), Array(3).fill("futex_wait libc.so.6"));

  await browser.click("#sides button", "Change");
  await browser.press("2", "Home");
  await browser.press("c");
  assert.equal(await browser.text("#selected .figures"), "This side has no samples of it.");
  await browser.press("c");
  assert.deepEqual(await selectedRows("functions"), ["regression"]);
});

test("the zoom and each side's range survive a change of sides, whose buttons stay put", async () => {
  await browser.open("sides.html");
  const buttons = await browser.rectangle("#sides");
  await browser.press("/");
  await browser.type("render");
  await browser.press("Enter", "n", "Enter");
  const inFooter = (await browser.text("#selected .figures")).replace("Total ", "");
  assert.equal(await browser.text(".tooltip .delta"), inFooter, "one verdict");
  await browser.click("#sides button", "Before");
  await typeRange("0.5", "1");
  await browser.press("c");
  assert.deepEqual(await browser.texts(".chip"), ["Zoom: render"]);
  await browser.click("#sides button", "Before");
  assert.deepEqual(await browser.texts(".chip"), ["Range: 500.0 ms", "Zoom: render"]);
  assert.deepEqual(await browser.rectangle("#sides"), buttons);
});

test("a sort keeps its column, and a comparison's opening order comes back", async () => {
  await browser.open("wall.html", "#view=functions");
  await browser.click("#functions-Total button");
  await browser.click("#events button", "cpu");
  assert.deepEqual(await browser.texts("#functions [aria-sort=descending]"), ["Total"]);
  const totals = (await browser.rows("functions")).map((it) => it.values[1]);
  assert.deepEqual(
    totals,
    totals.toSorted((a, b) => b - a),
  );

  await browser.open("sides.html", "#view=functions");
  const opening = await names("changes");
  await browser.click("#changes-Function button");
  assert.notDeepEqual(await names("changes"), opening);
  await browser.click("#changes-Rank button");
  assert.deepEqual(await names("changes"), opening);
});

test("a zoom limits the inverted graph and a search's share", async () => {
  await browser.open("names.html");
  await browser.clickAt(...(await browser.flamePoint(0.9, 3)), { count: 2 });
  await browser.click("#search");
  await browser.type("alloc");
  assert.match(await browser.text("#matched"), /^25.0% of the zoom/);
  await browser.press("Escape", "Escape");
  assert.deepEqual(await browser.texts(".chip"), []);
  await browser.back();
  await browser.click("#inverted");
  assert.deepEqual(await browser.texts(".chip"), ["Zoom: load"]);
  assert.deepEqual(
    [await browser.boxAt(0.49, 1), await browser.boxAt(0.99, 1)],
    ["lex", "ksys_read"],
  );
  await browser.press("i");
  assert.equal(await browser.boxAt(0.01, 4), "parse");

  // And the other way round.
  await browser.press("Escape", "i");
  await browser.clickAt(...(await browser.flamePoint(0.4, 1)), { count: 2 });
  await browser.press("i");
  assert.deepEqual(await boxAfter("ArrowUp"), ["parse", 200]);
});

test("a zoom survives hiding the frames above it, and showing them again", async () => {
  await browser.open("app.html");
  await browser.press("m", "/");
  await browser.type("render");
  await browser.press("Enter", "n", "Enter");
  for (const step of ["zoomed", "without Mine", "with Mine"]) {
    assert.deepEqual(await browser.texts(".chip"), ["Zoom: render"], step);
    await browser.press("m");
  }
});

test("a reload keeps the theme and the opened rows", async () => {
  await browser.open("wall.html", "#view=functions");
  const background = () => browser.page.$eval("main", (it) => getComputedStyle(it).backgroundColor);
  const screen = async () => [
    await background(),
    await names("tracks"),
    await names("descendants"),
  ];
  const opening = await screen();
  await browser.click("#theme");
  await browser.click("#tracks .expander");
  await browser.click("#descendants-2 .expander");
  const changed = await screen();
  for (const part of [0, 1, 2]) assert.notDeepEqual(changed[part], opening[part]);
  await browser.reload();
  assert.deepEqual(await screen(), changed);

  const lists = "range=9-1&window=5-5&tracks=999&zoom=7-7&invertedZoom=9&box=1&hide=99999";
  for (const view of ["x", "waits", "source"]) {
    await browser.open(
      "wall.html",
      `#view=${view}&event=x&symbol=99999&wait=999999&line=1&sort=x:y&theme=x&${lists}`,
    );
    assert.deepEqual(await browser.values("#picked"), [report("wall.sysprof").weight]);
  }
});

test("Back undoes one gesture", async () => {
  await browser.open("app.html");
  const search = async (text) => {
    await browser.press("/");
    await browser.type(text);
    await browser.press("Enter");
  };
  const gestures = [
    async () => browser.clickAt(...(await browser.flamePoint(0.1, 1)), { count: 2 }),
    () => browser.press("ArrowDown", "ArrowDown", "ArrowDown"),
    () => search("step"),
    () => search("step1"),
    async () => {
      await browser.click("#from");
      await browser.type("0.3");
      await browser.click("#to");
      await browser.type("0.5");
      await browser.press("Enter");
    },
    () => browser.press("2"),
    () => browser.click("#functions-Total button"),
    () => browser.click("#functions-1", undefined, { count: 2 }),
  ];
  const fragments = [];
  for (const gesture of gestures) {
    fragments.push(await browser.fragment());
    await gesture();
  }
  assert.equal(new Set(fragments).size, gestures.length);
  assert.deepEqual(await browser.texts("#tabs [aria-pressed=true]"), ["Source"]);
  for (const fragment of fragments.reverse()) {
    await browser.back();
    assert.equal(await browser.fragment(), fragment);
  }
});

test("a held key is one step, and the address has its end", async () => {
  await browser.open("app.html", "#view=functions");
  for (let repeat = 0; repeat < 5; repeat++) await browser.page.keyboard.down("ArrowDown");
  await browser.page.keyboard.up("ArrowDown");
  await browser.reload();
  assert.equal(
    (await browser.rows("functions")).findIndex((it) => it.isSelected),
    4,
  );
  await browser.back();
  assert.equal(await selected(), undefined);
});

test("only the selected function's row looks selected", async () => {
  await browser.open("app.html", "#view=source");
  assert.deepEqual(await selectedRows("hottest"), []);
  assert.match(await browser.text("#source"), /Source of level59/);
  await select("needle");
  await browser.click("#callers .text", "render");
  assert.deepEqual(
    [await selectedRows("functions"), await selectedRows("callers")],
    [["render"], []],
  );
  await browser.click("#descendants .text", "needle", { count: 2 });
  assert.deepEqual(
    [await selectedRows("functions"), await selectedRows("descendants")],
    [["needle"], []],
  );

  await browser.open("wall.html", "#view=waits");
  assert.deepEqual(await selectedRows("waits"), []);
  await browser.click("#waits-0");
  await select("search::await_queries");
  await browser.press("4");
  assert.match((await selectedRows("waits")).join(), /await_queries|CPU/);
  await select("std::sqrt");
  await browser.press("4");
  // Any function can be preempted.
  assert.match((await selectedRows("waits")).join(), /^(Waiting for a CPU)?$/);
});
