// Finding dead letters, and acting on exactly those that were meant.

const assert = require("node:assert/strict");

const { scene } = require("../browser.js");
const { NODES, pathOf, shell, until } = require("../mesh.js");
const { event, orders } = require("../shop.js");

const LETTERS = "topics/orders/subscriptions/billing/dead-letters";
const STACK =
  "java.io.IOException: the ledger is closed\n\tat shop.Ledger.post(Ledger.java:88)\n\tat shop.Billing.run(Billing.java:12)";

scene("clicks", "a double click on Replay replays one event, and its row stays", async (user, api) => {
  const { page, open, see, ids, expect, item } = user;
  await api.create("orders", {}, { billing: { max_attempts: 1 } });
  await api.fail("orders", "billing", orders(4), "declined");
  await open(LETTERS);
  await expect(async () => (await ids()).length, 4);
  const shown = await ids();
  await item(shown[1]).getByRole("button", { name: "Replay" }).dblclick({ delay: 100 });
  await see("Replayed 1 dead letter of billing.");
  await see("Replay all 3");
  // A slow second click finds the same row there, and its button spent.
  await page.mouse.down();
  await page.mouse.up();
  assert.deepEqual(await ids(), shown);
  await see("Replayed", item(shown[1]));
  await page.mouse.move(0, 0);
  await expect(ids, shown.toSpliced(1, 1));
  assert.deepEqual(
    [await api.letters("orders", "billing"), (await api.consume("orders", "billing", 1))[0].id],
    [3, shown[1]],
  );
});

scene("exact", "selected text pauses the rows with a sign, and Replay 78 replays those 78", async (user, api) => {
  const { page, open, see, press, ids, expect, picture } = user;
  await api.create("orders", {}, { billing: { max_attempts: 1 } });
  const first = orders(78);
  await api.fail("orders", "billing", first, "declined");
  await open(LETTERS);
  await press("Replay all 78");
  await press("Go back");
  await press("Replay all 78");
  await see("Replay 78 dead letters of billing?");
  await picture("question");
  await api.fail("orders", "billing", orders(199), "declined");
  await press("Replay", page.getByRole("dialog"));
  await see("Replayed 78 dead letters of billing.");
  await page.mouse.move(0, 0);
  assert.equal(await api.letters("orders", "billing"), 199);
  assert.deepEqual(await api.consume("orders", "billing", 78), first);

  await see("Replay all 199");
  await expect(async () => (await ids()).includes(first[77].id), false);
  const shown = await ids();
  await page.locator(".reason").first().selectText();
  await api.fail("orders", "billing", orders(5), "declined");
  await see("Paused");
  await see("Replay all 204");
  assert.deepEqual([await ids(), await page.evaluate(() => String(getSelection()).trim())], [shown, "declined"]);
});

scene(
  "haystack",
  "a dead letter on page 57 is found, has an address, and is grouped by its reason",
  async (user, api) => {
    const { page, open, see, press, ids, expect, turn, follow, seeRow, item, picture } = user;
    await api.create("orders", {}, { billing: { max_attempts: 1 } });
    await api.fail("orders", "billing", [event("order.placed", "needle", { data: { customer: "Zaphod" } })], STACK);
    const hay = orders(1410);
    await api.fail("orders", "billing", hay.slice(0, 1400), "card declined");
    await api.fail(
      "orders",
      "billing",
      hay.slice(1400),
      "Traceback (most recent call last):\n  File \"bill.py\", line 7\nKeyError: 'sku'",
    );
    const newestFirst = [...hay.map(({ id }) => id).reverse(), "needle"];
    await open(LETTERS);
    await seeRow("By reason", "card declined", undefined, "1,400");
    await seeRow("By reason", "KeyError: 'sku'", undefined, "10");
    await picture("letters");
    for (const [step, from, to] of [
      ["Older", 25, 50],
      ["Older", 50, 75],
      ["Newer", 25, 50],
      ["Oldest", 1386, 1411],
      ["Newer", 1361, 1386],
      ["Older", 1386, 1411],
      ["Newest", 0, 25],
    ]) {
      await turn(step);
      assert.deepEqual(await ids(), newestFirst.slice(from, to), step);
    }

    await page.getByLabel("Search ids").fill("zaphod");
    await expect(ids, ["needle"]);
    assert.equal(await item("needle").locator(".reason").innerText(), STACK);
    await see(/\d\d:\d\d:\d\d (CET|CEST)/, item("needle"));
    await follow("partition 0, offset 0");
    await page.reload();
    await see("Zaphod");
    await picture("letter");

    await follow("Dead letters", page.locator(".crumbs"));
    await follow("KeyError: 'sku'");
    await expect(ids, newestFirst.slice(0, 10));
    await press("Purge these 10");
    await press("Purge", page.getByRole("dialog"));
    await see("Purged 10 dead letters of billing.");
    assert.equal(await api.letters("orders", "billing"), 1401);

    const { stdout } = await shell(
      "weirline dlq reasons orders billing; weirline dlq replay orders billing --search zaphod",
      { WEIRLINE_SERVER: NODES[0], WEIRLINE_TENANT: "haystack" },
    );
    assert.match(stdout, /1400 .* card declined\n.* java.io.IOException: the ledger is closed\nReplayed 1 dead letter/);
  },
);

scene("fan", "dead letters are filtered and replayed by subscriber", async (user, api) => {
  const { page, open, see, press, ids, expect } = user;
  await api.create("orders", {}, { billing: { mode: "broadcast", max_attempts: 1 } });
  await api.publish("orders", orders(2));
  for (const subscriber of ["east", "west"]) await api.consume("orders", "billing", 2, () => "declined", subscriber);
  await until("the dead letters", async () => (await api.letters("orders", "billing")) === 4);
  await open(LETTERS);
  await see("Replay all 4");
  await page.getByLabel("Subscriber", { exact: true }).fill("west");
  await expect(async () => (await ids()).length, 2);
  await press("Replay these 2");
  await see("Only those of west.");
  await press("Replay", page.getByRole("dialog"));
  await see("Replayed 2 dead letters");
  const { dead_letters } = await api.call("GET", `${pathOf("orders", "billing")}/dead-letters`);
  assert.deepEqual(
    dead_letters.map(({ subscriber }) => subscriber),
    ["east", "east"],
  );
});
