// The pieces that pages are made of.

/** @import {Query} from "./api.js" */
/** @import {Child} from "./dom.js" */
/** @import {Visit} from "./types.js" */

import { withQuery } from "./api.js";
import { html } from "./dom.js";
import { count, time } from "./format.js";

/** @typedef {"good" | "warn" | "bad" | "first" | "second" | "plain"} Tone */

/** Names often differ only at their ends, so a long one is cut in the middle. */
const [SHORT_NAME, NAME_END] = [16, 8];
const TYPING_MS = 250;

/** @type {(href: string, ...children: Child[]) => HTMLElement} */
export const link = (href, ...children) => html("a", { href }, ...children);

/** @type {(tone: Tone, text: string) => HTMLElement} */
export const badge = (tone, text) => html("span", { class: `badge ${tone}` }, text);

/** @type {(...children: Child[]) => HTMLElement} */
export const faint = (...children) => html("span", { class: "faint" }, ...children);

/** @type {(text: string) => HTMLElement} */
export const code = (text) => html("code", {}, text);

/** @type {(moment: string) => HTMLElement} */
export const when = (moment) => html("time", { datetime: moment, title: moment }, time(moment));

/**
 * The parts that are given, with dots between them. A line breaks between them, and within one only if it must.
 * @type {(...parts: Child[]) => Child[]}
 */
export const dotted = (...parts) =>
  parts.filter(Boolean).flatMap((part, at) => [at > 0 && " · ", html("span", { class: "whole" }, part)]);

/**
 * A name on one line, which leaves room for the figures beside it.
 * @type {(text: string, href?: string | false) => HTMLElement}
 */
export const named = (text, href) =>
  html(
    href ? "a" : "span",
    { class: "name", href, title: text, "aria-label": href && text },
    text.length <= SHORT_NAME
      ? html("span", {}, text)
      : [html("span", {}, text.slice(0, -NAME_END)), html("span", {}, text.slice(-NAME_END))],
  );

/** @type {(tone: Tone, heading: string, ...children: Child[]) => HTMLElement} */
export const notice = (tone, heading, ...children) =>
  html("div", { class: `notice ${tone}`, "data-key": heading }, html("strong", {}, heading), " ", ...children);

/** @type {(heading: string, ...children: Child[]) => HTMLElement} */
export const empty = (heading, ...children) =>
  html(
    "div",
    { class: "empty" },
    html("strong", {}, heading),
    children.map((child) => child && html("div", {}, child)),
  );

/** @type {(heading: string, aside: Child, ...children: Child[]) => HTMLElement} */
export const card = (heading, aside, ...children) =>
  html(
    "section",
    { class: "card", "aria-label": heading, "data-key": heading },
    html("header", { class: "row spread" }, html("h2", {}, heading), aside),
    ...children,
  );

/** @type {(...children: Child[]) => Child} */
export const footer = (...children) => children.some(Boolean) && html("footer", { class: "row spread" }, children);

/**
 * A page's heading, under the pages that lead to it. It also names the browser's tab.
 * @param {string} title
 * @param {Child[]} crumbs
 * @param {...Child} actions
 */
export function heading(title, crumbs = [], ...actions) {
  document.title = `${title} · Weirline`;
  const trail = crumbs.flatMap((crumb) => [crumb, " / "]);
  const above = crumbs.length > 0 && html("p", { class: "crumbs" }, trail);
  return html(
    "div",
    { class: "row spread" },
    html("div", {}, above, html("h1", { class: title.length > 48 && "long" }, title)),
    ...actions,
  );
}

/**
 * @param {string} current
 * @param {([label: string, href: string] | false)[]} all
 */
export const tabs = (current, all) =>
  html(
    "nav",
    { class: "tabs", "aria-label": "Sections" },
    all.map((tab) => tab && html("a", { href: tab[1], "aria-current": tab[0] === current && "page" }, tab[0])),
  );

/** @param {([label: string, value: Child, tone?: Tone | false] | false)[]} figures */
export const tiles = (figures) =>
  html(
    "dl",
    { class: "tiles" },
    figures.map((figure) => {
      if (!figure) return null;
      const [label, value, tone] = figure;
      const shown = html("dd", { class: value === "unknown" ? "plain" : tone }, value);
      return html("div", { class: "card", "data-key": label }, html("dt", {}, label), shown);
    }),
  );

/** @param {([label: string, ...value: Child[]] | false)[]} all */
export const facts = (all) =>
  html(
    "dl",
    { class: "facts" },
    all.flatMap((fact) => (fact ? [html("dt", {}, fact[0]), html("dd", {}, fact.slice(1))] : [])),
  );

/** @type {Record<string, string>} */
const COLUMN_MARKS = { "#": "number", "~": "minor", "@": "names" };

/**
 * @param {(string | false)[]} columns Marks before a name say that the column has numbers (`#`), that it has names
 *   and takes what room is left (`@`), or that a phone leaves it out (`~`). `false` is left out everywhere.
 * @param {[key: string | number, ...cells: (Child | Child[])[]][]} rows
 * @param {(column: string) => {href: string, order?: string} | undefined} [sorting] Where a column's head leads.
 */
export function table(columns, rows, sorting) {
  const kinds = columns.map((it) => [...`${it}`].flatMap((mark) => COLUMN_MARKS[mark] ?? []).join(" ") || false);
  const head = columns.map((column, at) => {
    const label = `${column}`.replace(/^[#~@]+/, "");
    const sort = sorting?.(label);
    return (
      column &&
      html("th", { scope: "col", class: kinds[at], "aria-sort": sort?.order }, sort ? link(sort.href, label) : label)
    );
  });
  const body = rows.map(([key, ...cells]) =>
    html(
      "tr",
      { "data-key": key },
      cells.map((cell, at) => columns[at] && html("td", { class: kinds[at] }, cell)),
    ),
  );
  const whole = html("table", {}, html("thead", {}, html("tr", {}, head)), html("tbody", { "data-rows": true }, body));
  return html("div", { class: "scroll" }, whole);
}

/** @param {HTMLElement[]} rows Each with a `data-key`. */
export const items = (rows, kind = "") => html("ol", { class: `items ${kind}`, "data-rows": true }, rows);

/**
 * Makes cells of lags, each with a bar that compares it to the largest.
 * @param {{lag: number | null}[]} rows
 * @returns {(lag: number | null) => Child[]}
 */
export function lagCells(rows) {
  const largest = rows.reduce((most, { lag }) => Math.max(most, lag ?? 0), 0);
  return (lag) => {
    if (!lag) return [faint(count(lag))];
    const [bar, figure] = [html("span"), html("span", { class: "figure" }, count(lag))];
    bar.style.width = `${Math.max(4, (100 * lag) / largest)}%`;
    figure.style.minWidth = `${count(largest).length}ch`;
    return [html("span", { class: "meter", "aria-hidden": "true" }, bar), figure];
  };
}

/** @type {(value: number | null, format?: (value: number | null) => string) => Child} */
export const figure = (value, format = count) => (value === null ? faint("unknown") : format(value));

/** @param {[label: string, href: string | false | null][]} steps One that leads nowhere keeps its place. */
export const pager = (steps) =>
  html(
    "nav",
    { class: "pager", "aria-label": "Paging" },
    steps.map(([label, href]) => html("a", { href: href || undefined, "data-key": label }, label)),
  );

/** @type {(query: URLSearchParams, changes: Query) => string} The address of this page with another query. */
export const here = (query, changes) =>
  withQuery(location.hash.split("?")[0] ?? "", { ...Object.fromEntries(query), ...changes });

/**
 * Makes the controls that narrow a list. Their values are kept in the address, so Back and a link bring them back.
 * @param {Visit} visit
 * @param {() => void} reload
 * @param {string[]} paging The parameters that a change makes void.
 */
export function filters({ query, left }, reload, paging) {
  /** @type {(name: string, value: string) => void} */
  const change = (name, value) => {
    if (left.aborted || value === (query.get(name) ?? "")) return;
    paging.forEach((it) => query.delete(it));
    query.set(name, value);
    history.replaceState(history.state, "", here(query, {}));
    reload();
  };
  return {
    /** @type {(name: string, label: string) => HTMLInputElement} */
    field(name, label) {
      let typing = 0;
      const input = () => {
        clearTimeout(typing);
        typing = setTimeout(() => change(name, made.value.trim()), TYPING_MS);
      };
      const value = query.get(name) ?? "";
      const made = html("input", {
        type: "search",
        "aria-label": label,
        placeholder: label,
        spellcheck: "false",
        value,
        input,
      });
      return made;
    },
    /** @type {(name: string, label: string, choices: [value: string, label: string][]) => HTMLSelectElement} */
    choice(name, label, choices) {
      /** @type {HTMLSelectElement} */
      const made = html(
        "select",
        { "aria-label": label, change: () => change(name, made.value) },
        options(choices, query.get(name)),
      );
      return made;
    },
  };
}

/** @type {(choices: [value: string, label: string][], chosen: string | null) => HTMLElement[]} */
export const options = (choices, chosen) =>
  choices.map(([value, label]) =>
    html("option", { value, "data-key": value, selected: value === (chosen ?? "") }, label),
  );

/** @type {(...controls: Child[]) => HTMLElement} */
export const toolbar = (...controls) => html("div", { class: "row toolbar", role: "search" }, controls);

/** @param {() => string} text */
export function copyButton(text, label = "Copy") {
  const click = async (/** @type {Event} */ { currentTarget: button }) => {
    if (!(button instanceof HTMLElement)) return;
    // Only a secure page has the clipboard.
    const isCopied = await navigator.clipboard?.writeText(text()).then(
      () => true,
      () => false,
    );
    if (!isCopied) return void prompt("Copy this:", text());
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = label), 1500);
  };
  return html("button", { type: "button", class: "small", click }, label);
}
