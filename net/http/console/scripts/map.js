// Who publishes and who consumes. Publishers are known by the `source` of each topic's newest events.

/** @import {Entry} from "./catalog.js" */
/** @import {Tone} from "./parts.js" */
/** @import {EventPage, Topic, Visit} from "./types.js" */

import { get, mapLimited, url } from "./api.js";
import { loadCatalog, storedBytes, storedEvents } from "./catalog.js";
import { html, svg } from "./dom.js";
import { count, counted, short } from "./format.js";
import { live } from "./live.js";
import { card, empty, faint, heading, kindOf, to, unlistedNote } from "./parts.js";

const TOPICS = 30;
/** How much of a topic is sampled, and how much of it is drawn. */
const [PARTITIONS, EVENTS, SAMPLE_BYTES, SOURCES, SUBSCRIPTIONS] = [8, 50, 256 << 10, 5, 12];
const [WIDTH, BOX_WIDTH, BOX_HEIGHT, ROW, TOP] = [1160, 290, 48, 60, 30];
const LEFT = { source: 1, topic: (WIDTH - BOX_WIDTH) / 2, subscription: WIDTH - BOX_WIDTH - 1 };

/**
 * The commonest sources among a topic's newest events, each with a type that it sends.
 * @param {Topic} topic
 */
async function sourcesOf(topic) {
  const filled = (topic.partition_states ?? []).filter((state) => state.end_offset !== state.start_offset);
  const led = { ...topic, partition_states: filled };
  const most = Math.min(EVENTS, Math.ceil((SAMPLE_BYTES * (storedEvents(led) ?? 0)) / (storedBytes(led) || 1)) || 1);
  /** @type {Map<string, {source: string, types: string[], events: number}>} */
  const seen = new Map();
  for (const { partition, end_offset } of filled.slice(0, PARTITIONS)) {
    const offset = Math.max(0, (end_offset ?? 0) - most);
    /** @type {EventPage} */
    const page = await get(url`/v1/topics/${topic.name}/partitions/${partition}/events?offset=${offset}&max=${most}`);
    for (const {
      event: { source, type },
    } of page.events) {
      const { types, events } = seen.get(source) ?? { types: [], events: 0 };
      seen.set(source, { source, types: [...new Set([...types, type])], events: events + 1 });
    }
  }
  return [...seen.values()].sort((a, b) => b.events - a.events).slice(0, SOURCES);
}

async function load() {
  const { entries, unlisted } = await loadCatalog("", TOPICS);
  return {
    unlisted,
    entries: await mapLimited(entries, async (entry) => ({ ...entry, sources: await sourcesOf(entry.topic) })),
  };
}

/** @type {(text: string, most: number) => string} */
const clip = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);

/**
 * @param {keyof typeof LEFT} column
 * @param {number} row
 * @param {{name: string, note: string, href?: string, tone?: Tone}} content
 */
const box = (column, row, { name, note, href, tone }) =>
  svg(
    href ? "a" : "g",
    { href, class: tone, transform: `translate(${LEFT[column]} ${TOP + row * ROW})` },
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

/** @param {(Entry & {sources: Awaited<ReturnType<typeof sourcesOf>>})[]} entries */
function diagram(entries) {
  /** @type {Map<string, {row: number, types: Set<string>}>} */
  const publishers = new Map();
  /** @type {[Element[], Element[]]} */
  const [curves, boxes] = [[], []];
  let next = 0;
  for (const { topic, subscriptions, sources } of entries) {
    const shown = subscriptions.toSorted((a, b) => b.dead_letters - a.dead_letters).slice(0, SUBSCRIPTIONS);
    const fresh = sources.filter(({ source }) => !publishers.has(source));
    const middle = next + (Math.max(1, shown.length, fresh.length) - 1) / 2;
    fresh.forEach(({ source }, at) =>
      publishers.set(source, { row: middle + at - (fresh.length - 1) / 2, types: new Set() }),
    );
    for (const { source, types } of sources) {
      const publisher = publishers.get(source);
      types.forEach((type) => publisher?.types.add(type));
      curves.push(curve(["source", publisher?.row ?? 0], ["topic", middle], "first"));
    }
    const stored = storedEvents(topic);
    const note = `${stored === null ? "size unknown" : `${short(stored)} stored`} · ${counted(subscriptions.length, "subscription")}`;
    boxes.push(box("topic", middle, { name: topic.name, note, href: to.topic(topic.name), tone: "first" }));
    shown.forEach((it, at) => {
      const [row, tone] = [
        middle + at - (shown.length - 1) / 2,
        /** @type {Tone} */ (it.dead_letters > 0 ? "bad" : it.lag === 0 ? "plain" : "warn"),
      ];
      const facts = [
        kindOf(it),
        it.lag !== 0 && `lag ${count(it.lag)}`,
        it.dead_letters > 0 && counted(it.dead_letters, "dead letter"),
      ];
      curves.push(curve(["topic", middle], ["subscription", row], tone));
      boxes.push(
        box("subscription", row, {
          name: it.name,
          note: facts.filter(Boolean).join(" · "),
          href: to.subscription(it.topic, it.name),
          tone,
        }),
      );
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
export function mapPage({ main, left }) {
  const view = live(left, 10_000, load, ({ entries, unlisted }) => [
    card(
      "Who publishes and who consumes",
      faint("Publishers are the commonest sources of the newest events"),
      entries.length > 0 ? diagram(entries) : empty("No topics yet", html("code", {}, "weirline topic create orders")),
    ),
    unlistedNote(unlisted),
  ]);
  main.append(heading("Map"), view.element);
}
