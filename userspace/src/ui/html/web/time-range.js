// Time range selection: the axis, dragging over the tracks, and the From and To fields.

import { button, el, setChildren } from "./dom.js";
import { duration } from "./numbers.js";
import { navigate, state } from "./state.js";

/** @import { ViewState } from "./view-state.js" */

const MIN_TICK_PIXELS = 80;
/** A drag that starts this close to an edge moves it. Also the minimum length of a drag. */
const GRIP_PIXELS = 4;

/**
 * Creates the labels of the time axis.
 * @param {number[]} window
 * @param {number} width
 */
export function ticks([from, to], width) {
  const minStep = Math.max(((to - from) / width) * MIN_TICK_PIXELS, 1);
  const power = 10 ** Math.floor(Math.log10(minStep));
  const step = power * ([1, 2, 5].find((factor) => factor * power >= minStep) ?? 10);
  const [unit, scale] = to < 1e6 ? ["ms", 1e3] : ["s", 1e6];
  const decimals = Math.max(Math.ceil(Math.log10(scale / step)), 0);
  const first = Math.ceil(from / step);
  const count = Math.min(Math.ceil(to / step - 0.5) - first, width / MIN_TICK_PIXELS + 1);
  return Array.from({ length: count }, (_, index) => {
    const time = (first + index) * step;
    const tick = el("span", "tick", `${(time / scale).toFixed(decimals)} ${unit}`);
    tick.style.left = `${(100 * (time - from)) / (to - from)}%`;
    return tick;
  });
}

/** Zooms the timeline to the range, or back out. */
export function toggleTimeZoom() {
  const canZoomIn = state.range.length > 0 && state.range.join() !== state.window.join();
  navigate({ window: canZoomIn ? state.range : [] });
}

export class TimeRange {
  /** @type {ViewState | undefined} */
  #viewState;
  #fields = ["From", "To"].map((label) =>
    el("input", {
      id: label.toLowerCase(),
      inputmode: "decimal",
      "aria-label": `${label}, in seconds`,
    }),
  );
  #status = el("span", "dim");
  #actions = el("span", "actions");
  controls = el("div", "range", "Range", this.#fields[0], "to", this.#fields[1], "s");

  /** @param {HTMLElement} area Contains the draggable `.graph` elements. */
  constructor(area) {
    this.area = area;
    this.controls.append(this.#status, this.#actions);
    area.addEventListener("pointerdown", (event) => this.#drag(event));
    for (const field of this.#fields) field.addEventListener("change", () => this.#applyFields());
  }

  /** @param {ViewState} viewState */
  show(viewState) {
    this.#viewState = viewState;
    this.#preview(viewState.range);
    this.#fields.forEach((field, edge) => {
      field.placeholder = String(Number((viewState.profile.span[edge] / 1e6).toFixed(3)));
    });
    const isZoomed = viewState.window !== viewState.profile.span;
    const canZoomIn =
      viewState.range !== null && viewState.range.join() !== viewState.window.join();
    const zoom = { "data-focus": "time zoom", title: "z" };
    setChildren(
      this.#actions,
      (canZoomIn || isZoomed) && button(canZoomIn ? "Zoom in" : "Zoom out", toggleTimeZoom, zoom),
    );
  }

  /** @param {number[] | null} range */
  #preview(range) {
    if (!this.#viewState) return;
    const [from, to] = this.#viewState.window;
    this.area.classList.toggle("has-range", range !== null);
    this.#status.textContent = range ? duration(range[1] - range[0]) : "Drag over the tracks";
    this.#fields.forEach((field, edge) => {
      field.value = range ? String(range[edge] / 1e6) : "";
      const share = range ? Math.min(Math.max((range[edge] - from) / (to - from), 0), 1) : edge;
      this.area.style.setProperty(edge === 0 ? "--from" : "--to", `${100 * share}%`);
    });
  }

  #applyFields() {
    if (!this.#viewState) return;
    const { span } = this.#viewState.profile;
    const texts = this.#fields.map((field) => field.value.trim().replace(",", "."));
    const [from, to] = texts.map((text, edge) =>
      text ? Math.round(Number(text) * 1e6) : span[edge],
    );
    const isValid = from >= 0 && from < to && Number.isSafeInteger(to);
    this.#status.textContent = isValid ? "" : "Give seconds, the start before the end";
    if (isValid) navigate({ range: texts.join("") === "" ? [] : [from, to] });
  }

  /** @param {PointerEvent} down */
  #drag(down) {
    const graph = down.target instanceof Element ? down.target.closest(".graph") : null;
    if (!graph || !this.#viewState || down.button !== 0) return;
    const { left, width } = graph.getBoundingClientRect();
    const { range, window } = this.#viewState;
    const perPixel = (window[1] - window[0]) / width;
    // Round to pixel precision, to keep the fields and the URL short.
    const step = 10 ** Math.max(Math.floor(Math.log10(perPixel)), 0);
    /** @param {PointerEvent} event */
    const timeAt = (event) => {
      const x = Math.min(Math.max(event.clientX - left, 0), width);
      return (x < width ? Math.round : Math.ceil)((window[0] + x * perPixel) / step) * step;
    };
    /** @param {number} time */
    const isGrabbed = (time) => Math.abs(time - timeAt(down)) <= GRIP_PIXELS * perPixel;
    let anchor = timeAt(down);
    if (range && isGrabbed(range[0])) anchor = range[1];
    else if (range && isGrabbed(range[1])) anchor = range[0];
    /** @param {PointerEvent} event */
    const rangeAt = (event) => {
      const isDrag = Math.abs(event.clientX - down.clientX) >= GRIP_PIXELS;
      return isDrag ? [anchor, timeAt(event)].sort((a, b) => a - b) : null;
    };

    const drag = new AbortController();
    const { area } = this;
    area.setPointerCapture(down.pointerId);
    area.addEventListener("pointermove", (event) => this.#preview(rangeAt(event) ?? range), drag);
    area.addEventListener("pointerup", (event) => navigate({ range: rangeAt(event) ?? [] }), drag);
    area.addEventListener("pointercancel", () => this.#preview(range), drag);
    area.addEventListener("lostpointercapture", () => drag.abort(), drag);
  }
}
