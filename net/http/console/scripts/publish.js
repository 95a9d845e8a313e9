// How to publish: commands to copy, and a form that sends a test event.

import { act } from "./actions.js";
import { call, statusOf, token } from "./api.js";
import { may } from "./caller.js";
import { command, curl, weirline } from "./commands.js";
import { html } from "./dom.js";
import { card, code, empty, faint } from "./parts.js";
import { api, to } from "./places.js";

const [TOPIC, TYPE, DATA] = ["orders", "order.placed", '{"total": 42}'];
const STRUCTURED = "application/cloudevents+json";

const randomId = () => `test-${crypto.getRandomValues(new Uint32Array(2)).join("").slice(0, 10)}`;

/** @type {(topic: string, isNew: boolean) => HTMLElement} */
function commands(topic, isNew) {
  const event = `{"specversion": "1.0", "id": "${randomId()}", "source": "/shop", "type": "${TYPE}", "data": ${DATA}}`;
  const [path, first] = [api.topic(topic), (/** @type {string} */ line) => (isNew ? [line] : [])];
  const isSecure = location.protocol === "https:";
  return html(
    "div",
    { class: "stack" },
    html("h3", {}, "With the command line"),
    command(...first(weirline("topic", "create", topic)), weirline("publish", topic, "--type", TYPE, "--data", DATA)),
    html("h3", {}, "Or with curl"),
    command(
      ...first(curl(path, ["-X", "PUT"])),
      curl(`${path}/events`, ["-H", `content-type: ${STRUCTURED}`], ["-d", event]),
    ),
    token.get() && faint("Both read your token from ", code("WEIRLINE_TOKEN"), "."),
    isSecure &&
      faint(
        "If the certificate is of your own authority, name its file in ",
        code("WEIRLINE_CA"),
        " and ",
        code("CURL_CA_BUNDLE"),
        ".",
      ),
  );
}

/** @param {string} topic One that is there already is left as it is. */
const create = (topic) =>
  call(api.topic(topic), { method: "PUT", headers: { "if-none-match": "*" } }).catch((error) => {
    if (statusOf(error) !== 412) throw error;
  });

/** @param {string} [existing] Without it the form asks for a topic's name, and makes the topic. */
function testForm(existing) {
  const field = (value = "", required = true) => html("input", { value, required, spellcheck: "false" });
  const [name, type, key, flow] = [field(TOPIC), field(TYPE), field("", false), field("", false)];
  /** @type {HTMLTextAreaElement} */
  const data = html("textarea", { rows: 4, spellcheck: "false", input: () => data.setCustomValidity("") }, DATA);
  const button = html("button", { class: "primary" }, existing ? "Send" : "Create the topic and send");
  const submit = async (/** @type {Event} */ event) => {
    event.preventDefault();
    const [topic, id, text, from] = [existing ?? name.value.trim(), randomId(), data.value.trim(), location.hash];
    try {
      JSON.parse(text || "null");
    } catch (error) {
      data.setCustomValidity(`The data must be JSON. ${error instanceof Error ? error.message : ""}`);
      return data.reportValidity();
    }
    const attributes = {
      specversion: "1.0",
      id,
      source: "/console",
      type: type.value,
      partitionkey: key.value || undefined,
      correlationid: flow.value || undefined,
    };
    // The data goes as it was typed.
    const body = `${JSON.stringify(attributes).slice(0, -1)}${text && `,"data":${text}`}}`;
    const perform = async () => {
      button.ariaBusy = button.ariaDisabled = "true";
      try {
        if (!existing) await create(topic);
        const { results } = await call(`${api.topic(topic)}/events`, {
          method: "POST",
          headers: { "content-type": STRUCTURED },
          body,
        });
        if (location.hash === from) location.hash = to.events(topic);
        return `Event ${id} is in partition ${results[0].partition} of ${topic}, at offset ${results[0].offset}.`;
      } finally {
        button.ariaBusy = button.ariaDisabled = null;
      }
    };
    await act({ key: "publish", label: "Send", name: `Publish event ${id} to ${topic}`, perform });
  };
  return html(
    "form",
    { class: "stack", "aria-label": "Send a test event", submit },
    html("h3", {}, "Send a test event"),
    html(
      "div",
      { class: "fields" },
      !existing && html("label", {}, "Topic", name),
      html("label", {}, "Type", type),
      html("label", {}, "Key (optional)", key),
      html("label", {}, "Correlation id (optional)", flow),
    ),
    html("label", {}, "Data, as JSON", data),
    html("div", { class: "row" }, button, existing && faint("Subscribers get it like any other event.")),
  );
}

/** @type {(title: string, topic?: string) => HTMLElement} */
export function publishCard(title, topic) {
  const both = html(
    "div",
    { class: "columns wide padded", "data-own": true },
    testForm(topic),
    commands(topic ?? TOPIC, !topic),
  );
  return card(title, null, both);
}

/** For a caller who sees no topic. */
export const gettingStarted = () =>
  may("manage", TOPIC)
    ? publishCard("No topics yet: publish your first event")
    : html(
        "div",
        { class: "card" },
        empty("No topic that this token may see", "A token sees the topics that it has a grant on."),
      );
