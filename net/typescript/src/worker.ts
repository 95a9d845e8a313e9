// A worker: it runs a handler for each delivery, and settles the delivery by how the handler ends.

import { setMaxListeners } from "node:events";

import type { Cluster } from "./cluster.js";
import { checkOptions, describe, WeirlineError, within } from "./errors.js";
import { handled, type Job, keyOf } from "./events.js";
import { type Pulled, Subscription } from "./subscription.js";
import { Change, pause } from "./waits.js";

/** A delivery is first extended after one to two of these, so any ack timeout from a second up is safe. */
const EXTEND_PERIOD_MS = 250;
/** How many deliveries may wait behind their keys, for each handler that may run. */
const WAITING_PER_HANDLER = 8;
const SIGNALS = ["SIGINT", "SIGTERM"] as const;

/** Its return acks the delivery, and a throw nacks it. `signal` aborts if the worker stops and the grace runs out. */
export type Handler<Data = unknown> = (job: Job<Data>, signal: AbortSignal) => unknown;

export interface WorkerOptions {
  /** The most handlers that run at once. 16 by default. */
  concurrency?: number;
  /** Needed by `broadcast` and `multicast`. */
  subscriber?: string;
  /** How long a worker that stops waits for the handlers that are running. 30,000 by default. */
  graceMs?: number;
  /** Told of each handler that throws, and of each settlement that fails. By default they go to `console.error`. */
  onError?: (error: unknown, job?: Job) => void;
}

function report(error: unknown, job?: Job): void {
  const what = job ? `the handler failed on event ${JSON.stringify(job.event.id)}` : "an event will come again";
  console.error("weirline: %s:", what, error);
}

/** `run` it as a program's main loop. Or `start` and `close` it, to have it in the background. */
export class Worker<Data = unknown> {
  readonly #subscription: Subscription;
  readonly #handler: Handler<Data>;
  readonly #concurrency: number;
  readonly #graceMs: number;
  readonly #onError: NonNullable<WorkerOptions["onError"]>;
  readonly #onOpen: (worker: Worker<Data>, isOpen: boolean) => void;
  readonly #stopping = new AbortController();
  readonly #abandoning = new AbortController();
  readonly #change = new Change();
  /** The deliveries that run or wait, and whether each was there at the last tick. */
  readonly #open = new Map<Pulled<Data>, boolean>();
  /** A key has a queue, perhaps an empty one, for as long as one of its deliveries runs. */
  readonly #queues = new Map<string, Pulled<Data>[]>();
  #running = 0;
  #started: Promise<void> | undefined;
  #ended: Promise<void> | undefined;

  /** @internal */
  constructor(
    cluster: Cluster,
    [topic, name]: [string, string],
    handler: Handler<Data>,
    options: WorkerOptions,
    onOpen: (worker: Worker<Data>, isOpen: boolean) => void,
  ) {
    checkOptions("a worker", options, ["concurrency", "subscriber", "graceMs", "onError"]);
    // A generator's body has not run when the call returns, so an ack would lose the event.
    if (typeof handler !== "function" || handler.constructor.name.endsWith("GeneratorFunction")) {
      throw new WeirlineError("the handler must be a function, and no generator", "invalid_option");
    }
    this.#subscription = new Subscription(cluster, topic, name, options.subscriber);
    this.#handler = handler;
    this.#concurrency = within("concurrency", options.concurrency ?? 16, 1, 65_536);
    this.#graceMs = within("graceMs", options.graceMs ?? 30_000, 0);
    this.#onError = options.onError ?? report;
    this.#onOpen = onOpen;
    setMaxListeners(0, this.#abandoning.signal);
  }

  /** Resolves once the subscription has answered. A later failure for good is an unhandled rejection until `close`. */
  start(): Promise<void> {
    return (this.#started ??= (async () => {
      this.#onOpen(this, true);
      const first = this.#subscription.pull<Data>(1, this.#stopping.signal, 0);
      const [deliveries] = await first.catch((error: unknown) => {
        this.#onOpen(this, false);
        throw error;
      });
      this.#ended = this.#serve(deliveries).finally(() => this.#onOpen(this, false));
    })());
  }

  /** Works until `stop`, SIGINT or SIGTERM, and then lets the running handlers finish. A second signal ends the process. */
  async run(): Promise<void> {
    const stop = () => {
      for (const signal of SIGNALS) process.off(signal, stop);
      this.stop();
    };
    for (const signal of SIGNALS) process.on(signal, stop);
    try {
      await this.start();
      await this.#ended;
    } finally {
      stop();
    }
  }

  /** Takes no more deliveries. It does not wait, so a handler may call it. */
  stop(): void {
    this.#stopping.abort();
    this.#change.announce();
  }

  /** Stops, and waits until the running handlers have finished and their acks are durable. */
  async close(): Promise<void> {
    this.stop();
    await this.#started;
    await this.#ended;
  }

  async #serve(first: Pulled<Data>[]): Promise<void> {
    const ticks = setInterval(() => this.#tick(), EXTEND_PERIOD_MS);
    const { signal } = this.#stopping;
    try {
      for (let deliveries = first; ;) {
        for (const pulled of deliveries) this.#admit(pulled);
        while (this.#room() === 0 && !signal.aborted) await this.#change.wait();
        if (signal.aborted) break;
        [deliveries] = await this.#subscription.pull<Data>(this.#room(), signal);
      }
    } finally {
      await this.#shutDown().finally(() => clearInterval(ticks));
    }
  }

  #room(): number {
    const places = this.#concurrency * (1 + WAITING_PER_HANDLER) - this.#open.size;
    return Math.min(this.#concurrency - this.#running, places, 10_000);
  }

  #admit(pulled: Pulled<Data>): void {
    this.#open.set(pulled, false);
    const key = keyOf(pulled.event);
    const queue = key === undefined ? undefined : this.#queues.get(key);
    if (queue) queue.push(pulled);
    else void this.#work(key, pulled);
  }

  /** Handles a delivery, and then those that have come to wait behind its key. */
  async #work(key: string | undefined, first: Pulled<Data>): Promise<void> {
    const queue = [first];
    if (key !== undefined) this.#queues.set(key, queue);
    this.#running++;
    for (let pulled; !this.#stopping.signal.aborted && (pulled = queue.shift());) {
      await this.#attempt(pulled);
      this.#change.announce();
    }
    if (key !== undefined) this.#queues.delete(key);
    this.#running--;
    this.#change.announce();
  }

  async #attempt(pulled: Pulled<Data>): Promise<void> {
    const { event, topic, partition, offset, attempt } = pulled;
    const job = { event, data: event.data, topic, partition, offset, attempt };
    try {
      // A copy, since the handler may change the event and publish it.
      await handled.run({ ...event }, this.#handler, job, this.#abandoning.signal);
      if (this.#open.delete(pulled)) this.#subscription.settle("ack", pulled);
    } catch (error) {
      if (!this.#open.delete(pulled)) return;
      this.#subscription.settle("nack", pulled, undefined, describe(error));
      this.#onError(error, job);
    }
  }

  #tick(): void {
    const due = [...this.#open].filter(([{ server }, isOld]) => isOld && !this.#subscription.isExtending(server));
    for (const [pulled] of due) this.#subscription.settle("extend", pulled);
    for (const pulled of this.#open.keys()) this.#open.set(pulled, true);
    for (const { topic, partition, from, to } of this.#subscription.gaps.splice(0)) {
      process.emitWarning(`retention dropped offsets ${from} to ${to - 1} of ${topic}/${partition} unsettled`);
    }
    // An ack that was lost in an outage only makes its event come again, so it must not fail a shutdown days later.
    const failure = this.#stopping.signal.aborted ? undefined : this.#subscription.takeFailure();
    if (failure) this.#onError(failure);
  }

  /** Those that wait are handed back last, so that no other worker starts on a key that is still running here. */
  async #shutDown(): Promise<void> {
    this.stop();
    const idle = new AbortController();
    const watch = async () => {
      while (this.#running > 0) await this.#change.wait();
      idle.abort();
    };
    void watch();
    await pause(this.#graceMs, idle.signal);
    const unfinished = this.#running;
    for (const pulled of this.#open.keys()) this.#subscription.settle("release", pulled);
    this.#open.clear();
    if (unfinished > 0) this.#abandoning.abort();
    await this.#subscription.flush();
    if (unfinished === 0) return;
    throw new WeirlineError(
      `${unfinished} handlers ran on for ${this.#graceMs} ms; their events will come again`,
      "timeout",
    );
  }
}
