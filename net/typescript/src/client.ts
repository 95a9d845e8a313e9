// The entry point: a handle on one cluster, from which producers, consumers and workers are made.

import { checkPattern, Cluster, isPattern, needsCheck, pathOf, type Patterned, schemaPathOf } from "./cluster.js";
import type { ClientOptions, Problem } from "./connection.js";
import { Consumer, type ConsumerOptions } from "./consumer.js";
import { checkOptions, NoReply, OutcomeUnknown, Rejected, WeirlineError, within } from "./errors.js";
import { decoded, encode, type Event, type EventInput, handled, invalid, type Job, type Position } from "./events.js";
import type { FoundEvents, ScheduledPage } from "./events.js";
import { Producer, type ProducerOptions } from "./producer.js";
import { allOf } from "./waits.js";
import { type Handler, Worker, type WorkerOptions } from "./worker.js";

/** Past this many topics, `publish` forgets the producers that are idle. */
const MOST_PRODUCERS = 256;
/** For storing a request, which may have to ride out an election or make the reply topic. */
const STORE_TIMEOUT_MS = 30_000;
const OPTIONS = ["token", "tokenFile", "tenant", "caFile", "clientCert", "clientKey", "connectTimeoutMs"];

/** The fields of `PUT /v1/topics/{topic}`. */
export interface TopicSettings {
  partitions?: number;
  replicas?: number;
  retention_ms?: number | null;
  retention_bytes?: number | null;
  local_retention_ms?: number | null;
  on_full?: "reject" | "drop_oldest";
  dedup_window_ms?: number;
  key_hash?: "xxh3" | "murmur2" | "crc32";
  required_attributes?: string[];
  compact?: boolean;
  delete_retention_ms?: number;
  compact_after_ms?: number;
  expire_keys?: boolean;
}

/** The fields of `PUT /v1/topics/{topic}/subscriptions/{name}`. */
export interface SubscriptionSettings {
  mode?: "load_balance" | "broadcast" | "multicast";
  /** `earliest`, `latest` or an RFC 3339 time. */
  start?: string;
  filters?: object[];
  ordered?: boolean;
  ack_timeout_ms?: number;
  max_attempts?: number;
  backoff_ms?: number[];
  max_in_flight?: number;
  subscriber_idle_ms?: number;
  sink?: object | null;
}

/** A key's latest event, and where it is stored. */
export interface KeyEvent<Data = unknown> {
  event: Event<Data>;
  partition: number;
  offset: number;
}

export interface RequestOptions {
  /** From when the request is stored. 30,000 by default, and at most 300,000. */
  timeoutMs?: number;
}

function track<Item>(items: Set<Item>): (item: Item, isIn: boolean) => void {
  return (item, isIn) => {
    if (isIn) items.add(item);
    else items.delete(item);
  };
}

/** For a call that publishes, a bad name is a rejection. */
function publishPath(topic: string): string {
  try {
    return pathOf(topic);
  } catch (error) {
    throw new Rejected((error as Error).message, "invalid_request");
  }
}

/** A handle on a cluster. It connects at its first call. */
export class Client {
  readonly #cluster: Cluster;
  readonly #shared = new Map<string, Producer>();
  readonly #workers = new Set<{ close(): Promise<unknown> }>();
  /** The consumers that are open, and the producers that have events on their way. */
  readonly #streams = new Set<{ close(): Promise<unknown> }>();
  #isClosed = false;

  /** `url` is the HTTP address of any node, or several of them. */
  constructor(url?: string | readonly string[], options: ClientOptions = {}) {
    if (url !== undefined && typeof url !== "string" && !Array.isArray(url)) {
      throw new WeirlineError("a client takes an address first, and its options second", "invalid_option");
    }
    checkOptions("a client", options, OPTIONS);
    this.#cluster = new Cluster(url, options);
  }

  /** Makes a topic, or changes the settings that are named. Gives the topic. */
  async createTopic(topic: string, settings: TopicSettings = {}): Promise<Record<string, unknown>> {
    return this.#open().expect({ method: "PUT", path: pathOf(topic), body: JSON.stringify(settings) });
  }

  /**
   * Makes a subscription, or changes the settings that are named. Gives the subscription.
   * A pattern such as `orders.*` in place of `topic` makes it one over many topics.
   */
  async createSubscription(
    topic: string,
    name: string,
    settings: SubscriptionSettings = {},
  ): Promise<Record<string, unknown>> {
    const body = JSON.stringify(isPattern(topic) ? { ...settings, topics: topic } : settings);
    return this.#open().expect({ method: "PUT", path: pathOf(topic, name), body });
  }

  /**
   * Holds the data of one type of event to a JSON Schema. Gives it as stored, with its `version`.
   * Without `force`, a version that would refuse what the present one takes is a conflict.
   */
  async setSchema(
    topic: string,
    type: string,
    schema: object | boolean,
    options: { force?: boolean } = {},
  ): Promise<Record<string, unknown>> {
    checkOptions("a schema", options, ["force"]);
    const path = `${schemaPathOf(topic, type)}?force=${String(options.force === true)}`;
    return this.#open().expect({ method: "PUT", path, body: JSON.stringify(schema) });
  }

  /** Deletes a type's schema, if it is there. */
  async deleteSchema(topic: string, type: string): Promise<void> {
    await this.#delete(schemaPathOf(topic, type));
  }

  /** Deletes a topic with its events and subscriptions, if it is there. */
  async deleteTopic(topic: string): Promise<void> {
    await this.#delete(pathOf(topic));
  }

  /** Deletes a subscription with its dead letters, if it is there. */
  async deleteSubscription(topic: string, name: string): Promise<void> {
    await this.#delete(pathOf(topic, name), needsCheck(topic) ? topic : undefined);
  }

  /** Publishes one event, and resolves once it is durable. Calls for one topic share their batches. */
  async publish(topic: string, event: EventInput): Promise<Position> {
    return this.#publish(topic, event, handled.getStore());
  }

  /** The stored events with this `id`, from any source unless one is given. */
  async find<Data = unknown>(topic: string, id: string, source = ""): Promise<FoundEvents<Data>> {
    const path = `${pathOf(topic)}/events?${new URLSearchParams({ id, source }).toString()}`;
    const { events, truncated } = await this.#open().expect<FoundEvents>({ method: "GET", path });
    const found = events.map(({ partition, offset, event }) => ({ partition, offset, event: decoded<Data>(event) }));
    return { events: found, truncated };
  }

  /** A page of the events that wait for their `deliverafter`. `after` is the `next` of the page before. */
  async scheduled<Data = unknown>(topic: string, after = ""): Promise<ScheduledPage<Data>> {
    type Page = { events: { event: Event }[]; count: number; next: string | null };
    const path = `${pathOf(topic)}/scheduled?${new URLSearchParams({ after }).toString()}`;
    const { events, count, next } = await this.#open().expect<Page>({ method: "GET", path });
    return { events: events.map(({ event }) => decoded<Data>(event)), count, next: next ?? undefined };
  }

  /** Cancels a scheduled event. False if none was waiting, which may be the work of a try whose answer was lost. */
  async cancelScheduled(topic: string, source: string, id: string): Promise<boolean> {
    const path = `${pathOf(topic)}/scheduled?${new URLSearchParams({ source, id }).toString()}`;
    try {
      await this.#open().expect({ method: "DELETE", path });
      return true;
    } catch (error) {
      // A missing topic has the same code.
      const { code, message } = error as WeirlineError;
      if (code === "not_found" && message.startsWith("nothing is scheduled")) return false;
      throw error;
    }
  }

  /** The latest acknowledged event of a key in a compacted topic, or `undefined` if it has none or is deleted. */
  async get<Data = unknown>(topic: string, key: string): Promise<KeyEvent<Data> | undefined> {
    if (typeof key !== "string" || key === "") throw new WeirlineError("a key must be some text", "invalid_request");
    const path = `${pathOf(topic)}/keys/${Buffer.from(key).toString("hex").replace(/../g, "%$&")}`;
    try {
      const { event, partition, offset } = await this.#open().expect<KeyEvent>({ method: "GET", path });
      return { event: decoded(event), partition, offset };
    } catch (error) {
      if ((error as WeirlineError).code === "no_such_key") return undefined;
      throw error;
    }
  }

  /** A producer for an existing topic. */
  producer(topic: string, options: ProducerOptions = {}): Producer {
    return new Producer(this.#open(), topic, options, track(this.#streams));
  }

  /** A consumer of an existing subscription. */
  consume<Data = unknown>(topic: string, subscription: string, options: ConsumerOptions = {}): Consumer<Data> {
    return new Consumer<Data>(this.#open(), [topic, subscription], options, track(this.#streams));
  }

  /** A worker that calls `handler` for each delivery, once it is run or started. */
  worker<Data = unknown>(
    topic: string,
    subscription: string,
    handler: Handler<Data>,
    options: WorkerOptions = {},
  ): Worker<Data> {
    return new Worker(this.#open(), [topic, subscription], handler, options, track(this.#workers));
  }

  /** Publishes a request, and gives the first event in its `replyto` topic whose `causationid` is its `id`. */
  async request<Data = unknown>(topic: string, event: EventInput, options: RequestOptions = {}): Promise<Event<Data>> {
    checkOptions("a request", options, ["timeoutMs"]);
    const [cluster, timeoutMs] = [this.#open(), within("timeoutMs", options.timeoutMs ?? 30_000, 1, 300_000)];
    const path = `${publishPath(topic)}/requests?timeout_ms=${timeoutMs}`;
    const answer = await cluster.call<Event>(
      { method: "POST", path, body: encode(event, handled.getStore()), type: "application/cloudevents+json" },
      {
        route: cluster.anyNode,
        timeoutMs: timeoutMs + STORE_TIMEOUT_MS,
        deadline: performance.now() + cluster.patienceMs,
        // A request has no sequence, so it is repeated only while it is certain that no node has stored it.
        mayRepeat: ({ outcome }: Problem) => outcome === "rejected",
      },
    );
    if (!answer.problem) return decoded(answer.body);
    const { outcome, detail, code } = answer.problem;
    throw new (outcome === "stored" ? NoReply : outcome === "rejected" ? Rejected : OutcomeUnknown)(detail, code);
  }

  /** Publishes `event` as the reply to a delivery or a job, and resolves once it is durable. */
  async reply({ event: request }: Job, event: EventInput): Promise<void> {
    if (request.replyto === undefined) throw invalid("the request has no replyto attribute");
    const reply: EventInput = { ...event, causationid: request.id };
    reply.tenantid ??= request.tenantid;
    reply.organizationid ??= request.organizationid;
    await this.#publish(request.replyto, reply, request);
  }

  /** Closes its workers, and then its consumers and the producers that have events on their way. */
  async close(): Promise<void> {
    try {
      await allOf([...this.#workers].map((worker) => worker.close()));
    } finally {
      this.#isClosed = true;
      await allOf([...this.#streams].map((stream) => stream.close()));
    }
  }

  #open(): Cluster {
    if (this.#isClosed) throw new WeirlineError("the client is closed", "closed");
    return this.#cluster;
  }

  #publish(topic: string, event: EventInput, cause: Event | undefined): Promise<Position> {
    const cluster = this.#open();
    let producer = this.#shared.get(topic);
    if (!producer) {
      publishPath(topic);
      if (this.#shared.size >= MOST_PRODUCERS) {
        for (const [name, { isIdle }] of this.#shared) if (isIdle) this.#shared.delete(name);
      }
      // Each failure goes to the caller of its own `publish`, so a close only waits.
      const closer = { close: async () => producer?.close().catch(() => undefined) };
      producer = new Producer(cluster, topic, {}, (_, isBusy) => track(this.#streams)(closer, isBusy));
      this.#shared.set(topic, producer);
    }
    return producer.accept(event, cause).result();
  }

  /** What is not there counts as deleted, since an earlier try may have done it. */
  async #delete(path: string, pattern?: string): Promise<void> {
    try {
      if (pattern) checkPattern(pattern, await this.#open().expect<Patterned>({ method: "GET", path }));
      await this.#open().expect({ method: "DELETE", path });
    } catch (error) {
      if ((error as WeirlineError).code !== "not_found") throw error;
    }
  }
}
