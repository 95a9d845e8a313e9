// A subscription's dead letters: searched, grouped by reason and paged, and one on a page of its own.
//
// An action names its letters by their sequence numbers, so it never takes one that came after the look.

/** @import {Action} from "./actions.js" */
/** @import {Child} from "./dom.js" */
/** @import {LetterPlace, Named} from "./places.js" */
/** @import {DeadLetter, Reasons, Subscription, Visit} from "./types.js" */

import { actionButton } from "./actions.js";
import { absent, call, get, getEvents } from "./api.js";
import { may } from "./caller.js";
import { html, redraw } from "./dom.js";
import { eventBody, eventDetails, readEvent, reasonText, traceLink } from "./event.js";
import { count, counted } from "./format.js";
import { live } from "./live.js";
import {
  card,
  copyButton,
  dotted,
  empty,
  faint,
  filters,
  footer,
  heading,
  here,
  items,
  link,
  pager,
  table,
  toolbar,
  when,
} from "./parts.js";
import { api, to } from "./places.js";
import { subscriptionCrumbs, subscriptionFrame, subscriptionOf } from "./subscription.js";

const [PAGE, REASONS, SUGGESTED_SUBSCRIBERS] = [25, 8, 200];

/**
 * @param {"replay" | "purge"} verb
 * @param {Named} subscription
 * @param {object} selection
 * @param {number} expected How many letters it had when it was drawn.
 */
async function take(verb, subscription, selection, expected) {
  const body = JSON.stringify({ ...selection, at_most: expected });
  const answer = await call(`${api.subscription(subscription)}/dead-letters/${verb}`, { method: "POST", body });
  const [taken, done] = verb === "replay" ? [answer.replayed, "Replayed"] : [answer.purged, "Purged"];
  const rest = taken < expected ? ` ${count(expected - taken)} had been replayed or purged already.` : "";
  return `${done} ${counted(taken, "dead letter")} of ${subscription.name}.${rest}`;
}

/**
 * @param {Named} subscription
 * @param {LetterPlace & {sequence: number}} letter
 * @param {string} id Its event's.
 * @returns {Record<"replay" | "purge", Action>}
 */
export function letterActions(subscription, { sequence, subscriber }, id) {
  const selection = { from_sequence: sequence, until_sequence: sequence + 1 };
  const what = `event ${id} ${subscriber === null ? "of" : `for ${subscriber} of`} ${subscription.name}`;
  /** @type {(verb: "replay" | "purge") => Pick<Action, "key" | "perform">} */
  const both = (verb) => ({
    key: `${api.subscription(subscription)} ${verb} ${sequence}`,
    perform: () => take(verb, subscription, selection, 1),
  });
  return {
    replay: { ...both("replay"), label: "Replay", doneLabel: "Replayed", name: `Replay ${what}` },
    purge: {
      ...both("purge"),
      label: "Purge",
      doneLabel: "Purged",
      name: `Purge ${what}`,
      warning: ["The dead letter is deleted for good."],
      isFinal: true,
    },
  };
}

/** @type {(subscription: Named, letter: DeadLetter) => Child} */
function letterButtons(subscription, letter) {
  const { replay, purge } = letterActions(subscription, letter, readEvent(letter.event).id);
  const mayTake = may("subscribe", letter.topic ?? subscription.topic, subscription.name);
  return mayTake && html("div", { class: "buttons" }, actionButton(replay), actionButton(purge, "quiet"));
}

/** @type {(subscription: Named, letter: DeadLetter) => Child[]} */
const aboutLetter = (subscription, { time, attempts, subscriber, topic, event }) => [
  when(time),
  counted(attempts, "attempt"),
  subscriber && link(to.letters(subscription, { subscriber }), `for ${subscriber}`),
  subscription.topics && topic && link(to.topic(topic), topic),
  traceLink(event),
];

/** @type {(subscription: Named, letter: DeadLetter) => HTMLElement} */
function letterItem(subscription, letter) {
  const { sequence, partition, offset, reason, event } = letter;
  const address = link(to.letter(subscription, letter), `partition ${partition}, offset ${count(offset)}`);
  const about = html("p", { class: "about" }, dotted(address, ...aboutLetter(subscription, letter)));
  const body = html("div", { class: "body" }, eventDetails(event), reasonText(reason), about);
  return html("li", { "data-key": sequence }, body, letterButtons(subscription, letter));
}

/**
 * Replays or purges all that the filters match, as they were counted.
 * @type {(subscription: Subscription, query: URLSearchParams, counts: Reasons) => Child}
 */
function bulkButtons(subscription, query, { total, read, matched, reasons, from_sequence, until_sequence }) {
  const [search, reason, subscriber] = ["search", "reason", "subscriber"].map((name) => query.get(name) || undefined);
  const isSearch = Boolean(search || reason);
  const many = reason ? (reasons.find((it) => it.reason === reason)?.count ?? 0) : search ? matched : total;
  if (many === 0 || !may("subscribe", subscription.topic, subscription.name)) return null;
  const selection = { search, reason, subscriber, from_sequence: isSearch ? from_sequence : 0, until_sequence };
  const which = [
    subscriber && `Only those of ${subscriber}. `,
    reason && `Only those with the reason “${reason}”. `,
    search && `Only those that hold “${search}”. `,
    isSearch && read < total && `Only among the newest ${count(read)}. `,
    "Any that come from now on stay. ",
  ];
  /** @type {(verb: "replay" | "purge", word: string, effect: string) => Action} */
  const action = (verb, word, effect) => ({
    key: `${api.subscription(subscription)} ${verb} many`,
    label: `${word} ${isSearch || subscriber ? "these" : "all"} ${count(many)}`,
    name: `${word} ${counted(many, "dead letter")} of ${subscription.name}`,
    warning: [effect, ...which],
    isFinal: verb === "purge",
    perform: () => take(verb, subscription, selection, many),
  });
  return html(
    "div",
    { class: "buttons" },
    actionButton(action("replay", "Replay", "They are delivered again, to this subscription alone. "), "primary"),
    actionButton(action("purge", "Purge", "They are deleted for good. ")),
  );
}

/** @type {(query: URLSearchParams, counts: Reasons) => Child} */
function reasonCard(query, { total, read, matched, reasons }) {
  const only = (/** @type {string | null} */ reason) => here(query, { reason, before: null, after: null });
  const chosen = query.get("reason");
  const shown = chosen
    ? reasons.filter((it) => it.reason === chosen)
    : query.has("every")
      ? reasons
      : reasons.slice(0, REASONS);
  if (shown.length === 0 && !chosen) return null;
  const rest = matched - shown.reduce((sofar, it) => sofar + it.count, 0);
  const others = !chosen && rest > 0 && `${count(rest)} with other reasons`;
  return card(
    "By reason",
    chosen ? link(only(null), "All reasons") : faint(`${count(matched)} in all`),
    table(
      ["@Reason", "~Last", "#Dead letters"],
      shown.map(({ reason, last_time, count: many }) => [
        reason,
        html(
          "a",
          { class: "headline", href: reason ? only(reason) : undefined, title: reason },
          reason || "(none given)",
        ),
        faint(when(last_time)),
        count(many),
      ]),
    ),
    footer(
      others && (shown.length < reasons.length ? link(here(query, { every: 1 }), others) : faint(others)),
      read < total && faint(`Counted among the newest ${count(read)} of ${count(total)}.`),
    ),
  );
}

/** @type {(path: string, query: URLSearchParams) => Promise<{letters: DeadLetter[], newer: unknown, older: unknown, isCutShort: boolean}>} */
async function loadPage(path, query) {
  const { search, reason, subscriber, before, after } = Object.fromEntries(query);
  // `after` is a sequence number, or `start`.
  const edge = after
    ? { order: "oldest", after: after === "start" ? null : after }
    : { order: "newest", after: before };
  /** @type {{dead_letters: DeadLetter[], next: string | null}} */
  const { dead_letters: found, next } = await getEvents(path, { search, reason, subscriber, max: PAGE, ...edge });
  const isCutShort = Boolean(search || reason) && next !== null && found.length < PAGE;
  if (isCutShort && found.length === 0 && search && !reason && !after && !before) {
    // An id is found through an index, however old its letter is.
    found.push(...(await getEvents(path, { event_id: search, subscriber, order: "newest", max: PAGE })).dead_letters);
  }
  const letters = after ? found.toReversed() : found;
  if (after) return { letters, isCutShort, newer: next, older: after === "start" ? null : Number(after) + 1 };
  return { letters, isCutShort, newer: before ? Math.max(0, Number(before) - 1) : null, older: next };
}

/** @param {Visit} visit */
export function lettersPage(visit) {
  const [{ main, query, left }, named] = [visit, subscriptionOf(visit)];
  const path = `${api.subscription(named)}/dead-letters`;
  /** @type {{of: string, counts: Reasons} | undefined} Counting reads the letters, so it is done only when they change. */
  let last;

  async function load() {
    const { search, subscriber } = Object.fromEntries(query);
    /** @type {[Subscription, Awaited<ReturnType<typeof loadPage>>]} */
    const [subscription, page] = await Promise.all([get(api.subscription(named)), loadPage(path, query)]);
    const of = JSON.stringify([
      search,
      subscriber,
      subscription.dead_letters,
      subscription.lag === 0,
      page.letters.map((it) => it.sequence),
    ]);
    const counts = of === last?.of ? last.counts : await get(`${path}/reasons`, { search, subscriber });
    last = { of, counts };
    const names = [...new Set(subscription.cursors.flatMap((it) => it.subscriber ?? []))].slice(
      0,
      SUGGESTED_SUBSCRIBERS,
    );
    return { subscription: { ...subscription, cursors: [] }, names, page, counts: last.counts };
  }

  const view = live(
    left,
    { everyMs: 2000 },
    load,
    ({ subscription, names, page: { letters, newer, older, isCutShort }, counts }) => {
      who.hidden = subscription.mode === "load_balance";
      redraw(
        suggestions,
        names.map((value) => html("option", { value })),
      );
      const at = (/** @type {Record<string, unknown>} */ edge) => here(query, { before: null, after: null, ...edge });
      const steps = pager([
        ["Newest", newer !== null && at({})],
        ["Newer", newer !== null && at({ after: String(newer) })],
        ["Older", older !== null && at({ before: String(older) })],
        ["Oldest", older !== null && at({ after: "start" })],
      ]);
      const isNarrowed = ["search", "reason", "subscriber"].some((name) => query.get(name));
      const none = () => {
        if (isCutShort) return empty("None so far");
        if (newer !== null || older !== null) return empty("No more");
        return isNarrowed
          ? empty("None matches", link(to.letters(named), "Show all"))
          : empty("None", "An event lands here when its last attempt fails.");
      };
      return [
        reasonCard(query, counts),
        card(
          "Dead letters",
          bulkButtons(subscription, query, counts),
          items(letters.map((letter) => letterItem(subscription, letter))),
          letters.length === 0 && none(),
          footer(
            isCutShort && faint("The search has not read everything. Turn the page to go on."),
            (newer !== null || older !== null) && steps,
          ),
        ),
      ];
    },
  );
  const { field } = filters(visit, view.reload, ["before", "after"]);
  const [who, suggestions] = [field("subscriber", "Subscriber"), html("datalist", { id: "subscribers" })];
  who.setAttribute("list", suggestions.id);
  who.hidden = !who.value;
  main.append(
    ...subscriptionFrame(named, "Dead letters"),
    toolbar(field("search", "Search ids, reasons, attributes and data"), who, suggestions),
    view.element,
  );
}

/** @param {Visit} visit */
export function letterPage(visit) {
  const [
    {
      main,
      names: [, , topic, partition, offset],
      query,
      left,
    },
    subscription,
  ] = [visit, subscriptionOf(visit)];
  const place = { topic, partition: Number(partition), offset: Number(offset), subscriber: query.get("subscriber") };
  /** @returns {Promise<DeadLetter | null>} */
  const load = () => getEvents(api.letter(subscription, place)).catch(absent);
  const view = live(left, { everyMs: 2000 }, load, (letter) => [
    card(
      "Dead letter",
      letter && letterButtons(subscription, letter),
      letter
        ? html(
            "div",
            { class: "stack padded", "data-key": letter.sequence },
            reasonText(letter.reason),
            html("p", { class: "faint" }, dotted(...aboutLetter(subscription, letter))),
            eventBody(letter.event),
          )
        : empty(
            "There is no such dead letter now",
            "It may have been replayed or purged.",
            link(to.letters(subscription), "See the others"),
          ),
    ),
  ]);
  const above = [
    ...subscriptionCrumbs(subscription),
    link(to.subscription(subscription), subscription.name),
    link(to.letters(subscription), "Dead letters"),
  ];
  main.append(
    heading(
      `Partition ${partition}, offset ${offset}`,
      above,
      copyButton(() => location.href, "Copy the link"),
    ),
    view.element,
  );
}
