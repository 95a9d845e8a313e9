// The lists of all topics, all subscriptions, and those with dead letters. The node searches, sorts and pages them.

/** @import {Child} from "./dom.js" */
/** @import {Sorting} from "./rows.js" */
/** @import {SubscriptionRows, TopicRows, Visit} from "./types.js" */

import { get } from "./api.js";
import { may } from "./caller.js";
import { command, weirline } from "./commands.js";
import { count } from "./format.js";
import { live } from "./live.js";
import { card, empty, faint, filters, footer, heading, here, notice, pager, toolbar } from "./parts.js";
import { to } from "./places.js";
import { gettingStarted } from "./publish.js";
import { subscriptionTable, topicTable } from "./rows.js";

const ROWS = 50;

/** @type {Record<string, string>} */
const SORTED_BY = {
  Topic: "name",
  Subscription: "name",
  Lag: "lag",
  "Dead letters": "dead_letters",
  Events: "events",
  Size: "bytes",
};

export const withinGrants = () => !may("inspect", "*") && faint("Only what this token may see");

/** @param {SubscriptionRows} page */
export const missingGroups = ({ complete }) =>
  !complete && notice("warn", "Partial view", "Some Kafka groups may be missing: their coordinator does not answer.");

/**
 * @template {{matched: number, total: number}} Page
 * @param {Visit} visit
 * @param {object} list
 * @param {string} list.title
 * @param {string} list.route
 * @param {{only?: string, sort?: string}} list.usual
 * @param {string[]} list.sorts The columns that it can be sorted by.
 * @param {(page: Page, sorting: Sorting, frame: (table: Child, none: Child) => Child) => Child[]} draw
 */
function listPage(visit, { title, route, usual, sorts }, draw) {
  const { main, query, left } = visit;
  const skip = () => Math.max(0, Number(query.get("skip")) || 0);
  const sort = () => query.get("sort") || usual.sort || "worst";
  /** @type {() => Promise<Page>} */
  const load = () =>
    get(route, {
      search: query.get("search"),
      only: query.get("only") || usual.only,
      sort: sort(),
      skip: skip(),
      max: ROWS,
    });
  /** @type {Sorting} */
  const sorting = (column) => {
    const by = sorts.includes(column) ? SORTED_BY[column] : undefined;
    const order = by !== sort() ? undefined : by === "name" ? "ascending" : "descending";
    return by ? { href: here(query, { sort: by, skip: null }), order } : undefined;
  };
  const view = live(left, { everyMs: 3000 }, load, (page) =>
    draw(page, sorting, (table, none) => {
      const { matched } = page;
      const [first, last] = [skip() + 1, Math.min(matched, skip() + ROWS)];
      const steps = pager([
        ["Previous", first > 1 && here(query, { skip: Math.max(0, Math.min(skip(), matched) - ROWS) || null })],
        ["Next", last < matched && here(query, { skip: last })],
      ]);
      const range =
        first <= last &&
        faint(matched > ROWS ? `${count(first)} to ${count(last)} of ${count(matched)}` : `${count(matched)} in all`);
      const nothing = matched > 0 ? empty("No more") : query.get("search") ? empty("Nothing matches the search") : none;
      return card(
        title,
        range,
        table,
        first > last && nothing,
        footer(withinGrants(), (matched > ROWS || first > 1) && steps),
      );
    }),
  );
  const { field, choice } = filters(visit, view.reload, ["skip"]);
  /** @type {[string, string][]} */
  const orders = sorts.map((column) => [
    SORTED_BY[column] ?? "",
    `By ${SORTED_BY[column] === "name" ? "name" : column.toLowerCase()}`,
  ]);
  const shown =
    !usual.only &&
    choice("only", "Show", [
      ["", "All"],
      ["troubled", "Behind or in trouble"],
    ]);
  const controls = toolbar(
    field("search", "Search by name"),
    shown,
    choice("sort", "Sort", [["", "Worst first"], ...orders]),
  );
  main.append(heading(title, [], controls), view.element);
}

const allWell = () => empty("None is behind or in trouble");

/** @param {Visit} visit */
export const topicsPage = (visit) =>
  listPage(
    visit,
    {
      title: "Topics",
      route: "/v1/overview/topics",
      usual: {},
      sorts: ["Topic", "Lag", "Dead letters", "Events", "Size"],
    },
    (/** @type {TopicRows} */ page, sorting, frame) =>
      page.total === 0 ? [gettingStarted()] : [frame(topicTable(page.topics, sorting), allWell())],
  );

export const noSubscriptions = (topic = "TOPIC") =>
  may("inspect", topic === "TOPIC" ? "*" : topic)
    ? empty("No subscriptions yet", command(weirline("subscription", "create", topic, "NAME")))
    : empty("None that this token may see");

const SUBSCRIPTIONS = { route: "/v1/overview/subscriptions", sorts: ["Subscription", "Lag", "Dead letters"] };

/** @param {Visit} visit */
export const subscriptionsPage = (visit) =>
  listPage(
    visit,
    { ...SUBSCRIPTIONS, title: "Subscriptions", usual: {} },
    (/** @type {SubscriptionRows} */ page, sorting, frame) => [
      missingGroups(page),
      frame(subscriptionTable(page.subscriptions, { sorting }), page.total > 0 ? allWell() : noSubscriptions()),
    ],
  );

/** @param {Visit} visit */
export const deadLettersPage = (visit) =>
  listPage(
    visit,
    { ...SUBSCRIPTIONS, title: "Dead letters", usual: { only: "dead_letters", sort: "dead_letters" } },
    (/** @type {SubscriptionRows} */ page, sorting, frame) => [
      frame(
        subscriptionTable(page.subscriptions, { sorting, leadsTo: (row) => to.letters(row) }),
        empty(
          may("inspect", "*") ? "None" : "None that this token may see",
          "An event becomes a dead letter when its last attempt fails.",
        ),
      ),
    ],
  );
