// Signing in, the first event, and what each kind of token is shown.

const assert = require("node:assert/strict");

const { scene } = require("../browser.js");
const { ADMIN, shell, NODES, client, until } = require("../mesh.js");
const { openShop, orders } = require("../shop.js");

scene("default", "it asks for a token, takes only a valid one, and plots what happens", async (user, api) => {
  const { page, see, press, card, seeRow, picture } = user;
  await openShop(api);
  await page.goto(`${NODES[0]}/console/`);
  await page.getByLabel("Token").fill("wrong");
  await press("Sign in");
  await see("The token is not valid.");
  await picture("sign-in");
  await page.getByLabel("Token").fill(ADMIN);
  await press("Sign in");
  await page.mouse.move(0, 0);
  await see("has 3 nodes up");
  await seeRow("Nodes", undefined, "up", "127.0.0.3:7680");
  await see("Nobody", card("Who is behind"));

  let sent = 0;
  await until("a figure for every line", async () => {
    await api.publish("orders", orders(20));
    await Promise.all(["billing", "warehouse"].map((name) => api.consume("orders", name, 20)));
    sent += 20;
    const [published, delivered, , ...latencies] = await page.locator(".legend strong").allInnerTexts();
    return parseFloat(published) > 0 && parseFloat(delivered) > 0 && latencies.every((text) => / m?s$/.test(text));
  });
  await card("Events a second").locator('path.first[d*="L"]').waitFor({ state: "attached" });
  await seeRow("Who is behind", "analytics", sent.toLocaleString("en"), "0");
  await picture("overview");
  await press("Dark theme");
  assert.equal(await page.evaluate(() => getComputedStyle(document.documentElement).colorScheme), "dark");
});

scene("newcomer", "an empty console has commands that work, and a form that sends an event", async (user, api) => {
  const { page, open, see, press, expect, item, picture } = user;
  await open("");
  await see("publish your first event");
  await picture("empty");
  const copied = [];
  for (const button of await page.locator(".command button").all()) {
    // It says so only for a moment.
    await button.evaluate((it) => {
      new MutationObserver(() => (it.saidCopied ||= it.textContent === "Copied")).observe(it, { childList: true });
    });
    await button.click();
    await until("the copy", () => button.evaluate((it) => it.saidCopied));
    copied.push(await page.evaluate(() => navigator.clipboard.readText()));
  }
  assert.ok(copied.length === 2 && copied.every((text) => text.includes(NODES[0]) && !text.includes(ADMIN)), copied);

  await page.getByLabel("Data, as JSON").fill('{"n": 1.10}');
  await page.getByLabel("Key (optional)").fill("k");
  await press("Create the topic and send");
  await see(/Event test-\d+ is in partition \d of orders, at offset 0\./);
  await expect(async () => (await user.ids()).length, 1);
  await item((await user.ids())[0])
    .locator("summary")
    .click();
  assert.equal(await page.getByLabel("Data", { exact: true }).innerText(), '{\n  "n": 1.10\n}');

  await api.call("DELETE", "/v1/topics/orders");
  for (const commands of copied) await shell(commands);
  assert.equal((await api.call("GET", "/v1/topics/orders/history")).events.length, 2);
});

scene(
  "acme",
  "a tenant's token sees its tenant named and no counts of nodes, until it is revoked",
  async (user, api) => {
    const { page, open, go, see, card, rows, expect, follow, picture } = user;
    await Promise.all([api.create("invoices", {}, { audit: {} }), api.create("secrets", {}, { own: {} })]);
    const { id, token } = await api.issue({ grants: [{ topics: "invoices", actions: ["consume"] }] });
    await open("", token);
    await see("Healthy");
    assert.equal((await page.locator("#tenant").innerText()).replace(/\s+/, " "), "Tenant acme");
    assert.deepEqual(await card("Nodes").locator("th").allInnerTexts(), ["Node", "State", "Address"]);
    await see("Every subscription that this token may see");
    await picture("tenant");
    await follow("Topics");
    await expect(async () => (await rows("Topics")).map(([name]) => name), ["invoices"]);
    await go("topics/secrets/subscriptions/own");
    await see("Not allowed");
    await follow("Topics");
    await api.call("DELETE", `/v1/tenants/acme/tokens/${id}`);
    await see("The token is no longer valid.");
  },
);

scene("north", "the operator chooses a tenant", async ({ page, open, seeRow, see }, api) => {
  await api.call("PUT", "/v1/tenants/south", {});
  await Promise.all([api.create("northern"), client("south").create("southern")]);
  await open("topics");
  await seeRow("Topics", "northern");
  await page.getByLabel("Tenant").selectOption("south");
  await seeRow("Topics", "southern");
  assert.equal(page.url(), `${NODES[0]}/console/?tenant=south#/topics`);
  await page.goto(`${NODES[0]}/console?tenant=south#/topics/northern`);
  await see("Not found");
});
