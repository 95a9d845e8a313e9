// The frame of the console: which page an address shows, signing in, the theme and the keys.

/** @import {Visit} from "./types.js" */

import { beginVisit, call, messageOf, namedTenant, statusOf, token, withQuery } from "./api.js";
import { caller, identify } from "./caller.js";
import { fixed, html, redraw } from "./dom.js";
import { eventPage, eventsPage } from "./events.js";
import { letterPage, lettersPage } from "./letters.js";
import { linksPage } from "./links.js";
import { deadLettersPage, subscriptionsPage, topicsPage } from "./lists.js";
import { mapPage } from "./map.js";
import { overviewPage } from "./overview.js";
import { empty, faint, heading, link, named, notice, options } from "./parts.js";
import { to } from "./places.js";
import { subscriptionPage } from "./subscription.js";
import { groupPage, publishPage, scheduledPage, schemasPage, topicPage } from "./topic.js";
import { tracePage } from "./trace.js";

const TOPIC = "/topics/([^/]+)";
/** One over many topics is under no topic. */
const SUBSCRIPTION = `(?:${TOPIC})?/subscriptions/([^/]+)`;

/** @type {[string, (visit: Visit) => void][]} */
const PAGES = [
  ["", overviewPage],
  ["/topics", topicsPage],
  [TOPIC, topicPage],
  [`${TOPIC}/events`, eventsPage],
  [`${TOPIC}/events/(\\d+)/(\\d+)`, eventPage],
  [`${TOPIC}/scheduled`, scheduledPage],
  [`${TOPIC}/schemas`, schemasPage],
  [`${TOPIC}/publish`, publishPage],
  [`${TOPIC}/groups/([^/]+)`, groupPage],
  ["/subscriptions", subscriptionsPage],
  [SUBSCRIPTION, subscriptionPage],
  [`${SUBSCRIPTION}/dead-letters`, lettersPage],
  [`${SUBSCRIPTION}/dead-letters(?:/([^/]+))?/(\\d+)/(\\d+)`, letterPage],
  ["/dead-letters", deadLettersPage],
  ["/links", linksPage],
  ["/map", mapPage],
  ["/trace/(.+)", tracePage],
];
const RETRY_MS = 2000;
const THEME_KEY = "weirline.theme";

const main = fixed("main");
const search = /** @type {HTMLInputElement} */ (fixed("#search input"));
/** @type {Map<number, number>} How far each entry of the history was scrolled. */
const scrolled = new Map();
/** @type {{entry: number, wanted: number}} The page scrolls to `wanted` as it fills, until the user takes over. */
let place = { entry: 0, wanted: 0 };

function leave() {
  const left = beginVisit();
  main.replaceChildren();
  fixed("#sign-out").hidden = !token.get();
  return left;
}

/** @param {string} [text] */
function decode(text = "") {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

function show() {
  if (!caller.tenant) return;
  if (!history.state) history.replaceState(Math.random(), "");
  place = { entry: history.state, wanted: scrolled.get(history.state) ?? 0 };
  const [left, [path = "", query]] = [leave(), location.hash.slice(1).split("?")];
  scrollTo(0, 0);
  for (const tab of document.querySelectorAll("body > header nav a")) {
    tab.ariaCurrent = tab.getAttribute("href") === `#/${path.split("/")[1] ?? ""}` ? "page" : null;
  }
  for (const [pattern, page] of PAGES) {
    const names = new RegExp(`^${pattern}/?$`).exec(path)?.slice(1).map(decode);
    if (names) return page({ main, names, query: new URLSearchParams(query), left });
  }
  main.append(heading("No such page"), empty("This address leads nowhere", link("#/", "Go to the overview")));
}

/** @param {string} tenant */
const addressIn = (tenant) => withQuery(location.pathname, { tenant: tenant === "default" ? "" : tenant });

async function showTenant() {
  redraw(fixed("#tenant"), [faint("Tenant"), named(caller.tenant)]);
  /** @type {{tenants: {name: string}[]} | undefined} */
  const all = caller.operator ? await call("/v1/tenants", {}).catch(() => undefined) : undefined;
  if (!all || all.tenants.length < 2) return;
  // Only the kind of page is kept, since another tenant has other topics.
  const change = () =>
    location.assign(`${addressIn(choice.value)}#/${/^#\/(?!trace)([\w-]*)/.exec(location.hash)?.[1] ?? ""}`);
  /** @type {HTMLSelectElement} */
  const choice = html(
    "select",
    { change },
    options(
      all.tenants.map(({ name }) => [name, name]),
      caller.tenant,
    ),
  );
  redraw(fixed("#tenant"), [html("label", {}, "Tenant", choice)]);
}

function enter() {
  history.replaceState(history.state, "", addressIn(caller.tenant) + location.hash);
  showTenant();
  show();
}

/** No page is drawn before the node has said who is asking. */
async function start() {
  try {
    await identify();
    enter();
  } catch (error) {
    const status = statusOf(error) ?? 0;
    if (status === 401) return;
    leave();
    if (status > 0 && status < 500) {
      main.append(
        notice(
          "bad",
          "Not allowed",
          messageOf(error),
          " ",
          namedTenant() && link(location.pathname, "Go to your own tenant"),
        ),
      );
    } else {
      main.append(notice("bad", status > 0 ? "Outage" : "Cannot load", messageOf(error)));
      setTimeout(start, RETRY_MS);
    }
  }
}

function askForToken() {
  if (main.querySelector(".sign-in")) return;
  const wasSignedIn = Boolean(token.get());
  token.clear();
  caller.tenant = "";
  redraw(fixed("#tenant"), []);
  leave();
  const field = html("input", {
    type: "password",
    "aria-label": "Token",
    placeholder: "Token",
    autocomplete: "off",
    required: true,
  });
  const tenant = html("input", {
    "aria-label": "Tenant",
    placeholder: "Tenant (optional)",
    value: namedTenant(),
    autocomplete: "off",
  });
  const trouble = html(
    "div",
    { class: "stack", role: "alert" },
    wasSignedIn && notice("warn", "Signed out", "The token is no longer valid."),
  );
  const submit = async (/** @type {Event} */ event) => {
    event.preventDefault();
    token.set(field.value.trim());
    history.replaceState(history.state, "", addressIn(tenant.value.trim()) + location.hash);
    try {
      if (!/^[!-~]+$/.test(field.value.trim())) throw new Error("A token has only printable ASCII characters.");
      await identify();
      enter();
    } catch (error) {
      token.clear();
      redraw(trouble, [
        notice("bad", "Not signed in", statusOf(error) === 401 ? "The token is not valid." : messageOf(error)),
      ]);
      field.select();
    }
  };
  const advice = "Use the admin token or a tenant's. It stays in this tab, and the console can do only what it allows.";
  const button = html("button", { class: "primary" }, "Sign in");
  main.append(
    html(
      "form",
      { class: "card sign-in", submit },
      heading("Sign in"),
      html("p", { class: "faint" }, advice),
      trouble,
      field,
      tenant,
      button,
    ),
  );
  field.focus();
}

/** @param {string | null} chosen Without one, the system's theme holds. */
function applyTheme(chosen) {
  const isDark = chosen ? chosen === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  if (chosen) document.documentElement.dataset.theme = chosen;
  const button = fixed("#theme");
  button.title = button.ariaLabel = isDark ? "Light theme" : "Dark theme";
  button.onclick = () => {
    localStorage.setItem(THEME_KEY, isDark ? "light" : "dark");
    applyTheme(localStorage.getItem(THEME_KEY));
  };
}

addEventListener("unauthenticated", askForToken);
addEventListener("hashchange", () => {
  show();
  main.focus({ preventScroll: true });
});
history.scrollRestoration = "manual";
addEventListener("scroll", () => place.wanted || scrolled.set(place.entry, scrollY));
addEventListener("drawn", () => place.wanted && scrollTo(0, place.wanted));
for (const type of ["wheel", "pointerdown", "keydown"])
  addEventListener(type, () => (place.wanted = 0), { passive: true });
addEventListener("keydown", (event) => {
  const isTyping = event.target instanceof HTMLInputElement || event.target instanceof HTMLTextAreaElement;
  if (event.key === "/" && !event.ctrlKey && !event.metaKey && !isTyping) {
    event.preventDefault();
    search.focus();
  }
});
fixed("#skip").addEventListener("click", () => main.focus());
fixed("#search").addEventListener("submit", (event) => {
  event.preventDefault();
  if (search.value.trim()) location.hash = to.trace(search.value.trim());
  search.value = "";
});
fixed("#sign-out").addEventListener("click", () => {
  token.clear();
  history.replaceState(null, "", location.pathname + location.hash);
  location.reload();
});
applyTheme(localStorage.getItem(THEME_KEY));
start();
