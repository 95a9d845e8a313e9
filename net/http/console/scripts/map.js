// Who publishes and who consumes. Publishers are known by the `source` of each topic's newest events.

/** @import {Tone} from "./parts.js" */
/** @import {History, SubscriptionRow, SubscriptionRows, TopicRow, TopicRows, Visit} from "./types.js" */

import { get, getEvents, mapLimited } from "./api.js";
import { fits, may } from "./caller.js";
import { html, svg } from "./dom.js";
import { readEvent } from "./event.js";
import { count, counted, short } from "./format.js";
import { missingGroups, withinGrants } from "./lists.js";
import { live } from "./live.js";
import { badge, card, empty, faint, filters, footer, heading, items, link, named, notice, toolbar } from "./parts.js";
import { api, to } from "./places.js";
import { gettingStarted } from "./publish.js";
import { addressOf, kindOf, partitionTrouble } from "./rows.js";

/** How much is drawn, and how many of a topic's events are sampled. */
const [TOPICS, SOURCES, SUBSCRIPTIONS, EVENTS] = [12, 4, 6, 50];
const [WIDTH, BOX_WIDTH, BOX_HEIGHT, ROW, TOP] = [1160, 290, 48, 60, 30];
const LEFT = { source: 1, topic: (WIDTH - BOX_WIDTH) / 2, subscription: WIDTH - BOX_WIDTH - 1 };

/**
 * The sources of a topic's newest events, the commonest first, each with the types that it sends. Null if not known.
 * @param {TopicRow} row
 */
async function sourcesOf({ topic: { name }, events, unavailable_partitions }) {
  if (!may("consume", name) || unavailable_partitions > 0) return null;
  /** @type {History | null} */
  const page = events === 0 ? null : await getEvents(`${api.topic(name)}/history`, { max: EVENTS }).catch(() => null);
  /** @type {Map<string, {source: string, types: string[], events: number}>} */
  const seen = new Map();
  for (const { source, type } of page?.events.map(({ event }) => readEvent(event)) ?? []) {
    const { types, events } = seen.get(source) ?? { types: [], events: 0 };
    seen.set(source, { source, types: [...new Set([...types, type])], events: events + 1 });
  }
  return page || events === 0 ? [...seen.values()].sort((a, b) => b.events - a.events) : null;
}

/** @param {string | null} search */
async function load(search) {
  /** @type {[TopicRows, SubscriptionRows]} */
  const [topics, readers] = await Promise.all([
    get("/v1/overview/topics", { search, max: TOPICS }),
    get("/v1/overview/subscriptions", { max: 1000 }),
  ]);
  const entries = await mapLimited(topics.topics, async (row) => {
    const reads = (/** @type {SubscriptionRow} */ it) => fits(it.topic, row.topic.name);
    return { row, subscriptions: readers.subscriptions.filter(reads), sources: await sourcesOf(row) };
  });
  return { topics: { ...topics, topics: [] }, readers: { ...readers, subscriptions: [] }, entries };
}

/** @type {(text: string, most: number) => string} */
const clip = (text, most) => (text.length > most ? `${text.slice(0, most - 9)}…${text.slice(-8)}` : text);

/**
 * @param {keyof typeof LEFT} column
 * @param {number} row
 * @param {{name: string, note: string, href?: string, tone?: Tone}} content
 */
const box = (column, row, { name, note, href, tone }) =>
  svg(
    href ? "a" : "g",
    {
      href,
      class: tone,
      "data-key": `${column} ${href ?? name}`,
      transform: `translate(${LEFT[column]} ${TOP + row * ROW})`,
    },
    svg("title", {}, `${name}: ${note}`),
    svg("rect", { width: BOX_WIDTH, height: BOX_HEIGHT, rx: 8 }),
    svg("text", { x: 12, y: 20 }, clip(name, 30)),
    svg("text", { x: 12, y: 38, class: "note" }, clip(note, 44)),
  );

/** @type {(from: [keyof typeof LEFT, number], to: [keyof typeof LEFT, number], tone: Tone) => Element} */
function curve([fromColumn, fromRow], [toColumn, toRow], tone) {
  const [x1, x2] = [LEFT[fromColumn] + BOX_WIDTH, LEFT[toColumn]];
  const [y1, y2] = [fromRow, toRow].map((row) => TOP + row * ROW + BOX_HEIGHT / 2);
  return svg("path", { class: tone, d: `M${x1} ${y1}C${(x1 + x2) / 2} ${y1} ${(x1 + x2) / 2} ${y2} ${x2} ${y2}` });
}

/** @type {(row: SubscriptionRow) => {name: string, note: string, href: string, tone: Tone}} */
function readerBox(it) {
  const sink = it.sink_state !== "active" && it.sink_state;
  const notes = [
    sink ? `webhook ${sink}` : kindOf(it),
    it.lag !== 0 && `lag ${count(it.lag)}`,
    it.dead_letters && counted(it.dead_letters, "dead letter"),
  ];
  const tone = it.dead_letters ? "bad" : it.lag === 0 && !sink ? "plain" : "warn";
  return { name: it.name, note: notes.filter(Boolean).join(" · "), href: addressOf(it), tone };
}

/** @typedef {Awaited<ReturnType<typeof load>>["entries"][number]} Entry */

/** @param {Entry} entry */
function readerBoxes({ row, subscriptions }) {
  const shown = subscriptions.slice(0, SUBSCRIPTIONS).map(readerBox);
  const more = Math.max(subscriptions.length, row.subscriptions) - shown.length;
  if (more > 0)
    shown.push({ name: `${count(more)} more`, note: "not drawn", href: to.topic(row.topic.name), tone: "plain" });
  return shown;
}

/**
 * The same for a narrow screen.
 * @param {Entry} entry
 */
function listed(entry) {
  const [{ row, sources }, { name }] = [entry, entry.row.topic];
  const from =
    sources
      ?.slice(0, SOURCES)
      .map(({ source }) => source)
      .join(", ") ?? "unknown sources";
  const more = sources && sources.length > SOURCES && ` and ${count(sources.length - SOURCES)} more`;
  const readers = readerBoxes(entry).map((it) => link(it.href, badge(it.tone, `→ ${it.name}: ${it.note}`)));
  const head = html("div", { class: "row" }, named(name, to.topic(name)), partitionTrouble(row));
  return html(
    "li",
    { "data-key": name },
    html("div", { class: "body" }, head, from && faint("From ", from, more), html("div", { class: "row" }, readers)),
  );
}

/** @param {Entry[]} entries */
function diagram(entries) {
  /** @type {Map<string, {row: number, types: Set<string>}>} */
  const publishers = new Map();
  /** @type {[Element[], Element[]]} */
  const [curves, boxes] = [[], []];
  let next = 0;
  for (const entry of entries) {
    const [{ row: topic, sources: all }, { name, link: mirroredBy }] = [entry, entry.row.topic];
    const [sources, shown] = [all?.slice(0, SOURCES) ?? [], readerBoxes(entry)];
    const fresh = sources.filter(({ source }) => !publishers.has(source));
    const unsaid = all
      ? all.length > SOURCES && { name: `${count(all.length - SOURCES)} more`, note: "not drawn" }
      : { name: "Unknown", note: "its events cannot be read" };
    const senders = fresh.length + Number(Boolean(unsaid));
    const middle = next + (Math.max(1, shown.length, senders) - 1) / 2;
    const first = middle - (senders - 1) / 2;
    fresh.forEach(({ source }, at) => publishers.set(source, { row: first + at, types: new Set() }));
    for (const { source, types } of sources) {
      const publisher = publishers.get(source);
      types.forEach((type) => publisher?.types.add(type));
      curves.push(curve(["source", publisher?.row ?? 0], ["topic", middle], "first"));
    }
    if (unsaid) {
      curves.push(curve(["source", first + fresh.length], ["topic", middle], "plain"));
      boxes.push(box("source", first + fresh.length, unsaid));
    }
    const trouble = partitionTrouble(topic);
    const notes = [
      trouble && trouble.textContent,
      topic.events === null ? "size unknown" : `${short(topic.events)} stored`,
      mirroredBy && `mirror, by link ${mirroredBy}`,
    ];
    boxes.push(
      box("topic", middle, {
        name,
        note: notes.filter(Boolean).join(" · "),
        href: to.topic(name),
        tone: trouble ? "bad" : "first",
      }),
    );
    shown.forEach((content, at) => {
      const row = middle + at - (shown.length - 1) / 2;
      curves.push(curve(["topic", middle], ["subscription", row], content.tone));
      boxes.push(box("subscription", row, content));
    });
    next = 2 * middle - next + 1.25;
  }
  const senders = [...publishers].map(([name, { row, types }]) =>
    box("source", row, { name, note: [...types].sort().join(", ") }),
  );
  const titles = Object.values(LEFT).map((x, at) =>
    svg("text", { x, y: 14, class: "note" }, ["Publishers", "Topics", "Subscriptions"][at]),
  );
  return html(
    "div",
    { class: "scroll" },
    svg("svg", { class: "map", viewBox: `0 0 ${WIDTH} ${TOP + (next - 0.4) * ROW}` }, titles, curves, senders, boxes),
  );
}

/** @param {Visit} visit */
export function mapPage(visit) {
  const { main, query, left } = visit;
  const view = live(
    left,
    { everyMs: 10_000 },
    () => load(query.get("search")),
    ({ topics, readers, entries }) => {
      if (topics.total === 0) return [gettingStarted()];
      const unlisted = topics.matched - entries.length;
      return [
        unlisted > 0 &&
          notice(
            "first",
            `${counted(unlisted, "topic")} left out`,
            `These are the ${TOPICS} worst off. Search by name to draw others.`,
          ),
        missingGroups(readers),
        card(
          "Who publishes and who consumes",
          null,
          entries.length > 0 ? diagram(entries) : empty("Nothing matches the search"),
          items(entries.map(listed), "map-list"),
          footer(faint(`Publishers are the sources of each topic's newest ${EVENTS} events.`), withinGrants()),
        ),
      ];
    },
  );
  main.append(
    heading("Map", [], toolbar(filters(visit, view.reload, []).field("search", "Search topics by name"))),
    view.element,
  );
}
