// The topics that the token may read, with their partitions and subscriptions. Several pages draw from it.

/** @import {Group, Subscription, Topic} from "./types.js" */

import { get, getIfAllowed, mapLimited, statusOf, url } from "./api.js";

/** @typedef {{topic: Topic, subscriptions: Subscription[], groups: Group[]}} Entry */
/** @typedef {{entries: Entry[], unlisted: number}} Catalog */

/** Each topic costs requests, so a page looks at no more than this many. */
const MOST_TOPICS = 100;

/** @param {string} name */
export async function loadTopic(name) {
  const [topic, { subscriptions, groups }] = await Promise.all([
    get(url`/v1/topics/${name}`),
    get(url`/v1/topics/${name}/subscriptions`),
  ]);
  return /** @type {Entry} */ ({ topic, subscriptions, groups });
}

/**
 * @param {string} [filter] Only topics whose names hold this text.
 * @returns {Promise<Catalog>}
 */
export async function loadCatalog(filter = "", most = MOST_TOPICS) {
  /** @type {{topics: Topic[]}} */
  const { topics } = await get("/v1/topics");
  const wanted = topics.filter(({ name }) => name.toLowerCase().includes(filter.toLowerCase()));
  const entries = await mapLimited(wanted.slice(0, most), async ({ name }) => {
    try {
      const listed = await getIfAllowed(url`/v1/topics/${name}/subscriptions`);
      return listed ? [{ topic: await get(url`/v1/topics/${name}`), ...listed }] : [];
    } catch (error) {
      // It has just been deleted.
      if (statusOf(error) !== 404) throw error;
      return [];
    }
  });
  return { entries: entries.flat(), unlisted: Math.max(0, wanted.length - most) };
}

/** @param {(number | null)[]} values */
export const sum = (values) => values.reduce((/** @type {number} */ sofar, value) => sofar + (value ?? 0), 0);

/**
 * The sum, which is not known if any of its parts is not.
 * @param {(number | null)[]} values
 */
export const total = (values) => (values.includes(null) ? null : sum(values));

/** @param {Topic} topic */
export const storedEvents = ({ partition_states = [] }) =>
  total(partition_states.map(({ start_offset: start, end_offset: end }) => (end === null ? null : end - (start ?? 0))));

/** @param {Topic} topic */
export const storedBytes = ({ partition_states = [] }) => total(partition_states.map((state) => state.stored_bytes));

/**
 * A group has no lag before its first commit.
 * @param {Group[]} groups
 */
export const committed = (groups) => groups.filter(({ commits }) => commits.length > 0);
