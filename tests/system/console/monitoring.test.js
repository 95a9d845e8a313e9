// A real Prometheus scrapes a busy cluster, with the shipped rules, and answers each of the dashboard's queries.

const assert = require("node:assert/strict");
const { spawnSync } = require("node:child_process");
const fs = require("node:fs");
const path = require("node:path");
const { after, before, test } = require("node:test");

const { NODES, client, commitAsKafkaGroup, launch, shell, startCluster, startLinked, until } = require("./mesh.js");
const { openShop, orders } = require("./shop.js");

const FILES = path.resolve("ansible/roles/monitoring/files");
const ADDRESS = "127.0.0.1:9090";

const api = client();
const { call, consume, create, publish, request } = api;
let cluster, source, prometheus, monitor;

async function ask(route, parameters) {
  const answer = await (await fetch(`http://${ADDRESS}/api/v1/${route}?${new URLSearchParams(parameters)}`)).json();
  assert.equal(answer.status, "success", answer.error);
  return answer.data;
}

const query = async (text) => (await ask("query", { query: text })).result;

before(async () => {
  cluster = await startCluster();
  monitor = (await call("POST", "/v1/tenants/default/tokens", { monitor: true })).token;
  const job = {
    job_name: "weirline",
    scheme: "https",
    tls_config: { ca_file: process.env.NODE_EXTRA_CA_CERTS },
    authorization: { credentials: monitor },
    static_configs: [{ targets: NODES.map((node) => new URL(node).host) }],
  };
  const settings = {
    global: { scrape_interval: "1s", evaluation_interval: "1s" },
    rule_files: [`${FILES}/weirline-alerts.yml`],
    scrape_configs: [job],
  };
  const file = path.join(cluster.directory, "prometheus.yml");
  fs.writeFileSync(file, JSON.stringify(settings));
  prometheus = launch("prometheus", [
    `--config.file=${file}`,
    `--storage.tsdb.path=${file}.data`,
    `--web.listen-address=${ADDRESS}`,
  ]);

  await openShop(api);
  const events = orders(10);
  await publish("orders", events);
  await consume("orders", "billing", 11, ({ id }) => id === events[0].id && "declined");
  assert.equal((await request("GET", "/v1/topics", undefined, { token: "wrong" })).status, 401);
  await call("PUT", "/v1/tenants/small", { quotas: { publish_events_per_s: 1 } });
  const { token } = await call("POST", "/v1/tenants/small/tokens", {
    grants: [{ topics: "*", actions: ["manage", "publish"] }],
  });
  await call("PUT", "/v1/topics/own", { partitions: 1 }, { token });
  const options = { token, type: "application/cloudevents-batch+json" };
  await until(
    "a refusal",
    async () => (await request("POST", "/v1/topics/own/events", orders(1), options)).status === 429,
  );
  await useEveryFeature();
});

async function useEveryFeature() {
  await Promise.all([
    create("old", { local_retention_ms: 1000 }),
    create("prices", { compact: true }),
    create("later"),
  ]);
  await Promise.all([publish("old", orders(1)), publish("prices", orders(1))]);
  await publish("later", orders(1, { deliverafter: new Date(Date.now() + 3_600_000).toISOString() }));
  await call("PUT", "/v1/topics/later/schemas/order.placed", { required: ["sku"] });
  assert.ok(
    !(await request("POST", "/v1/topics/later/events", orders(1), { type: "application/cloudevents-batch+json" })).ok,
  );
  await commitAsKafkaGroup(
    (await api.issue({ grants: [{ topics: "*", actions: ["consume"] }] })).token,
    "reports",
    "old",
    0,
  );
  source = await startLinked(api, orders(1));
  await shell(`weirline backup "$DIRECTORY/backups/" --server ${NODES[0]}`, { DIRECTORY: cluster.directory });
}

after(async () => {
  await prometheus?.stop();
  await source?.stop();
  await cluster?.stop();
});

test("promtool accepts each node's metrics", async () => {
  for (const node of NODES) {
    const input = await (await request("GET", "/metrics", undefined, { token: monitor, node })).text();
    assert.match(input, /^weirline_publish_seconds_bucket/m);
    const { status, stdout, stderr } = spawnSync("promtool", ["check", "metrics"], { input, encoding: "utf8" });
    assert.equal(status, 0, stdout + stderr);
  }
});

test("lag adds up over the nodes", async () => {
  await until("a lag of ten", async () => {
    const [lag] = await query('sum(weirline_subscription_lag_events{subscription="analytics"})');
    return lag?.value[1] === "10";
  });
});

test("every query of the dashboard gives data", async () => {
  const { panels } = JSON.parse(fs.readFileSync(`${FILES}/weirline-dashboard.json`, "utf8"));
  const expressions = panels.flatMap(({ targets = [] }) => targets.map(({ expr }) => expr));
  assert.ok(expressions.length > 20);
  for (const expression of expressions) {
    const text = expression
      .replaceAll("$job", "weirline")
      .replaceAll("$instance", ".*")
      .replaceAll("$__rate_interval", "1m");
    await until(text, async () => (await query(text)).length > 0);
  }
});

test("every metric that a rule names is one that the nodes report", async () => {
  const named = new Set(fs.readFileSync(`${FILES}/weirline-alerts.yml`, "utf8").match(/weirline_\w+/g));
  const scrapes = await Promise.all(
    NODES.map(async (node) => (await request("GET", "/metrics", undefined, { node })).text()),
  );
  const reported = new Set(scrapes.join("").match(/weirline_\w+/g));
  // A family without series has only its line of help, where a counter lacks its ending.
  assert.deepEqual(
    [...named].filter((name) => !reported.has(name) && !reported.has(name.replace(/_total$/, ""))),
    [],
  );
});

test("every rule is evaluated, and the dead letter raises its alert", async () => {
  await until("the rules", async () =>
    (await ask("rules")).groups.flatMap(({ rules }) => rules).every(({ health }) => health === "ok"),
  );
  const [alert] = await until("the alert", async () => {
    const found = (await ask("alerts")).alerts.filter(({ labels }) => labels.alertname === "WeirlineDeadLetters");
    return found.length > 0 && found;
  });
  assert.equal(alert.annotations.summary, "orders/billing has 1 dead letters");
});
