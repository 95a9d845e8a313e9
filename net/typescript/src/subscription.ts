// The calls on one subscription that consumers and workers share: pulls, and settlements that gather into few requests.

import { checkPattern, type Cluster, failure, needsCheck, pathOf, type Patterned, type Route } from "./cluster.js";
import { WeirlineError } from "./errors.js";
import { decoded, type Event, type Gap } from "./events.js";
import { Change } from "./waits.js";

/** A pull is never cut off, since what it had taken would wait for the ack timeout. So this bounds a close. */
const PULL_WAIT_MS = 1000;
const TIMEOUT_MS = 10_000;
const SETTLE_DEADLINE_MS = 30_000;
const MOST_IDS = 10_000;
const MOST_REASON_LENGTH = 1024;
const MOST_GAPS = 4096;

export interface Pulled<Data = unknown> {
  delivery_id: string;
  attempt: number;
  topic: string;
  partition: number;
  offset: number;
  event: Event<Data>;
  /** The node that made the delivery, and so the one to settle it at. */
  server: string;
}

type Action = "ack" | "nack" | "release" | "extend";

/** Settlements that go out in one request. */
interface Group {
  action: Action;
  server: string;
  body: { delivery_ids: string[]; delay_ms?: number; reason?: string };
  deadline: number;
  isDone: boolean;
}

export class Subscription {
  readonly gaps: Gap[] = [];
  readonly #path: string;
  readonly #route: Route = {};
  readonly #change = new Change();
  /** For each node and action, the groups that are unconfirmed. The first is in flight or about to be. */
  readonly #queues = new Map<string, Group[]>();
  readonly #sent = new WeakSet<Group>();
  #stale = 0;
  #isChecked = false;
  #failure: WeirlineError | undefined;

  constructor(
    private readonly cluster: Cluster,
    private readonly topic: string,
    name: string,
    private readonly subscriber: string | undefined,
  ) {
    this.#path = pathOf(topic, name);
  }

  /** Up to `max` deliveries, and the size of their answer. It tries for ever, until `signal` aborts. */
  async pull<Data>(max: number, signal: AbortSignal, waitMs = PULL_WAIT_MS): Promise<[Pulled<Data>[], number]> {
    const persistence = { route: this.#route, timeoutMs: TIMEOUT_MS, deadline: Infinity, signal };
    if (needsCheck(this.topic) && !this.#isChecked) {
      const found = await this.cluster.call<Patterned>({ method: "GET", path: this.#path }, persistence);
      if (signal.aborted) return [[], 0];
      if (found.problem) throw failure(found.problem);
      checkPattern(this.topic, found.body);
      this.#isChecked = true;
    }
    const body = JSON.stringify({ subscriber: this.subscriber, max, wait_ms: waitMs });
    const answer = await this.cluster.call<{ deliveries: Pulled<Data>[]; gaps?: Gap[] }>(
      { method: "POST", path: `${this.#path}/pull`, body },
      persistence,
    );
    if (answer.problem) {
      if (signal.aborted) return [[], 0];
      throw failure(answer.problem);
    }
    const { deliveries, gaps = [] } = answer.body;
    // The node names a topic only if the subscription has many.
    for (const named of [...gaps, ...deliveries] as { topic?: string }[]) named.topic ??= this.topic;
    this.gaps.push(...gaps.slice(0, MOST_GAPS - this.gaps.length));
    for (const delivery of deliveries) {
      decoded(delivery.event);
      delivery.server = this.#route.server ?? "";
    }
    return [deliveries, answer.bytes];
  }

  /** Queues a settlement. It goes out with the others of this turn, or once the request before it is answered. */
  settle(action: Action, { server, delivery_id }: Pulled, delayMs?: number, reason?: string): void {
    const name = action + server;
    const queue = this.#queues.get(name) ?? this.#open(name);
    // Half of a surrogate pair is not text, and would cost the whole request.
    const text = reason === undefined ? undefined : Buffer.from(reason.slice(0, MOST_REASON_LENGTH)).toString();
    const last = queue.at(-1);
    const joins = last && !this.#sent.has(last) && last.body.delay_ms === delayMs && last.body.reason === text;
    if (joins && last.body.delivery_ids.length < MOST_IDS) {
      last.body.delivery_ids.push(delivery_id);
      return;
    }
    const body = { delivery_ids: [delivery_id], delay_ms: delayMs, reason: text };
    queue.push({ action, server, body, deadline: performance.now() + SETTLE_DEADLINE_MS, isDone: false });
  }

  /** Whether extends are still on their way, so that more would only pile up behind them. */
  isExtending(server: string): boolean {
    return this.#queues.has(`extend${server}`);
  }

  /** Waits for the settlements so far. Gives how many were stale since the last flush, or throws its first failure. */
  async flush(): Promise<number> {
    for (const last of [...this.#queues.values()].map((queue) => queue.at(-1))) {
      while (last && !last.isDone) await this.#change.wait();
    }
    const [stale, failed] = [this.#stale, this.takeFailure()];
    this.#stale = 0;
    if (failed) throw failed;
    return stale;
  }

  takeFailure(): WeirlineError | undefined {
    const failed = this.#failure;
    this.#failure = undefined;
    return failed;
  }

  #open(name: string): Group[] {
    const queue: Group[] = [];
    this.#queues.set(name, queue);
    setImmediate(() => void this.#drain(name, queue));
    return queue;
  }

  async #drain(name: string, queue: Group[]): Promise<void> {
    while (queue.length > 0) {
      // Nacks with different reasons cannot share a request, so several go at once.
      await Promise.all(queue.slice(0, 16).map((group) => this.#send(group)));
      while (queue[0]?.isDone) queue.shift();
      this.#change.announce();
    }
    this.#queues.delete(name);
  }

  async #send(group: Group): Promise<void> {
    const { action, server, body, deadline } = group;
    this.#sent.add(group);
    const answer = await this.cluster.call<{ results?: { status: string }[] }>(
      { method: "POST", path: `${this.#path}/${action}`, body: JSON.stringify(body) },
      { route: { server }, timeoutMs: TIMEOUT_MS, deadline: action === "extend" ? 0 : deadline },
    );
    group.isDone = true;
    if (action === "extend") return;
    if (answer.problem) this.#failure ??= failure(answer.problem);
    else if (action !== "release") this.#stale += answer.body.results?.filter((it) => it.status !== "ok").length ?? 0;
  }
}
