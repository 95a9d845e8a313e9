// One event, shown as it was sent. All of it is text.

/** @import {Child} from "./dom.js" */

import { ApiError, getEvents, messageOf } from "./api.js";
import { html, redraw } from "./dom.js";
import { bytes, counted } from "./format.js";
import { indented, parseKeeping } from "./json.js";
import { code, copyButton, facts, faint, link, notice } from "./parts.js";
import { api, to } from "./places.js";

/** More than this would make the page slow. The download has all of it. */
const [SHOWN_CHARACTERS, COLOURED_TOKENS] = [100_000, 5000];

/** @typedef {{id: string, source: string, type: string, data?: string, data_base64?: string, [name: string]: unknown}} Read */

/**
 * @param {string} text The event's JSON.
 * @returns {Read} Its `data` is JSON text.
 */
export const readEvent = (text) => parseKeeping(text, ["data"]);

/** @type {(label: string, content: Child[], isCut: boolean) => HTMLElement} */
const block = (label, content, isCut) =>
  html(
    "div",
    {},
    html("pre", { tabindex: 0, "aria-label": label }, content),
    isCut && faint(`Only the first ${counted(SHOWN_CHARACTERS, "character")} are shown.`),
  );

/** @type {(label: string, text: string) => HTMLElement} */
const textBlock = (label, text) => block(label, [text.slice(0, SHOWN_CHARACTERS)], text.length > SHOWN_CHARACTERS);

/** @type {(label: string, json: string) => HTMLElement} */
export function jsonBlock(label, json) {
  /** @type {Child[]} */
  const content = [];
  let [room, plain] = [SHOWN_CHARACTERS, ""];
  for (const [whole, kind] of indented(json)) {
    const text = whole.slice(0, room);
    if (kind && content.length < COLOURED_TOKENS) {
      content.push(plain, html("span", { class: kind }, text));
      plain = "";
    } else plain += text;
    room -= whole.length;
    if (room < 0) break;
  }
  return block(label, [...content, plain], room < 0);
}

/** @type {(label: string, name: string, content: () => BlobPart) => HTMLElement} */
function downloadButton(label, name, content) {
  const click = () => {
    const href = URL.createObjectURL(new Blob([content()], { type: "application/octet-stream" }));
    html("a", { href, download: name.replace(/[^\w.-]/g, "_").slice(-100) }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  };
  return html("button", { type: "button", class: "small", click }, label);
}

/** @type {(event: Read) => [kind: string, shown: Child]} */
function dataOf({ data, data_base64, datacontenttype = "application/json" }) {
  if (data_base64 !== undefined) return ["Binary data, in base64", textBlock("Data", data_base64)];
  if (data === undefined) return ["No data", null];
  const isText = data.startsWith('"') && !/[/+]json\s*(;|$)/i.test(String(datacontenttype));
  return isText ? ["Text data", textBlock("Data", JSON.parse(data))] : ["JSON data", jsonBlock("Data", data)];
}

/** @param {string} text The event's JSON. */
export function eventBody(text) {
  const [event, body] = [readEvent(text), html("div", { class: "event", "data-own": true, "data-key": "event" })];
  const attributes = Object.entries(event).filter(([name]) => name !== "data" && name !== "data_base64");
  const decoded = () => Uint8Array.from(atob(event.data_base64 ?? ""), (byte) => byte.charCodeAt(0));
  const show = (/** @type {boolean} */ isRaw) => {
    const [kind, data] = isRaw ? ["The event as JSON", textBlock("Raw event", text)] : dataOf(event);
    const buttons = [
      html("button", { class: "small", "aria-pressed": String(isRaw), click: () => show(!isRaw) }, "Raw"),
      copyButton(() => text),
      downloadButton("Download", `${event.id}.json`, () => text),
      event.data_base64 !== undefined && downloadButton("Download the data", `${event.id}.bin`, decoded),
    ];
    redraw(body, [
      facts(attributes.map(([name, it]) => [name, String(it), typeof it !== "string" && faint(` (${typeof it})`)])),
      html(
        "div",
        { class: "data" },
        html("div", { class: "row spread" }, faint(kind), html("div", { class: "buttons" }, buttons)),
        data,
      ),
    ]);
  };
  show(false);
  return body;
}

/**
 * @param {{topic: string, partition: number, offset: number}} place
 * @returns {Promise<{stored_at: string, event: string}>}
 */
export async function loadEvent({ topic, partition, offset }) {
  const page = await getEvents(`${api.topic(topic)}/partitions/${partition}/events`, { offset, max: 1 });
  if (page.events[0]?.offset === offset) return page.events[0];
  const why = page.unreadable?.[0]?.reason ?? "It has yet to come, or retention, compaction or a purge has removed it.";
  throw new ApiError(404, `Partition ${partition} has no event to show at offset ${offset}. ${why}`);
}

/**
 * An event's type and id, which unfold to its attributes and data.
 * @param {string} text The event's JSON.
 * @param {{topic: string, partition: number, offset: number, data_omitted_bytes?: number}} [stored] If it came without
 *   its data, that is fetched from here when it is unfolded.
 */
export function eventDetails(text, stored) {
  const [{ type, id, source }, omitted] = [readEvent(text), stored?.data_omitted_bytes];
  const summary = html("summary", {}, html("strong", {}, type), code(id), faint(`from ${source}`));
  const body = html("div");
  const toggle = async () => {
    if (!details.open || body.querySelector(".event")) return;
    try {
      if (omitted) redraw(body, [faint(`Loading ${bytes(omitted)}…`)]);
      body.replaceChildren(eventBody(stored && omitted ? (await loadEvent(stored)).event : text));
    } catch (error) {
      redraw(body, [notice("bad", "Cannot load", messageOf(error))]);
    }
  };
  const details = html("details", { "data-own": true, "data-key": `${source} ${id}`, toggle }, summary, body);
  return details;
}

/** @param {string} text The event's JSON. */
export function traceLink(text) {
  const { correlationid } = readEvent(text);
  return correlationid !== undefined && link(to.trace(String(correlationid)), "Trace");
}

/** @param {string} text Why a delivery failed. A stack trace keeps its lines. */
export const reasonText = (text) => html("p", { class: "reason" }, text.trimEnd());
