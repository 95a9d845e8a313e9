// The lists of topics and subscriptions, and the map.

const assert = require("node:assert/strict");

const { DESKTOP, PHONE, scene } = require("../browser.js");
const { orders } = require("../shop.js");

const nameOf = (number) => `topic-${String(number).padStart(3, "0")}`;

scene("long", "long names hide neither the lag nor the state, on a desktop and on a phone", async (user, api) => {
  const { page, open, go, see, picture } = user;
  const [topic, name] = ["t".repeat(190) + ".eu-west", "s".repeat(190) + ".billing"];
  await api.create(topic, {}, { [name]: {}, failing: { max_attempts: 1 } });
  await api.fail(
    topic,
    "failing",
    orders(2, { correlationid: "c".repeat(200), type: "y".repeat(200) }),
    "r".repeat(900),
  );
  await api.publish(topic, orders(1232));
  await open("");
  for (const [route, ...texts] of [
    ["", "1,234", ".billing"],
    ["topics", "2,466", "healthy", ".eu-west"],
    ["subscriptions", "1,234"],
    ["map", "2 dead letters"],
    [`topics/${topic}`, "1,232", "healthy"],
    [`topics/${topic}/events`, "Older"],
    [`topics/${topic}/subscriptions/${name}`, "1,234"],
    [`topics/${topic}/subscriptions/failing/dead-letters`, "Replay all 2"],
    [`trace/${"c".repeat(200)}`, "dead-lettered"],
  ]) {
    await go(route);
    for (const size of [PHONE, DESKTOP]) {
      await page.setViewportSize(size);
      for (const text of texts) await see(text, page.locator("main"));
      const overflowing = await page
        .locator("html, .scroll, .card")
        .evaluateAll((all) =>
          all.filter((it) => it.scrollWidth > it.clientWidth).map((it) => it.innerText.slice(0, 80)),
        );
      assert.deepEqual(overflowing, [], `${route.slice(-30)} at ${size.width}`);
    }
    await picture(`long-${route.split("/").at(-1).slice(0, 12) || "overview"}`);
  }
});

scene("steady", "a refresh moves no row under the pointer, and keeps the focus", async (user, api) => {
  const { page, open, see, lose, rows, expect, press } = user;
  await Promise.all(["a", "b"].map((name) => api.create(name, {}, { [`of-${name}`]: {} })));
  await api.publish("a", orders(2));
  const lags = async () => (await rows("Subscriptions")).map(([name, , lag]) => `${name} ${lag}`);
  await open("subscriptions");
  await expect(lags, ["of-a 2", "of-b 0"]);
  await page.getByRole("link", { name: "of-a" }).hover();
  await api.publish("b", orders(5));
  await expect(lags, ["of-a 2", "of-b 5"]);
  await see("Paused");
  await page.mouse.move(0, 0);
  await expect(lags, ["of-b 5", "of-a 2"]);
  await lose("Paused");

  await page.getByRole("link", { name: "Dead letters", exact: true }).last().focus();
  await page.keyboard.press("Tab");
  await api.publish("a", orders(9));
  await expect(lags, ["of-b 5", "of-a 11"]);
  assert.equal(await page.evaluate(() => document.activeElement.innerText), "of-b");
  await press("Show changes");
  await expect(lags, ["of-a 11", "of-b 5"]);
});

scene(
  "many",
  "among 150 topics the worst comes first, and Back keeps the search and the scrolling",
  async (user, api) => {
    const { page, open, see, rows, expect, follow, seeRow, card, picture } = user;
    for (let first = 1; first <= 150; first += 25) {
      await Promise.all(Array.from({ length: 25 }, (_, at) => api.create(nameOf(first + at), { replicas: 1 })));
    }
    await api.create(nameOf(137), {}, { late: {}, failing: { max_attempts: 1 } });
    await api.fail(nameOf(137), "failing", orders(3), "declined");
    const names = async () => (await rows("Topics")).map(([name]) => name);

    await open("");
    await seeRow("Who is behind", "late", "3", "0");
    await follow("Dead letters in 1 subscription");
    await seeRow("Dead letters", "failing", "load balance", "0", "3");
    await follow("Map");
    await see("138 topics left out");
    await page
      .locator(".map title", { hasText: "failing: load balance · 3 dead letters" })
      .waitFor({ state: "attached" });
    await page.locator(".map title", { hasText: "/shop/checkout: order.placed" }).waitFor({ state: "attached" });
    await picture("map");

    await follow("Topics");
    await expect(async () => (await names()).slice(0, 2), [nameOf(137), nameOf(1)]);
    await see("1 to 50 of 150");
    await picture("topics");
    await follow("Topic", card("Topics"));
    await expect(async () => (await names())[0], nameOf(1));
    await follow("Next");
    await expect(
      names,
      Array.from({ length: 50 }, (_, at) => nameOf(51 + at)),
    );

    await page.getByLabel("Search by name").fill("C-1");
    await see("1 to 50 of 51");
    const target = page.getByRole("link", { name: nameOf(140) });
    await target.hover();
    const scrolled = await page.evaluate(() => scrollY);
    assert.ok(scrolled > 500);
    await target.click();
    await see("Settings");
    await page.goBack();
    await expect(() => page.evaluate(() => scrollY), scrolled);
    assert.equal(await page.getByLabel("Search by name").inputValue(), "C-1");
    assert.equal((await names())[0], nameOf(100));
  },
);
