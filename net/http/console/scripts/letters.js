// Dead letters: one as an item of a list, one on a page of its own, and the subscriptions that have some.

/** @import {Catalog} from "./catalog.js" */
/** @import {DeadLetter, Visit} from "./types.js" */

import { get, messageOf, post, statusOf, url } from "./api.js";
import { loadCatalog } from "./catalog.js";
import { html } from "./dom.js";
import { count, counted, time } from "./format.js";
import { live } from "./live.js";
import {
  card,
  empty,
  eventDetails,
  faint,
  heading,
  link,
  subscriptionTable,
  to,
  toast,
  traceLink,
  unlistedNote,
} from "./parts.js";

/**
 * @param {string} topic
 * @param {string} name
 * @param {object} selection
 */
export async function replayLetters(topic, name, selection) {
  try {
    const { replayed } = await post(url`/v1/topics/${topic}/subscriptions/${name}/dead-letters/replay`, selection);
    toast(`Replayed ${counted(replayed, "dead letter")}.`);
  } catch (error) {
    toast(`The replay failed: ${messageOf(error)}`);
  }
}

/**
 * @param {string} topic
 * @param {string} name
 * @param {DeadLetter} letter
 * @param {(selection: object) => unknown} replay
 */
export function letterItem(topic, name, letter, replay) {
  const { partition, offset, subscriber, attempts, reason, event } = letter;
  const facts = [
    counted(attempts, "attempt"),
    time(letter.time),
    `partition ${partition}, offset ${count(offset)}`,
    subscriber && `for ${subscriber}`,
  ];
  return html(
    "li",
    { "data-key": [subscriber, partition, offset].join() },
    html(
      "div",
      { class: "body" },
      eventDetails(event),
      html("p", { class: "reason" }, reason),
      faint(facts.filter(Boolean).join(" · ")),
    ),
    html(
      "div",
      { class: "row" },
      link(to.deadLetter(topic, name, letter), "Link"),
      traceLink(event),
      html("button", { click: () => replay({ subscriber, partition, offsets: [offset] }) }, "Replay"),
    ),
  );
}

/** @param {Visit} visit */
export function deadLetterPage({ main, names: [topic = "", name = "", partition = "", offset = ""], query, left }) {
  const path = url`/v1/topics/${topic}/subscriptions/${name}/dead-letters/${partition}/${offset}`;
  /** @returns {Promise<DeadLetter | null>} */
  const load = () =>
    get(path + url`?subscriber=${query.get("subscriber") ?? ""}`).catch((error) => {
      if (statusOf(error) === 404) return null;
      throw error;
    });
  /** @type {(selection: object) => Promise<void>} */
  const replay = (selection) => replayLetters(topic, name, selection).then(view.refresh);
  const draw = (/** @type {DeadLetter | null} */ letter) => [
    card(
      "Dead letter",
      null,
      letter
        ? html("ol", { class: "items" }, letterItem(topic, name, letter, replay))
        : empty("There is no such dead letter", "It may have been replayed or purged."),
    ),
  ];
  const view = live(left, 2000, load, draw);
  const above = [link("#/topics", "Topics"), link(to.topic(topic), topic), link(to.subscription(topic, name), name)];
  main.append(heading(`Partition ${partition}, offset ${offset}`, above), view.element);
}

/** @param {Catalog} catalog */
function troubled({ entries, unlisted }) {
  const found = entries.flatMap((entry) => entry.subscriptions).filter((it) => it.dead_letters > 0);
  found.sort((a, b) => b.dead_letters - a.dead_letters);
  const content =
    found.length > 0
      ? subscriptionTable(found, "Topic")
      : empty("None", "An event becomes a dead letter when its last attempt fails.");
  return [
    card("By subscription", found.length > 0 && faint("Open one to see and replay them"), content),
    unlistedNote(unlisted),
  ];
}

/** @param {Visit} visit */
export function deadLettersPage({ main, left }) {
  main.append(heading("Dead letters"), live(left, 3000, () => loadCatalog(), troubled).element);
}
