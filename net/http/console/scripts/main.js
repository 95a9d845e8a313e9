// The frame of the console: which page an address shows, signing in, the theme and the keys.

/** @import {Visit} from "./types.js" */

import { get, messageOf, statusOf, token } from "./api.js";
import { fixed, html, redraw } from "./dom.js";
import { eventsPage } from "./events.js";
import { deadLetterPage, deadLettersPage } from "./letters.js";
import { mapPage } from "./map.js";
import { overviewPage } from "./overview.js";
import { empty, heading, link, notice, to } from "./parts.js";
import { subscriptionPage } from "./subscription.js";
import { topicPage, topicsPage } from "./topics.js";
import { tracePage } from "./trace.js";

/** @type {[RegExp, (visit: Visit) => void][]} */
const PAGES = [
  [/^\/?$/, overviewPage],
  [/^\/topics$/, topicsPage],
  [/^\/topics\/([^/]+)$/, topicPage],
  [/^\/topics\/([^/]+)\/events$/, eventsPage],
  [/^\/topics\/([^/]+)\/subscriptions\/([^/]+)$/, subscriptionPage],
  [/^\/topics\/([^/]+)\/subscriptions\/([^/]+)\/dead-letters\/(\d+)\/(\d+)$/, deadLetterPage],
  [/^\/map$/, mapPage],
  [/^\/dead-letters$/, deadLettersPage],
  [/^\/trace\/(.+)$/, tracePage],
];
const THEME_KEY = "weirline.theme";

const main = fixed("main");
const search = /** @type {HTMLInputElement} */ (fixed("#search input"));
let visit = new AbortController();

function leave() {
  visit.abort();
  visit = new AbortController();
  main.replaceChildren();
  fixed("#sign-out").hidden = !token.get();
  fixed("#sign-out").textContent = token.tenant() ? `Sign out of ${token.tenant()}` : "Sign out";
}

/** @param {string} text */
function decode(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

function show() {
  leave();
  const [path = "", query] = location.hash.slice(1).split("?");
  for (const tab of document.querySelectorAll("body > header nav a")) {
    tab.ariaCurrent = tab.getAttribute("href") === `#/${path.split("/")[1] ?? ""}` ? "page" : null;
  }
  for (const [pattern, page] of PAGES) {
    const names = pattern.exec(path)?.slice(1).map(decode);
    if (names) return page({ main, names, query: new URLSearchParams(query), left: visit.signal });
  }
  main.append(heading("No such page"), empty("This address leads nowhere", link("#/", "Go to the overview")));
}

function askForToken() {
  if (main.querySelector(".sign-in")) return;
  const wasSignedIn = Boolean(token.get());
  token.clear();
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
    placeholder: "Tenant for the admin token to act in (optional)",
    autocomplete: "off",
  });
  const trouble = html(
    "div",
    { class: "stack", role: "alert" },
    wasSignedIn && notice("warn", "Signed out", "The token is no longer valid."),
  );
  const submit = async (/** @type {Event} */ event) => {
    event.preventDefault();
    token.set(field.value.trim(), tenant.value.trim());
    try {
      if (!/^[!-~]+$/.test(field.value.trim())) throw new Error("A token has only printable ASCII characters.");
      await get("/v1/cluster");
      show();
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
  button.textContent = isDark ? "Light theme" : "Dark theme";
  button.onclick = () => {
    localStorage.setItem(THEME_KEY, isDark ? "light" : "dark");
    applyTheme(localStorage.getItem(THEME_KEY));
  };
}

addEventListener("unauthenticated", askForToken);
addEventListener("hashchange", () => {
  show();
  scrollTo(0, 0);
  main.focus({ preventScroll: true });
});
addEventListener("keydown", (event) => {
  if (event.key === "/" && !event.ctrlKey && !event.metaKey && !(event.target instanceof HTMLInputElement)) {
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
  location.reload();
});
applyTheme(localStorage.getItem(THEME_KEY));
show();
