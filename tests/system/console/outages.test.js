// What the console says when nodes stop or die. The last test ends the cluster.

const assert = require("node:assert/strict");

const { scene } = require("./browser.js");
const { until } = require("./mesh.js");
const { orders } = require("./shop.js");

/** Does `steps` while these nodes stand still. */
async function whilePaused(cluster, nodes, steps) {
  nodes.forEach((node) => cluster.signal(node, "SIGSTOP"));
  try {
    await steps();
  } finally {
    nodes.forEach((node) => cluster.signal(node, "SIGCONT"));
  }
}

scene("timeout", "a replay that times out is busy, and then of unknown outcome", async (user, api, { cluster }) => {
  const { page, open, see, press, item, picture } = user;
  await api.create("orders", {}, { billing: { max_attempts: 1 } });
  const [order] = orders(1);
  await api.fail("orders", "billing", [order], "declined");
  const { token } = await api.issue({ grants: [{ topics: "*", actions: ["consume", "subscribe"] }] });
  await open("topics/orders/subscriptions/billing/dead-letters", token);
  await item(order.id).waitFor();
  await whilePaused(cluster, [2, 3], async () => {
    await press("Replay", item(order.id));
    await item(order.id).locator("button[aria-busy]").waitFor();
    await see(`Outcome unknown Replay event ${order.id} of billing: it may have happened, or may yet.`);
    await picture("unknown");
    assert.doesNotMatch(await page.locator("body").innerText(), /failed|Not done/);
  });
});

scene("paused", "when its own node stands still, old data is marked with its age", async (user, api, { cluster }) => {
  const { page, open, see, lose, rows, expect, picture } = user;
  await api.create("orders", {}, { billing: {} });
  await open("");
  await see("Healthy");
  await until("a throughput", async () => /\d/.test(await page.locator(".legend strong").first().innerText()));
  await whilePaused(cluster, [1], async () => {
    await see("Health unknown");
    assert.deepEqual(
      (await rows("Nodes")).map(([, state]) => state),
      ["unknown", "unknown", "unknown"],
    );
    await see(/Out of date What is greyed is from \d+ s ago/);
    await expect(async () => new Set(await page.locator(".legend strong").allInnerTexts()), new Set(["–"]));
    assert.equal(await page.getByText("Healthy").count(), 0);
    await expect(() => page.locator(".live:not(.stale)").count(), 0);
    await picture("stale");
  });
  await lose("Health unknown");
  await lose("Out of date");
});

scene(
  "outage",
  "without a majority it is an outage, and what is not known is not shown as none",
  async (user, api, { cluster }) => {
    const { page, open, go, see, press, rows, seeRow, seeTile, picture } = user;
    await api.create("orders", {}, { billing: {} });
    await api.publish("orders", orders(5, { correlationid: "flow" }));
    const grants = [{ topics: "*", actions: ["consume"] }];
    const tenant = await api.issue({ grants });
    const monitor = await api.call("POST", "/v1/tenants/default/tokens", { monitor: true });
    await open("", tenant.token);
    await see("Healthy");
    cluster.signal(3, "SIGKILL");
    await see(/Degraded Node 3 (is down|does not answer)/);
    cluster.signal(2, "SIGKILL");
    await see("Outage Node 1 cannot reach a majority of the nodes.");
    await seeRow("Nodes", "2", "unknown");
    await seeRow("Who is behind", "billing", "unknown", "unknown");
    await picture("outage");
    await go("topics");
    await seeRow("Topics", "orders", "unavailable", "1", "unknown", "unknown", "1", "unknown", "unknown");
    await go("topics/orders");
    await seeTile("Events stored", "unknown");
    await go("trace/flow");
    await see("Partial view 1 partition could not be read in full");
    assert.equal(await page.getByText("misspelt").count(), 0);

    await go("");
    await press("Sign out");
    await page.getByLabel("Token").fill(monitor.token);
    await press("Sign in");
    await see("Outage Node 1 cannot reach a majority of the nodes.");
    await see("only 1 of 3 nodes");
    cluster.signal(1, "SIGKILL");
    await see("Health unknown");
    await see(/Out of date .* does not answer/);
    assert.deepEqual(
      (await rows("Nodes")).map(([, state]) => state),
      ["unknown", "unknown", "unknown"],
    );
  },
);
