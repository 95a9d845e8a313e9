// The event browser: a page of one partition. It moves no cursor.

/** @import {EventPage, Topic, Visit} from "./types.js" */

import { ApiError, get, url } from "./api.js";
import { html } from "./dom.js";
import { count } from "./format.js";
import { live } from "./live.js";
import { card, empty, eventDetails, faint, heading, link, to, traceLink } from "./parts.js";

const PAGE = 25;

/** @param {Visit} visit */
export function eventsPage({ main, names: [name = ""], query, left }) {
  const asked = (/** @type {string} */ key) =>
    /^\d+$/.test(query.get(key) ?? "") ? Number(query.get(key)) : undefined;
  const partitionField = html("input", { type: "number", min: 0, required: true, value: asked("partition") });
  const offsetField = html("input", { type: "number", min: 0, placeholder: "newest", value: asked("offset") });
  let chosen = asked("partition");

  async function load() {
    /** @type {Topic} */
    const { partition_states: states = [] } = await get(url`/v1/topics/${name}`);
    chosen ??= states.find((state) => state.end_offset !== state.start_offset)?.partition ?? 0;
    partitionField.max = String(states.length - 1);
    partitionField.defaultValue = String(chosen);
    const state = states[chosen];
    if (!state) throw new ApiError(404, `The topic's partitions are 0 to ${states.length - 1}.`);
    if (state.problem) throw new ApiError(503, state.problem);
    const [start, end] = [state.start_offset ?? 0, state.end_offset ?? 0];
    const offset = Math.max(start, asked("offset") ?? end - PAGE);
    /** @type {EventPage} */
    const page = await get(url`/v1/topics/${name}/partitions/${chosen}/events?offset=${offset}&max=${PAGE}`);
    return { partition: chosen, start, end, offset, page };
  }

  /** @param {Awaited<ReturnType<typeof load>>} loaded */
  function draw({ partition, start, end, offset, page }) {
    const items = page.events.map((stored) =>
      html(
        "li",
        { "data-key": stored.offset },
        html("span", { class: "position" }, count(stored.offset)),
        html("div", { class: "body" }, eventDetails(stored.event)),
        traceLink(stored.event),
      ),
    );
    const step = (
      /** @type {string} */ text,
      /** @type {boolean} */ possible,
      /** @type {number | undefined} */ target,
    ) => (possible ? link(to.events(name, partition, target), text) : faint(text));
    const steps = html(
      "nav",
      { class: "row", "aria-label": "Pages of events" },
      step("Oldest", offset > start, start),
      step("Older", offset > start, Math.max(start, Math.min(offset, end) - PAGE)),
      step("Newer", page.next_offset < end, page.next_offset),
      asked("offset") === undefined
        ? link(to.events(name, partition, offset), "Stop following")
        : step("Follow the newest", true, undefined),
    );
    const none =
      start === end
        ? empty("This partition holds no events")
        : empty("Nothing here yet", `The next offset is ${count(end)}.`);
    return [card(`Partition ${partition}`, steps, items.length > 0 ? html("ol", { class: "items" }, items) : none)];
  }

  const submit = (/** @type {Event} */ event) => {
    event.preventDefault();
    location.hash = to.events(
      name,
      partitionField.valueAsNumber,
      offsetField.value ? offsetField.valueAsNumber : undefined,
    );
  };
  const fields = [html("label", {}, "Partition", partitionField), html("label", {}, "Offset", offsetField)];
  const form = html("form", { class: "row", submit }, fields, html("button", {}, "Show"));
  main.append(
    heading("Events", [link("#/topics", "Topics"), link(to.topic(name), name)], form),
    live(left, 3000, load, draw).element,
  );
}
