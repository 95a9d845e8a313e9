// Throughput and latency of the whole cluster, from the differences between the nodes' running totals.

/** @import {Latency, NodeStats, Stats, Total} from "./types.js" */
/** @import {Series} from "./chart.js" */

import { get } from "./api.js";
import { WINDOW_MS, chart } from "./chart.js";
import { html } from "./dom.js";
import { bytes, counted, duration, short, sum } from "./format.js";
import { live } from "./live.js";
import { badge, card, faint } from "./parts.js";

/** Each point looks back over this many samples, which steadies the tail of a quiet cluster. */
const SPAN = 3;

/** @type {{at: number, stats: Stats}[]} It outlasts a visit to another page. */
let samples = [];

/**
 * Each node's totals at a sample, with those of a little before. A node that has restarted between them is left out.
 * @param {number} index
 * @returns {[NodeStats, NodeStats][]}
 */
function pairs(index) {
  const earlier = samples[Math.max(0, index - SPAN)]?.stats.nodes ?? [];
  const syncs = (/** @type {NodeStats} */ node) => sum(node.sync_latency);
  return (samples[index]?.stats.nodes ?? []).flatMap((after) => {
    const before = earlier.find(({ id }) => id === after.id);
    return before && before.clock_ms < after.clock_ms && syncs(before) <= syncs(after) ? [[before, after]] : [];
  });
}

/** @type {(total: Total) => (index: number) => number | null} */
const rate = (total) => (index) => {
  const rates = pairs(index).map(([a, b]) => (1000 * Math.max(0, b[total] - a[total])) / (b.clock_ms - a.clock_ms));
  return rates.length > 0 ? sum(rates) : null;
};

/**
 * Estimated as Prometheus does: evenly within the bucket where it falls.
 * @type {(latency: Latency, share: number) => (index: number) => number | null}
 */
const quantile = (latency, share) => (index) => {
  const [bounds, nodes] = [samples[index]?.stats.bucket_bounds_ms ?? [], pairs(index)];
  const counts = [...bounds, Infinity].map((_, at) =>
    sum(nodes.map(([a, b]) => (b[latency][at] ?? 0) - (a[latency][at] ?? 0))),
  );
  let rank = share * sum(counts);
  for (const [at, count] of counts.entries()) {
    const low = bounds[at - 1] ?? 0;
    if (count > 0 && rank <= count) return low + (((bounds[at] ?? low) - low) * rank) / count;
    rank -= count;
  }
  return null;
};

/** @type {(name: string, tone: Series["tone"], valueAt: (index: number) => number | null) => Series} */
const series = (name, tone, valueAt) => ({
  name,
  tone,
  points: samples.map(({ at }, index) => ({ at, value: valueAt(index) })),
});

async function load() {
  const [stats, at] = [await get("/v1/cluster/stats"), performance.now()];
  samples = [...samples.filter((sample) => at - sample.at < WINDOW_MS), { at, stats }];
  return at;
}

/**
 * @param {number} now
 * @param {boolean} isStale
 * @param {number} nodes How many the cluster has.
 */
function draw(now, isStale, nodes) {
  const [answered, inflow] = [samples.at(-1)?.stats.nodes.length ?? 0, rate("appended_bytes")(samples.length - 1)];
  const doubt = () =>
    isStale
      ? badge("plain", "out of date")
      : answered < nodes && badge("warn", `only ${answered} of ${counted(nodes, "node")}`);
  const flow = [
    series("Published", "first", rate("appended_events")),
    series("Delivered", "second", rate("delivered_events")),
    series("Retried", "bad", rate("redelivered_events")),
  ];
  const publish = [
    series("p50", "first", quantile("publish_latency", 0.5)),
    series("p99", "second", quantile("publish_latency", 0.99)),
    series("Disk sync p99", "plain", quantile("sync_latency", 0.99)),
  ];
  const delivery = [
    series("p50", "first", quantile("delivery_latency", 0.5)),
    series("p99", "second", quantile("delivery_latency", 0.99)),
  ];
  return [
    html(
      "div",
      { class: "columns" },
      card(
        "Events a second",
        doubt() || (inflow !== null && faint(`${bytes(inflow)}/s, all tenants`)),
        ...chart(flow, now, short, isStale),
      ),
      card("Publish latency", doubt() || faint("until durable"), ...chart(publish, now, duration, isStale)),
      card("Delivery latency", doubt() || faint("until first sent"), ...chart(delivery, now, duration, isStale)),
    ),
  ];
}

/** @type {(left: AbortSignal, nodes: () => number) => HTMLElement} */
export function activity(left, nodes) {
  const { element } = live(left, { everyMs: 1000, patienceMs: 4000 }, load, (now, staleSince) =>
    draw(now, staleSince !== null, nodes()),
  );
  element.classList.add("activity");
  return element;
}
