// Describes one wait site: its longest wait, the thread that held that up, and its wakers. A *wait*
// is an off-CPU interval, and a *wait site* is the call stack at which threads blocked.

import { waitSitesOf, wakersOf } from "./analysis/wait-sites.js";
import { expander, nameCell } from "./cells.js";
import { button, el } from "./dom.js";
import { duration, percent, pluralize, withCommas } from "./numbers.js";
import { isOpen, navigate, selecting, setEntry } from "./state.js";
import { formatTime } from "./time-format.js";
import { goToRange } from "./time-range.js";

/** @import { Blame } from "./analysis/blame.js" */
/** @import { Profile } from "./analysis/profile.js" */
/** @import { WaitSite } from "./analysis/wait-sites.js" */
/** @import { Child } from "./dom.js" */
/** @import { ViewState } from "./view-state.js" */

const MAX_WAKERS = 5;
const NO_WAKERS =
  "No wakers were recorded. The module backend records them, and so does the perf backend " +
  "if it is permitted to use the scheduler's tracepoints.";
const NO_WAKER = "None was recorded: it may have been a timer or a thread outside the target.";
const NO_BLAME = "This report lacks some of the samples that would tell: use report -f waits.";
const GO_NOTE =
  "These are the waits of Go's threads. A goroutine's wait for a lock, a channel or the network " +
  "is not among them: Go's block and mutex profiles show those.";

/**
 * Returns the index of the frame that a stack is named after: the innermost own frame, else the
 * innermost user-space frame, else 0. A runtime's frames come before native ones.
 * @param {Profile} profile
 * @param {number[]} stack
 */
export function titleFrame({ symbols }, stack) {
  const found = [
    stack.findLastIndex((it) => symbols[it].isRuntime && symbols[it].isOwn),
    stack.findLastIndex((symbol) => symbols[symbol].isRuntime),
    stack.findLastIndex((symbol) => symbols[symbol].isOwn),
    stack.findLastIndex((symbol) => symbols[symbol].isUserSpace),
  ];
  return found.find((frame) => frame >= 0) ?? 0;
}

/**
 * @param {Profile} profile
 * @param {number} thread -1 for an interrupt.
 */
function threadName({ threads }, thread) {
  return thread < 0 ? "an interrupt" : `${threads[thread].name} (${threads[thread].tid})`;
}

/**
 * @param {Profile} profile
 * @param {Blame} blame
 */
function describeHolder(profile, { thread, duration: length, symbols: stack }) {
  const isAsleep = profile.symbols[stack.at(-1) ?? 0].kind === "sleeping";
  const where = profile.symbols[stack[titleFrame(profile, stack)]]?.short;
  const activity = where ? `, mostly ${isAsleep ? "asleep " : ""}in ${where}` : "";
  return `${threadName(profile, thread)} held it up for ${duration(length)}${activity}.`;
}

/**
 * Renders a button that opens and closes `content`.
 * @param {string} id
 * @param {string} text
 * @param {boolean} byDefault
 * @param {() => Child[]} content
 */
function foldable(id, text, byDefault, content) {
  const isExpanded = isOpen(id, byDefault);
  const label = el("span", "name dim", expander(isExpanded, 0), el("span", "text", text));
  const toggle = button(label, () => setEntry("open", id, !isExpanded), {
    id,
    title: text,
    "aria-expanded": isExpanded,
  });
  return [toggle, ...(isExpanded ? content() : [])];
}

/**
 * @param {ViewState} viewState
 * @param {WaitSite} site
 */
export function describeWaits({ profile, selection, symbol: selected }, site) {
  const { callTree } = selection;
  const { row, thread, start, length, wake, call } = site.longest;

  /**
   * Renders a stack, innermost frame first. The title frame and its callee (usually a library
   * function) stay visible, and deeper frames are folded.
   * @param {string} id
   * @param {number[]} stack
   */
  const stackList = (id, stack) => {
    const frames = stack.filter((symbol) => !profile.symbols[symbol].isWait);
    const items = frames.map((symbol, depth) => {
      const select = () => navigate({ ...selecting(symbol), wait: row });
      const attributes = { id: `${id}-${depth}`, "aria-pressed": symbol === selected };
      return button(nameCell(profile.symbols[symbol]), select, attributes);
    });
    const hasUserSpace = frames.some((symbol) => profile.symbols[symbol].isUserSpace);
    const inner = hasUserSpace ? items.splice(titleFrame(profile, frames) + 2).reverse() : [];
    const hasSelected = frames.indexOf(selected) >= items.length;
    const text = pluralize(inner.length, "inner frame");
    const folded = inner.length > 0 ? foldable(`${id}-inner`, text, hasSelected, () => inner) : [];
    return el("div", "stack", ...folded, ...items.reverse());
  };
  /**
   * @param {string} id
   * @param {string} heading
   * @param {number[] | string} stack Or the reason why there is none.
   */
  const section = (id, heading, stack) =>
    el(
      "section",
      { id },
      el("h2", {}, heading),
      typeof stack === "string" ? el("p", "dim", stack) : stackList(id, stack),
    );

  const blame = site.idleThreads > 0 ? null : waitSitesOf(selection).graph.heldBy(site.longest);
  const holder = blame === "unknown" ? null : blame;
  const waker = wake
    ? section(
        "woken-by",
        `Woken by ${threadName(profile, wake.thread)}`,
        callTree.symbolsOf(wake.stack),
      )
    : section("woken-by", "Woken by", profile.recording.hasWakeups ? NO_WAKER : NO_WAKERS);

  const wakers = wakersOf(callTree, site);
  const isOneWaker = wakers.length === 1 && wakers[0].count === site.count;
  const wakerItems = wakers.slice(0, isOneWaker ? 0 : MAX_WAKERS).flatMap((it) => {
    const { thread = -1, stack = 0 } = it.longest.wake ?? {};
    const share = `${percent(it.total, site.total)} of the time, ${pluralize(it.count, "wait")}`;
    const others = it.threads.size > 1 ? ` and ${it.threads.size - 1} more` : "";
    const [id, text] = [`waker${stack}`, `${share}: ${threadName(profile, thread)}${others}`];
    return foldable(id, text, false, () => [stackList(id, callTree.symbolsOf(stack))]);
  });

  const { recording } = profile;
  const time =
    recording.clock === null ? `${(start / 1e6).toFixed(3)} s` : formatTime(recording, start);
  const ratio = `, ${withCommas(Math.floor(length / Math.max(site.median, 1)))} × the median`;
  return [
    el(
      "p",
      "longest",
      el("strong", {}, `Longest: ${duration(length)}`),
      ` at ${time} in ${threadName(profile, thread)}${site.hasStall ? ratio : ""} `,
      button("Select time range", () => goToRange([start, start + length])),
    ),
    holder && el("p", {}, describeHolder(profile, holder)),
    call?.isGoScheduler === true && el("p", "dim", GO_NOTE),
    el(
      "div",
      "stacks",
      section("waited-in", "Waited in", site.symbols),
      blame === "unknown" && section("held-by", "Held by", NO_BLAME),
      holder && section("held-by", `Held by ${threadName(profile, holder.thread)}`, holder.symbols),
      !site.isPreemption && waker,
    ),
    wakerItems.length > 0 &&
      el(
        "section",
        { id: "wakers", class: "stack" },
        el("h2", {}, "Wakers of all its waits"),
        ...wakerItems,
      ),
  ];
}
