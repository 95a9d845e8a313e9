// Plays the scenarios' parts with the TypeScript SDK. test_scenarios.py has the commands.

import { existsSync } from "node:fs";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";

import { Client, WeirlineError } from "weirline";

const KINDS = { Rejected: "rejected", OutcomeUnknown: "unknown", NoReply: "no_reply" };
const [command, given] = [process.argv[2], JSON.parse(process.argv[3])];
const { topic, subscription, settings, subscriber } = given;
const client = new Client();

const say = (value) => console.log(JSON.stringify(value));

function shown(error) {
  if (!(error instanceof WeirlineError)) throw error;
  return { kind: KINDS[error.name] ?? "error", code: error.code, message: error.message };
}

async function handle(job, signal) {
  const todo = job.data;
  say({ start: job.event.id, attempt: job.attempt });
  await sleep(todo.sleep_ms ?? 0);
  while (!existsSync(todo.wait_for ?? "/")) await sleep(20, undefined, { signal });
  if (job.attempt <= todo.failures) {
    throw todo.crash ? `failed on purpose\ud800\0${"é".repeat(100_000)}` : new Error("failed on purpose");
  }
  if (todo.topic) {
    await client.publish(todo.topic, todo.publish);
    await client.producer(todo.topic).publish(todo.send);
  }
  if (todo.reply) await client.reply(job, todo.reply);
  say({ end: job.event.id });
}

const commands = {
  create: async () =>
    say(
      await (subscription
        ? client.createSubscription(topic, subscription, settings)
        : client.createTopic(topic, settings)),
    ),
  delete: () => (subscription ? client.deleteSubscription(topic, subscription) : client.deleteTopic(topic)),
  request: async () => say(await client.request(topic, given.event, { timeoutMs: given.timeout_ms })),
  work: () =>
    client.worker(topic, subscription, handle, { concurrency: given.concurrency ?? 1, graceMs: given.grace_ms }).run(),

  async publish() {
    const [producer, receipts] = [client.producer(topic), []];
    for await (const line of createInterface(process.stdin)) {
      receipts.push(await producer.send(JSON.parse(line)).catch(shown));
    }
    for (const receipt of receipts) say(receipt.result ? await receipt.result().catch(shown) : receipt);
  },

  async consume() {
    const [seen, acked] = [new Set(), new Set()];
    for await (const delivery of client.consume(topic, subscription, { subscriber })) {
      const { event, data, attempt } = delivery;
      const binary = Buffer.isBuffer(data) ? { data: undefined, data_base64: data.toString("base64") } : {};
      say({ event: { ...event, ...binary }, attempt });
      if (!event.first || seen.has(event.id)) {
        delivery.ack();
        acked.add(event.id);
      } else if (event.first === "nack") delivery.nack("not yet", { delayMs: 0 });
      else delivery.release();
      seen.add(event.id);
      if (acked.size === given.count) break;
    }
  },
};

try {
  await commands[command]();
} catch (error) {
  say(shown(error));
  process.exitCode = 1;
}
