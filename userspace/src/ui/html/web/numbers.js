// Formats numbers, durations and sizes the same way as `report`.

/** @import { Unit } from "./analysis/data.js" */

/** @param {number} number */
export function withCommas(number) {
  return Math.round(number)
    .toString()
    .replace(/\B(?=(\d{3})+$)/g, ",");
}

/**
 * @param {number} number
 * @param {string} noun
 */
export function pluralize(number, noun, plural = `${noun}s`) {
  return `${withCommas(number)} ${number === 1 ? noun : plural}`;
}

/**
 * Like `toFixed`, but rounds ties to even, as Rust and therefore `report` do.
 * @param {number} number
 * @param {number} decimals
 */
function fixed(number, decimals) {
  const exact = number.toFixed(decimals + 30); // 30 more digits tell a tie from a near tie
  const isTieAfterEven = /[02468]50{29}$/.test(exact);
  return isTieAfterEven ? exact.slice(0, -30) : number.toFixed(decimals);
}

/**
 * Formats a percentage, never rounding up to `100.0%`.
 * @param {number} part
 * @param {number} whole
 */
export function percent(part, whole) {
  const share = (100 * part) / Math.max(whole, 1);
  return `${fixed(part < whole ? Math.min(share, 99.9) : share, 1)}%`;
}

/** @param {number} microseconds */
export function duration(microseconds) {
  if (microseconds < 1e3) return `${Math.round(microseconds)} µs`;
  if (microseconds < 1e6) return `${fixed(microseconds / 1e3, 1)} ms`;
  return `${fixed(microseconds / 1e6, 2)} s`;
}

/** @param {number} bytes */
export function size(bytes) {
  if (bytes < 2 ** 10) return `${bytes} B`;
  if (bytes < 2 ** 20) return `${fixed(bytes / 2 ** 10, 1)} KiB`;
  if (bytes < 2 ** 30) return `${fixed(bytes / 2 ** 20, 1)} MiB`;
  return `${fixed(bytes / 2 ** 30, 2)} GiB`;
}

/**
 * Formats a weight for a table column, without the word "samples" or "events".
 * @param {number} weight
 * @param {Unit} unit
 */
export function formatWeight(weight, unit) {
  return unit === "microseconds" ? duration(weight) : withCommas(weight);
}

/**
 * Formats a weight with its unit.
 * @param {number} weight
 * @param {Unit} unit
 */
export function weightWithUnit(weight, unit) {
  if (unit === "microseconds") return duration(weight);
  return pluralize(weight, unit === "samples" ? "sample" : "event");
}
