// A line chart of the last two minutes, or of less while there is less to show.

/** @import {Tone} from "./parts.js" */

import { html, svg } from "./dom.js";
import { duration } from "./format.js";

export const WINDOW_MS = 120_000;
/** Points further apart than this are not joined: nobody was looking between them. */
const BREAK_MS = 15_000;

/** @typedef {{name: string, tone: Tone, points: {at: number, value: number | null}[]}} Series */

/**
 * The least round number that holds `value` and has a round half.
 * @param {number} value
 */
function ceiling(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ([1, 2, 4, 6, 8].find((step) => step * power >= value) ?? 10);
}

/**
 * @param {Series[]} all
 * @param {number} now
 * @param {(value: number) => string} format
 * @param {boolean} isStale Its last point is not of now.
 */
export function chart(all, now, format, isStale) {
  const top = ceiling(Math.max(1, ...all.flatMap(({ points }) => points.map(({ value }) => value ?? 0))));
  const ageMs = now - (all[0]?.points[0]?.at ?? now);
  const widthMs = [15_000, 30_000, 60_000].find((ms) => ms >= ageMs) ?? WINDOW_MS;
  const line = (/** @type {Series} */ { tone, points }) => {
    const steps = points.map(({ at, value }, index) => {
      if (value === null) return "";
      const before = points[index - 1];
      const place = `${(100 * (1 - (now - at) / widthMs)).toFixed(2)} ${(100 * (1 - value / top)).toFixed(2)}`;
      return before && before.value !== null && at - before.at < BREAK_MS ? `L${place}` : `M${place}h0`;
    });
    return svg("path", { class: tone, d: steps.join("") });
  };
  const key = (/** @type {Series} */ { name, tone, points }) => {
    const value = points.at(-1)?.value ?? null;
    return html("li", { class: tone }, `${name} `, html("strong", {}, value === null || isStale ? "–" : format(value)));
  };
  const grid = [0, 50, 100].map((y) => svg("line", { x1: 0, x2: 100, y1: y, y2: y }));
  return [
    html("ul", { class: "legend row" }, all.map(key)),
    html(
      "div",
      { class: "chart", "aria-hidden": "true" },
      html(
        "div",
        { class: "values" },
        [top, top / 2, 0].map((value) => html("span", {}, format(value))),
      ),
      svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" }, grid, all.map(line).reverse()),
      html(
        "div",
        { class: "times row spread" },
        html("span", {}, `${duration(widthMs)} ${isStale ? "before" : "ago"}`),
        html("span", {}, isStale ? "last answer" : "now"),
      ),
    ),
  ];
}
