// One flow as a tree of causes and effects, with what became of each event in each subscription.

/** @import {Child} from "./dom.js" */
/** @import {Tone} from "./parts.js" */
/** @import {Delivery, Trace, TracedEvent, Visit} from "./types.js" */

import { actionButton } from "./actions.js";
import { getEvents, url } from "./api.js";
import { may } from "./caller.js";
import { html } from "./dom.js";
import { eventDetails, readEvent, reasonText } from "./event.js";
import { count, counted, duration, time } from "./format.js";
import { letterActions } from "./letters.js";
import { live } from "./live.js";
import { badge, card, code, dotted, empty, faint, heading, items, link, notice, tiles, when } from "./parts.js";
import { to } from "./places.js";

/** @type {Record<string, [Tone, string]>} By a delivery's outcome or else its state, in the order of their claim on the reader. */
const FATES = {
  dead_lettered: ["bad", "dead-lettered"],
  retrying: ["warn", "retrying"],
  waiting: ["first", "waiting"],
  expired: ["warn", "expired"],
  purged: ["warn", "purged from the dead letters"],
  skipped: ["plain", "skipped by a start or a seek"],
  settled: ["plain", "settled, no record how"],
  acked: ["good", "acked"],
  filtered: ["plain", "filtered out"],
};
/** Deeper events are indented no further. */
const LEVELS = 12;
const DELIVERIES = 12;

/** @param {Delivery} delivery */
const fateOf = ({ state, outcome }) => outcome ?? state;

/**
 * One that has failed has a line of its own, with why, and what comes next.
 * @type {(traced: TracedEvent, delivery: Delivery) => HTMLElement}
 */
function deliveryView({ topic, partition, offset, event }, delivery) {
  const { subscription: name, topics, subscriber, state, attempts, replayed, reason, retry_at, sequence } = delivery;
  const [subscription, place] = [
    { name, topic, topics },
    { subscriber, partition, offset, topic },
  ];
  const [tone, fate] = FATES[fateOf(delivery)] ?? ["plain", fateOf(delivery)];
  const who = subscriber === null ? name : `${name} / ${subscriber}`;
  const text = `${who}: ${fate}${attempts > 0 ? ` after ${counted(attempts, "attempt")}` : ""}${replayed ? ", replayed" : ""}`;
  const label = link(
    state === "dead_lettered" ? to.letter(subscription, place) : to.subscription(subscription),
    badge(tone, text),
  );
  const key = [topics, name, subscriber].join(" ");
  if (state !== "dead_lettered" && state !== "retrying") return html("div", { "data-key": key }, label);
  const replay =
    sequence !== undefined &&
    may("subscribe", topic, name) &&
    letterActions(subscription, { ...place, sequence }, readEvent(event).id).replay;
  const next =
    retry_at &&
    (Date.parse(retry_at) > Date.now() ? faint("Next attempt ", when(retry_at)) : faint("The next attempt is due"));
  return html(
    "div",
    { class: "failure", "data-key": key },
    html("div", { class: "row" }, label, next, replay && actionButton(replay, "small")),
    reason ? reasonText(reason) : faint("The reason was not kept."),
  );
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

/** @type {(trace: Trace, startMs: number) => HTMLElement[]} */
const tree = ({ events, gaps }, startMs) =>
  events.map((traced, index) => {
    const { topic, partition, offset, stored_at, cause, depth, event, children, deliveries: all } = traced;
    const rank = (/** @type {Delivery} */ it) => Object.keys(FATES).indexOf(fateOf(it));
    const deliveries = all.toSorted((a, b) => rank(a) - rank(b)).slice(0, DELIVERIES);
    const hidden = traced.deliveries_omitted + all.length - deliveries.length;
    const isInDoubt = gaps.some((gap) => gap.topic === topic && gap.partition === partition);
    const causeId = () => code(String(readEvent(event).causationid));
    return html(
      "li",
      { "data-key": [topic, partition, offset].join(), "aria-level": depth + 1 },
      html("span", { class: "position", title: time(stored_at) }, `+${duration(Date.parse(stored_at) - startMs)}`),
      rails(events, index),
      html(
        "div",
        { class: children.length > 0 ? "body cause" : "body" },
        eventDetails(event, traced),
        html(
          "p",
          { class: "about" },
          dotted(
            link(to.event(topic, partition, offset), `${topic}, partition ${partition}, offset ${count(offset)}`),
            all.length + hidden === 0 && "no subscription",
          ),
          cause === "missing" && [" · Its cause, ", causeId(), ", is not in this trace."],
          cause === "cycle" && [" · A cycle: its cause, ", causeId(), ", follows from it."],
        ),
        html(
          "div",
          { class: "row deliveries" },
          deliveries.map((delivery) => deliveryView(traced, delivery)),
          hidden > 0 && faint(`${count(hidden)} ${deliveries.length > 0 ? "more " : ""}not shown`),
          isInDoubt && badge("plain", "may be out of date"),
        ),
      ),
    );
  });

/** @type {(trace: Trace) => Child[]} Why the trace may not be the whole truth. */
function doubts({ events, truncated, gaps, gaps_omitted, restricted }) {
  const [first, unread] = [gaps[0], gaps.length + gaps_omitted];
  const causes = [
    first &&
      `${counted(unread, "partition")} could not be read in full, such as partition ${first.partition} of ${first.topic}: ${first.reason}. `,
    restricted && "Only the topics that this token may consume were searched. ",
    truncated && `The flow has more events than these first ${count(events.length)}. `,
    events.some((it) => it.deliveries_omitted > 0) && "Some deliveries are left out. ",
  ];
  return causes.filter(Boolean);
}

/** @param {Trace} trace */
function draw(trace) {
  const [{ events }, causes] = [trace, doubts(trace)];
  const partial = causes.length > 0 && notice("warn", "Partial view", ...causes);
  if (events.length === 0) {
    const none = partial
      ? empty("Nothing was found in the part that was searched", "The flow may be in the rest.")
      : empty("No stored event has this correlation id", "It may be misspelt, or past its retention.");
    return [partial, html("div", { class: "card" }, none)];
  }
  const times = events.map(({ stored_at }) => Date.parse(stored_at));
  const [startMs, fates] = [Math.min(...times), events.flatMap(({ deliveries }) => deliveries.map(fateOf))];
  const having = (/** @type {string[]} */ ...wanted) => fates.filter((fate) => wanted.includes(fate)).length;
  // In a partial view, none seen is not none.
  const seen = (/** @type {number} */ many) =>
    !partial ? count(many) : many > 0 ? `at least ${count(many)}` : "unknown";
  const [open, unhandled, dead] = [
    having("waiting", "retrying"),
    having("expired", "purged", "skipped"),
    having("dead_lettered"),
  ];
  return [
    partial,
    tiles([
      ["Events", seen(events.length)],
      ["Acked", seen(having("acked"))],
      ["Open", seen(open), open > 0 && "warn"],
      ["Ended without an ack", seen(unhandled), unhandled > 0 && "warn"],
      ["Dead letters", seen(dead), dead > 0 && "bad"],
    ]),
    card(
      "Causes and effects",
      faint(`From ${time(startMs)}, for ${duration(Math.max(...times) - startMs)}`),
      items(tree(trace, startMs), "tree"),
    ),
  ];
}

/** @param {Visit} visit */
export function tracePage({ main, names: [id = ""], left }) {
  main.append(
    heading(id, ["Trace"]),
    live(left, { everyMs: 2000 }, () => getEvents(url`/v1/trace/${id}`), draw).element,
  );
}
