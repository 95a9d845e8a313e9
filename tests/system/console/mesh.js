// A real cluster of three with TLS and authentication on, and a client for it.

const assert = require("node:assert/strict");
const { execFile, spawn } = require("node:child_process");
const { once } = require("node:events");
const fs = require("node:fs");
const path = require("node:path");
const { setTimeout: sleep } = require("node:timers/promises");
const { promisify } = require("node:util");
const { Kafka, logLevel } = require("kafkajs");

const ADMIN = "a-long-enough-secret-for-the-administrator";
const NODES = [1, 2, 3].map((id) => `https://127.0.0.${id}:7680`);
const DEADLINE_MS = Number(process.env.DEADLINE_MS ?? 60_000);
const CA_FILE = process.env.NODE_EXTRA_CA_CERTS;

/** Repeats `attempt` until it gives something true without throwing, and gives that. */
async function until(what, attempt) {
  for (const end = Date.now() + DEADLINE_MS; ; await sleep(100)) {
    let cause;
    try {
      const result = await attempt();
      if (result) return result;
    } catch (error) {
      cause = error;
    }
    if (Date.now() > end) throw new Error(`waited in vain for ${what}`, { cause });
  }
}

/** In the build directory, because /tmp may have no O_DIRECT. */
const scratch = () => fs.mkdtempSync(path.join(process.env.NODE_PATH, "..", "scratch-"));

/** Starts a program, and keeps what it prints. */
function launch(program, args) {
  const child = spawn(program, args);
  const [ended, running] = [once(child, "close"), { output: "" }];
  for (const stream of [child.stdout, child.stderr]) stream.on("data", (text) => (running.output += text));
  running.stop = () => (child.kill(), ended);
  return running;
}

/** Runs shell commands as an operator would, with `weirline` on the path and the token and the authority in variables. */
function shell(commands, variables) {
  const PATH = `${path.dirname(process.env.WEIRLINE_BINARY)}:${process.env.PATH}`;
  const env = { PATH, WEIRLINE_TOKEN: ADMIN, WEIRLINE_CA: CA_FILE, CURL_CA_BUNDLE: CA_FILE, ...variables };
  return promisify(execFile)("sh", ["-ec", commands], { env });
}

/** The API, as the operator in one tenant. */
function client(tenant = "default") {
  function request(method, route, body, { token = ADMIN, node = NODES[0], type = "application/json" } = {}) {
    const headers = { authorization: `Bearer ${token}`, "content-type": type };
    if (token === ADMIN) headers["weirline-tenant"] = tenant;
    return fetch(node + route, { method, headers, body: typeof body === "object" ? JSON.stringify(body) : body });
  }

  async function call(method, route, body, options) {
    const answer = await until(`${method} ${route}`, async () => {
      const response = await request(method, route, body, options);
      if (response.status === 503) throw new Error(await response.text());
      return response;
    });
    const text = await answer.text();
    assert.ok(answer.ok, `${method} ${route}: ${text}`);
    return text && JSON.parse(text);
  }

  const publish = async (topic, events) =>
    (await call("POST", `/v1/topics/${topic}/events`, events, { type: "application/cloudevents-batch+json" })).results;

  /** Makes a topic, with one partition unless it says otherwise, and its subscriptions. */
  async function create(topic, settings = {}, subscriptions = {}) {
    await call("PUT", `/v1/topics/${topic}`, { partitions: 1, ...settings });
    await Promise.all(Object.entries(subscriptions).map(([name, own]) => call("PUT", pathOf(topic, name), own)));
  }

  /** Takes `count` deliveries and acks them, but nacks those for which `reasonToFail` gives a reason. */
  async function consume(topic, subscription, count, reasonToFail = () => undefined, subscriber = undefined) {
    const [route, taken] = [pathOf(topic, subscription), []];
    for (const end = Date.now() + DEADLINE_MS; taken.length < count;) {
      assert.ok(Date.now() < end, `${subscription} got ${taken.length} of ${count} deliveries`);
      const max = count - taken.length;
      const { deliveries } = await call("POST", `${route}/pull`, { max, wait_ms: 1000, subscriber });
      const byReason = new Map();
      for (const { delivery_id, event } of deliveries) {
        const reason = reasonToFail(event) || undefined;
        byReason.set(reason, [...(byReason.get(reason) ?? []), delivery_id]);
        taken.push(event);
      }
      for (const [reason, delivery_ids] of byReason) {
        await call("POST", `${route}/${reason ? "nack" : "ack"}`, { delivery_ids, reason });
      }
    }
    return taken;
  }

  const letters = async (topic, subscription) => (await call("GET", pathOf(topic, subscription))).dead_letters;

  /** Publishes the events, and makes dead letters of them in a subscription that allows one attempt. */
  async function fail(topic, subscription, events, reason) {
    const before = await letters(topic, subscription);
    await publish(topic, events);
    await consume(topic, subscription, events.length, () => reason);
    await until("the dead letters", async () => (await letters(topic, subscription)) === before + events.length);
  }

  const issue = (request) => call("POST", `/v1/tenants/${tenant}/tokens`, request);
  return { tenant, request, call, publish, create, consume, letters, fail, issue };
}

const pathOf = (topic, name) =>
  topic.includes("*") ? `/v1/subscriptions/${name}` : `/v1/topics/${topic}/subscriptions/${name}`;

/** Starts `weirline serve` with TLS, the admin token and an archive, and waits until it prints what `ready` matches. */
async function serve(flags, ready) {
  const directory = scratch();
  const [settings, tokenFile, archive] = ["settings.toml", "admin.token", "archive"].map((it) =>
    path.join(directory, it),
  );
  const [certificate, key] = ["pem", "key"].map((end) => path.join(CA_FILE, `../nodes/local.${end}`));
  fs.writeFileSync(tokenFile, ADMIN, { mode: 0o600 });
  const tables = {
    auth: { admin_token_file: tokenFile, max_stale_ms: 600_000 },
    tls: { certificate_file: certificate, key_file: key, peer_ca_file: CA_FILE },
    // Long leases, so that a busy machine costs no delivery an attempt.
    timing: { lease_ms: 4000, expiry_ms: 4500 },
    webhooks: { allow_private_targets: true },
    archive: { url: `file://${archive}` },
  };
  const lines = Object.entries(tables).flatMap(([name, table]) => [
    `[${name}]`,
    ...Object.entries(table).map(([key, value]) => `${key} = ${JSON.stringify(value)}`),
  ]);
  fs.writeFileSync(settings, lines.join("\n"));
  const server = launch(process.env.WEIRLINE_BINARY, [
    "serve",
    ...flags,
    "--config",
    settings,
    "--data-dir",
    path.join(directory, "data"),
  ]);
  const stop = async () => {
    await server.stop();
    fs.rmSync(directory, { recursive: true });
  };
  try {
    await until("the server", () => ready.test(server.output));
  } catch (cause) {
    await stop();
    throw new Error(server.output, { cause });
  }
  return { directory, server, stop };
}

async function startCluster() {
  const { directory, server, stop } = await serve(
    ["--local-cluster", "3", "--kafka", "127.0.0.1:9092"],
    /node 3 .* process \d+/,
  );
  const signal = (id, name) => process.kill(Number(server.output.match(`node ${id} .* process (\\d+)`)[1]), name);
  return { directory, signal, stop };
}

/** Another cluster, of one node, with a link from it into the tenant of `here`. It has the topic `eu.orders`. */
async function startLinked(here, events) {
  const node = "https://127.0.0.4:7680";
  const source = await serve(
    ["--cores", "1", "--http", "127.0.0.4:7680", "--quic", "127.0.0.4:7681"],
    /127\.0\.0\.4:7680/,
  );
  const { call } = client();
  await call("PUT", "/v1/topics/eu.orders", { partitions: 1 }, { node });
  await call("POST", "/v1/topics/eu.orders/events", events, { node, type: "application/cloudevents-batch+json" });
  await here.call("PUT", "/v1/links/europe", {
    server: node,
    token: ADMIN,
    ca: fs.readFileSync(CA_FILE, "utf8"),
    topics: "eu.*",
  });
  return source;
}

/** Has a Kafka group commit `offset` in partition 0 of a topic, and leave. */
async function commitAsKafkaGroup(token, groupId, topic, offset) {
  const sasl = { mechanism: "plain", username: "test", password: token };
  const consumer = new Kafka({ brokers: ["127.0.0.1:9092"], ssl: true, sasl, logLevel: logLevel.NOTHING }).consumer({
    groupId,
    maxWaitTimeInMs: 100,
  });
  await consumer.connect();
  await consumer.subscribe({ topic });
  await consumer.run({ autoCommit: false, eachMessage: async () => {} });
  await consumer.commitOffsets([{ topic, partition: 0, offset: String(offset) }]);
  await consumer.disconnect();
}

module.exports = {
  ADMIN,
  NODES,
  shell,
  DEADLINE_MS,
  until,
  scratch,
  launch,
  client,
  pathOf,
  startCluster,
  startLinked,
  commitAsKafkaGroup,
};
