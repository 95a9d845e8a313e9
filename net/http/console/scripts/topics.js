// The list of topics, and one topic with its subscriptions and partitions.

/** @import {Catalog, Entry} from "./catalog.js" */
/** @import {Partition, Visit} from "./types.js" */

import { committed, loadCatalog, loadTopic, storedBytes, storedEvents, sum, total } from "./catalog.js";
import { html } from "./dom.js";
import { bytes, count, counted, duration } from "./format.js";
import { live } from "./live.js";
import {
  badge,
  card,
  empty,
  faint,
  groupTable,
  heading,
  lagCell,
  lettersCell,
  link,
  subscriptionTable,
  table,
  tiles,
  to,
} from "./parts.js";

/** @param {Partition} partition */
const isWhole = ({ replicas, in_step }) => replicas.every((node) => in_step.includes(node));

/** @param {Partition[]} partitions */
function condition(partitions = []) {
  const leaderless = partitions.filter(({ leader }) => leader === null).length;
  if (leaderless > 0) return badge("bad", `${count(leaderless)} without a leader`);
  const full = partitions.filter((partition) => partition.full).length;
  if (full > 0) return badge("bad", `${count(full)} full`);
  const lacking = partitions.filter((partition) => !isWhole(partition)).length;
  return lacking > 0 ? badge("warn", `${count(lacking)} short of replicas`) : badge("good", "healthy");
}

/**
 * @param {Catalog} catalog
 * @param {string} filter
 */
function topicList({ entries, unlisted }, filter) {
  const none = filter
    ? empty("No topic has such a name")
    : empty(
        "No topics yet",
        "Make one, or sign in with a token that may consume one.",
        html("code", {}, "weirline topic create orders"),
      );
  const lags = entries.map(({ subscriptions, groups }) =>
    total([...subscriptions, ...committed(groups)].map(({ lag }) => lag)),
  );
  const largest = Math.max(0, ...lags.map((lag) => lag ?? 0));
  const rows = entries.map(({ topic, subscriptions }, at) => [
    link(to.topic(topic.name), topic.name),
    condition(topic.partition_states),
    count(topic.partitions),
    count(storedEvents(topic)),
    bytes(storedBytes(topic)),
    count(subscriptions.length),
    lagCell(lags[at] ?? null, largest),
    lettersCell(sum(subscriptions.map((it) => it.dead_letters))),
  ]);
  const columns = ["Topic", "State", "#Partitions", "#Events", "#Size", "#Subscriptions", "#Lag", "#Dead letters"];
  const more = unlisted > 0 && html("footer", {}, `And ${count(unlisted)} more. Filter by name to see them.`);
  return [card(counted(entries.length + unlisted, "topic"), null, rows.length > 0 ? table(columns, rows) : none, more)];
}

/** @param {Visit} visit */
export function topicsPage({ main, left }) {
  const filter = html("input", { type: "search", "aria-label": "Filter by name", placeholder: "Filter by name" });
  const load = async () => ({ filter: filter.value.trim(), catalog: await loadCatalog(filter.value.trim()) });
  const list = live(left, 3000, load, ({ catalog, filter }) => topicList(catalog, filter));
  let typing = 0;
  filter.addEventListener("input", () => {
    clearTimeout(typing);
    typing = setTimeout(list.refresh, 200);
  });
  main.append(heading("Topics", [], filter), list.element);
}

/** @param {Entry} entry */
function topicView({ topic, subscriptions, groups }) {
  const rows = (topic.partition_states ?? []).map((state) => [
    link(to.events(topic.name, state.partition), `Partition ${state.partition}`),
    state.leader === null ? [badge("bad", "none"), " ", faint(state.problem)] : `Node ${state.leader}`,
    state.replicas.flatMap((node) => [
      state.in_step.includes(node)
        ? badge("good", `${node}`)
        : badge("warn", `${node} ${state.leader === null ? "unknown" : "behind"}`),
      " ",
    ]),
    count(state.start_offset),
    count(state.end_offset),
    bytes(state.stored_bytes),
  ]);
  const none = empty("No subscriptions yet", html("code", {}, `weirline subscription create ${topic.name} NAME`));
  return [
    tiles([
      ["Events stored", count(storedEvents(topic))],
      ["Size of one copy", bytes(storedBytes(topic))],
      ["Replicas", count(topic.replicas)],
      ["Retention", topic.retention_ms === null ? "For ever" : duration(topic.retention_ms)],
    ]),
    card("Subscriptions", null, subscriptions.length > 0 ? subscriptionTable(subscriptions, "Mode") : none),
    groups.length > 0 && card("Consumer groups", null, groupTable(groups, "Protocol")),
    card(
      "Partitions",
      condition(topic.partition_states),
      table(["Partition", "Leader", "Replicas on", "#First offset", "#Next offset", "#Size"], rows),
    ),
  ];
}

/** @param {Visit} visit */
export function topicPage({ main, names: [name = ""], left }) {
  const browse = link(`${to.topic(name)}/events`, "Browse events");
  main.append(
    heading(name, [link("#/topics", "Topics")], browse),
    live(left, 2000, () => loadTopic(name), topicView).element,
  );
}
