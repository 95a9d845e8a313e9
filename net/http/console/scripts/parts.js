// The pieces that pages are made of.

/** @import {Child} from "./dom.js" */
/** @import {CloudEvent, Group, Subscription} from "./types.js" */

import { url } from "./api.js";
import { fixed, html } from "./dom.js";
import { count, counted, words } from "./format.js";

/** @typedef {"good" | "warn" | "bad" | "first" | "second" | "plain"} Tone */

/** More of an event's data than this would make the page slow. */
const SHOWN_CHARACTERS = 100_000;

/** The addresses of the pages. */
export const to = {
  topic: (/** @type {string} */ topic) => url`#/topics/${topic}`,
  trace: (/** @type {string} */ id) => url`#/trace/${id}`,
  /** @type {(topic: string, name: string) => string} */
  subscription: (topic, name) => url`#/topics/${topic}/subscriptions/${name}`,
  /** @type {(topic: string, name: string, letter: {subscriber: string | null, partition: number, offset: number}) => string} */
  deadLetter: (topic, name, { subscriber, partition, offset }) =>
    url`#/topics/${topic}/subscriptions/${name}/dead-letters/${partition}/${offset}` +
    (subscriber === null ? "" : url`?subscriber=${subscriber}`),
  /** @type {(topic: string, partition: number, offset?: number) => string} */
  events: (topic, partition, offset) =>
    url`#/topics/${topic}/events?partition=${partition}` + (offset === undefined ? "" : url`&offset=${offset}`),
};

/** @type {(href: string, ...children: Child[]) => HTMLElement} */
export const link = (href, ...children) => html("a", { href }, ...children);

/** @type {(tone: Tone, text: string) => HTMLElement} */
export const badge = (tone, text) => html("span", { class: `badge ${tone}` }, text);

/** @type {(...children: Child[]) => HTMLElement} */
export const faint = (...children) => html("span", { class: "faint" }, ...children);

/** @type {(tone: Tone, heading: string, ...children: Child[]) => HTMLElement} */
export const notice = (tone, heading, ...children) =>
  html("p", { class: `notice ${tone}` }, html("strong", {}, heading), " ", ...children);

/** @type {(heading: string, ...children: Child[]) => HTMLElement} */
export const empty = (heading, ...children) =>
  html("div", { class: "empty" }, html("strong", {}, heading), ...children.map((child) => html("div", {}, child)));

/** @type {(heading: string, aside: Child, ...children: Child[]) => HTMLElement} */
export const card = (heading, aside, ...children) =>
  html(
    "section",
    { class: "card", "aria-label": heading, "data-key": heading },
    html("header", { class: "row spread" }, html("h2", {}, heading), aside),
    ...children,
  );

/** @param {number} unlisted */
export const unlistedNote = (unlisted) =>
  unlisted > 0 &&
  html(
    "p",
    { class: "faint" },
    `This page leaves out ${counted(unlisted, "more topic")}. `,
    link("#/topics", "Find them by name"),
    ".",
  );

/**
 * A page's heading, under the pages that lead to it. It also names the tab.
 * @param {string} title
 * @param {Child[]} crumbs
 * @param {...Child} actions
 */
export function heading(title, crumbs = [], ...actions) {
  document.title = `${title} · Weirline`;
  const trail =
    crumbs.length > 0 &&
    html(
      "p",
      { class: "crumbs" },
      crumbs.flatMap((crumb) => [crumb, " / "]),
    );
  return html("div", { class: "row spread" }, html("div", {}, trail, html("h1", {}, title)), ...actions);
}

/** @param {[label: string, value: Child, tone?: Tone | false][]} figures */
export const tiles = (figures) =>
  html(
    "dl",
    { class: "tiles" },
    figures.map(([label, value, tone]) =>
      html("div", { class: "card" }, html("dt", {}, label), html("dd", { class: tone }, value)),
    ),
  );

/**
 * @param {string[]} columns A name that starts with `#` heads a column of numbers.
 * @param {(Child | Child[])[][]} rows
 */
export function table(columns, rows) {
  const kinds = columns.map((name) => name.startsWith("#") && "number");
  const head = columns.map((name, at) => html("th", { scope: "col", class: kinds[at] }, name.replace("#", "")));
  const body = rows.map((row) =>
    html(
      "tr",
      {},
      row.map((cell, at) => html("td", { class: kinds[at] }, cell)),
    ),
  );
  return html(
    "div",
    { class: "scroll" },
    html("table", {}, html("thead", {}, html("tr", {}, head)), html("tbody", {}, body)),
  );
}

/**
 * A lag, with a bar that compares it to the largest in its table.
 * @param {number | null} lag
 * @param {number} largest
 */
export function lagCell(lag, largest) {
  if (!lag) return [faint(count(lag))];
  const bar = html("span");
  bar.style.width = `${Math.max(4, (100 * lag) / largest)}%`;
  const figure = html("span", { class: "figure" }, count(lag));
  figure.style.minWidth = `${count(largest).length}ch`;
  return [html("span", { class: "meter", "aria-hidden": "true" }, bar), figure];
}

/** @param {number} letters */
export const lettersCell = (letters) => (letters > 0 ? badge("bad", count(letters)) : faint("0"));

/** @param {Subscription} subscription */
export const kindOf = ({ mode, sink, subscribers }) =>
  sink ? "webhook" : mode === "load_balance" ? words(mode) : `${mode} to ${count(subscribers)}`;

/**
 * @param {Subscription[]} subscriptions
 * @param {"Topic" | "Mode"} second What the second column shows.
 */
export function subscriptionTable(subscriptions, second) {
  const largest = subscriptions.reduce((most, { lag }) => Math.max(most, lag ?? 0), 0);
  return table(
    ["Subscription", second, "#Lag", "#Dead letters"],
    subscriptions.map((it) => [
      [
        link(to.subscription(it.topic, it.name), it.name),
        ...(it.sink && it.sink.state !== "active" ? [" ", badge("warn", it.sink.state)] : []),
      ],
      second === "Topic" ? link(to.topic(it.topic), it.topic) : kindOf(it),
      lagCell(it.lag, largest),
      lettersCell(it.dead_letters),
    ]),
  );
}

/**
 * @param {Group[]} groups
 * @param {"Topic" | "Protocol"} second What the second column shows.
 */
export function groupTable(groups, second) {
  const largest = groups.reduce((most, { lag }) => Math.max(most, lag ?? 0), 0);
  return table(
    ["Consumer group", second, "State", "#Members", "#Lag"],
    groups.map((it) => [
      it.name,
      second === "Topic" ? link(to.topic(it.topic), it.topic) : it.protocol,
      badge(it.state === "stable" ? "good" : it.state === "empty" ? "plain" : "warn", words(it.state)),
      count(it.members),
      it.commits.length > 0 ? lagCell(it.lag, largest) : faint("no commit"),
    ]),
  );
}

/** @param {CloudEvent} event */
function dataText({ data, data_base64 }) {
  if (data === undefined) return data_base64 === undefined ? undefined : `(base64) ${data_base64}`;
  try {
    return typeof data === "string" ? data : JSON.stringify(data, null, 2);
  } catch {
    return "(This data nests too deeply to show.)";
  }
}

/**
 * An event's type and id, which unfold to its attributes and data. All of it is text.
 * @param {CloudEvent} event
 * @param {Child} [inPlaceOfData]
 */
export function eventDetails(event, inPlaceOfData) {
  const details = html(
    "details",
    {},
    html(
      "summary",
      { class: "clipped" },
      html("strong", {}, event.type),
      html("code", {}, event.id),
      faint("from ", event.source),
    ),
  );
  const unfold = () => {
    const attributes = Object.entries(event).filter(([name]) => name !== "data" && name !== "data_base64");
    const text = dataText(event);
    const rest = (text?.length ?? 0) - SHOWN_CHARACTERS;
    const shown = text?.slice(0, SHOWN_CHARACTERS) + (rest > 0 ? `\n… and ${counted(rest, "more character")}` : "");
    details.append(
      html(
        "div",
        { class: "event" },
        html(
          "dl",
          {},
          attributes.flatMap(([name, value]) => [html("dt", {}, name), html("dd", {}, String(value))]),
        ),
        inPlaceOfData ||
          (text === undefined ? faint("No data") : html("pre", { tabindex: 0, "aria-label": "Data" }, shown)),
      ),
    );
  };
  details.addEventListener("toggle", unfold, { once: true });
  return details;
}

/** @param {CloudEvent} event */
export const traceLink = ({ correlationid }) =>
  correlationid !== undefined && link(to.trace(String(correlationid)), "Trace");

let toastTimer = 0;

/** @param {string} text Shown, and read out, for a few seconds. */
export function toast(text) {
  fixed("#toast").textContent = text;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => fixed("#toast").replaceChildren(), 6000);
}
