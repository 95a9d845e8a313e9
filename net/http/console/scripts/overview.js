// The first page: is it healthy, how busy is it, and who is behind.

/** @import {Cluster, Link, SubscriptionRows, TopicRows, Visit} from "./types.js" */

import { activity } from "./activity.js";
import { get, messageOf } from "./api.js";
import { caller, may } from "./caller.js";
import { html } from "./dom.js";
import { count, counted, time } from "./format.js";
import { isLinkTroubled, loadLinks } from "./links.js";
import { missingGroups, noSubscriptions, withinGrants } from "./lists.js";
import { live } from "./live.js";
import { badge, card, code, empty, faint, figure, footer, heading, link, notice, table } from "./parts.js";
import { gettingStarted } from "./publish.js";
import { partitionTrouble, subscriptionTable, topicTable } from "./rows.js";

const LISTED = 8;
const CAUSES = 3;

/** @param {Cluster} cluster */
function faultsOf({ node, nodes, metadata_leader, full_partitions: full, under_replicated_partitions: lacking }) {
  const away = nodes.filter(({ live }) => !live);
  return [
    metadata_leader === null && `Node ${node} cannot reach a majority of the nodes.`,
    ...away.map(({ id, state }) => `Node ${id} ${state === "down" ? "is down" : "does not answer"}.`),
    full > 0 && `Publishes are refused for want of space in ${counted(full, "partition")}.`,
    lacking && `${counted(lacking, "partition")} ${lacking === 1 ? "lacks" : "lack"} a replica.`,
  ].flatMap((fault) => fault || []);
}

async function loadHealth() {
  /** @type {Cluster} */
  const cluster = await get("/v1/cluster");
  const faults = faultsOf(cluster);
  if (faults.length > 0 || !caller.operator) return { cluster, faults };
  /** @type {{causes: string[]}} Only the operator may have every node asked about its replicas. */
  const { causes } = await get("/v1/cluster/health");
  const more = causes.length > CAUSES ? ["And more: see weirline cluster status."] : [];
  return { cluster, faults: [...causes.slice(0, CAUSES).map(messageOf), ...more] };
}

/** @type {(found: {cluster: Cluster, faults: string[]}, staleSince: number | null) => HTMLElement} */
function health({ cluster: { name, nodes, metadata_leader, moving_partitions }, faults }, staleSince) {
  if (staleSince)
    return notice("bad", "Health unknown", `The node at ${location.host} last told it on ${time(staleSince)}.`);
  const moves = moving_partitions ? ` ${counted(moving_partitions, "partition")} on the move.` : "";
  if (faults.length === 0) {
    const replicas = caller.monitor ? ", and every partition has all its replicas" : "";
    return notice("good", "Healthy", `Cluster “${name}” has ${counted(nodes.length, "node")} up${replicas}.`, moves);
  }
  const hasMajority = metadata_leader !== null && nodes.filter(({ live }) => live).length * 2 > nodes.length;
  return notice(hasMajority ? "warn" : "bad", hasMajority ? "Degraded" : "Outage", faults.join(" "), moves);
}

/** @type {(cluster: Cluster, isStale: boolean) => HTMLElement} A tenant is not told what the nodes hold. */
const nodeCard = (cluster, isStale) =>
  card(
    "Nodes",
    faint(isStale ? `as node ${cluster.node} last saw them` : `as node ${cluster.node} sees them`),
    table(
      ["Node", "State", "~Address", caller.monitor && "#Leads", caller.monitor && "#Replicas"],
      cluster.nodes.map((node) => [
        node.id,
        [html("strong", {}, node.id), !isStale && node.id === cluster.metadata_leader && faint(" metadata leader")],
        isStale
          ? badge("plain", "unknown")
          : badge(node.state === "up" ? "good" : node.live ? "warn" : "bad", node.state),
        html("span", { title: `Version ${node.version}, ${counted(node.cores, "core")}` }, code(node.http)),
        figure(isStale ? null : node.leaders),
        count(node.replicas),
      ]),
    ),
  );

/** @returns {Promise<[TopicRows, SubscriptionRows, SubscriptionRows, Link[]]>} */
const loadTroubles = () =>
  Promise.all([
    get("/v1/overview/topics", { only: "troubled", max: LISTED }),
    get("/v1/overview/subscriptions", { only: "troubled", max: LISTED }),
    get("/v1/overview/subscriptions", { only: "dead_letters", sort: "dead_letters", max: 1 }),
    loadLinks(),
  ]);

/**
 * @param {SubscriptionRows} page
 * @param {SubscriptionRows} lettered Those with dead letters, which many with lag could push off the card.
 */
function behindCard({ subscriptions, matched, total, complete }, lettered) {
  const isCounted = lettered.matched > 0 && lettered.subscriptions[0]?.dead_letters !== null;
  const letters =
    isCounted && link("#/dead-letters", badge("bad", `Dead letters in ${counted(lettered.matched, "subscription")}`));
  const whom = may("inspect", "*") ? "Every subscription" : "Every subscription that this token may see";
  const none = !complete
    ? empty("Not known")
    : total > 0
      ? empty("Nobody", `${whom} has settled all its events.`)
      : noSubscriptions();
  const more = matched > LISTED && link("#/subscriptions?only=troubled", `And ${count(matched - LISTED)} more`);
  return card(
    "Who is behind",
    html("div", { class: "row" }, letters, link("#/subscriptions", "All subscriptions")),
    subscriptionTable(subscriptions, { kind: false }),
    matched === 0 && none,
    footer(more, total > 0 && withinGrants()),
  );
}

/** @param {Awaited<ReturnType<typeof loadTroubles>>} loaded */
function troubles([topics, subscriptions, lettered, links]) {
  const [ailing, broken] = [topics.topics.filter(partitionTrouble), links.filter(isLinkTroubled)];
  const named = broken.slice(0, CAUSES).map(({ name, state }) => `${name} is ${state}. `);
  const all = link("#/topics?only=troubled", ailing.length === LISTED ? "All of them" : "Topics");
  return [
    broken.length > 0 &&
      notice("warn", `${counted(broken.length, "link")} in trouble`, ...named, link("#/links", "See why")),
    missingGroups(subscriptions),
    topics.total === 0 ? gettingStarted() : behindCard(subscriptions, lettered),
    ailing.length > 0 && card("Topics in trouble", all, topicTable(ailing)),
  ];
}

/** @param {Visit} visit */
export function overviewPage({ main, left }) {
  let members = 0;
  // One part draws both, so that they cannot disagree. The style sheet puts the nodes last.
  const state = live(left, { everyMs: 2000, patienceMs: 4000 }, loadHealth, (found, staleSince) => {
    members = found.cluster.nodes.length;
    return [health(found, staleSince), nodeCard(found.cluster, staleSince !== null)];
  });
  state.element.classList.add("health");
  main.append(heading("Overview"), state.element);
  if (caller.monitor) main.append(activity(left, () => members));
  main.append(live(left, { everyMs: 2000 }, loadTroubles, troubles).element);
}
