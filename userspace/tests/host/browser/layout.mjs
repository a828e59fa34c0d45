// Checks that the page fits small windows.

import assert from "node:assert/strict";
import { test } from "node:test";
import { browser } from "./harness.mjs";
import "./profiles.mjs";

/** Returns what is cut off at the right, and the chips that have hardly any text left. */
function clipped() {
  const boxes = [
    ...document.querySelectorAll(
      "html, header, main, .filters, .bar, footer, #view, #changes, #functions .share",
    ),
  ];
  const chips = [...document.querySelectorAll(".chip")];
  return [
    ...boxes.filter((it) => it.scrollWidth > it.clientWidth),
    ...chips.filter((it) => it.clientWidth < Math.min(it.scrollWidth, 90)),
  ].map((it) => it.outerHTML.slice(0, 60));
}

test("every view fits half a screen, with all chips", async () => {
  for (const width of [960, 1000]) {
    await browser.resize(width, 650);
    await browser.open("wall.html");
    await browser.press("ArrowDown", "h", "ArrowDown", "Enter");
    await browser.drag(0.1, 0.9);
    await browser.click("#tracks-0 .check");
    assert.equal((await browser.texts(".chip")).length, 4);
    for (const key of "1234") {
      await browser.press(key);
      assert.deepEqual(await browser.page.evaluate(clipped), []);
    }
    for (const file of ["sides.html", "night.html", "build.html"]) {
      await browser.open(file, "#view=functions&range=1000-90000&tracks=0");
      assert.deepEqual(await browser.page.evaluate(clipped), []);
    }
  }
});
