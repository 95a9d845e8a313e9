// The event browser: a topic's events from all its partitions, and one event on a page of its own. It moves no cursor.

/** @import {Child} from "./dom.js" */
/** @import {History, StoredEvent, Topic, Visit} from "./types.js" */

import { absent, get, getEvents, url } from "./api.js";
import { may } from "./caller.js";
import { html, redraw } from "./dom.js";
import { eventBody, eventDetails, loadEvent, traceLink } from "./event.js";
import { count, counted } from "./format.js";
import { live } from "./live.js";
import {
  card,
  dotted,
  empty,
  faint,
  filters,
  footer,
  heading,
  here,
  items,
  link,
  notice,
  options,
  pager,
  toolbar,
  when,
} from "./parts.js";
import { api, to } from "./places.js";
import { topicFrame } from "./topic.js";

const PAGE = 25;

/** @type {(topic: string, events: StoredEvent[]) => HTMLElement} */
const eventItems = (topic, events) =>
  items(
    events.map((stored) => {
      const { partition, offset, stored_at, event } = stored;
      const place = link(to.event(topic, partition, offset), `partition ${partition}, offset ${count(offset)}`);
      const about = html("p", { class: "about" }, dotted(when(stored_at), place, traceLink(event)));
      const body = html("div", { class: "body" }, eventDetails(event, { topic, ...stored }), about);
      return html("li", { "data-key": `${partition} ${offset}` }, body);
    }),
  );

/** @type {(topic: string, query: URLSearchParams, page: History) => Child[]} */
function historyView(topic, query, { events, older, newer, has_older, has_newer, gaps }) {
  const at = (/** @type {{before?: string, after?: string}} */ edge) =>
    here(query, { before: null, after: null, ...edge });
  const isFollowing = !query.has("before") && !query.has("after");
  const steps = () =>
    pager([
      ["Newest", !isFollowing && at({})],
      ["Newer", has_newer && at({ after: newer })],
      ["Older", has_older && at({ before: older })],
      ["Oldest", has_older && at({ after: "0" })],
    ]);
  const isCutShort = query.get("search") && events.length < PAGE && (query.has("after") ? has_newer : has_older);
  const none = () => {
    if (gaps.length > 0) return empty("None in the partitions that answered");
    if (query.get("search")) return empty(isCutShort ? "None so far" : "Nothing matches the filter");
    if (!isFollowing || query.get("partition")) return empty("No events here");
    return empty(
      "This topic holds no events",
      may("publish", topic) && link(`${to.topic(topic)}/publish`, "Publish one"),
    );
  };
  const named = gaps.slice(0, 3).map(({ partition, reason }) => `Partition ${partition}: ${reason}. `);
  const state = isFollowing ? faint("Following. ", link(at({ before: newer }), "Stop")) : faint("Not following");
  return [
    gaps.length > 0 && notice("warn", "Partial view", ...named, gaps.length > 3 && "And others."),
    card(
      "Events",
      html("div", { class: "row" }, state, steps()),
      eventItems(topic, events),
      events.length === 0 && none(),
      footer(
        isCutShort && faint("The search has not read everything. Turn the page to go on."),
        events.length > 10 && steps(),
      ),
    ),
  ];
}

/** @param {Visit} visit */
export function eventsPage(visit) {
  const {
    main,
    names: [topic = ""],
    query,
    left,
  } = visit;
  const path = api.topic(topic);

  /** @returns {Promise<{page: History} | {title: string, events: StoredEvent[], truncated?: boolean}>} */
  async function load() {
    const [id, key] = [query.get("id"), query.get("key")];
    if (id) return { title: "Events with this id", ...(await getEvents(`${path}/events`, { id })) };
    if (key) {
      const found = await getEvents(path + url`/keys/${key}`).catch(absent);
      return { title: "The last event with this key", events: found ? [found] : [] };
    }
    const { search, partition, before, after } = Object.fromEntries(query);
    return { page: await getEvents(`${path}/history`, { search, in_partition: partition, before, after, max: PAGE }) };
  }

  const view = live(left, { everyMs: query.has("before") ? 10_000 : 2000 }, load, (found) => {
    if ("page" in found) return historyView(topic, query, found.page);
    const { title, events, truncated } = found;
    const more = truncated && faint(`There are more than these ${counted(events.length, "event")}.`);
    return [
      card(
        title,
        faint("In all partitions"),
        eventItems(topic, events),
        events.length === 0 && empty("None is stored"),
        footer(more),
      ),
    ];
  });
  const { field, choice } = filters(visit, view.reload, ["before", "after"]);
  const [partitions, key] = [choice("partition", "Partition", [["", "All partitions"]]), field("key", "Find a key")];
  key.hidden = true;
  get(path).then(
    (/** @type {Topic} */ { partitions: length, compact }) => {
      /** @type {[string, string][]} */
      const each = Array.from({ length }, (_, partition) => [`${partition}`, `Partition ${partition}`]);
      redraw(partitions, options([["", "All partitions"], ...each], query.get("partition")));
      key.hidden = !compact;
    },
    // The list says what is wrong.
    () => {},
  );
  const controls = toolbar(
    field("search", "Filter by text in attributes or data"),
    partitions,
    field("id", "Find an event id"),
    key,
  );
  main.append(...topicFrame(topic, "Events"), controls, view.element);
}

/** @param {Visit} visit */
export function eventPage({ main, names: [topic = "", partition = "", offset = ""], left }) {
  const load = () => loadEvent({ topic, partition: Number(partition), offset: Number(offset) });
  const view = live(left, { everyMs: 30_000 }, load, ({ stored_at, event }) => [
    card(
      "Event",
      faint("Stored ", ...dotted(when(stored_at), traceLink(event))),
      html("div", { class: "padded" }, eventBody(event)),
    ),
  ]);
  const above = [link("#/topics", "Topics"), link(to.topic(topic), topic), link(to.events(topic), "Events")];
  main.append(heading(`Partition ${partition}, offset ${offset}`, above), view.element);
}
