// Throughput and latency of the whole cluster, from the differences between the nodes' running totals.

/** @import {Latency, NodeStats, Stats, Total} from "./types.js" */
/** @import {Series} from "./chart.js" */

import { getIfAllowed } from "./api.js";
import { sum } from "./catalog.js";
import { WINDOW_MS, chart } from "./chart.js";
import { html } from "./dom.js";
import { bytes, duration, short } from "./format.js";
import { live } from "./live.js";
import { card, faint, notice } from "./parts.js";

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
  try {
    const [stats, at] = [await getIfAllowed("/v1/cluster/stats"), performance.now()];
    if (!stats) return null;
    samples = [...samples.filter((sample) => at - sample.at < WINDOW_MS), { at, stats }];
    return at;
  } catch {
    // The page already says when the node does not answer.
    return performance.now();
  }
}

/** @param {number | null} now */
function draw(now) {
  if (now === null)
    return [notice("plain", "No plots", "Throughput and latency need the admin token, or one made with --monitor.")];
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
        faint(`${bytes(rate("appended_bytes")(samples.length - 1))}/s in`),
        ...chart(flow, now, short),
      ),
      card("Publish latency", faint("until durable"), ...chart(publish, now, duration)),
      card("Delivery latency", faint("until first sent"), ...chart(delivery, now, duration)),
    ),
  ];
}

/** @param {AbortSignal} left */
export const activity = (left) => live(left, 1000, load, draw).element;
