// What only the TypeScript SDK has: its own redirects and retries. test_packages.py runs it, with a real cluster.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { createServer } from "node:http";
import { request } from "node:https";
import { createRequire } from "node:module";
import { text } from "node:stream/consumers";
import { test } from "node:test";

import { Client, OutcomeUnknown, Rejected } from "weirline";

const require = createRequire(import.meta.url);
const { TOPIC: topic, NODES: nodes, WEIRLINE_CA: caFile } = process.env;
const event = (id, more) => ({ id: String(id), source: "/tests", type: "tested", ...more });

/** A server on loopback. `answer` gives a status, a body and headers, or nothing to cut the connection. */
async function serve(context, answer) {
  const server = createServer(async (asked, response) => {
    const self = { nodes: [{ http: asked.headers.host }] };
    const given = asked.url === "/v1/cluster" ? [200, self] : await answer(asked, await text(asked));
    if (!given) return response.destroy();
    const type = given[0] === 200 ? "application/json" : "application/problem+json";
    response.writeHead(given[0], { "content-type": type, ...given[2] }).end(JSON.stringify(given[1]));
  });
  await new Promise((listening) => server.listen(0, "127.0.0.1", listening));
  context.after(() => server.close().closeAllConnections());
  return `http://127.0.0.1:${server.address().port}`;
}

test("a redirect out of the cluster is not followed", async (context) => {
  let visits = 0;
  const outside = await serve(context, () => [200, { deliveries: [], visit: ++visits }]);
  const node = await serve(context, ({ url }) => [307, { code: "redirect" }, { location: outside + url }]);
  await assert.rejects(new Client(node).deleteTopic("t"), { code: "foreign_redirect" });
  assert.equal(visits, 0);
});

test("a batch whose answers are lost goes through every node and is stored once", async (context) => {
  const [servers, tries] = [nodes.split(","), new Map()];
  const lossy = await serve(context, async ({ url, method, headers }, body) => {
    const earlier = tries.get(url) ?? 0;
    tries.set(url, earlier + 1);
    const options = { method, headers: { ...headers }, ca: readFileSync(caFile) };
    delete options.headers.host;
    const answer = await new Promise((got) => request(servers[earlier % 3] + url, options, got).end(body));
    const content = JSON.parse(await text(answer));
    return earlier < 2 ? undefined : [answer.statusCode, content];
  });
  const events = Array.from({ length: 60 }, (_, id) => event(id, id % 3 ? { partitionkey: `k${id}` } : {}));
  const client = new Client(lossy);
  const positions = await Promise.all(events.map((made) => client.publish(topic, made)));
  assert.ok([...tries.values()].every((count) => count >= 3));
  const consumed = [];
  for await (const delivery of new Client().consume(topic, "s", { maxEvents: events.length })) {
    consumed[delivery.event.id] = { partition: delivery.partition, offset: delivery.offset, duplicate: false };
    delivery.ack();
  }
  assert.deepEqual(consumed, positions);
});

test("a refusal after a lost answer leaves the outcome unknown, and what was stored keeps its position", async (context) => {
  const stored = { partition: 1, offset: 7, duplicate: false };
  const results = [{ outcome: "stored", ...stored }, { outcome: "unknown" }, { outcome: "rejected" }];
  const answers = [
    [503, { code: "unavailable", outcome: "partial", results }],
    [507, { code: "topic_full", outcome: "rejected" }],
    undefined,
    [507, { code: "topic_full", outcome: "rejected" }],
  ];
  const client = new Client(await serve(context, () => answers.shift()));
  const [first, second, third] = await Promise.allSettled([1, 2, 3].map((id) => client.publish("t", event(id))));
  assert.deepEqual(first.value, stored);
  assert.ok(second.reason instanceof OutcomeUnknown && third.reason instanceof Rejected);
  await assert.rejects(client.publish("t", event(4)), OutcomeUnknown);
});

test("a request that may be stored is not sent again", async (context) => {
  let tries = 0;
  const client = new Client(await serve(context, () => void tries++));
  await assert.rejects(client.request("t", event(1)), OutcomeUnknown);
  assert.equal(tries, 1);
});

test("send waits while the buffer is full", async (context) => {
  let [sent, answered] = [0, 0];
  const node = await serve(context, (_, body) => {
    const results = JSON.parse(body).map(() => ({ partition: 0, offset: answered++, duplicate: false }));
    return [200, { results }];
  });
  const producer = new Client(node).producer("t", { bufferBytes: 10_000 });
  while (sent < 100) {
    await producer.send(event(sent++, { data: "x".repeat(1000) }));
    assert.ok(sent - answered <= 10);
  }
  await producer.close();
  await assert.rejects(producer.send(event("late")), { code: "closed" });
});

test("a producer and an ordered consumer follow a topic that gets more partitions", async () => {
  const [client, name, keys] = [new Client(), `${topic}.growing`, 20];
  await client.createTopic(name, { partitions: 1 });
  await client.createSubscription(name, "s", { ordered: true });
  const sent = [];
  for (const partitions of [3, 4]) {
    let roundsLeft = Infinity;
    const grown = client.createTopic(name, { partitions }).finally(() => (roundsLeft = 2));
    while (roundsLeft-- > 0) {
      for (let key = 0; key < keys; key++) {
        sent.push(client.publish(name, event(sent.length, { partitionkey: String(key) })));
      }
      await sent.at(-1);
    }
    await grown;
  }
  const positions = await Promise.all(sent);
  assert.ok(positions.some(({ partition }) => partition === 3));
  const next = Array.from({ length: keys }, (_, key) => key);
  let left = sent.length;
  for await (const delivery of client.consume(name, "s")) {
    const id = Number(delivery.event.id);
    assert.equal(delivery.offset, positions[id].offset);
    delivery.ack();
    // A node that stalls loses its lease, and what was not confirmed comes again.
    if (id < next[id % keys]) continue;
    assert.equal(id, next[id % keys]);
    next[id % keys] += keys;
    if (--left === 0) break;
  }
  await client.deleteTopic(name);
});

test("a schema holds until it is deleted, and its type leads to no other route", async () => {
  const [client, name] = [new Client(), `${topic}.checked`];
  await client.createTopic(name, { partitions: 1 });
  const { type } = event(0);
  await client.setSchema(name, type, true);
  await assert.rejects(client.setSchema(name, type, false), { code: "conflict" });
  assert.equal((await client.setSchema(name, type, false, { force: true })).version, 2);
  await assert.rejects(client.publish(name, event(0)), { code: "invalid_event" });
  await assert.rejects(client.deleteSchema(name, ".."), { code: "invalid_request" });
  await client.deleteSchema(name, type);
  assert.equal((await client.publish(name, event(1))).offset, 0);
  await client.deleteTopic(name);
});

test("it takes the events of the package cloudevents, and loads with require", async () => {
  const { CloudEvent } = require("cloudevents");
  const client = new (require("weirline").Client)();
  await client.createTopic(`${topic}.official`, { partitions: 1 });
  await client.createSubscription(`${topic}.official`, "s");
  const sent = [{ total: 42 }, Buffer.from([0, 255])].map((data, id) => new CloudEvent(event(id, { data })));
  for (const made of sent) await client.publish(`${topic}.official`, made);
  for await (const delivery of client.consume(`${topic}.official`, "s", { maxEvents: 2 })) {
    assert.equal(new CloudEvent(delivery.event).toString(), sent[delivery.offset].toString());
  }
  await client.deleteTopic(`${topic}.official`);
});

test("mistakes get errors that name them, and never the token", async () => {
  assert.throws(() => new Client(undefined, { tokn: "x" }), /no option "tokn"/);
  assert.throws(() => new Client(undefined, { token: "two\nlines" }), { message: /^a token must be one word/ });
  assert.throws(() => new Client().worker("t", "s", function* () {}), /no generator/);
  assert.throws(() => new Client().worker("t", "s", () => {}, { concurrency: 0 }), /concurrency must be/);
  await assert.rejects(new Client().publish("t", event(1, { data: 1n })), { code: "invalid_event" });
  await assert.rejects(new Client().publish("t", { type: "t" }), /"source" is missing/);
});

test("a consumer and a worker of many topics are told each topic", async () => {
  const [client, later] = [new Client(), `${topic}.later`];
  for (const name of ["read", "work"]) await client.createSubscription(`${topic}.*`, topic + name);
  await client.createTopic(later, { partitions: 1 });
  await client.createSubscription(later, "own");
  await client.publish(later, event(1));
  await assert.rejects(client.consume("other.*", `${topic}read`).next(), { code: "not_found" });
  await client.deleteSubscription("other.*", `${topic}read`);
  for (const consumer of [client.consume(`${topic}.*`, `${topic}read`), client.consume(later, "own")]) {
    assert.equal((await consumer.next()).value.topic, later);
  }
  const job = await new Promise((handled) => void client.worker("*", `${topic}work`, handled).start());
  assert.equal(job.topic, later);
  await client.close();
});
