// Times an HTML report in headless Chromium. Prints a line per action: time budget, wall time and main-thread CPU time
// in ms, then a title. Each time is the median of five runs, in the slowest view.

import { Browser } from "../../userspace/tests/host/browser/browser.mjs";

const browser = await Browser.launch();
const { page } = browser;
const devtools = await page.context().newCDPSession(page);
await devtools.send("Performance.enable");

async function cpuTime() {
  const { metrics } = await devtools.send("Performance.getMetrics");
  return 1000 * metrics.find(({ name }) => name === "ThreadTime").value;
}

/** Returns performance.now() after the next frame has been drawn. */
function drawn() {
  return page.evaluate(async () => {
    await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
    return performance.now();
  });
}

async function medians(measure) {
  const runs = [];
  for (let run = 0; run < 5; run++) runs.push(await measure(run));
  return [0, 1].map((column) => runs.map((it) => it[column]).sort((a, b) => a - b)[2]);
}

/** Times an action from mouse button release to the frame that shows the result. */
async function timeAction(act) {
  const before = await cpuTime();
  await page.evaluate(() => {
    addEventListener("pointerup", (event) => (self.released = event.timeStamp), { once: true });
  });
  await act();
  const wall = (await drawn()) - (await page.evaluate(() => self.released));
  return [wall, (await cpuTime()) - before];
}

function print(budgetMs, times, title) {
  console.log(budgetMs, ...times.map(Math.round), title);
}

const opening = await medians(async () => {
  await page.goto("about:blank");
  const before = await cpuTime();
  await browser.open(process.argv[2]);
  return [await drawn(), (await cpuTime()) - before];
});
print(2000, opening, "first paint");

const ranges = [];
const selections = [];
for (const view of ["view=flame", "inverted=true", "view=functions", "view=source"]) {
  await browser.open(process.argv[2], `#${view}`);
  // Worst cases: selecting nearly the whole time range, and functions near the root.
  const drag = (run) => browser.drag(0.02 + run / 100, 0.98 - run / 100);
  ranges.push(await medians((run) => timeAction(() => drag(run))));
  if (view === "view=functions") await browser.click('#functions button:text-is("Total")');
  const { x, y } = await page.locator("#view canvas, #view .body").first().boundingBox();
  const select = (run) => page.mouse.click(x + 2, y + 34 + 22 * run);
  selections.push(await medians((run) => timeAction(() => select(run))));
}
const slowest = (all) => [0, 1].map((column) => Math.max(...all.map((it) => it[column])));
print(200, slowest(ranges), "selecting a time range");
print(200, slowest(selections), "selecting a function");
await browser.chromium.close();
if (browser.errors.length > 0) throw new Error(browser.errors.join("\n"));
