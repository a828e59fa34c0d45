// Playwright wrapper that opens HTML reports in headless Chromium and reads their contents.
// SYSPROF_TOOLS is the directory where `make setup` installed Playwright.

import { execFileSync } from "node:child_process";
import { createRequire } from "node:module";
import { pathToFileURL } from "node:url";

const { chromium } = createRequire(`${process.env.SYSPROF_TOOLS}/`)("playwright-core");

export class Browser {
  /** Unexpected console messages, errors, dialogs, and requests other than for the report. */
  errors = [];

  static async launch(options = {}) {
    const browser = new Browser();
    browser.chromium = await chromium.launch({
      executablePath: execFileSync("sh", ["-c", "command -v chromium"]).toString().trim(),
      args: ["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND"],
    });
    const viewport = { width: 1280, height: 800 };
    const page = await browser.chromium.newPage({ viewport, ...options });
    const addError = (text) => browser.errors.push(text);
    page.setDefaultTimeout(120_000);
    page.on("console", (message) => addError(`console: ${message.text()}`));
    page.on("pageerror", (error) => addError(error.stack));
    page.on("dialog", (dialog) => addError(`dialog: ${dialog.message()}`) && dialog.dismiss());
    page.on("request", (request) => {
      const isPage = request.isNavigationRequest() && request.url().startsWith("file:");
      if (!isPage) addError(`request: ${request.url()}`);
    });
    browser.page = page;
    return browser;
  }

  /** Loads a file from scratch, even if only the URL fragment differs. */
  async open(file, fragment = "") {
    await this.page.goto("about:blank");
    await this.page.goto(`${pathToFileURL(file)}${fragment}`);
    await this.page.waitForSelector("body[aria-busy=false]");
  }

  async press(...keys) {
    for (const key of keys) await this.page.keyboard.press(key);
  }

  /** Clicks the first matching element, bypassing Playwright's slow actionability checks. */
  async click(selector, options = {}) {
    const { x, y, width, height } = await this.page.locator(selector).first().boundingBox();
    await this.page.mouse.click(x + width / 2, y + height / 2, options);
  }

  text(selector) {
    return this.page.textContent(selector);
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
            name: row.querySelector(".name")?.title,
            short: row.querySelector(".text")?.textContent,
            line: row.matches(".code") ? row.querySelector(".line").textContent.trim() : undefined,
            values: cells.map((cell) => Number(cell.dataset.value)),
            percents: cells.map((cell) => cell.querySelector(".percent")?.textContent ?? ""),
            level: Number(row.ariaLevel),
            isSelected: row.ariaSelected === "true",
          };
        }
      }
      table.scrollTop = scrolled;
      table.dispatchEvent(new Event("scroll"));
      return rows;
    });
  }

  /** Drags across the timeline between two fractions of its width. */
  async drag(from, to) {
    const { x, y, width } = await this.page.locator("#tracks .body .graph").first().boundingBox();
    await this.page.mouse.move(x + from * width, y + 10);
    await this.page.mouse.down();
    await this.page.mouse.move(x + to * width, y + 10);
    await this.page.mouse.up();
  }
}
