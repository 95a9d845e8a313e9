// The console, used as an operator would. The tests are the chapters of one story, and run in order.

const assert = require("node:assert/strict");
const { execFileSync } = require("node:child_process");
const http = require("node:http");
const { after, before, test } = require("node:test");
const { chromium } = require("playwright-core");

const { ADMIN, DEADLINE_MS, NODES, call, consume, publish, startCluster, until } = require("./mesh.js");
const { event, openShop, orders } = require("./shop.js");

const MARKUP = `<img src=x onerror="window.ran=1"><script>window.ran=1</script><b>bold</b>`;
const REASON = "card declined: insufficient funds";
const FLOW = "order-7421";
const FAILING = event("order.placed", "ord-7421", {
  correlationid: FLOW,
  data: { total: 42, note: MARKUP },
});

let cluster, browser, page;
/** Errors in scripts, breaches of the page's policy, dialogs that nobody expected, and requests to other origins. */
const mishaps = [];

before(async () => {
  const executablePath = execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" }).trim();
  cluster = await startCluster();
  [browser] = await Promise.all([
    chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] }),
    openShop(),
  ]);
  page = await browser.newPage({ viewport: { width: 1200, height: 580 }, locale: "en-GB", timezoneId: "UTC" });
  page.setDefaultTimeout(DEADLINE_MS);
  page.on("pageerror", (error) => mishaps.push(error.stack));
  page.on("request", (request) => request.url().startsWith(`${NODES[0]}/`) || mishaps.push(request.url()));
  page.on(
    "console",
    (line) =>
      line.type() === "error" && !line.text().startsWith("Failed to load resource") && mishaps.push(line.text()),
  );
});

after(async () => {
  await browser?.close();
  await cluster?.stop();
});

let hasFailed = false;

/** A test that rests on those before it. If it fails, it tells what the page showed. */
const chapter = (name, steps) =>
  test(name, async (context) => {
    if (hasFailed) return context.skip("an earlier chapter failed");
    try {
      await steps();
      assert.deepEqual(mishaps, []);
    } catch (error) {
      hasFailed = true;
      console.error(page.url(), mishaps, await page.locator("main").innerText());
      throw error;
    }
  });

const see = (text, within = page) => within.getByText(text).first().waitFor();
const card = (name) => page.getByRole("region", { name, exact: true });
const follow = (name, within = page) => within.getByRole("link", { name, exact: true }).first().click();
const press = (name) => page.getByRole("button", { name, exact: true }).click();
const seeTile = (label, value) => page.locator(`.tiles dt:text-is("${label}") + dd:text-is("${value}")`).waitFor();
const rows = (name) =>
  card(name)
    .locator("tbody tr")
    .evaluateAll((all) => all.map((row) => [...row.cells].map((cell) => cell.innerText.trim())));
const seeRow = (name, ...cells) =>
  until(`the row ${cells}`, async () => (await rows(name)).some((row) => cells.every((cell, at) => row[at] === cell)));

async function picture(name) {
  if (!process.env.SCREENSHOTS) return;
  await page.mouse.move(0, 0);
  await page.screenshot({ path: `${process.env.SCREENSHOTS}/${name}.png`, fullPage: true });
}

async function signIn(token) {
  await page.getByLabel("Token").fill(token);
  await press("Sign in");
}

async function trace(id) {
  await page.getByRole("searchbox", { name: "Trace a correlation id" }).fill(id);
  await page.keyboard.press("Enter");
  await page.getByRole("heading", { name: id, exact: true }).waitFor();
}

async function assertMarkupStayedText() {
  assert.equal(await page.locator("main :is(img, script, b)").count(), 0);
  assert.equal(await page.evaluate(() => window.ran), undefined);
}

chapter("it asks for a token, and takes only a valid one", async () => {
  await page.goto(`${NODES[0]}/console`);
  await signIn("wrong");
  await see("The token is not valid.");
  await picture("sign-in");
  await signIn(ADMIN);
  await see("has 3 nodes up");
  for (const id of ["2", "3"])
    await until(`node ${id}`, async () =>
      (await rows("Nodes")).some(([name, state]) => name.startsWith(id) && state === "up"),
    );
  await see("Nobody", card("Who is behind"));
});

chapter("the plots show throughput and latency as they happen", async () => {
  let sent = 0;
  const figures = () => page.locator(".legend strong").allInnerTexts();
  await until("a figure for every line", async () => {
    const count = 20 + (sent % 7) * 3;
    await publish("orders", orders(count));
    await Promise.all(["billing", "warehouse"].map((name) => consume("orders", name, count)));
    sent += count;
    const [published, delivered, , ...latencies] = await figures();
    return parseFloat(published) > 0 && parseFloat(delivered) > 0 && latencies.every((text) => / m?s$/.test(text));
  });
  await card("Events a second").locator('path.first[d*="L"]').waitFor({ state: "attached" });
  await seeRow("Who is behind", "analytics", "orders", sent.toLocaleString("en"), "0");
});

chapter("a failing event is followed from lag to dead letter to replay to its trace", async () => {
  await publish("orders", [FAILING]);
  const effect = (topic, type, id, causationid) =>
    publish(topic, [event(type, id, { correlationid: FLOW, causationid })]);
  await effect("payments", "payment.requested", "pay-311", "ord-7421");
  await effect("shipments", "parcel.reserved", "par-88", "ord-7421");
  await effect("payments", "payment.declined", "pay-312", "pay-311");
  await seeRow("Who is behind", "billing", "orders", "1", "0");
  await picture("overview");
  await follow("billing");
  await seeTile("Lag", 1);

  await consume("orders", "billing", 2, () => REASON);
  await seeTile("Dead letters", 1);
  await seeTile("Lag", 0);
  await follow("Dead letters");
  await seeRow("By subscription", "billing", "orders", "0", "1");
  await follow("billing");
  await see(REASON, card("Dead letters"));
  await card("Dead letters").locator("summary").click();
  assert.deepEqual(JSON.parse(await page.getByLabel("Data").innerText()), FAILING.data);
  await assertMarkupStayedText();
  await picture("subscription");

  await consume("orders", "warehouse", 1);
  await consume("payments", "ledger", 2);
  await consume("shipments", "mailer", 1, () => "the mail server is away");
  await follow("Trace");
  for (const outcome of [
    "billing: dead-lettered after 2 attempts",
    "warehouse: settled, acked",
    "analytics: waiting",
    "mailer: retrying after 1 attempt",
    "refunds: filtered",
    REASON,
  ])
    await see(outcome);
  const tree = await page
    .locator(".tree > li")
    .evaluateAll((all) => all.map((it) => `${it.ariaLevel} ${it.querySelector("code").innerText}`));
  assert.deepEqual(tree, ["1 ord-7421", "2 pay-311", "3 pay-312", "2 par-88"]);
  await assertMarkupStayedText();
  await picture("trace");

  await page.goBack();
  await press("Replay");
  await see("Replayed 1 dead letter.");
  await seeTile("Dead letters", 0);
  await trace(FLOW);
  await see("billing: waiting, replayed");
  assert.deepEqual(await consume("orders", "billing", 1), [FAILING]);
  await see("billing: settled, acked");
  await seeTile("Dead letters", 0);
});

chapter("an event with HTML in every field is text on every page", async () => {
  const fields = ["id", "source", "type", "subject", "correlationid", "data"].map((name) => [name, MARKUP]);
  const held = {
    specversion: "1.0",
    ...Object.fromEntries(fields),
    causationid: `${MARKUP}?`,
    datacontenttype: "text/html",
  };
  const {
    results: [{ partition }],
  } = await publish("orders", [held]);
  await consume("orders", "billing", 2, () => MARKUP);
  const unfold = async () => {
    await page.locator("summary", { hasText: MARKUP }).click();
    assert.equal(await page.getByLabel("Data").innerText(), MARKUP);
    await assertMarkupStayedText();
  };
  await page.goto(`${NODES[0]}/console#/topics/orders/events?partition=${partition}`);
  await unfold();
  await follow("Trace", page.locator("li", { hasText: MARKUP }));
  await see(`Its cause, ${MARKUP}?, is not in this trace.`);
  assert.equal(await page.locator("h1").innerText(), MARKUP);
  await unfold();
  await picture("markup");

  await page.getByText("billing: dead-lettered").click();
  await see(MARKUP, card("Dead letter"));
  await unfold();
  await follow("billing");
  await seeTile("Dead letters", 1);
  for (const [id, found] of [
    ["another", "None has this event id"],
    [MARKUP, "2 attempts"],
  ]) {
    await page.getByLabel("Find a dead letter by event id").fill(id);
    await press("Find");
    await see(found, card("Dead letters"));
  }
  await unfold();
  await follow("Map");
  await page.locator(".map title", { hasText: MARKUP }).waitFor({ state: "attached" });
  await assertMarkupStayedText();
  await assert.rejects(
    page.evaluate((text) => (document.body.innerHTML = text), MARKUP),
    /TrustedHTML/,
  );
  await until("the policy's complaint", () => mishaps.length > 0);
  assert.deepEqual(
    mishaps.splice(0).filter((text) => !text.includes("TrustedHTML")),
    [],
  );
});

chapter("the map, the topics and the browser agree with the API", async () => {
  const boxes = await page.locator(".map title").allTextContents();
  for (const box of [
    "/bank/gateway: payment.declined, payment.requested",
    "payments: 2 stored · 2 subscriptions",
    "billing: load balance · 1 dead letter",
  ]) {
    assert.ok(boxes.includes(box), `${box} is not among ${boxes}`);
  }
  await picture("map");
  await follow("Topics");
  await seeRow("3 topics", "payments", "healthy", "1", "2");
  await picture("topics");
  await page.getByLabel("Filter by name").fill("ord");
  await follow("orders", card("1 topic"));
  await until("each partition's leader", async () => {
    const { partition_states } = await call("GET", "/v1/topics/orders");
    assert.deepEqual(
      (await rows("Partitions")).map((row) => row[1]),
      partition_states.map(({ leader }) => `Node ${leader}`),
    );
    return true;
  });
  await picture("topic");

  // As text, since this program could not hold the number either.
  const data = '{"amount":12345678901234567890.10}';
  const events = Array.from({ length: 30 }, (_, at) => event("payment.captured", `cap-${at}`, { data: "DATA" }));
  await publish("payments", JSON.stringify(events).replaceAll('"DATA"', data));
  await page.goto(`${NODES[0]}/console#/topics/payments/events`);
  await page.locator("summary", { hasText: "cap-5" }).click();
  assert.equal((await page.getByLabel("Data").innerText()).replace(/\s/g, ""), data);
  await picture("events");
  await follow("Oldest");
  await see("pay-311");
  await follow("Newer");
  await see("cap-29");
  await page.goto(`${NODES[0]}/console#/topics/absent`);
  await see("Not found");
  await trace("absent");
  await see("No stored event has this correlation id");
});

chapter("every page fits a phone, in the dark theme too", async () => {
  await page.setViewportSize({ width: 390, height: 720 });
  await press("Dark theme");
  for (const [route, text] of [
    ["", "analytics"],
    ["topics", "payments"],
    ["map", "Subscriptions"],
    ["topics/orders/subscriptions/billing", "Cursors"],
    [`trace/${FLOW}`, "pay-312"],
  ]) {
    await page.goto(`${NODES[0]}/console#/${route}`);
    await see(text);
    assert.ok(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth), route);
    await picture(`phone-${route.split("/").at(-1) || "overview"}`);
  }
  await press("Light theme");
  await page.setViewportSize({ width: 1200, height: 580 });
});

chapter("all dead letters are replayed only after a question", async () => {
  await page.goto(`${NODES[0]}/console#/topics/orders/subscriptions/billing`);
  page.once("dialog", (dialog) => dialog.dismiss());
  await press("Replay all");
  assert.equal((await call("GET", "/v1/topics/orders/subscriptions/billing")).dead_letters, 1);
  page.once("dialog", (dialog) => dialog.accept());
  await press("Replay all");
  await seeTile("Dead letters", 0);
  assert.equal((await consume("orders", "billing", 1))[0].data, MARKUP);
});

chapter("a webhook whose receiver is down is shown as paused, with its last error", async () => {
  const receiver = http.createServer((_, response) => response.writeHead(503).end()).unref();
  await new Promise((listening) => receiver.listen(0, "127.0.0.1", listening));
  const sink = { url: `http://127.0.0.1:${receiver.address().port}/<b>bold</b>` };
  await call("PUT", "/v1/topics/payments/subscriptions/hook", { sink });
  await page.goto(`${NODES[0]}/console#/topics/payments`);
  await see("paused");
  await follow("hook");
  await see("Webhook paused");
  await see("the sink answered 503");
  await assertMarkupStayedText();
  await picture("webhook");
  await call("DELETE", "/v1/topics/payments/subscriptions/hook");
  receiver.close();
});

chapter("a dead node is named", async () => {
  await follow("Overview");
  await see("Healthy");
  cluster.kill(3);
  await see("Node 3 is down.");
  await see("Degraded");
  await picture("degraded");
});

chapter("a token sees what it may consume and no more, until it is revoked", async () => {
  const { id, token } = await call("POST", "/v1/tenants/default/tokens", {
    grants: [{ topics: "payments", actions: ["consume"] }],
  });
  await press("Sign out");
  await signIn(token);
  await see("No plots");
  await follow("Topics");
  await seeRow("1 topic", "payments");
  await trace(FLOW);
  await seeTile("Events", 2);
  await page.goto(`${NODES[0]}/console#/topics/orders/subscriptions/billing`);
  await see("Not allowed");
  await follow("Topics");
  await call("DELETE", `/v1/tenants/default/tokens/${id}`);
  await see("The token is no longer valid.");
});

chapter("the admin token can sign in to a tenant", async () => {
  await call("PUT", "/v1/tenants/acme", {});
  const headers = { authorization: `Bearer ${ADMIN}`, "weirline-tenant": "acme" };
  assert.equal((await fetch(`${NODES[0]}/v1/topics/invoices`, { method: "PUT", headers, body: "{}" })).status, 201);
  await page.getByLabel("Tenant").fill("acme");
  await signIn(ADMIN);
  await seeRow("1 topic", "invoices");
  await press("Sign out of acme");
});

chapter("without a majority nothing is called healthy or empty, and without the node nothing is claimed", async () => {
  const { token } = await call("POST", "/v1/tenants/default/tokens", {
    grants: [{ topics: "payments", actions: ["consume"] }],
  });
  await page.getByLabel("Tenant").fill("");
  await signIn(token);
  await follow("Overview");
  await see("Degraded");
  cluster.kill(2);
  await see("In trouble Node 1 cannot reach a metadata leader.");
  await seeRow("Nodes", "2", "unknown");
  await follow("Topics");
  await seeRow("1 topic", "payments", "1 without a leader", "1", "–", "–");
  await follow("Overview");
  await see("In trouble");
  cluster.kill(1);
  await see("Cannot load");
  await page.getByText("In trouble").waitFor({ state: "detached" });
});
