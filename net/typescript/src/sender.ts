// Stores batches one after another under one producer id, so that they keep their order and no retry is stored twice.

import { randomUUID } from "node:crypto";

import { bodyOf, type Entry } from "./batch.js";
import type { Cluster } from "./cluster.js";
import type { Problem } from "./connection.js";
import { OutcomeUnknown, type PublishError, Rejected } from "./errors.js";
import type { Position } from "./events.js";

const FIRST_TIMEOUT_MS = 5000;
/** A partition refuses a sequence that a producer which it has forgotten may have used. This is past any of them. */
const LEAP_MS = 6000;

/** The result of a scheduled event has no place, and names `duplicate` only if it is one. */
function positionOf({ partition = -1, offset = -1, duplicate = false, scheduled }: Partial<Position>): Position {
  return scheduled ? { partition, offset, duplicate, scheduled } : { partition, offset, duplicate };
}

export class Sender {
  readonly #id = randomUUID();
  #sequence = 0;

  constructor(
    private readonly cluster: Cluster,
    private readonly path: string,
    private readonly end: (entry: Entry, outcome: Position | PublishError) => void,
  ) {}

  /** Gives each entry its outcome. `deadline` is asked anew for each request. */
  async store(entries: Entry[], deadline: () => number): Promise<void> {
    if (entries.length === 0) return;
    this.#sequence = Math.max(this.#sequence + 1, Date.now() + this.cluster.connection.clockOffsetMs);
    const path = `${this.path}/events?producer=${this.#id}&sequence=${this.#sequence}`;
    const call = { method: "POST", path, body: bodyOf(entries), type: "application/cloudevents-batch+json" };
    // What any try has said of an event. A later refusal does not take that back.
    const known = new Map<Entry, Position | "unknown">();
    const mayRepeat = ({ outcome, results }: Problem) => {
      if (outcome === "rejected") return true;
      entries.forEach((entry, index) => {
        const result = results?.[index];
        if (result?.outcome === "stored") {
          known.set(entry, positionOf(result));
        } else if (result?.outcome !== "rejected" && !known.has(entry)) known.set(entry, "unknown");
      });
      return true;
    };
    const persistence = { route: this.cluster.anyNode, timeoutMs: FIRST_TIMEOUT_MS, deadline: deadline(), mayRepeat };
    const answer = await this.cluster.call<{ results?: Position[] }>(call, persistence);
    if (!answer.problem) {
      const missing = () => new OutcomeUnknown("the server's answer has no position for the event", "protocol");
      entries.forEach((entry, index) => {
        const result = answer.body.results?.[index];
        this.end(entry, result ? positionOf(result) : missing());
      });
      return;
    }
    const { code, detail } = answer.problem;
    const [rejected, unknown] = [new Rejected(detail, code), new OutcomeUnknown(detail, code)];
    for (const [entry, result] of known) this.end(entry, result === "unknown" ? unknown : result);
    const refused = entries.filter((entry) => !known.has(entry));
    const parts = performance.now() < deadline() ? this.#secondChance(entries, refused, answer.problem) : [];
    const again = new Set(parts.flat());
    for (const entry of refused) if (!again.has(entry)) this.end(entry, rejected);
    for (const part of parts) await this.store(part, deadline);
  }

  /** Of the events that are surely not stored, those that another request may still store, in order. */
  #secondChance(entries: Entry[], refused: Entry[], { code, index }: Problem): Entry[][] {
    // Halves keep the cost of a batch with many bad events far below that of one request for each.
    const halves = (all: Entry[]) => [all.slice(0, all.length >> 1), all.slice(all.length >> 1)];
    if (code === "unknown_producer") {
      this.#sequence += LEAP_MS;
      return [refused];
    }
    if (refused.length < entries.length || entries.length === 1) return [];
    if (index !== undefined) return [entries.slice(0, index), ...halves(entries.slice(index + 1))];
    return code === "too_large" ? halves(entries) : [];
  }
}
