// Following a flow.

const assert = require("node:assert/strict");

const { scene } = require("../browser.js");
const { ADMIN, shell, NODES, pathOf, until } = require("../mesh.js");
const { event, openShop } = require("../shop.js");

const MARKUP = `<img src=x onerror="window.ran=1"><script>window.ran=1</script><b>bold</b>`;
const REASON = "card declined: insufficient funds";
const FLOW = "order-7421";

const traceCommand = (tenant, token) =>
  shell(`weirline trace ${FLOW} --server ${NODES[0]} --tenant ${tenant}`, { WEIRLINE_TOKEN: token });

scene("shop", "a failing event is followed from its lag to its trace, and replayed there", async (user, api) => {
  const { page, open, see, follow, press, seeTile, rows, card, picture } = user;
  await openShop(api);
  const failing = event("order.placed", "ord-7421", { correlationid: FLOW, data: { total: 42 } });
  await api.publish("orders", [failing]);
  const effect = (topic, type, id, causationid) =>
    api.publish(topic, [event(type, id, { correlationid: FLOW, causationid })]);
  await effect("payments", "payment.requested", "pay-311", "ord-7421");
  await effect("shipments", "parcel.reserved", "par-88", "ord-7421");
  await effect("payments", "payment.declined", "pay-312", "pay-311");
  await api.consume("orders", "warehouse", 1);
  await api.consume("payments", "ledger", 2);
  await api.consume("shipments", "mailer", 1, () => "the mail server is away");
  await open("");
  await follow("billing");
  await seeTile("Lag", 1);
  await api.consume("orders", "billing", 2, () => REASON);
  await seeTile("Dead letters", 1);
  // One who pulls is listed only for a moment after each pull.
  await until("the consumer", async () => {
    await api.call("POST", `${pathOf("orders", "billing")}/pull`, { wait_ms: 1000 });
    return (await rows("Consumers")).some(([, kind]) => kind === "pull");
  });
  await picture("subscription");
  await follow("Dead letters", page.locator(".tabs"));
  await see(REASON, card("Dead letters"));

  await follow("Trace");
  for (const text of [
    "billing: dead-lettered after 2 attempts",
    REASON,
    "warehouse: acked",
    "analytics: waiting",
    "refunds: filtered out",
  ])
    await see(text);
  await see(/mailer: retrying after 1 attempt.*Next attempt .* (CET|CEST).*the mail server is away/);
  const tree = await page
    .locator(".tree > li")
    .evaluateAll((all) => all.map((it) => `${it.ariaLevel} ${it.querySelector("code").innerText}`));
  assert.deepEqual(tree, ["1 ord-7421", "2 pay-311", "3 pay-312", "2 par-88"]);
  await page.mouse.move(0, 0);
  await picture("trace");
  await press("Replay");
  await see("billing: waiting, replayed");
  assert.deepEqual(await api.consume("orders", "billing", 1), [failing]);
  await see("billing: acked");
  await seeTile("Dead letters", 0);

  await page.keyboard.press("/");
  await page.keyboard.type("absent\n");
  await see("It may be misspelt");
});

scene(
  "fates",
  "a trace tells expired, purged, skipped and acked events apart, as does the command",
  async (user, api) => {
    const { open, see, seeTile, item } = user;
    const step = (id, more) => api.publish("orders", [event("order.placed", id, { correlationid: FLOW, ...more })]);
    const billing = pathOf("orders", "billing");
    await api.create("orders");
    await step("before-start");
    await api.call("PUT", billing, { start: "latest", max_attempts: 1 });
    await step("expires", { expirytime: new Date(Date.now() - 1000).toISOString() });
    await step("is-acked");
    await step("fails");
    await api.consume("orders", "billing", 2, ({ id }) => id === "fails" && REASON);
    await until("the purge", async () => (await api.call("POST", `${billing}/dead-letters/purge`, {})).purged);
    await api.call("PUT", billing, { filters: [{ exact: { id: "sought-past" } }] });
    await step("sought-past");
    await api.call("POST", `${billing}/seek`, { to: "latest" });
    await open(`trace/${FLOW}`);
    const fates = {
      "before-start": "skipped",
      expires: "expired",
      "is-acked": "acked",
      fails: "purged",
      "sought-past": "skipped",
    };
    for (const [id, fate] of Object.entries(fates)) await see(`billing: ${fate}`, item(id));
    assert.deepEqual(await user.page.locator(".tree .badge.good").allInnerTexts(), ["billing: acked"]);
    await seeTile("Acked", 1);
    await seeTile("Ended without an ack", 4);
    const { stdout } = await traceCommand("fates", ADMIN);
    assert.deepEqual(
      [...stdout.matchAll(/billing: settled, (\w+)/g)].map(([, fate]) => fate),
      Object.values(fates),
    );
  },
);

scene("partial", "a trace with a token that sees a part says so", async (user, api) => {
  const { page, open, go, see, seeTile, picture } = user;
  await Promise.all([api.create("orders", {}, { billing: { max_attempts: 1 } }), api.create("payments")]);
  await api.fail("orders", "billing", [event("order.placed", "hidden", { correlationid: FLOW })], REASON);
  await api.publish("payments", [event("payment.requested", "seen", { correlationid: FLOW })]);
  const { token } = await api.issue({ grants: [{ topics: "payments", actions: ["consume"] }] });
  await open(`trace/${FLOW}`, token);
  await see("Partial view Only the topics that this token may consume were searched.");
  await seeTile("Events", "at least 1");
  await seeTile("Dead letters", "unknown");
  await picture("partial");
  await go("trace/absent");
  await see("Nothing was found in the part that was searched");
  assert.equal(await page.getByText("misspelt").count(), 0);
  assert.match((await traceCommand("partial", token)).stderr, /The view is partial/);
});

scene("markup", "an event with HTML in every field is text on every page", async (user, api, { mishaps }) => {
  const { page, open, see, follow, card } = user;
  const fields = ["id", "source", "type", "subject", "correlationid", "data"].map((name) => [name, MARKUP]);
  const held = {
    specversion: "1.0",
    ...Object.fromEntries(fields),
    causationid: `${MARKUP}?`,
    datacontenttype: "text/html",
  };
  await api.create("orders", {}, { billing: { max_attempts: 1 } });
  await api.fail("orders", "billing", [held], MARKUP);
  const staysText = async () => {
    assert.equal(await page.locator("body :is(img, script, b)").count(), 0);
    assert.equal(await page.evaluate(() => window.ran), undefined);
  };
  const unfold = async (within) => {
    await card(within).locator("summary").click();
    assert.equal(await page.getByLabel("Data", { exact: true }).innerText(), MARKUP);
    await staysText();
  };
  await open("topics/orders/events");
  await unfold("Events");
  await follow("Trace");
  await see(`Its cause, ${MARKUP}?, is not in this trace.`);
  assert.equal(await page.locator("h1").innerText(), MARKUP);
  await unfold("Causes and effects");
  await page.getByText("billing: dead-lettered").click();
  await see(MARKUP, card("Dead letter"));
  await staysText();
  await follow("Dead letters", page.locator(".crumbs"));
  await unfold("Dead letters");
  await user.press("Purge");
  await see(`Purge event ${MARKUP} of billing?`);
  await staysText();
  await user.press("Go back");
  await follow("Map");
  await page.locator(".map title", { hasText: MARKUP }).waitFor({ state: "attached" });
  await staysText();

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
