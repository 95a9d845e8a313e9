// Webhooks, Kafka groups, links, schedules, schemas, subscriptions to patterns, replays, compaction and the archive.

const assert = require("node:assert/strict");
const { once } = require("node:events");
const http = require("node:http");

const { scene } = require("../browser.js");
const { shell, commitAsKafkaGroup, pathOf, startLinked, until } = require("../mesh.js");
const { event, orders } = require("../shop.js");

scene(
  "hooks",
  "a paused or suspended webhook shows its state, URL, last error and how to resume",
  async (user, api) => {
    const { page, open, see, follow, picture } = user;
    let status = 503;
    const receiver = http.createServer((_, response) => response.writeHead(status).end()).unref();
    await once(receiver.listen(0, "127.0.0.1"), "listening");
    const url = `http://127.0.0.1:${receiver.address().port}/hook?a='1'&b=$(false)`;
    await api.create("orders", {}, { hook: { sink: { url } } });
    await api.publish("orders", orders(20));
    await open("");
    await see("webhook paused");
    await follow("hook");
    for (const text of ["Webhook paused", url, "the sink answered 503"]) await see(text);
    const resume = async () => shell(await page.locator(".command pre").innerText());
    status = 410;
    await resume();
    await see("Webhook suspended The receiver answered 410");
    await picture("webhook");
    status = 200;
    await resume();
    await see("Webhook active");
    await user.seeTile("Lag", 0);
    assert.equal((await api.call("GET", pathOf("orders", "hook"))).sink.url, url);
    receiver.close();
  },
);

scene("kafka", "a Kafka group is listed with its lag and its commits", async (user, api) => {
  const { open, follow, seeRow, seeTile, picture } = user;
  await api.create("orders");
  await api.publish("orders", orders(10));
  const { token } = await api.issue({ grants: [{ topics: "*", actions: ["consume"] }] });
  await commitAsKafkaGroup(token, "reports", "orders", 4);
  await open("");
  await seeRow("Who is behind", "reports", "6");
  await follow("reports");
  await seeTile("Lag", 6);
  await seeRow("Commits", "0", "4", "10", "6");
  await picture("group");
});

scene("mirror", "a link shows its mirrors, and its trouble on the overview", async (user, api) => {
  const { open, see, follow, seeRow, card, picture } = user;
  const source = await startLinked(api, orders(3));
  try {
    await open("links");
    await see("running", card("europe"));
    await seeRow("europe", "eu.orders", "0");
    await picture("links");
    await follow("Topics");
    await see("mirror, by link europe");
    await follow("eu.orders");
    await see("It follows another cluster through the link europe");
  } finally {
    await source.stop();
  }
  await follow("Overview");
  await see("europe is failing");
  await follow("See why");
  await see("Problem", card("europe"));
  await api.call("DELETE", "/v1/links/europe");
});

scene("later", "scheduled events are listed and cancelled, and schemas are shown", async (user, api) => {
  const { page, open, see, follow, press, ids, expect, item, picture } = user;
  await api.create("orders");
  const inHours = (id, hours) =>
    event("order.reminded", id, { deliverafter: new Date(Date.now() + hours * 3_600_000).toISOString() });
  await api.publish("orders", [inHours("second", 2), inHours("first", 1)]);
  await api.call("PUT", "/v1/topics/orders/schemas/order.placed", { type: "object", required: ["sku"] });
  await open("topics/orders/scheduled");
  await expect(ids, ["first", "second"]);
  await picture("scheduled");
  await press("Cancel", item("first"));
  await press("Unschedule", page.getByRole("dialog"));
  await see("1 waiting");
  assert.deepEqual(
    (await api.call("GET", "/v1/topics/orders/scheduled")).events.map((it) => it.event.id),
    ["second"],
  );

  await follow("Schemas");
  await page.locator("summary", { hasText: "order.placed" }).click();
  assert.deepEqual(JSON.parse(await page.getByLabel("Schema", { exact: true }).innerText()).required, ["sku"]);
  await picture("schemas");
  await follow("Publish");
  await press("Send");
  await see(/Not done .*sku/);
});

scene(
  "patterns",
  "a subscription to a pattern shows its topics, its dead letters and its replays",
  async (user, api) => {
    const { page, open, see, follow, press, seeRow, seeTile, card, picture } = user;
    await Promise.all(["orders.eu", "orders.us"].map((topic) => api.create(topic)));
    const route = pathOf("orders.*", "audit");
    await api.call("PUT", route, { topics: "orders.*", max_attempts: 1 });
    await api.publish("orders.us", orders(1));
    await api.consume("orders.*", "audit", 1, () => "declined");
    await api.publish("orders.eu", orders(5));
    await open("topics");
    await seeRow("Topics", "orders.eu", "healthy", "1", "5", undefined, "1", "5", "0");
    await follow("orders.us");
    await follow("audit");
    await seeTile("Lag", 5);
    await seeRow("Cursors", "orders.eu", "0", undefined, "0", "5", "5");

    await api.consume("orders.*", "audit", 5);
    await api.call("POST", `${route}/replays`, { from: "earliest", topic: "orders.eu" });
    await see("running", card("Replays"));
    await picture("pattern");
    await press("Stop");
    await press("Stop", page.getByRole("dialog"));
    await see("cancelled", card("Replays"));

    await follow("Dead letters", page.locator(".tabs"));
    await follow("partition 0, offset 0");
    await see("orders.us", card("Dead letter"));
    await press("Replay");
    await see("Replayed 1 dead letter of audit.");
  },
);

scene("kept", "a compacted topic finds a key, and an archived one shows what is where", async (user, api) => {
  const { page, open, go, see, follow, ids, expect, picture } = user;
  await Promise.all([api.create("prices", { compact: true }), api.create("old", { local_retention_ms: 1000 })]);
  const old = orders(3);
  await api.publish("old", old);
  await api.publish(
    "prices",
    ["was", "is"].map((id) => event("order.priced", id, { partitionkey: "tea/green", data: 1 })),
  );
  await open("topics/prices");
  await see("Each key's last event is kept");
  await follow("Events");
  await page.getByLabel("Find a key").fill("tea/green");
  await expect(ids, ["is"]);

  await go("topics/old");
  await until("the archive", async () =>
    /^[1-9]/.test(await page.locator('.tiles [data-key="In the archive"] dd').innerText()),
  );
  await picture("topic");
  await follow("Events");
  await expect(ids, old.map(({ id }) => id).reverse());
});
