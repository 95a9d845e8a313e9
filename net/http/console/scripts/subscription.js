// One subscription: its state, who consumes it, its cursors and its replays.

/** @import {Child} from "./dom.js" */
/** @import {Named} from "./places.js" */
/** @import {Consumers, Replay, Sink, Subscription, Visit} from "./types.js" */

import { actionButton } from "./actions.js";
import { call, get, unknown } from "./api.js";
import { may } from "./caller.js";
import { command, weirline } from "./commands.js";
import { html } from "./dom.js";
import { reasonText } from "./event.js";
import { count, counted, duration } from "./format.js";
import { live } from "./live.js";
import {
  badge,
  card,
  code,
  dotted,
  empty,
  facts,
  faint,
  figure,
  footer,
  heading,
  lagCells,
  link,
  named,
  notice,
  table,
  tabs,
  tiles,
  when,
} from "./parts.js";
import { api, to } from "./places.js";
import { SINK_TONES, kindOf, rowOfSubscription } from "./rows.js";

const [CURSORS, CONSUMERS, TOPICS] = [100, 50, 20];

/**
 * The subscription that an address names. One over many topics has no topic there, and its pattern is not known yet.
 * @type {(visit: Visit) => Named}
 */
export const subscriptionOf = ({ names: [topic = "", name = ""] }) => ({ topic, name, topics: topic ? null : "*" });

/** @param {Named} subscription */
export const subscriptionCrumbs = ({ topic, topics }) =>
  topics ? [link("#/subscriptions", "Subscriptions")] : [link("#/topics", "Topics"), link(to.topic(topic), topic)];

/** @type {(subscription: Named, current: string) => HTMLElement[]} */
export const subscriptionFrame = (subscription, current) => [
  heading(subscription.name, subscriptionCrumbs(subscription)),
  tabs(current, [
    ["Status", to.subscription(subscription)],
    ["Dead letters", to.letters(subscription)],
  ]),
];

const SINK_STATES = {
  active: "Events are sent as they come.",
  failing: "Its latest request failed. It goes on by itself with the next that succeeds.",
  paused:
    "The receiver is down or overloaded. Events wait, and it resumes by itself when a probe is answered. To try at once, give the sink again:",
  held: "It came from a backup or through a link. Events wait until the link is promoted, or the operator releases the restore:",
  suspended: "The receiver answered 410 Gone, and events wait. To resume, give the sink again:",
  secrets_missing:
    "A link brought it without its secrets, and events wait. To resume, give the sink again with its whole URL, secret and headers:",
  token_revoked:
    "The token that set it up was revoked, and events wait. To resume, give the sink again with a valid token:",
};

/** @type {(subscription: Subscription, sink: Sink) => HTMLElement} */
function sinkNotice({ topic, name }, { url, state, suspended_because, last_error, last_error_at, retry_at }) {
  const resume =
    state === "held" ? weirline("restore", "--resume") : weirline("subscription", "update", topic, name, "--sink", url);
  return notice(
    SINK_TONES[state],
    `Webhook ${state}`,
    SINK_STATES[state === "suspended" && suspended_because && suspended_because !== "gone" ? suspended_because : state],
    state !== "active" && state !== "failing" && command(resume),
    facts([
      ["URL", code(url)],
      last_error_at !== null && ["Last error", reasonText(last_error ?? ""), faint(when(last_error_at))],
      retry_at !== null && ["Asked to wait until", when(retry_at)],
    ]),
  );
}

/** @param {Consumers} found */
function consumerCard({ consumers, complete }) {
  const hasSubscribers = consumers.some((it) => it.subscriber !== null);
  const rows = table(
    ["@From", hasSubscribers && "@Subscriber", "Kind", "~At node", "#Open", "~#Idle"],
    consumers
      .slice(0, CONSUMERS)
      .map((it) => [
        [it.subscriber, it.address, it.kind].join(" "),
        named(it.address ?? "The node itself"),
        named(it.subscriber ?? ""),
        it.kind,
        it.nodes.join(", "),
        count(it.open_deliveries),
        it.idle_ms < 1000 ? "active" : duration(Math.round(it.idle_ms / 1000) * 1000),
      ]),
  );
  const none = complete ? empty("Nobody is consuming now") : empty("None at the nodes that answered");
  const more = consumers.length > CONSUMERS && faint(`And ${count(consumers.length - CONSUMERS)} more.`);
  return card(
    "Consumers",
    !complete && badge("warn", "partial view"),
    rows,
    consumers.length === 0 && none,
    footer(more),
  );
}

/** @param {Subscription} subscription */
function cursorCard({ topic, topics, mode, cursors }) {
  const shown = cursors.toSorted((a, b) => (b.lag ?? Number.MAX_VALUE) - (a.lag ?? Number.MAX_VALUE)).slice(0, CURSORS);
  const lagCell = lagCells(shown);
  const rows = table(
    [
      mode !== "load_balance" && "@Subscriber",
      Boolean(topics) && "@Topic",
      "Partition",
      "~Lease held by",
      "#First unsettled",
      "~#Next offset",
      "#Lag",
    ],
    shown.map(({ subscriber, topic: own = topic, partition, holder, offset, end_offset, lag }) => [
      [subscriber, own, partition].join(" "),
      named(subscriber ?? ""),
      named(own, to.topic(own)),
      `${partition}`,
      holder === null ? faint(lag === null ? "unknown" : "nobody") : `Node ${holder}`,
      offset < (end_offset ?? 0) && may("consume", own)
        ? link(to.event(own, partition, offset), count(offset))
        : count(offset),
      figure(end_offset),
      lagCell(lag),
    ]),
  );
  const none =
    topics && mode === "load_balance"
      ? empty("No topic matches yet")
      : empty("No subscribers yet", "A subscriber gets its cursors with its first pull.");
  const more =
    cursors.length > CURSORS &&
    faint(`The ${CURSORS} furthest behind, of ${count(cursors.length)} that the node listed.`);
  return card("Cursors", null, rows, shown.length === 0 && none, footer(more));
}

/** @type {(subscription: Subscription, replays: Replay[]) => HTMLElement} */
function replayCard(subscription, replays) {
  /** @param {Replay} replay */
  const stop = ({ id, remaining }) =>
    actionButton(
      {
        key: `${api.subscription(subscription)} replay ${id}`,
        label: "Stop",
        name: `Stop replay ${id} of ${subscription.name}`,
        warning: [`The events that it has not delivered, ${count(remaining)} now, will not be delivered again.`],
        isFinal: true,
        perform: async () => (
          await call(`${api.subscription(subscription)}/replays/${id}`, { method: "DELETE" }),
          `Stopped replay ${id}.`
        ),
      },
      "small",
    );
  const moment = (/** @type {string} */ it) => (Number.isNaN(Date.parse(it)) ? it : when(it));
  const mayStop = may("subscribe", subscription.topic, subscription.name);
  return card(
    "Replays",
    faint("Ranges of old events, delivered again"),
    table(
      ["Replay", "~From", "~To", "~Only", "~#Events", "#Left", "State"],
      replays.map((it) => [
        it.id,
        `${it.id}`,
        moment(it.from),
        moment(it.to),
        dotted(
          it.topic,
          it.subscriber,
          (it.filters?.length ?? 0) > 0 && html("span", { title: JSON.stringify(it.filters) }, "filtered"),
        ),
        figure(it.events),
        figure(it.remaining),
        [
          badge(it.state === "running" ? "first" : it.state === "done" ? "good" : "plain", it.state),
          " ",
          mayStop && it.state === "running" && stop(it),
        ],
      ]),
    ),
  );
}

/** @param {Subscription} subscription */
function settingsCard(subscription) {
  const {
    topics,
    matched_topics: matched = [],
    ordered,
    max_attempts,
    backoff_ms,
    ack_timeout_ms,
    filters,
  } = subscription;
  const waits = backoff_ms
    .slice(0, max_attempts - 1)
    .map(duration)
    .join(", ");
  const some = dotted(
    ...matched.slice(0, TOPICS).map((it) => link(to.topic(it), it)),
    matched.length > TOPICS && `and ${count(matched.length - TOPICS)} more`,
  );
  return card(
    "Settings",
    null,
    facts([
      ["Kind", ...dotted(kindOf(rowOfSubscription(subscription)), ordered && "ordered by key")],
      Boolean(topics) && ["Topics", code(topics ?? ""), matched.length > 0 ? ": " : " matches none yet", ...some],
      ["Attempts", count(max_attempts), waits && `, with waits of ${waits}`],
      ["Ack timeout", duration(ack_timeout_ms)],
      filters.length > 0 && ["Filters", code(JSON.stringify(filters))],
    ]),
  );
}

/** @type {(loaded: [Subscription, Consumers, {replays: Replay[]} | null]) => Child[]} */
function draw([subscription, consumers, listed]) {
  const { lag, sink, exhausted, expired, dropped, filter_errors, last_filter_error } = subscription;
  const { dead_letters } = rowOfSubscription(subscription);
  const waited = consumers.oldest_unsettled_age_ms;
  return [
    lag === null &&
      notice(
        "bad",
        "Partial view",
        "A partition's leader does not answer. The lag is not known, and the other figures may be out of date.",
      ),
    sink && sinkNotice(subscription, sink),
    subscription.link &&
      notice("first", "Linked", "It belongs to the link ", code(subscription.link), ", which moves its cursors."),
    exhausted > 0 &&
      notice(
        "warn",
        "Dead letters wait",
        `No attempt is left for ${counted(exhausted, "unsettled event")}. If this lasts, see whether the tenant is at its quota of stored bytes.`,
      ),
    filter_errors > 0 &&
      notice(
        "warn",
        "Filter errors",
        `${counted(filter_errors, "event")} passed over. The last error: ${last_filter_error}`,
      ),
    tiles([
      ["Lag", count(lag), Boolean(lag) && "warn"],
      [
        "Oldest unsettled",
        waited !== null
          ? duration(Math.max(1, Math.round(waited / 1000)) * 1000)
          : !consumers.complete
            ? "unknown"
            : lag
              ? "–"
              : "none",
      ],
      [
        "Dead letters",
        dead_letters ? link(to.letters(subscription), count(dead_letters)) : count(dead_letters),
        Boolean(dead_letters) && "bad",
      ],
      ["Expired", count(expired)],
      ["Lost to retention", count(dropped), dropped > 0 && "bad"],
    ]),
    consumerCard(consumers),
    listed
      ? listed.replays.length > 0 && replayCard(subscription, listed.replays)
      : card("Replays", badge("plain", "unknown")),
    cursorCard(subscription),
    settingsCard(subscription),
  ];
}

/** @param {Visit} visit */
export function subscriptionPage(visit) {
  const subscription = subscriptionOf(visit);
  const path = api.subscription(subscription);
  const load = () => Promise.all([get(path), get(`${path}/consumers`), get(`${path}/replays`).catch(unknown)]);
  visit.main.append(
    ...subscriptionFrame(subscription, "Status"),
    live(visit.left, { everyMs: 2000 }, load, draw).element,
  );
}
