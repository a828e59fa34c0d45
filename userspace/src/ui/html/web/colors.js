// Maps frame kinds and changes to colour names, and switches themes. theme.css defines the colours.

import { getOrInsert } from "./analysis/memo.js";
import { el } from "./dom.js";
import { navigate, state } from "./state.js";

/** @import { Delta, Sym } from "./analysis/data.js" */

/** @type {Record<string, string>} Legend label for each colour name. */
const COLOR_LABELS = {
  user: "User",
  inlined: "Inlined",
  python: "Python",
  jit: "JIT",
  kernel: "Kernel",
  preempted: "Waiting for a CPU",
  sleeping: "Asleep",
  disk: "Disk",
  "much-less": "−25% or more",
  less: "Less",
  same: "Within noise",
  more: "More",
  "much-more": "+25% or more, or new",
};

/**
 * @param {Sym} symbol
 * @param {boolean} isInlined
 */
export function colorOf({ kind }, isInlined = false) {
  if (kind === "user" && isInlined) return "inlined";
  return kind in COLOR_LABELS ? kind : "other";
}

/** @param {Delta} delta */
export function colorOfDelta({ before, after, isSignificant }) {
  if (!isSignificant) return "same";
  const prefix = Math.abs(after - before) >= before / 4 ? "much-" : "";
  return prefix + (after > before ? "more" : "less");
}

/** @param {string} color */
export function swatch(color) {
  const element = el("span", { class: "swatch", title: COLOR_LABELS[color] ?? "" });
  element.style.background = `var(--${color})`;
  return element;
}

/** @param {Set<string>} colors */
export function legend(colors) {
  const shown = Object.keys(COLOR_LABELS).filter((color) => colors.has(color));
  return shown.map((color) => el("span", "key", swatch(color), COLOR_LABELS[color]));
}

export const prefersDark = matchMedia("(prefers-color-scheme: dark)");
/** @type {Map<string, string>} */
const resolvedColors = new Map();

function currentTheme() {
  if (state.theme === "light" || state.theme === "dark") return state.theme;
  return prefersDark.matches ? "dark" : "light";
}

/**
 * Resolves a colour name to the current theme's CSS colour, for use on a canvas.
 * @param {string} color
 */
export function resolveColor(color) {
  return getOrInsert(resolvedColors, color, () => {
    const probe = document.body.appendChild(swatch(color));
    const resolved = getComputedStyle(probe).backgroundColor;
    probe.remove();
    return resolved;
  });
}

export function applyTheme() {
  const { style } = document.documentElement;
  if (style.colorScheme !== currentTheme()) resolvedColors.clear();
  style.colorScheme = currentTheme();
}

export function switchTheme() {
  navigate({ theme: currentTheme() === "dark" ? "light" : "dark" });
}
