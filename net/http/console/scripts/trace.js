// One flow as a tree of causes and effects, with what became of each event in each subscription.

/** @import {Tone} from "./parts.js" */
/** @import {Delivery, Trace, TracedEvent, Visit} from "./types.js" */

import { get, url } from "./api.js";
import { html } from "./dom.js";
import { bytes, count, counted, duration, time } from "./format.js";
import { live } from "./live.js";
import { badge, card, empty, eventDetails, faint, heading, link, notice, tiles, to } from "./parts.js";

/** @type {Record<Delivery["state"], Tone>} In the order of their claim on the reader. */
const TONES = { dead_lettered: "bad", retrying: "warn", waiting: "first", settled: "good", filtered: "plain" };
/** Deeper events are indented no further. */
const LEVELS = 12;
const DELIVERIES = 12;

/**
 * @param {Pick<TracedEvent, "topic" | "partition" | "offset">} place
 * @param {Delivery} delivery
 */
function deliveryBadge({ topic, partition, offset }, { subscription, subscriber, state, outcome, attempts, replayed }) {
  const more = [
    outcome && `, ${outcome}`,
    attempts > 0 && ` after ${counted(attempts, "attempt")}`,
    replayed && ", replayed",
  ]
    .filter(Boolean)
    .join("");
  const text = `${subscription}${subscriber === null ? "" : ` / ${subscriber}`}: ${state.replace("_", "-")}${more}`;
  const target =
    state === "dead_lettered"
      ? to.deadLetter(topic, subscription, { subscriber, partition, offset })
      : to.subscription(topic, subscription);
  return link(target, badge(outcome && outcome !== "acked" ? "plain" : TONES[state], text));
}

/**
 * The lines at the left of an event: one for each level, which goes on down where a later sibling waits.
 * @param {TracedEvent[]} events
 * @param {number} index
 */
function rails(events, index) {
  const all = [];
  for (let at = index, parent; typeof (parent = events[at]?.parent) === "number" && all.length < LEVELS; at = parent) {
    const goesOn = events[parent]?.children.at(-1) !== at;
    all.unshift(
      html("span", { class: ["rail", at === index && "turn", goesOn && "through"].filter(Boolean).join(" ") }),
    );
  }
  return all;
}

/**
 * @param {TracedEvent[]} events
 * @param {number} startMs
 */
const tree = (events, startMs) =>
  events.map(({ topic, partition, offset, stored_at, cause, depth, event, ...rest }, index) => {
    const order = Object.keys(TONES);
    const deliveries = rest.deliveries
      .toSorted((a, b) => order.indexOf(a.state) - order.indexOf(b.state))
      .slice(0, DELIVERIES);
    const hidden = rest.deliveries_omitted + rest.deliveries.length - deliveries.length;
    const stored = to.events(topic, partition, offset);
    const omitted =
      rest.data_omitted_bytes !== undefined && link(stored, `See its ${bytes(rest.data_omitted_bytes)} of data`);
    const reasons = new Set(deliveries.flatMap(({ reason }) => reason ?? []));
    return html(
      "li",
      { "data-key": [topic, partition, offset].join(), "aria-level": depth + 1 },
      html("span", { class: "position", title: time(stored_at) }, `+${duration(Date.parse(stored_at) - startMs)}`),
      rails(events, index),
      html(
        "div",
        { class: rest.children.length > 0 ? "body cause" : "body" },
        eventDetails(event, omitted),
        html(
          "div",
          { class: "row facts" },
          link(stored, `${topic}/${partition}@${offset}`),
          deliveries.map((delivery) => deliveryBadge({ topic, partition, offset }, delivery)),
          hidden > 0 && faint(`and ${count(hidden)} more`),
          deliveries.length === 0 && faint("no subscription"),
        ),
        [...reasons].map((reason) => html("p", { class: "reason facts" }, reason)),
        cause === "missing" &&
          html(
            "p",
            { class: "faint facts" },
            "Its cause, ",
            html("code", {}, String(event.causationid)),
            ", is not in this trace.",
          ),
        cause === "cycle" &&
          html(
            "p",
            { class: "faint facts" },
            "A cycle: its cause, ",
            html("code", {}, String(event.causationid)),
            ", follows from it.",
          ),
      ),
    );
  });

/** @param {Trace} trace */
function draw({ events, truncated, gaps }) {
  const more = gaps.length > 3 && ` And ${count(gaps.length - 3)} more.`;
  const named = gaps
    .slice(0, 3)
    .map(({ topic, partition, reason }) => `Partition ${partition} of ${topic}: ${reason}.`);
  const lacking = gaps.length > 0 && notice("warn", "Incomplete", named.join(" "), more);
  if (events.length === 0) {
    const why = "It may be misspelt, past its retention, or in a topic that this token may not consume.";
    return [lacking, html("div", { class: "card" }, empty("No stored event has this correlation id", why))];
  }
  const times = events.map(({ stored_at }) => Date.parse(stored_at));
  const startMs = Math.min(...times);
  const states = events.flatMap(({ deliveries }) => deliveries.map(({ state }) => state));
  const having = (/** @type {string[]} */ ...wanted) => states.filter((state) => wanted.includes(state)).length;
  const [open, dead] = [having("waiting", "retrying"), having("dead_lettered")];
  return [
    lacking,
    truncated && notice("warn", "Cut short", `The flow has more events than these first ${count(events.length)}.`),
    tiles([
      ["Events", count(events.length)],
      ["First to last", duration(Math.max(...times) - startMs)],
      ["Deliveries settled", count(having("settled"))],
      ["Deliveries open", count(open), open > 0 && "warn"],
      ["Dead letters", count(dead), dead > 0 && "bad"],
    ]),
    card(
      "Causes and effects",
      faint(`Began ${time(new Date(startMs).toISOString())}`),
      html("ol", { class: "items tree" }, tree(events, startMs)),
    ),
  ];
}

/** @param {Visit} visit */
export function tracePage({ main, names: [id = ""], left }) {
  main.append(heading(id, ["Trace"]), live(left, 2000, () => get(url`/v1/trace/${id}`), draw).element);
}
