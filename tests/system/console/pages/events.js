// The event browser.

const assert = require("node:assert/strict");
const fs = require("node:fs");

const { scene } = require("../browser.js");
const { event, orders } = require("../shop.js");

scene("verbatim", "data is shown as it was sent, with a raw view and a download", async (user, api) => {
  const { page, open, item, press, see, picture } = user;
  const sent = {
    string: '"42"',
    number: "42",
    keys: '{"10":1,"2":[],"a":1,"a":{"event":{"data":null}},"n":12345678901234567890.10,"s":"\\u00e9\\\\\\""}',
    deep: "[".repeat(100) + "]".repeat(100),
  };
  const text = (id) => `{"specversion":"1.0","id":"${id}","source":"/shop","type":"order.placed","data":${sent[id]}}`;
  await api.create("orders");
  await api.publish("orders", `[${Object.keys(sent).map(text)}]`);
  await api.publish("orders", [
    event("order.placed", "bytes", { data_base64: "AP8B" }),
    event("order.placed", "text", { datacontenttype: "text/plain", data: "a\nb" }),
  ]);
  await open("topics/orders/events");
  const shown = async (id) => {
    await item(id).locator("summary").click();
    return item(id).getByLabel("Data", { exact: true }).innerText();
  };
  for (const [id, data] of Object.entries(sent)) assert.equal((await shown(id)).replace(/\s/g, ""), data);
  await item("deep").locator("summary").click();
  assert.deepEqual([await shown("text"), await shown("bytes")], ["a\nb", "AP8B"]);
  await see("Text data", item("text"));
  await picture("events");

  await press("Raw", item("keys"));
  assert.equal(await page.getByLabel("Raw event").innerText(), text("keys"));
  const saved = async (button, id) => {
    const [download] = await Promise.all([page.waitForEvent("download"), press(button, item(id))]);
    return fs.readFileSync(await download.path());
  };
  assert.equal(String(await saved("Download", "keys")), text("keys"));
  assert.deepEqual([...(await saved("Download the data", "bytes"))], [0, 255, 1]);
});

scene("large", "following 60 events of 300 kB and paging back and forth shows every one", async (user, api) => {
  const { open, see, ids, expect, turn, item } = user;
  await api.create("orders", { replicas: 1 });
  await open("topics/orders/events");
  await see("This topic holds no events");
  const events = orders(60, { data: "x".repeat(300_000) });
  for (let at = 0; at < 60; at += 3) await api.publish("orders", events.slice(at, at + 3));
  const newestFirst = events.map(({ id }) => id).reverse();
  await expect(ids, newestFirst.slice(0, 25));
  for (const [step, from, to] of [
    ["Older", 25, 50],
    ["Older", 50, 60],
    ["Newer", 25, 50],
    ["Oldest", 35, 60],
  ]) {
    await turn(step);
    assert.deepEqual(await ids(), newestFirst.slice(from, to), step);
  }
  await item(events[0].id).locator("summary").click();
  await see("Only the first 100,000 characters are shown.");
});

scene(
  "spread",
  "events of all partitions are shown, filtered and found, and an open one stays as it is",
  async (user, api) => {
    const { page, open, see, ids, expect, item, follow, picture } = user;
    await api.create("orders", { partitions: 8, replicas: 1 });
    await open("topics/orders/events");
    const events = [...orders(11), event("order.paid", "needle", { data: { lines: Array(99).fill("Marzipan") } })];
    const places = await api.publish("orders", events);
    assert.ok(new Set(places.map(({ partition }) => partition)).size > 1);
    const sorted = async () => (await ids()).sort();
    await expect(sorted, events.map(({ id }) => id).sort());

    await item("needle").locator("summary").click();
    const data = await page.getByLabel("Data", { exact: true }).elementHandle();
    await data.evaluate((it) => (it.scrollTop = 200));
    await page.mouse.move(0, 0);
    await api.publish("orders", orders(30));
    await see("Paused");
    assert.deepEqual(await data.evaluate((it) => [it.checkVisibility(), it.scrollTop]), [true, 200]);
    assert.equal((await ids()).length, 12);

    await page.getByLabel("Filter by text").fill("marzi");
    await expect(ids, ["needle"]);
    await page.getByLabel("Partition", { exact: true }).selectOption(String((places.at(-1).partition + 1) % 8));
    await see("Nothing matches the filter");
    await page.getByLabel("Find an event id").fill(events[3].id);
    await expect(ids, [events[3].id]);
    await follow(`partition ${places[3].partition}, offset ${places[3].offset}`);
    await see(/Stored .* (CET|CEST)/);
    await see(events[3].id);
    await picture("event");
  },
);
