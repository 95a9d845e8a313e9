// Events as JavaScript has them, their JSON, and the flow that a handler's events continue.

import { AsyncLocalStorage } from "node:async_hooks";
import { randomUUID } from "node:crypto";

import { describe, Rejected } from "./errors.js";

interface Attributes {
  source: string;
  type: string;
  subject?: string;
  datacontenttype?: string;
  dataschema?: string;
  /** Events with one key stay in order. */
  partitionkey?: string | number | boolean;
  correlationid?: string;
  causationid?: string;
  replyto?: string;
  traceparent?: string;
  tracestate?: string;
  [extension: string]: unknown;
}

/** An event to publish: a plain object, or a `CloudEvent` of the package `cloudevents`. */
export interface EventInput extends Attributes {
  specversion?: string;
  /** A random UUID by default. */
  id?: string;
  time?: string | Date;
  /** The event is durable at once, and enters its topic at this time. */
  deliverafter?: string | Date;
  /** A value that JSON can hold, or a `Uint8Array`. */
  data?: unknown;
}

/** A CloudEvent as Weirline gives it. Binary data is a `Buffer`. */
export interface Event<Data = unknown> extends Attributes {
  specversion: string;
  id: string;
  time?: string;
  data: Data;
}

/** An event and the broker's facts about it, as a worker's handler gets them. */
export interface Job<Data = unknown> {
  readonly event: Event<Data>;
  readonly data: Data;
  readonly topic: string;
  readonly partition: number;
  readonly offset: number;
  /** From 1. */
  readonly attempt: number;
}

/** Where an event is stored. */
export interface Position {
  partition: number;
  offset: number;
  /** The topic's dedup window had seen the event, and this is its first position. */
  duplicate: boolean;
  /** The event is durable, and waits for its `deliverafter`. Its partition and offset are then -1. */
  scheduled?: true;
}

/** The stored events that have one `id`, the earliest first. */
export interface FoundEvents<Data = unknown> {
  events: { partition: number; offset: number; event: Event<Data> }[];
  /** There are more than one answer holds. */
  truncated: boolean;
}

/** Some of a topic's scheduled events, the earliest first. */
export interface ScheduledPage<Data = unknown> {
  events: Event<Data>[];
  /** All that wait, on any page. */
  count: number;
  /** The `after` of the next page, if there is one. */
  next: string | undefined;
}

/** Offsets that retention dropped unsettled, from `from` up to but not including `to`. */
export interface Gap {
  topic: string;
  partition: number;
  from: number;
  to: number;
}

/** @internal The event that the running handler was given. */
export const handled = new AsyncLocalStorage<Event>();

/** @internal */
export function invalid(cause: string): Rejected {
  return new Rejected(`invalid event: ${cause}`, "invalid_event");
}

function bytesOf(data: unknown): Buffer | undefined {
  if (ArrayBuffer.isView(data)) return Buffer.from(data.buffer, data.byteOffset, data.byteLength);
  return data instanceof ArrayBuffer ? Buffer.from(data) : undefined;
}

function continueFlow(made: Record<string, unknown>, cause: Event): void {
  made.correlationid ??= cause.correlationid ?? cause.id;
  if (made.id !== cause.id || made.source !== cause.source) made.causationid ??= cause.id;
  if (made.traceparent != null) return;
  made.traceparent = cause.traceparent;
  made.tracestate ??= cause.tracestate;
}

/** @internal The event in the JSON format, in the flow of `cause`. The node checks all else about it. */
export function encode(event: EventInput, cause: Event | undefined): string {
  if (typeof event !== "object" || (event as unknown) === null) throw invalid("it must be an object");
  const made: Record<string, unknown> = { specversion: undefined, id: undefined, ...event };
  made.specversion ??= "1.0";
  made.id ??= randomUUID();
  if (!made.source) throw invalid('the attribute "source" is missing');
  if (!made.type) throw invalid('the attribute "type" is missing');
  if (cause) continueFlow(made, cause);
  const bytes = bytesOf(made.data);
  if (bytes) {
    made.data = undefined;
    made.data_base64 = bytes.toString("base64");
  }
  try {
    return JSON.stringify(made);
  } catch (error) {
    throw invalid(`JSON cannot hold it: ${describe(error)}`);
  }
}

/** @internal Turns an event in the JSON format into one with its bytes in `data`. */
export function decoded<Data>(event: Event): Event<Data> {
  if (typeof event.data_base64 === "string") {
    event.data = Buffer.from(event.data_base64, "base64");
    delete event.data_base64;
  }
  return event as Event<Data>;
}

/** @internal A key that is a number or a boolean counts as its text. */
export function keyOf(event: Attributes): string | undefined {
  const key = event.partitionkey ?? (event.partitionKey as Attributes["partitionkey"]);
  return key == null ? undefined : String(key);
}
