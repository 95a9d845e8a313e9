// A browser on one cluster. Each test signs in anew, in a tenant of its own, so any can be run alone.

const assert = require("node:assert/strict");
const { execFileSync } = require("node:child_process");
const { after, before, test } = require("node:test");
const { chromium } = require("playwright-core");

const { ADMIN, DEADLINE_MS, NODES, client, startCluster, until } = require("./mesh.js");

const [DESKTOP, PHONE] = [
  { width: 1280, height: 720 },
  { width: 390, height: 720 },
];

let cluster, browser, page;
/** Errors in scripts, breaches of the page's policy, and requests to other origins. */
const mishaps = [];

before(async () => {
  const executablePath = execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" }).trim();
  [cluster, browser] = await Promise.all([
    startCluster(),
    chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] }),
  ]);
  const context = await browser.newContext({
    viewport: DESKTOP,
    locale: "en-GB",
    timezoneId: "Europe/Berlin",
    permissions: ["clipboard-read", "clipboard-write"],
    // The browser cannot be told of the suite's authority. Every other client checks the certificate.
    ignoreHTTPSErrors: true,
  });
  context.setDefaultTimeout(DEADLINE_MS);
  page = await context.newPage();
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

/** What a user does in a tab, and sees there. */
function user(tenant) {
  const card = (name) => page.getByRole("region", { name, exact: true });
  const press = (name, within = page) => within.getByRole("button", { name, exact: true }).first().click();
  const rows = (name) =>
    card(name)
      .locator("tbody tr")
      .evaluateAll((all) =>
        all.map((row) => [...row.cells].map((cell) => cell.querySelector(".name")?.title ?? cell.innerText.trim())),
      );
  /** Waits until `read` gives what is expected. */
  const expect = (read, expected) =>
    until(JSON.stringify(expected), async () => (assert.deepEqual(await read(), expected), true));
  return {
    page,
    card,
    press,
    rows,
    expect,
    async open(route, token = ADMIN) {
      await page.goto(`${NODES[0]}/console/?tenant=${tenant}#/${route}`);
      await page.getByLabel("Token").fill(token);
      await press("Sign in");
      await page.getByRole("button", { name: "Sign out" }).waitFor();
      await page.mouse.move(0, 0);
    },
    go: (route) => page.evaluate((hash) => (location.hash = hash), `#/${route}`),
    see: (text, within = page) => within.getByText(text).filter({ visible: true }).first().waitFor(),
    lose: (text, within = page) => within.getByText(text).first().waitFor({ state: "detached" }),
    follow: (name, within = page) => within.getByRole("link", { name, exact: true }).first().click(),
    seeTile: (label, value) =>
      expect(() => page.locator(`.tiles dt:text-is("${label}") + dd`).allInnerTexts(), [`${value}`]),
    /** A cell that is `undefined` may hold anything. */
    seeRow: (name, ...cells) =>
      until(`the row ${cells}`, async () => {
        const all = await rows(name);
        assert.ok(
          all.some((row) => cells.every((cell, at) => cell === undefined || row[at] === cell)),
          JSON.stringify(all),
        );
        return true;
      }),
    /** Of the events or dead letters on the page, in order. */
    ids: () => page.locator(".items summary code").allInnerTexts(),
    item: (id) => page.locator(".items > li", { has: page.locator(`summary code:text-is("${id}")`) }),
    /** Follows a link of the pager, and waits for the other page. */
    async turn(name) {
      const list = await page.locator(".items").elementHandle();
      await page.getByRole("link", { name, exact: true }).first().click();
      await list.waitForElementState("hidden");
      await page.locator(".items > li").first().waitFor();
    },
    /** Keeps the page as it looks on a phone in the dark theme, and on a desktop in the light one. */
    async picture(name) {
      if (!process.env.SCREENSHOTS) return;
      const size = page.viewportSize();
      for (const [kind, viewport, colorScheme] of [
        ["phone", PHONE, "dark"],
        ["desktop", DESKTOP, "light"],
      ]) {
        await page.setViewportSize(viewport);
        await page.emulateMedia({ colorScheme });
        await page.screenshot({ path: `${process.env.SCREENSHOTS}/${name}-${kind}.png`, fullPage: true });
      }
      await page.setViewportSize(size);
    },
  };
}

/** A test in the tenant of this name. If it fails, it tells what the page showed. */
const scene = (tenant, name, steps) =>
  test(name, async () => {
    try {
      await client().call("PUT", `/v1/tenants/${tenant}`, {});
      await steps(user(tenant), client(tenant), { cluster, mishaps });
      assert.deepEqual(mishaps, []);
    } catch (error) {
      console.error(page.url(), mishaps, (await page.locator("body").innerText()).slice(0, 3000));
      throw error;
    } finally {
      // A new tab for each test would cost a second of processor time.
      await page.evaluate(() => [sessionStorage, localStorage].forEach((it) => it.clear())).catch(() => {});
      await page.goto("about:blank");
      await page.setViewportSize(DESKTOP);
      mishaps.length = 0;
    }
  });

module.exports = { DESKTOP, PHONE, scene };
