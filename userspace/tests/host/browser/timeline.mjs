// Checks typing and dragging a time range, and picking tracks.

import assert from "node:assert/strict";
import { test } from "node:test";
import { assertFunctions, browser, report, selected, typeRange } from "./harness.mjs";
import { NIGHT_ARGS } from "./profiles.mjs";

const assertRange = async (from, to) => {
  assert.deepEqual(await browser.range(), [from, to]);
  await assertFunctions("new.txt", "--time", `${from}..${to}`);
};

test("a typed range applies, and the click that ends the typing reaches its target", async () => {
  await browser.open("app.html", "#view=functions");
  for (const [from, to, target] of [
    ["0.3", "0.5", "needle"],
    ["1", "1.25", "hash"],
  ]) {
    await browser.click("#from");
    await browser.type(from);
    await browser.click("#to");
    await browser.type(to);
    await browser.click("#functions .text", target);
    assert.match(await selected(), new RegExp(`^${target} `));
    await assertRange(from, to);
  }
  await browser.press("r");
  await browser.type("0.7");
  await browser.click("#tabs button", "Source");
  assert.deepEqual(await browser.texts("#tabs [aria-pressed=true]"), ["Source"]);
  assert.deepEqual(await browser.range(), ["0.7", "1.25"]);
});

test("the fields and the figures agree, whatever is typed", async () => {
  await browser.open("app.html", "#view=functions");
  await typeRange("0.9", "200ms");
  await assertRange("0.2", "0.9");
  await browser.press("r");
  await browser.type("0.4");
  await browser.press("Escape");
  await assertRange("0.2", "0.9");
  for (const [from, to] of [
    ["50", "60"],
    ["50", ""],
    ["x", "1"],
    ["1", "1"],
  ]) {
    await typeRange(from, to);
    assert.match(await browser.text(".complaint"), /between 0 and 2.57/);
    await assertRange("0.2", "0.9");
  }
  await typeRange("2", "99");
  assert.match((await browser.range())[1], /^2.57/);
  await assertFunctions("new.txt", "--time", "2..");
  assert.deepEqual(await browser.texts(".complaint"), []);
  await typeRange("", "");
  await assertFunctions("new.txt");
});

test("a click on a graph picks its track and keeps the range, and a drag picks none", async () => {
  await browser.open("wall.html", "#view=functions");
  await browser.drag(0.2, 0.9);
  const range = await browser.range();
  assert.deepEqual((await browser.texts(".chip")).length, 1);
  const row = (await browser.rows("tracks")).findIndex((it) => it.short === "parser");
  await browser.click(`#tracks-${row} .graph`);
  assert.deepEqual(await browser.range(), range);
  // Esc cancels a drag.
  const { x, y } = await browser.rectangle(`#tracks-${row} .graph`);
  await browser.page.mouse.move(Math.round(x + 20), Math.round(y + 9));
  await browser.page.mouse.down();
  await browser.page.mouse.move(Math.round(x + 60), Math.round(y + 9));
  await browser.press("Escape");
  await browser.page.mouse.up();
  await browser.settle();
  await assertFunctions("wall.sysprof", "--time", range.join(".."), "-t", "parser");
});

test("a process's checkbox agrees with those of its threads", async () => {
  await browser.resize(1280, 1000);
  await browser.open("wall.html", "#view=functions");
  const checks = async () => (await browser.rows("tracks")).map((it) => it.check);
  await browser.click("#tracks-0 .check");
  assert.deepEqual(new Set(await checks()), new Set(["true"]));
  await browser.click("#tracks-1 .check");
  assert.deepEqual((await checks()).slice(0, 3), ["mixed", "false", "true"]);
  await browser.press(" ");
  assert.deepEqual(await browser.texts(".chip"), ["indexer 300 pool"]);
  await browser.press("Home", " ");
  assert.deepEqual(new Set(await checks()), new Set(["false"]));

  const names = (await browser.rows("tracks")).map((it) => it.short);
  for (const name of ["parser", "ranker"])
    await browser.click(`#tracks-${names.indexOf(name)} .check`);
  await assertFunctions("wall.sysprof", "-t", "parser,ranker");
});

test("a build's tracks show what sets each apart, and its duration", async () => {
  await browser.open("build.html");
  const jobs = report("build.sysprof", "--by", "process").groups.filter((it) =>
    /^\S*indexer /.test(it.name),
  );
  const rows = await browser.rows("tracks");
  assert.equal(jobs.length, 12);
  for (const { name, start_us, end_us } of jobs) {
    const row = rows.find((it) => it.name.endsWith(name));
    assert.ok(row.text.includes(/unit\d+\.c/.exec(name)[0]), row.text);
    assert.equal(row.values[1], end_us - start_us);
  }
  const isCut = (all) =>
    all.some((it) => /unit\d/.test(it.textContent) && it.scrollWidth > it.clientWidth);
  assert.equal(await browser.page.$$eval("#tracks .arguments", isCut), false);
});

test("a folder has a clock, on which a spike of ten seconds stands out", async () => {
  await browser.open("night.html", "#view=functions");
  assert.deepEqual((await browser.texts(".tick")).slice(0, 3), ["03:00", "04:00", "05:00"]);
  assert.match(await browser.text(".range"), /UTC\+05:30/);
  const heights = await browser.page.$eval("#tracks canvas", (canvas) => {
    const { width, height } = canvas;
    const { data } = canvas.getContext("2d").getImageData(0, 0, width, height);
    // Bars are orange, and their background is grey.
    const isBar = (x, y) => data[4 * (y * width + x)] - data[4 * (y * width + x) + 2] > 40;
    return Array.from(
      { length: width },
      (_, x) => [...Array(height).keys()].filter((y) => isBar(x, y)).length,
    );
  });
  const peak = Math.max(...heights);
  assert.ok(peak >= 20 && heights.filter((it) => it > peak / 4).length <= 4, heights.join());
  assert.ok(Math.abs(heights.indexOf(peak) / heights.length - 6.5 / 9) < 0.01);

  await browser.click(".spike");
  assert.deepEqual(await browser.range(), ["2026-05-04 09:30:00", "2026-05-04 09:30:10"]);
  assert.equal((await browser.rows("functions"))[0].short, "rebuild");
  await typeRange("6:59", "08:00:30");
  const [since, until] = await browser.range();
  assert.equal(since, "2026-05-04 06:59:00");
  await assertFunctions("--since", since, "--until", until, ...NIGHT_ARGS.slice(2));
});
