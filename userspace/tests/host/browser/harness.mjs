// The browser that all tests share, and assertions that compare its screen with `report`.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { after, afterEach } from "node:test";
import { Browser } from "./browser.mjs";

// A zone whose hours are not UTC's, for the browser and for `report`.
process.env.TZ = "Asia/Kolkata";
export const browser = await Browser.launch();
after(() => browser.process.close());
afterEach(async () => {
  await browser.resize(1280, 800);
  assert.deepEqual(browser.errors.splice(0), []);
});

export function run(...args) {
  return execFileSync(process.env.SYSPROF_READER, args, {
    encoding: "utf8",
    stdio: "pipe",
    maxBuffer: Infinity,
  });
}

export const report = (...args) => JSON.parse(run("report", "--json", ...args));

export function sameSet(shown, expected) {
  assert.deepEqual(shown.map(String).sort(), expected.map(String).sort());
}

/** Returns the `report` flags for the selected time range. */
export async function rangeFlags() {
  return ["--time", (await browser.range()).join("..")];
}

/** Compares the function list, which must be visible, with `report`. */
export async function assertFunctions(...args) {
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

export async function assertCallers(name, ...args) {
  const [{ callers }] = report("-f", "callers", "--function", name, ...args).callers;
  sameSet(
    (await browser.rows("callers")).map((row) => [row.name, row.values]),
    callers.map((it) => [it.name, it.self, it.total]),
  );
}

export async function assertWaits(...args) {
  const { waits } = report("-f", "waits", ...args);
  sameSet(
    (await browser.rows("waits")).map((it) => [
      it.values,
      /\d idle/.test(it.text),
      it.text.includes("stall"),
    ]),
    waits.map((it) => [
      it.total_us,
      it.count,
      it.median_us,
      it.longest.duration_us,
      it.idle,
      it.stall && !it.idle,
    ]),
  );
  return waits;
}

/** Selects the heaviest function of a name in the function list, by keyboard. Returns its full name. */
export async function select(short, isWanted = () => true) {
  await browser.press("2", "/");
  await browser.type(short);
  await browser.press("Enter", "Home");
  const rows = await browser.rows("functions");
  const index = rows.findIndex((row) => row.short === short && isWanted(row));
  await browser.press(...Array(index).fill("ArrowDown"), "Escape");
  return rows[index].name;
}

/** Presses keys and returns the name and weight of the selected flame graph box. */
export async function boxAfter(...keys) {
  await browser.press(...keys);
  return [await browser.text(".tooltip .text"), (await browser.values(".tooltip"))[0]];
}

/** Returns the selected function's name and file. */
export async function selected() {
  return (await browser.texts(".full-name"))[0]?.trim();
}

export async function selectedRows(table) {
  return (await browser.rows(table)).filter((it) => it.isSelected).map((it) => it.short);
}

/** Replaces the time range by keyboard. */
export async function typeRange(from, to) {
  await browser.press("r", "Backspace");
  await browser.type(from);
  await browser.press("Tab", "Backspace");
  await browser.type(to);
  await browser.press("Enter");
}
