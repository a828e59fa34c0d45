// Times an HTML report in headless Chromium. Prints a line per action: time budget, wall time and main-thread CPU time
// in ms, then a title. Each time is the median of five runs, in the slowest view.

import { Browser } from "../../userspace/tests/host/browser/browser.mjs";

const browser = await Browser.launch();
const { page } = browser;
const devtools = await page.createCDPSession();
await devtools.send("Performance.enable");

async function cpuTime() {
  const { metrics } = await devtools.send("Performance.getMetrics");
  return 1000 * metrics.find(({ name }) => name === "ThreadTime").value;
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
    self.latency = new Promise((resolve) => {
      const measure = ({ timeStamp }) =>
        requestAnimationFrame(() => setTimeout(() => resolve(performance.now() - timeStamp)));
      addEventListener("pointerup", measure, { once: true });
    });
  });
  await act();
  const wall = await page.evaluate(() => self.latency);
  return [wall, (await cpuTime()) - before];
}

function print(budgetMs, times, title) {
  console.log(budgetMs, ...times.map(Math.round), title);
}

const opening = await medians(async () => {
  await page.goto("about:blank");
  const before = await cpuTime();
  await browser.open(process.argv[2]);
  return [await page.evaluate(() => performance.now()), (await cpuTime()) - before];
});
print(2000, opening, "First paint");

const ranges = [];
const selections = [];
for (const view of ["view=flame", "inverted=true", "view=functions", "view=source"]) {
  await browser.open(process.argv[2], `#${view}`);
  // Worst cases: selecting nearly the whole time range, and functions near the root.
  const drag = (run) => browser.drag(0.02 + run / 100, 0.98 - run / 100);
  ranges.push(await medians((run) => timeAction(() => drag(run))));
  if (view === "view=functions") await browser.click("#functions-Total button");
  const { x, y } = await browser.rectangle("#view canvas, #view .body");
  const select = (run) => browser.clickAt(x + 2, y + 30 + 24 * run);
  selections.push(await medians((run) => timeAction(() => select(run))));
}
const slowest = (all) => [0, 1].map((column) => Math.max(...all.map((it) => it[column])));
print(100, slowest(ranges), "Selecting a time range");
print(100, slowest(selections), "Selecting a function");
await browser.process.close();
if (browser.errors.length > 0) throw new Error(browser.errors.join("\n"));
