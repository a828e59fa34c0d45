// Takes random steps by mouse and keyboard. After each, the address must restore the same screen in
// a second browser, the selection must be in view, and the figures must be those of `report`.
// SYSPROF_TEST_SEED and SYSPROF_TEST_STEPS vary the walk.

import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { test } from "node:test";
import { Browser, IS_FIREFOX } from "./browser.mjs";
import {
  assertFunctions,
  assertWaits,
  browser,
  rangeFlags,
  report,
  typeRange,
} from "./harness.mjs";
import "./profiles.mjs";

const SEED = process.env.SYSPROF_TEST_SEED ?? "0";
const STEPS = Number(process.env.SYSPROF_TEST_STEPS ?? (IS_FIREFOX ? 15 : 40));
/** Each page, with the profile of each of its sides. */
const PAGES = {
  "wall.html": { "": "wall.sysprof" },
  "app.html": { "": "new.txt" },
  "sides.html": { Before: "old.txt", After: "new.txt" },
};
const KEYS = [
  ...[..."1234cdeimnNtz", "Escape", "Enter", "Enter", "Backspace", " ", "End", "PageDown"],
  ...["Up", "Down", "Down", "Down", "Left", "Right"].map((it) => `Arrow${it}`),
];
const TARGETS = [
  "button:not(#keys, #hide, .to-top)",
  "#tabs button",
  "#view .body .row",
  "#view .expander",
  "#flame canvas",
  "#tracks .body .row",
  ".check",
];
const WORDS = ["search", "std::", "step1", "level4|needle", "futex", "libc", "no such name"];

function generator(stream) {
  let count = 0;
  return () =>
    createHash("sha256").update(`${SEED} ${stream} ${count++}`).digest().readUInt32BE() / 2 ** 32;
}

/** Returns a point on one of the matching elements that a user can see. */
function visiblePoint(selector, [choice, across, down]) {
  const points = [...document.querySelectorAll(selector)].flatMap((element) => {
    const { x, y, width, height } = element.getBoundingClientRect();
    const point = [x + (0.1 + 0.8 * across) * width, y + (0.1 + 0.8 * down) * height].map(
      Math.round,
    );
    return element.contains(document.elementFromPoint(...point)) ? [point] : [];
  });
  return points[Math.floor(choice * points.length)];
}

/** Returns the screen outside the tables. The flame graph is drawn from its top. */
function readControls() {
  const all = (selector) =>
    [...document.querySelectorAll(selector)].filter((it) => it.checkVisibility());
  const pixels = all("#flame").map((flame) => {
    const { scrollTop } = flame;
    const draw = (top) => {
      flame.scrollTop = top;
      flame.dispatchEvent(new Event("scroll"));
      return flame.querySelector("canvas").toDataURL();
    };
    return [draw(0), draw(scrollTop)][0];
  });
  return {
    theme: getComputedStyle(document.body).color,
    text: all("header, .filters, .bar, .head, .note, #wait-details, footer").map(
      (it) => it.textContent,
    ),
    fields: all("input").map((it) => it.value),
    states: all("[aria-pressed], [aria-sort]").map((it) => it.ariaPressed ?? it.ariaSort),
    outline: all(".outline").map((it) => it.style.cssText),
    tables: all(".table").map((it) => it.id),
    pixels,
  };
}

async function screenOf(browser) {
  const { pixels, ...screen } = await browser.page.evaluate(readControls);
  screen.flame = createHash("sha256").update(pixels.join()).digest("hex");
  for (const id of screen.tables) screen[id] = await browser.rows(id);
  return screen;
}

async function assertSelectionInView(browser, screen, isRestored) {
  for (const id of screen.tables.filter((it) => screen[it].some((row) => row.isSelected))) {
    assert.ok(await browser.isInView(`#${id} [aria-selected=true]`), id);
  }
  const state = new URLSearchParams((await browser.fragment()).slice(1));
  // An inverted graph opens at its top, and typing a search scrolls to the match.
  const isElsewhere =
    (state.has("inverted") && !state.has("box")) || (state.has("search") && !isRestored);
  if (screen.outline.length > 0 && !isElsewhere)
    assert.ok(await browser.isInView(".outline"), "box");
}

async function assertFigures(sides, screen, hiddenNames) {
  const file = sides[(await browser.texts("#sides [aria-pressed=true]"))[0] ?? ""];
  if (!file) return;
  const [event] = await browser.texts("#events [aria-pressed=true]");
  const options = await browser.texts("#options [aria-pressed]");
  const pressed = await browser.texts("#options [aria-pressed=true]");
  const state = new URLSearchParams((await browser.fragment()).slice(1));
  const hidden = (state.get("hide")?.split("-") ?? []).map((it) =>
    hiddenNames.get(it).replace(/[^\w\s<>]/g, "\\$&"),
  );
  const picked = screen.tracks.filter((it, index) => index > 0 && it.check === "true");
  // `report` cannot name one comm of a thread, and a closed process does not tell its picked threads.
  const tid = (row) => / (\d+)$/.exec(row.name)[1];
  const isAmbiguous = screen.tracks
    .slice(1)
    .some((it) => it.check === "false" && picked.some((row) => tid(row) === tid(it)));
  if (isAmbiguous || (screen.tracks[0].check === "mixed" && picked.length === 0)) return;
  const args = [
    ...[file, ...(event ? ["-e", event] : [])],
    ...((await browser.range())[0] ? await rangeFlags() : []),
    ...(picked.length > 0 ? ["-t", picked.map(tid).join()] : []),
    ...(pressed.includes("Mine") ? ["--mine"] : []),
    ...(options.includes("Inlined") && !pressed.includes("Inlined") ? ["--no-inline"] : []),
    ...(hidden.length > 0 ? ["--hide", `^(${hidden.join("|")})$`] : []),
  ];
  const { weight, functions } = report(...args);
  assert.deepEqual(await browser.values("#picked"), [weight]);
  const [self, total] = await browser.values("#selected");
  const [name] = await browser.texts(".full-name");
  const isFunction = total && !/^\[(everything|app-.|indexer)\]/.test(name);
  if (isFunction) {
    assert.ok(
      functions.some(
        (it) => `${it.name} ${it.file}` === name && it.self === self && it.total === total,
      ),
      name,
    );
  }
  if (screen.functions && !state.has("search")) await assertFunctions(...args);
  if (screen.waits && !state.has("search") && event !== "cpu") await assertWaits(...args);
}

async function walk(file, witness) {
  const random = generator(file);
  const pick = (list) => list[Math.floor(random() * list.length)];
  const historyIndex = () => browser.page.evaluate(() => navigation.currentEntry.index);
  const names = report(Object.values(PAGES[file])[0]).functions.map((it) => it.name);
  const hiddenNames = new Map();
  await browser.open(file);
  const firstIndex = await historyIndex();
  const hasTimeline = () => browser.page.$eval("#timeline", (it) => !it.hidden);
  const click = async (count) => {
    const point = await browser.page.evaluate(visiblePoint, pick(TARGETS), [
      random(),
      random(),
      random(),
    ]);
    if (point) await browser.clickAt(...point, { count });
  };
  const steps = {
    click: () => click(1),
    doubleClick: () => click(2),
    key: async () => {
      const key = pick(KEYS);
      // Outside a table, these keys ask to scroll away from the selection.
      const isInTable = await browser.page.evaluate(() => document.activeElement.matches(".table"));
      if (isInTable || ![" ", "End", "PageDown"].includes(key)) await browser.press(key);
    },
    back: async () => (await historyIndex()) > firstIndex && browser.back(),
    reload: () => browser.reload(),
    drag: async () => (await hasTimeline()) && browser.drag(0.5 * random(), 0.55 + 0.44 * random()),
    range: async () =>
      (await hasTimeline()) && typeRange((0.3 * random()).toFixed(2), pick(["0.4", "9", ""])),
    search: async () => {
      await browser.click("#search");
      await browser.type(pick(WORDS));
      await browser.press("Enter");
    },
    hide: async () => {
      const state = new URLSearchParams((await browser.fragment()).slice(1));
      const [fullName = ""] = await browser.texts(".full-name");
      // `--hide` cannot tell namesakes apart.
      const namesakes = names.filter((it) => fullName.startsWith(`${it} `));
      if (state.has("search") || namesakes.length !== 1) return;
      hiddenNames.set(state.get("symbol"), namesakes[0]);
      await browser.press("h");
    },
  };
  const kinds = [...Object.keys(steps), ...Array(5).fill(["click", "key"]).flat(), "back"];
  const log = [];
  for (let count = 0; count < STEPS; count++) {
    const kind = pick(kinds);
    await steps[kind]();
    const fragment = await browser.fragment();
    log.push(`${kind} ${fragment}`);
    try {
      const screen = await screenOf(browser);
      await assertSelectionInView(browser, screen, false);
      await witness.open(file, fragment);
      assert.deepEqual(await screenOf(witness), screen);
      await assertSelectionInView(witness, screen, true);
      await assertFigures(PAGES[file], screen, hiddenNames);
    } catch (cause) {
      throw new Error(`with seed ${SEED}, after\n${log.slice(-4).join("\n")}\n${cause.message}`, {
        cause,
      });
    }
  }
}

for (const file of Object.keys(PAGES)) {
  test(`random steps in ${file}`, async () => {
    const witness = await Browser.launch();
    try {
      await walk(file, witness);
      assert.deepEqual(witness.errors, []);
    } finally {
      await witness.process.close();
    }
  });
}
