// A real Prometheus scrapes a busy cluster, with the shipped rules, and answers each of the dashboard's queries.

const assert = require("node:assert/strict");
const { spawnSync } = require("node:child_process");
const fs = require("node:fs");
const path = require("node:path");
const { after, before, test } = require("node:test");

const { NODES, call, consume, launch, publish, request, startCluster, until } = require("./mesh.js");
const { openShop, orders } = require("./shop.js");

const FILES = path.resolve("ansible/roles/monitoring/files");
const ADDRESS = "127.0.0.1:9090";

let cluster, prometheus, monitor;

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

  await openShop();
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
});

after(async () => {
  await prometheus?.stop();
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
