// Opens HTML reports in a headless browser, drives them by mouse and keyboard, and reads their
// contents. SYSPROF_TOOLS is the directory where `make setup` installed Puppeteer, and
// SYSPROF_BROWSER is `chromium` (the default) or `firefox-esr`.

import { execFileSync } from "node:child_process";
import { createRequire } from "node:module";
import { pathToFileURL } from "node:url";

const puppeteer = createRequire(`${process.env.SYSPROF_TOOLS}/`)("puppeteer-core");

const PROGRAM = process.env.SYSPROF_BROWSER ?? "chromium";
export const IS_FIREFOX = PROGRAM.startsWith("firefox");
/** As in web/flame.js. */
export const BOX_HEIGHT = 18;

export class Browser {
  /** Unexpected console messages, errors, dialogs, and requests other than for the report. */
  errors = [];

  static async launch() {
    const browser = new Browser();
    const sandbox = process.getuid() === 0 ? ["--no-sandbox"] : [];
    browser.process = await puppeteer.launch({
      browser: IS_FIREFOX ? "firefox" : "chrome",
      executablePath: execFileSync("sh", ["-c", 'command -v "$0"', PROGRAM]).toString().trim(),
      args: IS_FIREFOX
        ? []
        : ["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND", ...sandbox],
      ignoreDefaultArgs: ["--hide-scrollbars"],
      extraPrefsFirefox: { "network.dns.disabled": true, "general.smoothScroll": false },
      timeout: 300_000,
    });
    const page = await browser.process.newPage();
    const addError = (text) => browser.errors.push(text);
    page.setDefaultTimeout(120_000);
    page.on("console", (message) => addError(`console: ${message.text()}`));
    page.on("pageerror", (error) => addError(`${error.message}\n${error.stack}`));
    page.on("dialog", (dialog) => addError(`dialog: ${dialog.message()}`) && dialog.dismiss());
    page.on("request", (request) => {
      if (!/^(file|about):/.test(request.url())) addError(`request: ${request.url()}`);
    });
    browser.page = page;
    await browser.resize(1280, 800);
    return browser;
  }

  /** Waits for the frame that shows the result of the last input. */
  settle() {
    return this.page.evaluate(async () => {
      await new Promise((resolve) => setTimeout(resolve));
      await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
    });
  }

  async #loaded() {
    await this.page.waitForSelector("body[aria-busy=false]");
    await this.settle();
  }

  /** Loads a file from scratch, even if only the URL fragment differs. */
  async open(file, fragment = "") {
    await this.page.goto("about:blank");
    await this.page.goto(`${pathToFileURL(file)}${fragment}`);
    await this.#loaded();
  }

  async reload() {
    await this.page.reload();
    await this.#loaded();
  }

  async back() {
    await this.page.evaluate(async () => {
      history.back();
      await new Promise((resolve) => addEventListener("popstate", resolve, { once: true }));
    });
    await this.settle();
  }

  fragment() {
    return this.page.evaluate(() => location.hash);
  }

  async resize(width, height) {
    await this.page.setViewport({ width, height });
    await this.page.waitForFunction(
      (it) => `${innerWidth} ${innerHeight}` === it,
      {},
      `${width} ${height}`,
    );
    await this.settle();
  }

  async press(...keys) {
    for (const key of keys) await this.page.keyboard.press(key);
    await this.settle();
  }

  async type(text) {
    await this.page.keyboard.type(text);
    await this.settle();
  }

  /** Returns the rectangle of the first element that matches and, if given, has exactly `text`. */
  async rectangle(selector, text) {
    const find = (all, text) =>
      all
        .find((it) => !text || it.textContent === text)
        ?.getBoundingClientRect()
        .toJSON();
    const found = await this.page.$$eval(selector, find, text);
    if (!found) throw new Error(`there is no ${selector} ${text ?? ""}`);
    return found;
  }

  /** Clicks where an element is. Like a user, this does not scroll to it. */
  async click(selector, text, options) {
    const { x, y, width, height } = await this.rectangle(selector, text);
    await this.clickAt(x + Math.min(width / 2, 40), y + height / 2, options);
  }

  async clickAt(x, y, options) {
    await this.page.mouse.click(Math.round(x), Math.round(y), options);
    await this.settle();
  }

  /** Turns the wheel over the top left of an element, which must be able to scroll that way. */
  async scroll(selector, deltaY) {
    const { x, y } = await this.rectangle(selector);
    const before = await this.scrollTop(selector);
    await this.page.mouse.move(Math.round(x + 20), Math.round(y + 45));
    await this.page.mouse.wheel({ deltaY });
    const hasMoved = (it, before) => document.querySelector(it).scrollTop !== before;
    await this.page.waitForFunction(hasMoved, {}, selector, before);
    await this.settle();
  }

  scrollTop(selector) {
    return this.page.$eval(selector, (it) => it.scrollTop);
  }

  /** Drags across the timeline between two fractions of its width. */
  async drag(from, to) {
    const { x, y, width } = await this.rectangle("#tracks .axis");
    await this.page.mouse.move(Math.round(x + from * width), Math.round(y + 36));
    await this.page.mouse.down();
    await this.page.mouse.move(Math.round(x + to * width), Math.round(y + 36));
    await this.page.mouse.up();
    await this.settle();
  }

  text(selector) {
    return this.page.$eval(selector, (it) => it.textContent);
  }

  texts(selector) {
    return this.page.$$eval(selector, (all) => all.map((it) => it.textContent));
  }

  /** Returns the contents of the From and To fields. */
  range() {
    return this.page.$$eval("#from, #to", (all) => all.map((it) => it.value));
  }

  focused() {
    return this.page.evaluate(() => document.activeElement.id);
  }

  /** Returns whether an element is there, and not covered or scrolled out of view. */
  isInView(selector) {
    return this.page.evaluate((selector) => {
      const element = document.querySelector(selector);
      if (!element?.checkVisibility()) return false;
      const pane = element.closest(".table, #flame, #wait-details");
      const top = pane.getBoundingClientRect().top;
      const box = element.getBoundingClientRect();
      const head = pane.querySelector(".head")?.offsetHeight ?? 0;
      return box.top >= top + head - 1 && box.bottom <= top + pane.clientHeight + 1;
    }, selector);
  }

  /** Returns the unrounded values of the numbers inside an element. */
  values(selector) {
    const read = (all) => all.map((cell) => Number(cell.dataset.value));
    return this.page.$$eval(`${selector} [data-value]`, read);
  }

  /** Returns all rows of a virtualized table by scrolling through it. */
  rows(id) {
    return this.page.$eval(`#${id}`, (table) => {
      const rows = [];
      const scrolled = table.scrollTop;
      for (let top = 0; top < table.scrollHeight; top += table.clientHeight) {
        table.scrollTop = top;
        table.dispatchEvent(new Event("scroll"));
        for (const row of table.querySelectorAll(".body > .row")) {
          const cells = [...row.querySelectorAll("[data-value]")];
          rows[row.ariaRowIndex - 2] = {
            text: row.textContent,
            name: row.querySelector(".name")?.title,
            short: row.querySelector(".text")?.textContent,
            line: row.matches(".code, .foreign")
              ? row.querySelector(".line").textContent.trim()
              : null,
            values: cells.map((cell) => Number(cell.dataset.value)),
            percents: cells.map((cell) => cell.querySelector(".percent")?.textContent ?? ""),
            level: Number(row.ariaLevel),
            check: row.querySelector(".check")?.ariaChecked,
            isSelected: row.ariaSelected === "true",
          };
        }
      }
      table.scrollTop = scrolled;
      table.dispatchEvent(new Event("scroll"));
      return rows;
    });
  }

  /** Returns the point at a fraction of the flame graph's width, in the `row`th visible row. */
  async flamePoint(share, row) {
    const { x, y, width } = await this.rectangle("#flame canvas");
    return [Math.round(x + share * width), Math.round(y + (row + 0.5) * BOX_HEIGHT)];
  }

  /** Returns the name of the box at a `flamePoint`, by hovering over it. */
  async boxAt(share, row) {
    await this.page.mouse.move(...(await this.flamePoint(share, row)));
    return (await this.texts(".tooltip:not([hidden]) .text"))[0];
  }
}
