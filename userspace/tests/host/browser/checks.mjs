// Drives each view of the HTML report and compares its numbers with those of `report`. ../html.rs
// creates the files in the current directory and sets SYSPROF_READER to the sysprof-rs binary.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { readFileSync } from "node:fs";
import { after, afterEach, test } from "node:test";
import { Browser } from "./browser.mjs";

const browser = await Browser.launch({ viewport: { width: 1000, height: 760 } });
const { page } = browser;
after(() => browser.chromium.close());
afterEach(() => assert.deepEqual(browser.errors.splice(0), []));

const run = (...args) => execFileSync(process.env.SYSPROF_READER, args, { encoding: "utf8" });
const report = (...args) => JSON.parse(run("report", "--json", ...args));
const sameSet = (shown, expected) =>
  assert.deepEqual(shown.map(String).sort(), expected.map(String).sort());

/** Returns the `report` flags for the selected time range. */
async function rangeFlags() {
  return ["--time", `${await page.inputValue("#from")}..${await page.inputValue("#to")}`];
}

/** Compares the function list, which must be visible, with `report`. */
async function assertFunctions(...args) {
  const { functions, weight, event } = report(...args);
  assert.ok(weight > 0);
  assert.deepEqual(await browser.values("#picked"), [weight]);
  const hasBytes = functions.some((it) => it.bytes);
  const values = ({ self, total, sleeping = 0, preempted = 0, bytes = 0 }) => [
    self,
    ...(event === "wall" ? [sleeping + preempted] : []),
    total,
    ...(hasBytes ? [bytes] : []),
  ];
  sameSet(
    (await browser.rows("functions")).map((row) => [row.name, row.values]),
    functions.map((it) => [it.name, values(it)]),
  );
}

async function assertCallers(name, ...args) {
  const [{ callers }] = report("-f", "callers", "--function", name, ...args).callers;
  sameSet(
    (await browser.rows("callers")).map((row) => [row.name, row.values]),
    callers.map((it) => [it.name, it.self, it.total]),
  );
}

/** Selects a function in the function list by keyboard, and returns its full name. */
async function select(short) {
  await browser.press("2");
  const rows = await browser.rows("functions");
  const { name } = rows.find((row) => row.short === short);
  await page.fill("#search", short);
  await browser.press("Enter", "Home");
  const index = (await browser.rows("functions")).findIndex((row) => row.short === short);
  await browser.press(...Array(index).fill("ArrowDown"), "Escape");
  return name;
}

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

async function assertWaits(...args) {
  // With `--function`, idle threads share their sites with the others, as they do on the page.
  const { waits } = report("-f", "waits", "--function", ".", "--min-percent", "0", ...args);
  assert.ok(waits.length > 0);
  sameSet(
    (await browser.rows("waits")).map((row) => row.values),
    waits.map((it) => [it.total_us, it.count, it.median_us, it.longest.duration_us]),
  );
  return waits;
}

/** Presses keys and returns the name and weight of the selected flame graph box. */
async function boxAfter(...keys) {
  await browser.press(...keys);
  return [await browser.text(".tooltip .text"), (await browser.values(".tooltip"))[0]];
}

test("the header and the tracks match the recording", async () => {
  await browser.open("wall.html");
  assert.match(await browser.text("#title"), /indexer 300/);
  assert.match(await browser.text("#facts"), /^Recorded 20.*perf backend.*Includes code/);
  const text = run("report", "wall.sysprof").replace(/\s+/g, " ");
  assert.ok(text.includes(await browser.text("#quality")));
  assert.deepEqual(
    await page.locator("#advice li").allTextContents(),
    report("wall.sysprof").notes,
  );

  const [process, ...threads] = await browser.rows("tracks");
  assert.match(process.name, /\n.*indexer 300$/);
  sameSet(
    threads.map((row) => [row.short, row.values]),
    report("wall.sysprof", "--by", "thread").groups.map((it) => [it.name, it.weight]),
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

  await browser.click('#tracks .text:text-is("ranker")');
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
  assert.deepEqual(await boxAfter("ArrowDown"), ["[everything]", weight]);
  assert.equal((await boxAfter("i", "ArrowDown"))[1], functions[0].self);
});

test("a stall links to its time range, and the keyboard selects a range and tracks", async () => {
  await browser.open("wall.html", "#view=waits");
  const [{ longest }] = await assertWaits("wall.sysprof");
  await browser.click("text=Select time range");
  const ends = [longest.start_us, longest.start_us + longest.duration_us];
  assert.deepEqual(await rangeFlags(), ["--time", ends.map((it) => it / 1e6).join("..")]);
  await assertWaits("wall.sysprof", ...(await rangeFlags()));

  await browser.press("Escape", "r");
  await page.keyboard.type("0.05");
  await browser.press("Enter", "t");
  // Avoid the main thread's comm: a worker has it too if sampled before it renames itself.
  const names = ["parser", "ranker"];
  const fromEnd = (await browser.rows("tracks")).map((row) => row.short).reverse();
  for (const name of names) {
    await browser.press("End", ...Array(fromEnd.indexOf(name)).fill("ArrowUp"), "Space");
  }
  await browser.press("2");
  await assertFunctions("wall.sysprof", ...(await rangeFlags()), "-t", names.join());
});

test("Back undoes a step, and a link restores them all", async () => {
  await browser.open("wall.html", "#view=functions");
  await browser.drag(0.2, 0.9);
  const inRange = await browser.rows("functions");
  await browser.click('#tracks .text:text-is("parser")');
  await browser.click('#functions button:text-is("Total")');
  await browser.click("#functions-1");
  const shown = () => Promise.all(["functions", "callers"].map((id) => browser.rows(id)));
  const before = await shown();
  const totals = before[0].map((row) => row.values[2]);
  assert.deepEqual(
    totals,
    totals.toSorted((a, b) => b - a),
  );
  const link = await page.evaluate(() => location.hash);
  await page.goBack();
  await page.goBack();
  assert.deepEqual(await browser.rows("functions"), inRange);
  await browser.open("wall.html", link);
  assert.deepEqual(await shown(), before);

  const nonsense = "#view=x&event=x&range=9-1&window=5-5&tracks=999&symbol=99999&zoom=7-7&sort=x:y";
  await browser.open("wall.html", nonsense);
  assert.deepEqual(await browser.values("#picked"), [report("wall.sysprof").weight]);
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
  const { x, y, width } = await page.locator("#flame canvas").boundingBox();
  const nameAt = async (share, depth) => {
    await page.mouse.move(x + share * width, y + 20 * depth + 10);
    return browser.text(".tooltip .text");
  };
  assert.equal(await nameAt(0.1, 4), "paint");
  await page.mouse.dblclick(x + 0.9 * width, y + 70);
  assert.deepEqual([await nameAt(0.74, 4), await nameAt(0.76, 4)], ["parse", "read"]);
  await browser.press("Backspace");
  assert.equal(await nameAt(0.1, 4), "paint");
  await browser.press("Escape", "Escape", "i");
  assert.deepEqual([await nameAt(0.4, 1), await nameAt(0.4, 2)], ["lex", "parse"]);
  await browser.press("/");
  await page.keyboard.type("PARSE|alloc");
  assert.deepEqual(await browser.values("#matched"), [350]);

  await browser.press("Escape", "2");
  await assertFunctions("in.folded");
  await select("<script>alert(1)</script>");
  assert.equal((await browser.text(".full-name")).trim(), "<script>alert(1)</script>");
  assert.equal(await page.locator("script").count(), 2);
  assert.ok(!readFileSync("names.html", "utf8").includes("alert(1)"));
  await select("load");
  const outline = (await browser.rows("descendants")).map((it) => [it.level, it.short, it.values]);
  assert.equal(
    outline.join(" "),
    "1,load,400,0 2,parse,300,0 3,lex,200,200 3,alloc,100,100 2,read,100,0 3,ksys_read,100,100",
  );
});

test("recursion, waits and rounding match report", async () => {
  await browser.open("recursive.html", "#view=functions");
  await assertFunctions("recursive.folded");
  for (const name of ["f0", "f1"]) await assertCallers(await select(name), "recursive.folded");
  const tree = run("report", "recursive.folded", "--function", "f1", "--min-percent", "0");
  for (const { short, percents } of await browser.rows("descendants")) {
    const values = percents.join(" +");
    assert.match(tree, new RegExp(`${values} .*${short.replace(/[[\]]/g, "\\$&")}`));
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
    assert.equal((await browser.rows("functions")).find((row) => row.isSelected).name, "paint");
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

test("both themes fit 1,000 pixels, and the CSP blocks every request", async () => {
  await browser.open("wall.html", "#range=1000-300000&tracks=1&zoom=0");
  const background = () => page.$eval("main", (main) => getComputedStyle(main).backgroundColor);
  const light = await background();
  await browser.press("d");
  assert.notEqual(await background(), light);
  for (const key of "1234") {
    await browser.press(key);
    const overflows = (all) => all.filter((it) => it.scrollWidth > it.clientWidth).length;
    assert.equal(await page.$$eval("html, main, .bar, footer, #view", overflows), 0);
  }
  assert.deepEqual(browser.errors, []);
  await assert.rejects(page.evaluate(() => fetch("data:,")));
  await page.evaluate(() => new Promise(requestAnimationFrame));
  assert.match(browser.errors.splice(0).join(), /Content Security Policy/);
});
