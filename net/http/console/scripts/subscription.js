// One subscription with its dead letters and cursors, and the list of all that have dead letters.

/** @import {Catalog} from "./catalog.js" */
/** @import {DeadLetter, Sink, Subscription, Visit} from "./types.js" */

import { get, messageOf, post, url } from "./api.js";
import { loadCatalog } from "./catalog.js";
import { html } from "./dom.js";
import { count, counted, duration, time } from "./format.js";
import { live } from "./live.js";
import {
  card,
  empty,
  eventDetails,
  faint,
  heading,
  kindOf,
  lagCell,
  link,
  notice,
  subscriptionTable,
  table,
  tiles,
  to,
  toast,
  traceLink,
  unlistedNote,
} from "./parts.js";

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
  const [path, here, after] = [
    url`/v1/topics/${topic}/subscriptions/${name}`,
    to.subscription(topic, name),
    query.get("after"),
  ];

  async function load() {
    /** @type {[Subscription, {dead_letters: DeadLetter[], next: string | null}]} */
    const [subscription, page] = await Promise.all([
      get(path),
      get(path + url`/dead-letters?max=${LETTERS}&after=${after ?? ""}`),
    ]);
    return { subscription, letters: page.dead_letters, next: page.next };
  }

  /** @param {object} selection */
  async function replay(selection) {
    try {
      toast(`Replayed ${counted((await post(`${path}/dead-letters/replay`, selection)).replayed, "dead letter")}.`);
    } catch (error) {
      toast(`The replay failed: ${messageOf(error)}`);
    }
    await view.refresh();
  }

  /** @param {DeadLetter} letter */
  function letterItem({ partition, offset, subscriber, attempts, reason, time: buried, event }) {
    const facts = [
      counted(attempts, "attempt"),
      time(buried),
      `partition ${partition}, offset ${count(offset)}`,
      subscriber && `for ${subscriber}`,
    ];
    return html(
      "li",
      { "data-key": [subscriber, partition, offset].join() },
      html(
        "div",
        { class: "body" },
        eventDetails(event),
        html("p", { class: "reason" }, reason),
        faint(facts.filter(Boolean).join(" · ")),
      ),
      html(
        "div",
        { class: "row" },
        traceLink(event),
        html("button", { click: () => replay({ subscriber, partition, offsets: [offset] }) }, "Replay"),
      ),
    );
  }

  /** @param {Awaited<ReturnType<typeof load>>} loaded */
  function draw({ subscription, letters, next }) {
    const { lag, dead_letters, expired, dropped } = subscription;
    const replayAll = () => confirm(`Deliver ${counted(dead_letters, "dead letter")} to ${name} again?`) && replay({});
    const pages = [after && link(here, "First page"), next && link(here + url`?after=${next}`, "Next page")];
    return [
      terms(subscription),
      subscription.sink && sinkNotice(subscription.sink),
      tiles([
        ["Lag", count(lag), lag !== 0 && "warn"],
        ["Dead letters", count(dead_letters), dead_letters > 0 && "bad"],
        ["Expired", count(expired)],
        ["Lost to retention", count(dropped), dropped > 0 && "bad"],
      ]),
      card(
        "Dead letters",
        dead_letters > 0 && html("button", { class: "primary", click: replayAll }, "Replay all"),
        letters.length > 0
          ? html("ol", { class: "items" }, letters.map(letterItem))
          : empty(after ? "No more" : "None", "An event lands here when its last attempt fails."),
        pages.some(Boolean) && html("footer", { class: "row" }, pages),
      ),
      cursorCard(subscription),
    ];
  }

  const view = live(left, 2000, load, draw);
  main.append(heading(name, [link("#/topics", "Topics"), link(to.topic(topic), topic)]), view.element);
}

/** @param {Catalog} catalog */
function troubled({ entries, unlisted }) {
  const found = entries.flatMap((entry) => entry.subscriptions).filter((it) => it.dead_letters > 0);
  found.sort((a, b) => b.dead_letters - a.dead_letters);
  const content =
    found.length > 0
      ? subscriptionTable(found, "Topic")
      : empty("None", "An event becomes a dead letter when its last attempt fails.");
  return [
    card("By subscription", found.length > 0 && faint("Open one to see and replay them"), content),
    unlistedNote(unlisted),
  ];
}

/** @param {Visit} visit */
export function deadLettersPage({ main, left }) {
  main.append(heading("Dead letters"), live(left, 3000, () => loadCatalog(), troubled).element);
}
