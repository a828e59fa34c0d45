// Formats and parses a profile's timestamps: by the local clock for a directory of recordings, and
// otherwise in seconds from the start.

/** @import { Recording } from "./analysis/data.js" */

const SECOND = 1e6;
const DAY = 86_400 * SECOND;
/** The round lengths of a clock, from seconds to half a day. */
const CLOCK_STEPS = [
  ...[1, 2, 5, 10, 15, 30].flatMap((count) => [count * SECOND, count * 60 * SECOND]),
  ...[1, 2, 3, 6, 12].map((count) => count * 3600 * SECOND),
].sort((a, b) => a - b);

/** @param {number} time In µs since 1970. */
function zoneOffset(time) {
  return -new Date(time / 1000).getTimezoneOffset() * 60 * SECOND;
}

/**
 * Returns the local date and time of day, with any fraction of a second.
 * @param {number} time In µs since 1970.
 */
function localParts(time) {
  const micros = time % SECOND;
  const text = new Date((time - micros + zoneOffset(time)) / 1000).toJSON() ?? "";
  const fraction = (micros / SECOND).toFixed(6).replace(/^0|\.?0+$/g, "");
  return { date: text.slice(0, 10), timeOfDay: text.slice(11, 19) + fraction };
}

/**
 * Formats a timestamp exactly, as `parseTime` reads it.
 * @param {Recording} recording
 * @param {number} time
 */
export function formatTime({ clock }, time) {
  return clock === null ? String(time / SECOND) : Object.values(localParts(clock + time)).join(" ");
}

/**
 * Formats a timestamp for a narrow column.
 * @param {Recording} recording
 * @param {number} time
 */
export function shortTime({ clock }, time) {
  return clock === null
    ? (time / SECOND).toFixed(2)
    : localParts(clock + time).timeOfDay.slice(0, 8);
}

/** @param {Recording} recording */
export function timeUnit({ clock }) {
  if (clock === null) return "s";
  const offset = zoneOffset(clock);
  const hours = new Date(Math.abs(offset) / 1000).toJSON().slice(11, 16);
  return offset === 0 ? "UTC" : `UTC${offset < 0 ? "-" : "+"}${hours}`;
}

/**
 * Returns a timestamp, or NaN.
 * @param {Recording} recording
 * @param {string} text
 * @param {number} near A time of day without a date is the one nearest to this.
 */
export function parseTime({ clock }, text, near) {
  if (clock === null) {
    const [, number, unit] = /^([\d.,]+) *(s|ms)?$/.exec(text) ?? [];
    return Math.round(Number(number?.replace(",", ".")) * (unit === "ms" ? 1000 : SECOND));
  }
  const [, date, hours, minutes, seconds = "0"] =
    /^(?:(\d{4}-\d\d-\d\d)[ T]+)?(\d\d?):(\d\d)(?::(\d\d(?:\.\d+)?))?$/.exec(text) ?? [];
  const dates = date ? [date] : [0, -DAY, DAY].map((it) => localParts(clock + near + it).date);
  const times = dates.map((it) => {
    const minute = new Date(`${it}T${hours?.padStart(2, "0")}:${minutes}`).getTime();
    return minute * 1000 + Math.round(Number(seconds) * SECOND) - clock;
  });
  return times.sort((a, b) => Math.abs(a - near) - Math.abs(b - near))[0];
}

/**
 * Returns the round timestamps in a range that are at least `minStep` apart, with their labels.
 * @param {Recording} recording
 * @param {number[]} range
 * @param {number} minStep
 */
export function roundTimes({ clock }, [from, to], minStep) {
  const power = 10 ** Math.floor(Math.log10(minStep));
  let step = power * ([1, 2, 5].find((factor) => factor * power >= minStep) ?? 10);
  if (clock !== null && step > SECOND) {
    step = CLOCK_STEPS.find((it) => it >= minStep) ?? Math.ceil(minStep / DAY) * DAY;
  }
  const origin = clock === null ? 0 : (clock + zoneOffset(clock + from)) % step;
  const first = Math.ceil((from + origin) / step) * step - origin;
  /** @param {number} time */
  const label = (time) => {
    const decimals = Math.max(Math.ceil(Math.log10(SECOND / step)), 0);
    if (clock === null) return `${(time / SECOND).toFixed(decimals)} s`;
    const { date, timeOfDay } = localParts(clock + time);
    if (step >= DAY || timeOfDay === "00:00:00") return date;
    return step >= 60 * SECOND ? timeOfDay.slice(0, 5) : timeOfDay;
  };
  // Leave out a last label that would be cut off.
  const length = Math.min(Math.ceil((to - first - 0.7 * minStep) / step), 1000);
  return Array.from({ length }, (_, index) => first + index * step).map((time) => {
    return { time, label: label(time) };
  });
}
