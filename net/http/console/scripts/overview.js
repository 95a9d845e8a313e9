// The first page: is it healthy, how busy is it, and who is behind.

/** @import {Catalog} from "./catalog.js" */
/** @import {Cluster, Visit} from "./types.js" */

import { activity } from "./activity.js";
import { get, getIfAllowed } from "./api.js";
import { committed, loadCatalog } from "./catalog.js";
import { html } from "./dom.js";
import { count, counted } from "./format.js";
import { live } from "./live.js";
import {
  badge,
  card,
  empty,
  faint,
  groupTable,
  heading,
  link,
  notice,
  subscriptionTable,
  table,
  unlistedNote,
} from "./parts.js";

const LISTED = 10;
const CAUSES = 3;

async function loadCluster() {
  /** @type {[Cluster, {causes: string[]} | null]} Only the admin token may have every node asked about its replicas. */
  const [cluster, survey] = await Promise.all([
    get("/v1/cluster"),
    getIfAllowed("/v1/cluster/health").catch(() => null),
  ]);
  return { cluster, causes: survey?.causes ?? [] };
}

/**
 * @param {Cluster} cluster
 * @param {string[]} causes
 */
function health(cluster, causes) {
  const { name, nodes, metadata_leader, full_partitions: full } = cluster;
  const [lacking, moving] = [cluster.under_replicated_partitions ?? 0, cluster.moving_partitions ?? 0];
  const away = nodes.filter((node) => !node.live);
  const faults = [
    metadata_leader === null && `Node ${cluster.node} cannot reach a metadata leader.`,
    ...away.map(({ id, state }) => `Node ${id} ${state === "down" ? "is down" : "does not answer"}.`),
    lacking > 0 && `${counted(lacking, "partition")} ${lacking === 1 ? "lacks" : "lack"} a replica.`,
  ].filter(Boolean);
  if (faults.length === 0) {
    faults.push(...causes.slice(0, CAUSES).map((cause) => `${cause.charAt(0).toUpperCase()}${cause.slice(1)}.`));
    if (causes.length > CAUSES) faults.push("And more: see weirline cluster status.");
  }
  if (full > 0) faults.unshift(`Publishes are refused for want of space in ${counted(full, "partition")}.`);
  const moves = moving > 0 && ` ${counted(moving, "partition")} on the move.`;
  if (faults.length === 0) {
    return notice(
      "good",
      "Healthy",
      `Cluster “${name}” has ${counted(nodes.length, "node")} up, and every partition has all its replicas.`,
      moves,
    );
  }
  const hasMajority = metadata_leader !== null && away.length * 2 < nodes.length;
  return notice(hasMajority ? "warn" : "bad", hasMajority ? "Degraded" : "In trouble", faults.join(" "), moves);
}

/** @param {Cluster} cluster */
const nodeTable = (cluster) =>
  table(
    ["Node", "State", "Address", "#Leads", "#Replicas"],
    cluster.nodes.map((node) => [
      [html("strong", {}, node.id), node.id === cluster.metadata_leader && faint(" metadata leader")],
      badge(node.state === "up" ? "good" : node.live ? "warn" : "bad", node.state),
      html("code", { title: `Version ${node.version}, ${counted(node.cores, "core")}` }, node.http),
      count(node.leaders),
      count(node.replicas),
    ]),
  );

/** @param {Catalog} catalog */
function behind({ entries, unlisted }) {
  const all = entries.flatMap((entry) => entry.subscriptions);
  const late = all.filter(({ lag, dead_letters }) => lag !== 0 || dead_letters > 0);
  late.sort((a, b) => (b.lag ?? Number.MAX_VALUE) - (a.lag ?? Number.MAX_VALUE) || b.dead_letters - a.dead_letters);
  const groups = committed(entries.flatMap((entry) => entry.groups));
  const lateGroups = groups.filter(({ lag }) => lag !== 0);
  lateGroups.sort((a, b) => (b.lag ?? Number.MAX_VALUE) - (a.lag ?? Number.MAX_VALUE));
  const nobody =
    all.length + groups.length > 0
      ? empty("Nobody", "Every subscription has settled all its events.")
      : empty("No subscriptions yet", html("code", {}, "weirline subscription create TOPIC NAME"));
  const content = [
    late.length > 0 && subscriptionTable(late.slice(0, LISTED), "Topic"),
    lateGroups.length > 0 && groupTable(lateGroups.slice(0, LISTED), "Topic"),
    late.length + lateGroups.length === 0 && nobody,
  ];
  const left = Math.max(0, late.length - LISTED) + Math.max(0, lateGroups.length - LISTED);
  const more = left > 0 && html("footer", {}, `And ${count(left)} more.`);
  return [card("Who is behind", link("#/topics", "All topics"), ...content, more), unlistedNote(unlisted)];
}

/** @param {Visit} visit */
export function overviewPage({ main, left }) {
  const nodes = html("div", { class: "stack" });
  /** @param {{cluster: Cluster, causes: string[]}} found */
  const draw = ({ cluster, causes }) => {
    nodes.replaceChildren(card("Nodes", faint(`as node ${cluster.node} sees them`), nodeTable(cluster)));
    return [health(cluster, causes)];
  };
  const state = live(left, 2000, loadCluster, draw, () => nodes.replaceChildren());
  const lag = live(left, 2000, () => loadCatalog(), behind);
  main.append(
    heading("Overview"),
    state.element,
    activity(left),
    html("div", { class: "columns wide" }, lag.element, nodes),
  );
}
