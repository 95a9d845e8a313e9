// One subscription with its dead letters and cursors.

/** @import {DeadLetter, Sink, Subscription, Visit} from "./types.js" */

import { get, url } from "./api.js";
import { html } from "./dom.js";
import { count, counted, duration, time } from "./format.js";
import { letterItem, replayLetters } from "./letters.js";
import { live } from "./live.js";
import { card, empty, faint, heading, kindOf, lagCell, link, notice, table, tiles, to } from "./parts.js";

const LETTERS = 25;
const CURSORS = 100;

/** @param {Subscription} subscription */
function cursorCard({ topic, mode, cursors }) {
  const shown = cursors.toSorted((a, b) => (b.lag ?? 0) - (a.lag ?? 0)).slice(0, CURSORS);
  const named = mode !== "load_balance";
  const rows = shown.map((cursor) => [
    ...(named ? [cursor.subscriber] : []),
    `Partition ${cursor.partition}`,
    cursor.holder === null ? faint(cursor.lag === null ? "Unknown" : "Nobody") : `Node ${cursor.holder}`,
    cursor.lag ? link(to.events(topic, cursor.partition, cursor.offset), count(cursor.offset)) : count(cursor.offset),
    count(cursor.end_offset),
    lagCell(cursor.lag, shown[0]?.lag ?? 0),
  ]);
  const columns = [
    ...(named ? ["Subscriber"] : []),
    "Partition",
    "Lease held by",
    "#First unsettled",
    "#Next offset",
    "#Lag",
  ];
  const none = empty("No subscribers yet", "A subscriber gets its cursors with its first pull.");
  const more = cursors.length > CURSORS && html("footer", {}, `These are the ${CURSORS} that are furthest behind.`);
  return card("Cursors", null, rows.length > 0 ? table(columns, rows) : none, more);
}

/** @param {Subscription} subscription */
function terms(subscription) {
  const { ordered, max_attempts, ack_timeout_ms, filters, filter_errors, last_filter_error } = subscription;
  const rules = [
    kindOf(subscription),
    ordered && "ordered",
    counted(max_attempts, "attempt"),
    `${duration(ack_timeout_ms)} to ack`,
  ];
  return html(
    "p",
    { class: "faint" },
    rules.filter(Boolean).join(" · "),
    filters.length > 0 && [" · filters ", html("code", {}, JSON.stringify(filters))],
    filter_errors > 0 && ` · ${counted(filter_errors, "event")} passed over for a filter error: ${last_filter_error}`,
  );
}

const SINK_STATES = {
  active: "Events are sent as they come.",
  failing: "Its latest request failed.",
  paused: "The receiver is down or overloaded. Events wait, and it is probed until it answers.",
  held: "It came from a backup. Events wait until the operator runs weirline restore --resume.",
  suspended: "The receiver answered 410. Events wait until the sink is given again.",
  revoked: "The token that set it up was revoked. Events wait until someone gives the sink again.",
};

/** @param {Sink} sink */
const sinkNotice = ({ url: target, state, suspended_because, last_error, last_error_at }) =>
  notice(
    state === "active" ? "good" : state === "suspended" ? "bad" : "warn",
    `Webhook ${state}`,
    html("code", {}, target),
    " ",
    SINK_STATES[suspended_because === "token_revoked" ? "revoked" : state],
    ...(last_error_at ? [" Last error: ", last_error, faint(` · ${time(last_error_at)}`)] : []),
  );

/** @param {Visit} visit */
export function subscriptionPage({ main, names: [topic = "", name = ""], query, left }) {
  const [path, after, id] = [url`/v1/topics/${topic}/subscriptions/${name}`, query.get("after"), query.get("id") ?? ""];
  const address = (/** @type {string} */ wanted) => to.subscription(topic, name) + url`?id=${wanted}`;

  async function load() {
    /** @type {[Subscription, {dead_letters: DeadLetter[], next: string | null}]} */
    const [subscription, page] = await Promise.all([
      get(path),
      get(path + url`/dead-letters?order=newest&event_id=${id}&max=${LETTERS}&after=${after ?? ""}`),
    ]);
    return { subscription, letters: page.dead_letters, next: page.next };
  }

  /** @type {(selection: object) => Promise<void>} */
  const replay = (selection) => replayLetters(topic, name, selection).then(view.refresh);

  /** @param {Awaited<ReturnType<typeof load>>} loaded */
  function draw({ subscription, letters, next }) {
    const { lag, dead_letters, exhausted, expired, dropped } = subscription;
    const replayAll = () => confirm(`Deliver ${counted(dead_letters, "dead letter")} to ${name} again?`) && replay({});
    const pages = [after && link(address(id), "Newest"), next && link(address(id) + url`&after=${next}`, "Older")];
    const items = letters.map((letter) => letterItem(topic, name, letter, replay));
    const none = id
      ? empty("None has this event id", link(to.subscription(topic, name), "Show all"))
      : empty(after ? "No more" : "None", "An event lands here when its last attempt fails.");
    return [
      terms(subscription),
      subscription.sink && sinkNotice(subscription.sink),
      exhausted > 0 &&
        notice(
          "warn",
          "Dead letters wait",
          `No attempt is left for ${counted(exhausted, "unsettled event")}. If this lasts, see whether the tenant is at its quota of stored bytes.`,
        ),
      tiles([
        ["Lag", count(lag), lag !== 0 && "warn"],
        ["Dead letters", count(dead_letters), dead_letters > 0 && "bad"],
        ["Expired", count(expired)],
        ["Lost to retention", count(dropped), dropped > 0 && "bad"],
      ]),
      card(
        "Dead letters",
        dead_letters > 0 && !id && html("button", { class: "primary", click: replayAll }, "Replay all"),
        items.length > 0 ? html("ol", { class: "items" }, items) : none,
        pages.some(Boolean) && html("footer", { class: "row" }, pages),
      ),
      cursorCard(subscription),
    ];
  }

  const view = live(left, 2000, load, draw);
  const label = "Find a dead letter by event id";
  const field = html("input", { type: "search", "aria-label": label, placeholder: label, value: id });
  const submit = (/** @type {Event} */ event) => {
    event.preventDefault();
    location.hash = address(field.value);
  };
  const form = html("form", { class: "row", submit }, field, html("button", {}, "Find"));
  main.append(heading(name, [link("#/topics", "Topics"), link(to.topic(topic), topic)], form), view.element);
}
