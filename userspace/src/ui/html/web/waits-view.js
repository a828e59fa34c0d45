// The waits view: a table of wait sites, and the selected site's longest wait and wakers. A *wait*
// is an off-CPU interval, and a *wait site* is the call stack at which threads blocked.

import { nameCell, numberCell } from "./cells.js";
import { swatch } from "./colors.js";
import { button, el, setChildren } from "./dom.js";
import { duration, percent, pluralize, withCommas } from "./numbers.js";
import { applyInput, navigate, state } from "./state.js";
import { Table } from "./table.js";
import { waitSitesOf, wakersOf } from "./waits.js";

/** @import { Profile } from "./profile.js" */
/** @import { ViewState } from "./view-state.js" */
/** @import { TableColumn } from "./table.js" */
/** @import { WaitSite } from "./waits.js" */

const MAX_WAKERS = 5;

/**
 * Returns the index of the frame that a wait site is named after: the innermost application frame,
 * else the innermost user-space frame, else 0. A runtime's frames come before native ones.
 * @param {Profile} profile
 * @param {number[]} stack
 */
function titleFrame({ symbols }, stack) {
  const found = [
    stack.findLastIndex((it) => symbols[it].isRuntime && symbols[it].isApplicationCode),
    stack.findLastIndex((symbol) => symbols[symbol].isRuntime),
    stack.findLastIndex((symbol) => symbols[symbol].isApplicationCode),
    stack.findLastIndex((symbol) => symbols[symbol].isUserSpace),
  ];
  return found.find((frame) => frame >= 0) ?? 0;
}

/**
 * @param {Profile} profile
 * @param {WaitSite} site
 */
function siteTitle(profile, { isPreemption, symbols: stack }) {
  if (isPreemption) return "Waiting for a CPU";
  const frame = titleFrame(profile, stack);
  const caller = stack
    .slice(0, frame)
    .findLast((symbol) => profile.symbols[symbol].isApplicationCode);
  const names = [caller, stack[frame]].flatMap((it) => profile.symbols[it ?? -1]?.short ?? []);
  return names.join(" → ") || "[unknown]";
}

/**
 * @param {Profile} profile
 * @param {number} thread -1 for an interrupt.
 */
function threadName({ threads }, thread) {
  return thread < 0 ? "an interrupt" : `${threads[thread].name} (${threads[thread].tid})`;
}

/**
 * Renders a stack, innermost frame first. The title frame and its callee (usually a library
 * function) stay visible, and deeper frames are collapsed.
 * @param {ViewState} viewState
 * @param {number[]} stack
 */
function stackList({ profile, symbol: selected }, stack) {
  const frames = stack.filter((symbol) => !profile.symbols[symbol].isWait);
  const items = frames.map((symbol) => {
    const attributes = { "data-focus": `frame ${symbol}`, "aria-pressed": symbol === selected };
    const item = button("", () => navigate({ symbol }), attributes);
    item.append(nameCell(profile.symbols[symbol]));
    return item;
  });
  const hasUserSpace = frames.some((symbol) => profile.symbols[symbol].isUserSpace);
  const inner = hasUserSpace ? items.splice(titleFrame(profile, frames) + 2).reverse() : [];
  const summary = el("summary", "dim", pluralize(inner.length, "inner frame"));
  const folded = inner.length > 0 && el("details", {}, summary, ...inner);
  return el("div", "stack", folded, ...items.reverse());
}

/**
 * @param {ViewState} viewState
 * @param {WaitSite} site
 */
function describeWaits(viewState, site) {
  const { profile, selection } = viewState;
  const { row, start, length, wake } = site.waits[0];
  const thread = threadName(profile, profile.rows.thread[row]);
  const window = [Math.max(start - 2 * length, 0), start + 3 * length];
  const selectRange = () => navigate({ range: [start, start + length], window });
  const wakers = wakersOf(selection.callTree, site);
  const ratio = `, ${withCommas(Math.floor(length / Math.max(site.median, 1)))} × the median`;
  const isOneWaker = wakers.length === 1 && wakers[0].count === site.count;
  const wakerItems = wakers.slice(0, isOneWaker ? 0 : MAX_WAKERS).map((waker) => {
    const share = `${percent(waker.total, site.total)} of the time, ${pluralize(waker.count, "wait")}`;
    const summary = el("summary", {}, `${share}: ${threadName(profile, waker.thread)}`);
    return el("details", "waker", summary, stackList(viewState, waker.symbols));
  });
  const noWakers =
    "No wakers were recorded. The module backend records them, and so does the perf backend " +
    "if it is permitted to use the scheduler's tracepoints.";
  return [
    el(
      "p",
      "longest",
      el("strong", {}, `Longest: ${duration(length)}`),
      ` at ${(start / 1e6).toFixed(3)} s in ${thread}${site.hasStall ? ratio : ""} `,
      button("Select time range", selectRange),
    ),
    el(
      "div",
      "stacks",
      el("section", {}, el("h2", {}, "Waited in"), stackList(viewState, site.symbols)),
      !site.isPreemption &&
        el(
          "section",
          { id: "wakers" },
          el("h2", {}, wake ? `Woken by ${threadName(profile, wake.thread)}` : "Woken by"),
          wake
            ? stackList(viewState, selection.callTree.symbolsOf(wake.stack))
            : el(
                "p",
                "dim",
                profile.wakes.size > 0 ? "No waker was recorded for this wait." : noWakers,
              ),
          wakerItems.length > 0 && el("h2", {}, "Wakers of all its waits"),
          ...wakerItems,
        ),
    ),
  ];
}

export class WaitsView {
  /** @type {Profile | undefined} */
  #profile;
  /** @type {Table<WaitSite>} */
  #table = new Table({
    id: "waits",
    label: "Wait sites",
    sortedBy: "Total",
    onSelect: ({ id, symbols, isPreemption }, event) => {
      const frame = isPreemption || !this.#profile ? -1 : titleFrame(this.#profile, symbols);
      applyInput(event, { waitSite: id, symbol: symbols.at(frame) ?? -1 });
    },
  });
  #details = el("div", { id: "wait-details", tabindex: 0 });
  element = el("div", "panes two", this.#table.element, this.#details);

  /** @param {ViewState} viewState */
  show(viewState) {
    const { profile, selection, matches, symbol } = viewState;
    this.#profile = profile;
    this.#table.setColumns(waitColumns(profile));
    const isMatch = (/** @type {WaitSite} */ site) =>
      site.symbols.some((it) => matches?.[it] ?? true);
    const rows = this.#table.sorted(waitSitesOf(selection).filter((it) => !matches || isMatch(it)));
    const hasSymbol = (/** @type {WaitSite} */ site) => site.symbols.includes(symbol);
    const picked = rows.find((site) => site.id === state.waitSite);
    const wakerHasSymbol =
      picked && wakersOf(selection.callTree, picked).some((it) => it.symbols.includes(symbol));
    // If another view selected a function, switch to a wait site that contains it.
    const isStillPicked = picked && (wakerHasSymbol || hasSymbol(picked));
    const site = isStillPicked ? picked : (rows.find(hasSymbol) ?? picked ?? rows[0]);
    const whyEmpty =
      selection.measure.unit === "microseconds"
        ? "No waits pass the filters."
        : `${selection.measure.name} has no waits: pick wall or off-cpu above.`;
    this.#table.setRows(rows, rows.indexOf(site), whyEmpty);
    setChildren(this.#details, ...(site ? describeWaits(viewState, site) : []));
  }
}

/**
 * @param {Profile} profile
 * @returns {TableColumn<WaitSite>[]}
 */
function waitColumns(profile) {
  /**
   * @param {string} title
   * @param {(site: WaitSite) => number} key
   * @param {(value: number) => string} format
   * @returns {TableColumn<WaitSite>}
   */
  const column = (title, key, format) => {
    const cell = (/** @type {WaitSite} */ site) => numberCell(key(site), format(key(site)));
    return { title, width: "78px", isNumeric: true, key, cell };
  };
  const stall = { class: "badge", title: "One wait was far longer than the median at this site" };
  return [
    column("Total", (site) => site.total, duration),
    column("Waits", (site) => site.count, withCommas),
    column("Median", (site) => site.median, duration),
    column("Longest", (site) => site.waits[0].length, duration),
    {
      title: "Wait site",
      key: (site) => siteTitle(profile, site),
      cell: (site) =>
        el(
          "span",
          { class: "name", title: siteTitle(profile, site) },
          swatch(site.isPreemption ? "preempted" : "sleeping"),
          site.hasStall && el("span", stall, "stall"),
          el("span", "text", siteTitle(profile, site)),
        ),
    },
  ];
}
