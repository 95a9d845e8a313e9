// A batch of encoded events, and their receipts. A receipt makes no promise unless its result is asked for.

import type { PublishError } from "./errors.js";
import type { Position } from "./events.js";
import { seen } from "./unseen.js";

/** The outcome of an event that a producer has accepted. Dropping it does not withdraw the event. */
export interface Receipt {
  /** The event's position, once it is durable. */
  result(): Promise<Position>;
}

/** @internal */
export class Entry implements Receipt {
  #outcome: Position | PublishError | undefined;
  #result: Promise<Position> | undefined;
  #resolve: ((outcome: Position | PublishError) => void) | undefined;

  constructor(public json: string) {}

  result(): Promise<Position> {
    return (this.#result ??= new Promise((resolve, reject) => {
      this.#resolve = (outcome) => (outcome instanceof Error ? reject(seen(outcome)) : resolve(outcome));
      if (this.#outcome) this.#resolve(this.#outcome);
    }));
  }

  end(outcome: Position | PublishError): void {
    this.json = "";
    this.#outcome = outcome;
    this.#resolve?.(outcome);
  }
}

/** @internal */
export class Batch {
  readonly entries: Entry[] = [];
  readonly since = performance.now();
  /** The length of its events' text. */
  size = 0;
  /** Set once every entry has its outcome. */
  isDone = false;

  push(json: string): Entry {
    const entry = new Entry(json);
    this.entries.push(entry);
    this.size += json.length;
    return entry;
  }
}

/** @internal The entries as a JSON array. */
export function bodyOf(entries: Entry[]): Uint8Array {
  const body = Buffer.allocUnsafe(entries.reduce((sum, { json }) => sum + Buffer.byteLength(json) + 1, 1));
  let at = 0;
  for (const { json } of entries) {
    body[at] = at === 0 ? 0x5b : 0x2c;
    at += 1 + body.write(json, at + 1);
  }
  body[at] = 0x5d;
  return body;
}
