// The producer: events gather into batches in a few queues, each of which has one request in flight.
//
// A key always takes the same queue, which keeps its order. Events without a key fill one queue after another.

import { setImmediate as nextTurn } from "node:timers/promises";

import { Batch, type Entry, type Receipt } from "./batch.js";
import { type Cluster, pathOf } from "./cluster.js";
import { checkOptions, OutcomeUnknown, type PublishError, Rejected, within } from "./errors.js";
import { encode, type Event, type EventInput, handled, keyOf, type Position } from "./events.js";
import { Sender } from "./sender.js";
import { noteUnseen, seen } from "./unseen.js";
import { Change } from "./waits.js";

const QUEUES = 4;

export interface ProducerOptions {
  /** A batch is sealed at about this size. 1 MiB by default. */
  batchBytes?: number;
  /** About the most that is accepted and unanswered. Beyond it `send` waits. 32 MiB by default. */
  bufferBytes?: number;
  /** How long an event is retried while nothing is stored. 30,000 by default. */
  deadlineMs?: number;
}

interface Queue {
  sender: Sender;
  /** Those that wait, the oldest first. The last one takes more events. */
  batches: Batch[];
  sending?: Batch;
  isBusy: boolean;
}

function hash(key: string): number {
  let sum = 0x811c9dc5;
  for (let at = 0; at < key.length; at++) sum = Math.imul(sum ^ key.charCodeAt(at), 0x01000193);
  return (sum ^ (sum >>> 16)) >>> 0;
}

/** Publishes to one topic. Events with one `partitionkey` are stored in the order of the calls that send them. */
export class Producer {
  readonly #queues: Queue[];
  readonly #batchBytes: number;
  readonly #bufferBytes: number;
  readonly #deadlineMs: number;
  readonly #onBusy: (producer: Producer, isBusy: boolean) => void;
  readonly #change = new Change();
  #buffered = 0;
  #keylessTurn = 0;
  #storedAt = 0;
  #hasStored = false;
  #hasSealed = false;
  #failure: PublishError | undefined;
  #isClosed = false;

  /** @internal */
  constructor(
    cluster: Cluster,
    topic: string,
    options: ProducerOptions,
    onBusy: (producer: Producer, isBusy: boolean) => void,
  ) {
    checkOptions("a producer", options, ["batchBytes", "bufferBytes", "deadlineMs"]);
    this.#batchBytes = within("batchBytes", options.batchBytes ?? 1 << 20, 1, 32 << 20);
    this.#bufferBytes = within("bufferBytes", options.bufferBytes ?? 32 << 20, 1);
    this.#deadlineMs = within("deadlineMs", options.deadlineMs ?? 30_000, 1);
    this.#onBusy = onBusy;
    const end = this.#end.bind(this);
    const queue = () => ({ sender: new Sender(cluster, pathOf(topic), end), batches: [], isBusy: false });
    this.#queues = Array.from({ length: QUEUES }, queue);
  }

  /** Accepts an event, and resolves once the buffer has room for more. Await it, or the buffer grows without bound. */
  async send(event: EventInput): Promise<Receipt> {
    const receipt = this.accept(event, handled.getStore());
    if (this.#hasSealed) {
      // A caller in a tight loop would otherwise keep the requests from starting.
      this.#hasSealed = false;
      await nextTurn();
    }
    while (this.#buffered > this.#bufferBytes) await this.#change.wait();
    return receipt;
  }

  /** Sends an event, and resolves once it is durable. */
  async publish(event: EventInput): Promise<Position> {
    return this.accept(event, handled.getStore()).result();
  }

  /** Waits for every event sent so far, and throws the first failure since the last flush. */
  async flush(): Promise<void> {
    for (const batch of this.#queues.map(({ batches, sending }) => batches.at(-1) ?? sending)) {
      while (batch && !batch.isDone) await this.#change.wait();
    }
    const failure = this.#failure;
    this.#failure = undefined;
    if (failure) throw seen(failure);
  }

  /** Takes no more events, and flushes. */
  async close(): Promise<void> {
    this.#isClosed = true;
    await this.flush();
  }

  /** @internal */
  get isIdle(): boolean {
    return this.#buffered === 0;
  }

  /** @internal Gives the event its place in the order, inside this call. */
  accept(event: EventInput, cause: Event | undefined): Receipt {
    if (this.#isClosed) throw new Rejected("the producer is closed", "closed");
    const [json, key] = [encode(event, cause), keyOf(event)];
    const queue = this.#queues[(key === undefined ? this.#keylessTurn : hash(key)) % QUEUES] as Queue;
    let batch = queue.batches.at(-1);
    if (!batch || batch.size >= this.#batchBytes) queue.batches.push((batch = new Batch()));
    const entry = batch.push(json);
    if (batch.size >= this.#batchBytes) {
      this.#hasSealed = true;
      this.#keylessTurn++;
    }
    if (this.#buffered === 0) this.#onBusy(this, true);
    this.#buffered += json.length;
    if (!queue.isBusy) void this.#drain(queue);
    return entry;
  }

  #end(entry: Entry, outcome: Position | PublishError): void {
    if (!(outcome instanceof Error)) this.#hasStored = true;
    else if (!this.#failure) noteUnseen((this.#failure = outcome));
    entry.end(outcome);
  }

  async #drain(queue: Queue): Promise<void> {
    queue.isBusy = true;
    // What the caller sends in the same turn joins the batch.
    await nextTurn();
    for (let batch; (batch = queue.sending = queue.batches.shift());) {
      const { entries, since } = batch;
      const deadline = () => Math.max(since, this.#storedAt) + this.#deadlineMs;
      await queue.sender.store(entries, deadline).catch((error: unknown) => {
        const failure = new OutcomeUnknown(`the batch failed: ${String(error)}`, "protocol");
        for (const entry of entries) if (entry.json) this.#end(entry, failure);
      });
      if (this.#hasStored) [this.#hasStored, this.#storedAt] = [false, performance.now()];
      batch.isDone = true;
      this.#buffered -= batch.size;
      if (this.#buffered === 0) this.#onBusy(this, false);
      this.#change.announce();
    }
    queue.isBusy = false;
  }
}
