// One topic: its subscriptions, partitions and settings, its scheduled events and schemas, and a Kafka group in it.

/** @import {Child} from "./dom.js" */
/** @import {Group, Partition, Scheduled, Subscription,  Topic, Visit} from "./types.js" */

import { actionButton } from "./actions.js";
import { ApiError, call, get, getEvents, unknown, withQuery } from "./api.js";
import { may } from "./caller.js";
import { command, curl } from "./commands.js";
import { html } from "./dom.js";
import { eventDetails, jsonBlock, readEvent } from "./event.js";
import { bytes, count, counted, duration, total, words } from "./format.js";
import { noSubscriptions } from "./lists.js";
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
  here,
  items,
  lagCells,
  link,
  notice,
  pager,
  table,
  tabs,
  tiles,
  when,
} from "./parts.js";
import { api, to } from "./places.js";
import { publishCard } from "./publish.js";
import { groupBadge, partitionTrouble, rowOfGroup, rowOfSubscription, subscriptionTable } from "./rows.js";

const SCHEDULED = 25;

/** @type {(topic: string, current: string) => HTMLElement[]} */
export const topicFrame = (topic, current) => [
  heading(topic, [link("#/topics", "Topics")]),
  tabs(current, [
    ["Status", to.topic(topic)],
    may("consume", topic) && ["Events", to.events(topic)],
    may("consume", topic) && ["Scheduled", `${to.topic(topic)}/scheduled`],
    ["Schemas", `${to.topic(topic)}/schemas`],
    may("publish", topic) && ["Publish", `${to.topic(topic)}/publish`],
  ]),
];

/** @type {(topic: string) => Promise<{subscriptions: Subscription[], groups: Group[]}>} */
const loadReaders = (topic) => get(`${api.topic(topic)}/subscriptions`);

/** @type {(topic: Topic, states: Partition[]) => HTMLElement} */
function partitionCard({ name, compact, local_retention_ms }, states) {
  const having = (/** @type {(state: Partition) => unknown} */ test) => states.filter(test).length;
  const trouble = partitionTrouble({
    unavailable_partitions: having(({ leader }) => leader === null),
    full_partitions: having(({ full }) => full),
    under_replicated_partitions: having(({ replicas, in_step }) => replicas.some((node) => !in_step.includes(node))),
  });
  const isArchived = typeof local_retention_ms === "number" || having((it) => it.archived_bytes) > 0;
  /** @type {(state: Partition, node: number) => Child[]} */
  const replica = ({ in_step, leader }, node) => [
    in_step.includes(node)
      ? badge("good", `${node}`)
      : badge(leader === null ? "plain" : "warn", `${node} ${leader === null ? "unknown" : "behind"}`),
    " ",
  ];
  return card(
    "Partitions",
    trouble || badge("good", "healthy"),
    table(
      [
        "Partition",
        "Leader",
        "Replicas on",
        "~#First offset",
        Boolean(compact) && "~#Compacted up to",
        isArchived && "~#On disk from",
        "#Next offset",
        "~#On disk",
        isArchived && "~#In the archive",
      ],
      states.map((it) => [
        it.partition,
        may("consume", name)
          ? link(to.events(name, { partition: it.partition }), `${it.partition}`)
          : `${it.partition}`,
        it.leader === null
          ? html("span", { title: it.problem }, badge("bad", "no answer"))
          : [`Node ${it.leader} `, it.full && badge("bad", "full")],
        it.replicas.flatMap((node) => replica(it, node)),
        figure(it.start_offset),
        count(it.compacted_offset ?? 0),
        figure(it.local_start_offset ?? it.start_offset),
        figure(it.end_offset),
        figure(it.stored_bytes, bytes),
        bytes(it.archived_bytes ?? 0),
      ]),
    ),
  );
}

/** @param {Topic} topic */
function settingsCard(topic) {
  const {
    retention_ms,
    retention_bytes,
    local_retention_ms,
    compact,
    dedup_window_ms,
    required_attributes,
    growths = [],
  } = topic;
  const keeps = retention_ms === null || (compact && !topic.expire_keys) ? "For ever" : duration(retention_ms);
  return card(
    "Settings",
    null,
    facts([
      [
        "Partitions",
        count(topic.partitions),
        ...growths.flatMap((it) => [` · grown from ${it.partitions} on `, when(it.at)]),
      ],
      ["Replicas", count(topic.replicas)],
      [
        "Retention",
        ...dotted(keeps, retention_bytes !== null && `at most ${bytes(retention_bytes)}, then ${words(topic.on_full)}`),
      ],
      typeof local_retention_ms === "number" && [
        "Archive",
        `Events move to the archive after ${duration(local_retention_ms)}`,
      ],
      Boolean(compact) && [
        "Compaction",
        `Each key's last event is kept, and a deletion for ${duration(topic.delete_retention_ms ?? 0)}`,
      ],
      ["Dedup window", dedup_window_ms > 0 ? duration(dedup_window_ms) : "Off"],
      required_attributes.length > 0 && ["Required attributes", code(required_attributes.join(", "))],
      ["Order", topic.order === "key" ? "By key" : "Within each partition"],
    ]),
  );
}

/** @param {Topic} topic */
function topicFigures({ compact, link: mirroredBy, local_retention_ms, partitions, partition_states: states = [] }) {
  const events = total(
    states.map(({ start_offset: start, end_offset: end }) => (end === null ? null : end - (start ?? 0))),
  );
  const archived = total(states.map((it) => it.archived_bytes ?? 0));
  const silent = states.filter(({ leader }) => leader === null);
  return [
    silent.length > 0 &&
      notice(
        "bad",
        "Unavailable",
        `No leader answers for ${count(silent.length)} of its ${counted(partitions, "partition")}: ${silent[0]?.problem}.`,
      ),
    mirroredBy &&
      notice(
        "first",
        "Mirror",
        "It follows another cluster through the link ",
        link("#/links", mirroredBy),
        ", and takes no publishes until that is promoted.",
      ),
    tiles([
      [compact ? "Events, at most" : "Events stored", count(events)],
      ["On disk, one copy", bytes(total(states.map((it) => it.stored_bytes)))],
      (typeof local_retention_ms === "number" || archived !== 0) && ["In the archive", bytes(archived)],
      ["Partitions", count(partitions)],
    ]),
  ];
}

/** @param {Visit} visit */
export function topicPage({ main, names: [name = ""], left }) {
  /** @returns {Promise<[Topic, false | null | Awaited<ReturnType<typeof loadReaders>>, false | null | {subscriptions: Subscription[]}]>} */
  const load = () =>
    Promise.all([
      get(api.topic(name)),
      may("inspect", name, null) && loadReaders(name).catch(unknown),
      may("inspect", name, null) && get("/v1/subscriptions").catch(unknown),
    ]);
  const view = live(left, { everyMs: 2000 }, load, ([topic, readers, patterns]) => {
    const own = readers ? [...readers.subscriptions.map(rowOfSubscription), ...readers.groups.map(rowOfGroup)] : [];
    const others = patterns ? patterns.subscriptions.filter((it) => it.matched_topics?.includes(name)) : [];
    const rows = [...own, ...others.map(rowOfSubscription)];
    const isWhole = readers !== null && patterns !== null;
    return [
      topicFigures(topic),
      readers !== false &&
        card(
          "Subscriptions",
          !isWhole && badge("warn", "partial view"),
          subscriptionTable(rows, { topic: false }),
          rows.length === 0 && isWhole && noSubscriptions(name),
          footer(others.length > 0 && faint("A subscription to a pattern has its figures in all its topics.")),
        ),
      partitionCard(topic, topic.partition_states ?? []),
      settingsCard(topic),
    ];
  });
  main.append(...topicFrame(name, "Status"), view.element);
}

/** @param {Visit} visit */
export function publishPage({ main, names: [topic = ""] }) {
  main.append(...topicFrame(topic, "Publish"), publishCard(`Publish to ${topic}`, topic));
}

/** @type {(topic: string, scheduled: Scheduled) => HTMLElement} */
function scheduledItem(topic, { event, deliver_after }) {
  const { id, source } = readEvent(event);
  const key = JSON.stringify([topic, source, id, deliver_after]);
  const perform = async () => {
    const { cancelled } = await call(withQuery(`${api.topic(topic)}/scheduled`, { source, id }), { method: "DELETE" });
    return `Cancelled ${counted(cancelled, "scheduled event")}.`;
  };
  const warning = [`No event with this id from ${source} that is scheduled in ${topic} will be delivered.`];
  const cancel = {
    key,
    label: "Cancel",
    doneLabel: "Cancelled",
    name: `Unschedule event ${id}`,
    warning,
    isFinal: true,
    perform,
  };
  return html(
    "li",
    { "data-key": key },
    html("div", { class: "body" }, eventDetails(event), html("p", { class: "about" }, "Due ", when(deliver_after))),
    may("publish", topic) && actionButton(cancel),
  );
}

/** @param {Visit} visit */
export function scheduledPage({ main, names: [topic = ""], query, left }) {
  /** @type {() => Promise<{events: Scheduled[], count: number, next: string | null}>} */
  const load = () => getEvents(`${api.topic(topic)}/scheduled`, { max: SCHEDULED, after: query.get("after") });
  const view = live(left, { everyMs: 3000 }, load, ({ events, count: pending, next }) => {
    const steps = pager([
      ["Earliest", query.has("after") && here(query, { after: null })],
      ["Later", next && here(query, { after: next })],
    ]);
    const none =
      pending > 0
        ? empty("No more")
        : empty(
            "None",
            html("span", {}, "An event with the attribute ", code("deliverafter"), " waits here until that time."),
          );
    return [
      card(
        "Scheduled events",
        faint(`${count(pending)} waiting`),
        items(events.map((it) => scheduledItem(topic, it))),
        events.length === 0 && none,
        footer(null, (next || query.has("after")) && steps),
      ),
    ];
  });
  main.append(...topicFrame(topic, "Scheduled"), view.element);
}

/** @param {Visit} visit */
export function schemasPage({ main, names: [topic = ""], left }) {
  /** @type {() => Promise<{schemas: {type: string, version: number, schema: string}[]}>} */
  const load = () => get(`${api.topic(topic)}/schemas`, {}, ["schema"]);
  const example = curl(
    `${api.topic(topic)}/schemas/order.placed`,
    ["-X", "PUT"],
    ["-d", '{"type": "object", "required": ["total"]}'],
  );
  const view = live(left, { everyMs: 5000 }, load, ({ schemas }) => {
    const rows = schemas.map(({ type, version, schema }) => {
      const summary = html("summary", {}, html("strong", {}, type), faint(`version ${version}`));
      const details = html("details", { "data-own": true, "data-key": version }, summary, jsonBlock("Schema", schema));
      return html("li", { "data-key": type }, html("div", { class: "body" }, details));
    });
    const none = empty(
      "None",
      "With a JSON Schema for a type, events whose data does not fit it are refused.",
      may("manage", topic) && command(example),
    );
    return [
      card(
        "Schemas",
        rows.length > 0 && faint("An event whose data does not fit is refused"),
        items(rows),
        rows.length === 0 && none,
      ),
    ];
  });
  main.append(...topicFrame(topic, "Schemas"), view.element);
}

/** @param {Visit} visit */
export function groupPage({ main, names: [topic = "", name = ""], left }) {
  const load = async () => {
    const group = (await loadReaders(topic)).groups.find((it) => it.name === name);
    if (!group) throw new ApiError(404, `No Kafka group of this name has members or commits in ${topic}.`);
    return group;
  };
  const view = live(left, { everyMs: 2000 }, load, ({ state, protocol, members, lag, commits }) => {
    const lagCell = lagCells(commits);
    return [
      tiles([
        ["Lag", commits.length > 0 ? count(lag) : "no commit", Boolean(lag) && "warn"],
        ["Members", count(members)],
        ["State", groupBadge(state)],
        ["Protocol", protocol],
      ]),
      card(
        "Commits",
        null,
        table(
          ["Partition", "#Committed offset", "~#Next offset", "#Lag"],
          commits.map((it) => [
            it.partition,
            `${it.partition}`,
            count(it.offset),
            figure(it.end_offset),
            lagCell(it.lag),
          ]),
        ),
        commits.length === 0 && empty("None yet", "A group has no lag before its first commit."),
      ),
    ];
  });
  main.append(heading(name, [link("#/topics", "Topics"), link(to.topic(topic), topic), "Kafka group"]), view.element);
}
