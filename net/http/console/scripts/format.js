// Numbers and times as people read them.

const WHOLE = new Intl.NumberFormat("en");
const SHORT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const ROUND = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const MOMENT = new Intl.DateTimeFormat(undefined, {
  year: "numeric",
  month: "short",
  day: "numeric",
  hour: "2-digit",
  minute: "2-digit",
  second: "2-digit",
  timeZoneName: "short",
});

/** @param {number | null} value */
export const count = (value) => (value === null ? "unknown" : WHOLE.format(value));

/** @param {number} value */
export const short = (value) => SHORT.format(value);

/**
 * @param {number} value
 * @param {string} noun
 */
export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

/** @param {number | null} value */
export function bytes(value) {
  if (value === null) return "unknown";
  const power = Math.min(4, Math.floor(Math.log10(Math.max(1, value)) / 3));
  return `${ROUND.format(value / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

/** @param {number} ms */
export function duration(ms) {
  /** @type {[number, string][]} */
  const units = [
    [86_400_000, "d"],
    [3_600_000, "h"],
    [60_000, "min"],
    [1000, "s"],
  ];
  const [size, unit] = units.find(([least]) => Math.abs(ms) >= least) ?? [1, "ms"];
  return `${ROUND.format(ms / size)} ${unit}`;
}

/**
 * In the reader's zone, which it names.
 * @param {string | number} moment
 */
export const time = (moment) => MOMENT.format(new Date(moment));

/** @param {string} name Such as `load_balance`. */
export const words = (name) => name.replaceAll("_", " ");

/** @param {(number | null)[]} values */
export const sum = (values) => values.reduce((/** @type {number} */ sofar, value) => sofar + (value ?? 0), 0);

/**
 * The sum, which is not known if any of its parts is not.
 * @param {(number | null)[]} values
 */
export const total = (values) => (values.includes(null) ? null : sum(values));
