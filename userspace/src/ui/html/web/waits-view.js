// The waits view: a table of wait sites, and the details of one. A *wait* is an off-CPU interval,
// and a *wait site* is the call stack at which threads blocked.

import { memo } from "./analysis/memo.js";
import { siteOfRow, waitSitesOf } from "./analysis/wait-sites.js";
import { numberCell } from "./cells.js";
import { swatch } from "./colors.js";
import { el, setChildren } from "./dom.js";
import { duration, pluralize, withCommas } from "./numbers.js";
import { navigate, selecting, state } from "./state.js";
import { Table } from "./table.js";
import { describeWaits, titleFrame } from "./wait-details.js";

/** @import { Profile } from "./analysis/profile.js" */
/** @import { WaitSite } from "./analysis/wait-sites.js" */
/** @import { TableColumn } from "./table.js" */
/** @import { ViewState } from "./view-state.js" */

/** Names each site after its title frame and its caller, and any frame that sets it apart. */
const siteTitlesOf = memo((/** @type {Profile} */ profile, /** @type {WaitSite[]} */ sites) => {
  const { symbols } = profile;
  /** @param {WaitSite} site */
  const title = ({ isPreemption, symbols: stack }) => {
    if (isPreemption) return "Waiting for a CPU";
    const frame = titleFrame(profile, stack);
    const caller = stack.slice(0, frame).findLast((symbol) => symbols[symbol].isOwn);
    return (
      [caller, stack[frame]].flatMap((it) => symbols[it ?? -1]?.short ?? []).join(" → ") ||
      "[unknown]"
    );
  };
  /** @type {Map<WaitSite, string>} */
  const titles = new Map();
  for (const [text, alike] of Map.groupBy(sites, title)) {
    const stacks = new Map(alike.map((site) => [site.path, new Set(site.symbols)]));
    const occurrences = Map.groupBy(
      [...stacks.values()].flatMap((it) => [...it]),
      (it) => it,
    );
    const count = (/** @type {number} */ symbol) => occurrences.get(symbol)?.length ?? 0;
    for (const site of alike) {
      // Prefer a rare frame, then a callee, then one near the title frame.
      const frame = titleFrame(profile, site.symbols);
      const nearest = [...site.symbols.slice(frame + 1), ...site.symbols.slice(0, frame).reverse()];
      const [rarest] = nearest
        .filter((it) => count(it) < stacks.size)
        .sort((a, b) => count(a) - count(b));
      titles.set(
        site,
        rarest === undefined || site.isPreemption ? text : `${text}, via ${symbols[rarest].short}`,
      );
    }
  }
  return titles;
});

/** @param {WaitSite} site */
function siteId({ path, idleThreads }) {
  return 2 * path + Math.sign(idleThreads);
}

export class WaitsView {
  /** @type {Profile | undefined} */
  #profile;
  /** @type {WaitSite | undefined} The site that the details describe. */
  #site;
  /** @type {Table<WaitSite>} */
  list = new Table({
    id: "waits",
    label: "Wait sites",
    sortedBy: ["Total"],
    idOf: siteId,
    onSelect: ({ longest, symbols, isPreemption }, gesture) => {
      const frame = isPreemption || !this.#profile ? -1 : titleFrame(this.#profile, symbols);
      navigate({ ...selecting(symbols.at(frame) ?? -1), wait: longest.row }, gesture);
    },
    attributes: (site) => ({ class: site.idleThreads > 0 ? "dim" : "" }),
  });
  #details = el("div", { id: "wait-details", tabindex: 0 });
  element = el("div", "panes two", this.list.element, this.#details);

  /** @param {ViewState} viewState */
  show(viewState) {
    const { profile, selection, matches, symbol } = viewState;
    const { sites, idleTasks } = waitSitesOf(selection);
    const titles = siteTitlesOf(profile, sites);
    this.#profile = profile;
    this.list.setColumns(waitColumns(titles));
    const found = sites.filter((site) => !matches || site.symbols.some((it) => matches[it]));
    const rows = this.list
      .sorted(found)
      .sort((a, b) => Math.sign(a.idleThreads) - Math.sign(b.idleThreads));
    // If another view selected the function, select a site that has it.
    const picked = siteOfRow(selection, state.wait);
    const selected =
      rows.find((it) => it === picked) ?? rows.find((it) => it.symbols.includes(symbol));
    this.list.show({
      rows,
      subject: [selection, state.search],
      selected: selected && siteId(selected),
      whyEmpty:
        selection.measure.unit === "microseconds"
          ? "No waits pass the filters."
          : `${selection.measure.name} has no waits: pick wall or off-cpu above.`,
    });

    const site = selected ?? (symbol < 0 ? rows[0] : undefined);
    const whyNone = () =>
      `${profile.symbols[symbol].short} is on the stack of none of these wait sites.`;
    const idle = `${pluralize(idleTasks.size, "thread")} idle for the whole time, listed last.`;
    setChildren(
      this.#details,
      site ? el("h1", {}, titles.get(site) ?? "") : rows.length > 0 && el("p", "note", whyNone()),
      ...(site ? describeWaits(viewState, site) : []),
      idleTasks.size > 0 && el("p", { id: "idle", class: "dim" }, idle),
    );
    if (site !== this.#site) this.#details.scrollTo(0, 0);
    this.#site = site;
  }
}

/**
 * @param {Map<WaitSite, string>} titles
 * @returns {TableColumn<WaitSite>[]}
 */
function waitColumns(titles) {
  /**
   * @param {string} title
   * @param {(site: WaitSite) => number} key
   * @param {(value: number) => string} format
   * @returns {TableColumn<WaitSite>}
   */
  const column = (title, key, format) => {
    const cell = (/** @type {WaitSite} */ site) => numberCell(key(site), format(key(site)));
    return { title, width: title === "Waits" ? "62px" : "74px", isNumeric: true, key, cell };
  };
  const titleOf = (/** @type {WaitSite} */ site) => titles.get(site) ?? "";
  const stall = {
    class: "badge stall",
    title: "One wait was far longer than the median at this site",
  };
  const idle = { class: "badge idle", title: "These threads did nothing for the whole time" };
  return [
    column("Total", (site) => site.total, duration),
    column("Waits", (site) => site.count, withCommas),
    column("Median", (site) => site.median, duration),
    column("Longest", (site) => site.longest.length, duration),
    {
      title: "Wait site",
      key: titleOf,
      cell: (site) =>
        el(
          "span",
          { class: "name", title: titleOf(site) },
          swatch(site.isPreemption ? "preempted" : "sleeping"),
          site.idleThreads > 0 && el("span", idle, `${withCommas(site.idleThreads)} idle`),
          site.idleThreads === 0 && site.hasStall && el("span", stall, "stall"),
          el("span", "text", titleOf(site)),
        ),
    },
  ];
}
