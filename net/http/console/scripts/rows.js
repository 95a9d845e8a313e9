// Topics and subscriptions as rows of a table, on whichever page.

/** @import {Child} from "./dom.js" */
/** @import {Tone} from "./parts.js" */
/** @import {Group, SinkState, Subscription, SubscriptionRow, TopicRow} from "./types.js" */

import { may } from "./caller.js";
import { bytes, count, words } from "./format.js";
import { badge, faint, figure, lagCells, link, named, table } from "./parts.js";
import { to } from "./places.js";

/** @typedef {(column: string) => {href: string, order?: string} | undefined} Sorting */

/** @type {Record<SinkState, Tone>} */
export const SINK_TONES = { active: "good", failing: "warn", paused: "warn", suspended: "bad", held: "warn" };

/** @param {Group["state"]} state */
export const groupBadge = (state) =>
  badge(state === "stable" ? "good" : state === "empty" ? "plain" : "warn", words(state));

/** @type {(subscription: Subscription) => SubscriptionRow} Without a lag, its dead letters may be from an old replica. */
export const rowOfSubscription = (it) => ({
  ...it,
  sink_state: it.sink?.state ?? null,
  group_state: null,
  dead_letters: it.lag === null ? null : it.dead_letters,
});

/** @type {(group: Group) => SubscriptionRow} */
export const rowOfGroup = ({ name, topic, state, members, lag, commits }) => ({
  name,
  topic,
  mode: null,
  sink_state: null,
  group_state: state,
  subscribers: members,
  lag: commits.length > 0 ? lag : 0,
  dead_letters: 0,
});

/** @param {SubscriptionRow} row */
export function kindOf({ mode, sink_state, subscribers, link }) {
  if (!mode) return `Kafka group of ${count(subscribers)}`;
  if (sink_state) return "webhook";
  if (link) return `of link ${link}`;
  return mode === "load_balance" ? words(mode) : `${mode} to ${count(subscribers)}`;
}

/** @param {SubscriptionRow} row */
export const addressOf = (row) => (row.mode ? to.subscription(row) : to.group(row));

/** @type {(letters: number | null, href?: string) => Child} */
function lettersCell(letters, href) {
  if (!letters) return faint(count(letters));
  return href ? link(href, badge("bad", count(letters))) : badge("bad", count(letters));
}

/**
 * @param {SubscriptionRow[]} rows
 * @param {{topic?: boolean, kind?: boolean, leadsTo?: (row: SubscriptionRow) => string, sorting?: Sorting}} shown
 */
export function subscriptionTable(rows, { topic = true, kind = true, leadsTo = addressOf, sorting }) {
  const lagCell = lagCells(rows);
  return table(
    ["@Subscription", kind && "~Kind", "#Lag", "#Dead letters"],
    rows.map((it) => [
      [it.topic, it.name, it.mode].join(" "),
      [
        named(it.name, leadsTo(it)),
        (topic || it.topics) && faint(named(it.topic, !it.topics && to.topic(it.topic))),
        it.sink_state && it.sink_state !== "active" && badge(SINK_TONES[it.sink_state], `webhook ${it.sink_state}`),
        it.group_state && it.group_state !== "stable" && groupBadge(it.group_state),
      ],
      kindOf(it),
      lagCell(it.lag),
      it.mode ? lettersCell(it.dead_letters, to.letters(it)) : faint("–"),
    ]),
    sorting,
  );
}

/**
 * The worst that holds of a topic's partitions, if anything is wrong.
 * @param {Pick<TopicRow, "unavailable_partitions" | "full_partitions" | "under_replicated_partitions">} row
 */
export function partitionTrouble({ unavailable_partitions, full_partitions, under_replicated_partitions }) {
  if (unavailable_partitions > 0) return badge("bad", "unavailable");
  if (full_partitions > 0) return badge("bad", "full");
  return under_replicated_partitions > 0 && badge("warn", "lacks replicas");
}

/** @param {TopicRow["topic"]} topic */
export const traitsOf = ({ compact, local_retention_ms, link }) =>
  [compact && "compacted", typeof local_retention_ms === "number" && "archived", link && `mirror, by link ${link}`]
    .filter(Boolean)
    .join(" · ");

/**
 * @param {TopicRow[]} rows
 * @param {Sorting} [sorting]
 */
export function topicTable(rows, sorting) {
  const lagCell = lagCells(rows);
  return table(
    ["@Topic", "State", "~#Partitions", "~#Events", "~#Size", "~#Subscriptions", "#Lag", "#Dead letters"],
    rows.map((it) => {
      const { name, partitions, compact } = it.topic;
      const own = [count(it.subscriptions), lagCell(it.lag), lettersCell(it.dead_letters)];
      return [
        name,
        [named(name, to.topic(name)), traitsOf(it.topic) && faint(named(traitsOf(it.topic)))],
        partitionTrouble(it) || (it.troubled_sinks > 0 ? badge("warn", "webhook trouble") : badge("good", "healthy")),
        count(partitions),
        [compact && it.events ? faint("up to ") : "", figure(it.events)],
        figure(it.stored_bytes, bytes),
        ...(may("inspect", name, null) ? own : own.map(() => faint("hidden"))),
      ];
    }),
    sorting,
  );
}
