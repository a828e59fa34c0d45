// Renders the header: the recording's target, selected weight, date, duration and quality warnings.

import { numberCell } from "./cells.js";
import { byId, el, segmentedControl, setChildren } from "./dom.js";
import { duration, percent, pluralize, weightWithUnit } from "./numbers.js";
import { navigate } from "./state.js";

/** @import { Comparison } from "./analysis/data.js" */
/** @import { ViewState } from "./view-state.js" */

/**
 * @param {string} title
 * @param {(string | false | null)[]} details
 * @param {string[]} advice
 */
function fillHeader(title, details, advice) {
  document.title = `${title} – sysprof-rs`;
  byId("title").textContent = title;
  byId("title").title = title;
  setChildren(
    byId("facts"),
    ...details.map((detail) => (detail ? el("span", {}, detail.replace(/\.$/, "")) : null)),
  );
  setChildren(byId("advice"), ...advice.map((line) => el("li", {}, line.trim())));
}

/** @param {ViewState} viewState */
export function showHeader({ profile, selection, overall }) {
  const { recording } = profile;
  const { backend, downsampling, measures } = recording;
  const [quality, ...advice] = overall.measure.quality;
  if (downsampling > 1) {
    advice.unshift(
      `Downsampled to about 1 sample in ${downsampling} to limit the size: ` +
        "numbers are estimates. For exact ones, use report, or export a subset (--time, -p).",
    );
  }
  const isSysprof = backend === "module" || backend === "perf";
  const { unfiltered } = overall.measure;
  const isFiltered = downsampling === 1 && overall.weight < unfiltered;
  const details = [
    recording.target && recording.fileName,
    recording.recorded,
    profile.hasTimes && duration(recording.duration),
    isSysprof ? `${backend} backend` : backend,
    recording.kernel && `Linux ${recording.kernel}`,
    recording.cpus > 0 && pluralize(recording.cpus, "CPU"),
    isFiltered && `Filtered on export to ${percent(overall.weight, unfiltered)} of all`,
    recording.hasCode && "Includes code",
  ];
  fillHeader(recording.target || recording.fileName || "Profile", details, advice);
  byId("quality").textContent = quality;
  byId("quality").className = overall.measure.isSound && downsampling === 1 ? "sound" : "warned";
  const { weight, measure } = selection;
  setChildren(
    byId("picked"),
    numberCell(weight, weightWithUnit(weight, measure.unit)),
    selection !== overall && el("span", "dim", ` (${percent(weight, overall.weight)} of all)`),
  );
  const options = measures.map(({ name }) => /** @type {[string, string]} */ ([name, name]));
  const pick = (/** @type {string} */ event) => navigate({ event });
  setChildren(
    byId("events"),
    options.length > 1 && segmentedControl("Event", options, overall.measure.name, pick),
  );
}

/** @param {Comparison} comparison */
export function showComparisonHeader({ headline, files, notes }) {
  const sides = files.map((names, side) => {
    const runs = names.length > 1 ? `${names.length} runs from ` : "";
    return `${side === 0 ? "Before" : "After"}: ${runs}${names[0]}`;
  });
  fillHeader(headline, sides, []);
  byId("quality").textContent = notes.join(" ");
  byId("quality").className = "";
  setChildren(byId("events"));
  setChildren(byId("picked"));
}
