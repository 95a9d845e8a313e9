// The consumer: an async iterator that pulls as much as the application gets through in a moment, and no more.

import { setImmediate as nextTurn } from "node:timers/promises";

import type { Cluster } from "./cluster.js";
import { checkOptions, describe, WeirlineError, within } from "./errors.js";
import type { Event, Gap, Job } from "./events.js";
import { type Pulled, Subscription } from "./subscription.js";

/** A pull is sized to last this long. */
const PULL_LASTS_MS = 500;
/** Larger answers are slower to parse for each byte. */
const PULL_BYTES = 2 << 20;
/** The least time between two extends of the deliveries that wait. */
const EXTEND_PERIOD_MS = 250;
const LONGEST_DELAY_MS = 30 * 24 * 3600 * 1000;
/** A loop that never has to wait lets acks and the next pull move after this many deliveries. */
const DELIVERIES_A_TURN = 512;

export interface ConsumerOptions {
  /** Needed by `broadcast` and `multicast`. */
  subscriber?: string;
  /** The iteration ends after this many deliveries, and no more are taken from the subscription. */
  maxEvents?: number;
  /** The most deliveries in one pull, of which two may wait for the application. 2,048 by default. */
  prefetch?: number;
}

function delay(delayMs: number | undefined): number | undefined {
  return delayMs === undefined ? undefined : within("delayMs", Math.round(delayMs), 0, LONGEST_DELAY_MS);
}

/** A job that its consumer's caller settles. Each call is queued at once, and the consumer's `flush` waits for them. */
export class Delivery<Data = unknown> implements Job<Data> {
  readonly event: Event<Data>;
  readonly data: Data;
  readonly topic: string;
  readonly partition: number;
  readonly offset: number;
  readonly attempt: number;
  readonly #subscription: Subscription;
  readonly #pulled: Pulled;

  /** @internal */
  constructor(subscription: Subscription, pulled: Pulled<Data>) {
    this.event = pulled.event;
    this.data = pulled.event.data;
    this.topic = pulled.topic;
    this.partition = pulled.partition;
    this.offset = pulled.offset;
    this.attempt = pulled.attempt;
    this.#subscription = subscription;
    this.#pulled = pulled;
  }

  /** The event has been handled. */
  ack(): void {
    this.#subscription.settle("ack", this.#pulled);
  }

  /** The attempt failed. The event comes again after `delayMs`, or else after the subscription's backoff. */
  nack(reason?: string, { delayMs }: { delayMs?: number } = {}): void {
    this.#subscription.settle("nack", this.#pulled, delay(delayMs), reason === undefined ? reason : describe(reason));
  }

  /** Hands the event back with no attempt counted. */
  release({ delayMs }: { delayMs?: number } = {}): void {
    this.#subscription.settle("release", this.#pulled, delay(delayMs));
  }

  /** Starts the ack timeout again. */
  extend(): void {
    this.#subscription.settle("extend", this.#pulled);
  }
}

/** A subscription's deliveries. It rides out restarts and failovers, so an error is final. Leaving the loop closes it. */
export class Consumer<Data = unknown> implements AsyncIterableIterator<Delivery<Data>> {
  readonly #subscription: Subscription;
  readonly #prefetch: number;
  readonly #closing = new AbortController();
  readonly #onOpen: (consumer: Consumer<Data>, isOpen: boolean) => void;
  /** Those from `#next` on wait for the application. */
  #waiting: Pulled<Data>[] = [];
  #next = 0;
  #pulling: Promise<void> | undefined;
  #failure: Error | undefined;
  /** How many more may be pulled. */
  #remaining: number;
  #pullSize = 1;
  #eventBytes = 1;
  /** Since the last pull began: deliveries taken, and the time that the application has spent on them. */
  #taken = 0;
  #busyMs = 0;
  #takenAt: number | undefined;
  #extendedAt = 0;

  /** @internal */
  constructor(
    cluster: Cluster,
    [topic, name]: [string, string],
    options: ConsumerOptions,
    onOpen: (consumer: Consumer<Data>, isOpen: boolean) => void,
  ) {
    checkOptions("a consumer", options, ["subscriber", "maxEvents", "prefetch"]);
    this.#subscription = new Subscription(cluster, topic, name, options.subscriber);
    this.#prefetch = within("prefetch", options.prefetch ?? 2048, 1, 10_000);
    this.#remaining = options.maxEvents === undefined ? Infinity : within("maxEvents", options.maxEvents, 0, 2 ** 53);
    (this.#onOpen = onOpen)(this, true);
  }

  [Symbol.asyncIterator](): this {
    return this;
  }

  async next(): Promise<IteratorResult<Delivery<Data>, undefined>> {
    let now = performance.now();
    if (this.#takenAt !== undefined) this.#busyMs += now - this.#takenAt;
    if (this.#next % DELIVERIES_A_TURN === DELIVERIES_A_TURN - 1) await nextTurn();
    for (;;) {
      const pulled = this.#waiting[this.#next];
      if (pulled && !this.#closing.signal.aborted) {
        this.#next++;
        this.#taken++;
        this.#takenAt = now;
        this.#keepFed(now);
        return { done: false, value: new Delivery(this.#subscription, pulled) };
      }
      if (this.#failure) throw this.#failure;
      if (this.#closing.signal.aborted || (this.#remaining === 0 && !this.#pulling)) return this.return();
      await (this.#pulling ??= this.#pull());
      now = performance.now();
    }
  }

  async return(): Promise<IteratorResult<Delivery<Data>, undefined>> {
    await this.close();
    return { done: true, value: undefined };
  }

  /** What a `drop_oldest` topic has dropped unsettled since the last call. */
  takeGaps(): Gap[] {
    return this.#subscription.gaps.splice(0);
  }

  /** Waits until every settlement so far is durable. Gives how many were stale, so that their events come again. */
  flush(): Promise<number> {
    return this.#subscription.flush();
  }

  /** Hands back what the application has not taken, and flushes. */
  async close(): Promise<number> {
    this.#closing.abort();
    await this.#pulling;
    for (const pulled of this.#waiting.splice(this.#next)) this.#subscription.settle("release", pulled);
    return this.flush().finally(() => this.#onOpen(this, false));
  }

  /** Passes the application's progress on to the deliveries that wait, and pulls ahead of one that is fast. */
  #keepFed(now: number): void {
    const waiting = this.#waiting.length - this.#next;
    if (waiting > 0 && now - this.#extendedAt > EXTEND_PERIOD_MS) {
      this.#extendedAt = now;
      for (const pulled of this.#waiting.slice(this.#next)) this.#subscription.settle("extend", pulled);
    }
    const isFast = this.#pullSize >= 16 && waiting >= 8 && waiting < this.#pullSize && this.#busyMs < PULL_LASTS_MS;
    if (isFast && !this.#pulling && !this.#failure && this.#remaining > 0) this.#pulling = this.#pull();
  }

  async #pull(): Promise<void> {
    if (this.#taken > 0) {
      const lasting = Math.floor((this.#taken * PULL_LASTS_MS) / Math.max(this.#busyMs, 0.001));
      const fitting = Math.floor(PULL_BYTES / this.#eventBytes);
      this.#pullSize = Math.max(1, Math.min(lasting, fitting, 4 * this.#pullSize, this.#prefetch));
      this.#taken = this.#busyMs = 0;
    }
    try {
      const max = Math.min(this.#pullSize, this.#remaining);
      const [deliveries, bytes] = await this.#subscription.pull<Data>(max, this.#closing.signal);
      if (deliveries.length > 0) this.#eventBytes = bytes / deliveries.length;
      if (this.#next === this.#waiting.length) this.#extendedAt = performance.now();
      this.#remaining -= deliveries.length;
      this.#waiting = this.#waiting.slice(this.#next).concat(deliveries);
      this.#next = 0;
    } catch (error) {
      this.#failure = error instanceof WeirlineError ? error : new WeirlineError(describe(error), "protocol");
    }
    this.#pulling = undefined;
  }
}
