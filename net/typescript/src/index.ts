// The TypeScript SDK for Weirline, over HTTP. A `Client` makes everything else.

export { Client } from "./client.js";
export type { KeyEvent, RequestOptions, SubscriptionSettings, TopicSettings } from "./client.js";
export type { ClientOptions } from "./connection.js";
export { Consumer, Delivery } from "./consumer.js";
export type { ConsumerOptions } from "./consumer.js";
export { NoReply, OutcomeUnknown, PublishError, Rejected, WeirlineError } from "./errors.js";
export type { Event, EventInput, FoundEvents, Gap, Job, Position, ScheduledPage } from "./events.js";
export { Producer } from "./producer.js";
export type { ProducerOptions } from "./producer.js";
export type { Receipt } from "./batch.js";
export { Worker } from "./worker.js";
export type { Handler, WorkerOptions } from "./worker.js";
