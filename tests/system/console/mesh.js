// A real cluster of three with authentication on, and a client for it.

const assert = require("node:assert/strict");
const { spawn } = require("node:child_process");
const { once } = require("node:events");
const fs = require("node:fs");
const path = require("node:path");
const { setTimeout: sleep } = require("node:timers/promises");

const ADMIN = "a-long-enough-secret-for-the-administrator";
const NODES = [1, 2, 3].map((id) => `http://127.0.0.${id}:7680`);
const DEADLINE_MS = 120_000;

/** Repeats `attempt` until it gives something true without throwing, and gives that. */
async function until(what, attempt) {
  for (const end = Date.now() + DEADLINE_MS; ; await sleep(200)) {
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

function request(method, route, body, { token = ADMIN, node = NODES[0], type = "application/json" } = {}) {
  const headers = { authorization: `Bearer ${token}`, "content-type": type };
  return fetch(node + route, { method, headers, body: typeof body === "object" ? JSON.stringify(body) : body });
}

async function call(method, route, body, options) {
  const answer = await until(`${method} ${route}`, async () => {
    const response = await request(method, route, body, options);
    return response.status !== 503 && response;
  });
  const text = await answer.text();
  assert.ok(answer.ok, `${method} ${route}: ${text}`);
  return text && JSON.parse(text);
}

const publish = (topic, events) =>
  call("POST", `/v1/topics/${topic}/events`, events, { type: "application/cloudevents-batch+json" });

/** Takes `count` deliveries and acks them, but nacks those for which `reasonToFail` gives a reason. */
async function consume(topic, subscription, count, reasonToFail = () => undefined) {
  const [route, taken] = [`/v1/topics/${topic}/subscriptions/${subscription}`, []];
  for (const end = Date.now() + DEADLINE_MS; taken.length < count;) {
    assert.ok(Date.now() < end, `${subscription} got ${taken.length} of ${count} deliveries`);
    const { deliveries } = await call("POST", `${route}/pull`, { max: count - taken.length, wait_ms: 1000 });
    const good = [];
    for (const { delivery_id, event } of deliveries) {
      const reason = reasonToFail(event);
      if (reason) await call("POST", `${route}/nack`, { delivery_ids: [delivery_id], reason });
      else good.push(delivery_id);
      taken.push(event);
    }
    if (good.length > 0) await call("POST", `${route}/ack`, { delivery_ids: good });
  }
  return taken;
}

async function startCluster() {
  const directory = scratch();
  const [settings, tokenFile] = ["settings.toml", "admin.token"].map((name) => path.join(directory, name));
  fs.writeFileSync(tokenFile, ADMIN, { mode: 0o600 });
  // Long leases, so that a busy machine costs no delivery an attempt.
  const timing = "[timing]\nlease_ms = 6000\nexpiry_ms = 6500";
  const webhooks = "[webhooks]\nallow_private_targets = true";
  fs.writeFileSync(settings, `[auth]\nadmin_token_file = ${JSON.stringify(tokenFile)}\n${timing}\n${webhooks}\n`);
  const flags = ["--local-cluster", "3", "--config", settings, "--data-dir", path.join(directory, "data")];
  const cluster = launch(process.env.WEIRLINE_BINARY, ["serve", ...flags]);
  const stop = async () => {
    await cluster.stop();
    fs.rmSync(directory, { recursive: true });
  };
  try {
    await until("the cluster", () => /node 3 .* process \d+/.test(cluster.output));
  } catch (cause) {
    await stop();
    throw new Error(cluster.output, { cause });
  }
  const kill = (id) => process.kill(Number(cluster.output.match(`node ${id} .* process (\\d+)`)[1]), "SIGKILL");
  return { directory, kill, stop };
}

module.exports = { ADMIN, NODES, DEADLINE_MS, until, scratch, launch, request, call, publish, consume, startCluster };
