// Time range selection: the axis, dragging over the tracks, and the From and To fields.

import { button, el, setChildren } from "./dom.js";
import { duration } from "./numbers.js";
import { navigate, state } from "./state.js";
import { formatTime, parseTime, roundTimes, timeUnit } from "./time-format.js";
import { clampRange } from "./view-state.js";

/** @import { ViewState } from "./view-state.js" */

const MIN_TICK_PIXELS = 80;
/** A drag that starts this close to an edge moves it. Also the minimum length of a drag. */
const GRIP_PIXELS = 4;

/**
 * Selects a short time range, and zooms the timeline to its surroundings.
 * @param {number[]} range
 */
export function goToRange([start, end]) {
  const margin = 2 * (end - start);
  navigate({ range: [start, end], window: [Math.max(start - margin, 0), end + margin] });
}

/**
 * Creates the time axis, with a button for each spike.
 * @param {ViewState} viewState
 * @param {number} width
 */
export function timeAxis({ profile: { recording }, selection, window }, width) {
  const [from, to] = window;
  /**
   * @param {HTMLElement} element
   * @param {number} time
   */
  const placed = (element, time) => {
    element.style.left = `${(100 * (time - from)) / (to - from)}%`;
    return element;
  };
  const minStep = Math.max(((to - from) / Math.max(width, 1)) * MIN_TICK_PIXELS, 1);
  const ticks = roundTimes(recording, window, minStep).map((it) =>
    placed(el("span", "tick", it.label), it.time),
  );
  const spikes = selection.measure.spikes.map(([start, end]) => {
    const title = `Select the spike of ${duration(end - start)} at ${formatTime(recording, start)}`;
    const spike = button("!", () => goToRange([start, end]), { class: "spike", title });
    return (start + end) / 2 > from && (start + end) / 2 < to && placed(spike, (start + end) / 2);
  });
  return el("div", "graph axis", ...ticks, ...spikes);
}

export class TimeRange {
  /** @type {ViewState | undefined} */
  #viewState;
  /** Whether the fields hold an edit that is not applied yet. */
  #isEditing = false;
  #isMouseDown = false;
  /** Whether the mouse has moved since its button went down on a graph. */
  #isDrag = false;
  /** @type {{state: unknown, text: string} | undefined} Shown until the state changes. */
  #complaint;
  #fields = ["From", "To"].map((label) =>
    el("input", { id: label.toLowerCase(), "aria-label": label, autocomplete: "off" }),
  );
  #details = el("span", "details");
  controls = el("div", "range", "Range", this.#fields[0], "to", this.#fields[1], this.#details);

  /** @param {HTMLElement} area Contains the draggable `.graph` elements. */
  constructor(area) {
    this.area = area;
    area.addEventListener("pointerdown", (event) => this.#drag(event));
    // The click that follows a drag must not select a track.
    area.addEventListener(
      "click",
      (event) => this.#isDrag && event.detail > 0 && event.stopPropagation(),
      true,
    );
    for (const field of this.#fields) {
      field.addEventListener("focus", () => field.select());
      field.addEventListener("input", () => {
        this.#isEditing = true;
      });
      field.addEventListener("keydown", ({ key }) => {
        if (key === "Enter") this.#applyEdit();
        if (key === "Escape") this.#endEdit();
      });
      // Applying an edit changes the views, so first let a click reach what it was aimed at.
      field.addEventListener("blur", ({ relatedTarget }) => {
        const isLeaving = document.hasFocus() && !this.#fields.some((it) => it === relatedTarget);
        if (isLeaving && !this.#isMouseDown) this.#applyEdit();
      });
    }
    addEventListener("mousedown", () => {
      this.#isMouseDown = true;
    });
    addEventListener("mouseup", () => {
      this.#isMouseDown = false;
      setTimeout(
        () => this.#fields.some((it) => it === document.activeElement) || this.#applyEdit(),
      );
    });
  }

  /** @param {ViewState} viewState */
  show(viewState) {
    const old = this.#viewState;
    // A range from elsewhere, such as a drag, replaces an edit.
    this.#isEditing &&=
      old?.profile === viewState.profile && String(old.range) === String(viewState.range);
    this.#viewState = viewState;
    this.#preview(viewState.range);
  }

  /** Zooms the timeline to the range, or back out. */
  toggleZoom() {
    navigate({ window: this.#canZoomIn() ? state.range : [] });
  }

  #canZoomIn() {
    const { range, window } = this.#viewState ?? {};
    return Boolean(range) && String(range) !== String(window);
  }

  /** @param {number[] | null} range */
  #preview(range) {
    if (!this.#viewState) return;
    const { window, profile } = this.#viewState;
    const { recording, span } = profile;
    const [from, to] = window;
    this.area.classList.toggle("has-range", range !== null);
    this.controls.classList.toggle("clock", recording.clock !== null);
    this.#fields.forEach((field, edge) => {
      const text = range ? formatTime(recording, range[edge]) : "";
      if (!this.#isEditing && field.value !== text) field.value = text;
      field.placeholder = formatTime(recording, span[edge]).replace(
        /(:\d\d)\.\d+$|(\.\d{3})\d+$/,
        "$1$2",
      );
      const share = range ? Math.min(Math.max((range[edge] - from) / (to - from), 0), 1) : edge;
      this.area.style.setProperty(edge === 0 ? "--from" : "--to", `${100 * share}%`);
    });
    const complaint = this.#complaint?.state === state && this.#complaint.text;
    setChildren(
      this.#details,
      timeUnit(recording),
      this.#canZoomIn() && button("Zoom in", () => this.toggleZoom()),
      window !== span && button("Zoom out", () => navigate({ window: [] })),
      complaint
        ? el("span", { class: "complaint", role: "alert" }, complaint)
        : !range && el("span", "dim", "Drag over the tracks"),
    );
  }

  #endEdit() {
    this.#isEditing = false;
    this.#preview(this.#viewState?.range ?? null);
  }

  #applyEdit() {
    if (!this.#isEditing || !this.#viewState) return;
    const { profile, window } = this.#viewState;
    const { recording, span } = profile;
    const texts = this.#fields.map((field) => field.value.trim());
    const middle = Math.round((window[0] + window[1]) / 2);
    const from = texts[0] ? parseTime(recording, texts[0], middle) : span[0];
    const to = texts[1]
      ? parseTime(recording, texts[1], texts[0] && from ? from : middle)
      : span[1];
    // Only two typed times can be reversed: an empty field means the recording's start or end.
    const range = clampRange(profile, texts.every(Boolean) && from > to ? [to, from] : [from, to]);
    if (range) {
      const isInView = range[0] < window[1] && range[1] > window[0];
      navigate({ range: texts.some(Boolean) ? range : [], window: isInView ? state.window : [] });
    } else {
      const limits = this.#fields.map((field) => field.placeholder).join(" and ");
      this.#complaint = { state, text: `Not applied: give two different times between ${limits}` };
    }
    this.#endEdit();
  }

  /** @param {PointerEvent} down */
  #drag(down) {
    this.#isDrag = false;
    const graph = down.target instanceof Element ? down.target.closest(".graph") : null;
    if (!graph || !this.#viewState || down.button !== 0) return;
    const { left, width } = graph.getBoundingClientRect();
    const { range, window, profile } = this.#viewState;
    const perPixel = (window[1] - window[0]) / width;
    // Round to pixel precision, to keep the fields and the URL short.
    const step = 10 ** Math.max(Math.floor(Math.log10(perPixel)), 0);
    const origin = (profile.recording.clock ?? 0) % step;
    /** @param {PointerEvent} event */
    const timeAt = (event) => {
      const x = event.clientX - left;
      if (x <= 0 || x >= width) return window[x <= 0 ? 0 : 1];
      return Math.round((window[0] + x * perPixel + origin) / step) * step - origin;
    };
    /** @param {number} time */
    const isGrabbed = (time) => Math.abs(time - timeAt(down)) <= GRIP_PIXELS * perPixel;
    let anchor = timeAt(down);
    if (range && isGrabbed(range[0])) anchor = range[1];
    else if (range && isGrabbed(range[1])) anchor = range[0];
    /** @param {PointerEvent} event */
    const rangeAt = (event) => {
      this.#isDrag ||= Math.abs(event.clientX - down.clientX) >= GRIP_PIXELS;
      if (!this.#isDrag) return range;
      this.#isEditing = false;
      const ends = [anchor, timeAt(event)];
      return clampRange(profile, [Math.min(...ends), Math.max(...ends)]) ?? range;
    };

    const drag = new AbortController();
    /** @param {number[] | null} result */
    const finish = (result) => {
      drag.abort();
      if (result && result !== range) navigate({ range: result });
      this.#preview(result);
    };
    /** @param {KeyboardEvent} event */
    const cancelOnEscape = (event) => {
      if (event.key !== "Escape") return;
      event.stopPropagation();
      this.#isDrag = true;
      finish(range);
    };
    const options = { capture: true, signal: drag.signal };
    addEventListener("pointermove", (event) => this.#preview(rangeAt(event)), options);
    addEventListener("pointerup", (event) => finish(rangeAt(event)), options);
    addEventListener("pointercancel", () => finish(range), options);
    addEventListener("keydown", cancelOnEscape, options);
  }
}
