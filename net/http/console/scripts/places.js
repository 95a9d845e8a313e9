// The addresses of the pages, and of the API's resources that several pages use.

/** @import {Query} from "./api.js" */

import { url, withQuery } from "./api.js";

/** @typedef {{name: string, topic: string, topics?: string | null}} Named A subscription. `topics` is its pattern. */
/** @typedef {{subscriber: string | null, partition: number, offset: number, topic?: string | null}} LetterPlace */

/** @param {Named} subscription */
const pathOf = ({ name, topic, topics }) =>
  topics ? url`/subscriptions/${name}` : url`/topics/${topic}/subscriptions/${name}`;

/** @type {(subscription: Named, letter: LetterPlace) => string} */
const letterPath = (subscription, { topic, partition, offset }) =>
  `${pathOf(subscription)}/dead-letters${subscription.topics ? url`/${topic ?? ""}` : ""}/${partition}/${offset}`;

export const api = {
  /** @type {(subscription: Named, letter: LetterPlace) => string} */
  letter: (subscription, letter) =>
    withQuery(`/v1${letterPath(subscription, letter)}`, { subscriber: letter.subscriber }),
  topic: (/** @type {string} */ topic) => url`/v1/topics/${topic}`,
  subscription: (/** @type {Named} */ subscription) => `/v1${pathOf(subscription)}`,
};

export const to = {
  topic: (/** @type {string} */ topic) => url`#/topics/${topic}`,
  trace: (/** @type {string} */ id) => url`#/trace/${id}`,
  subscription: (/** @type {Named} */ subscription) => `#${pathOf(subscription)}`,
  group: (/** @type {Named} */ { topic, name }) => url`#/topics/${topic}/groups/${name}`,
  /** @type {(subscription: Named, query?: Query) => string} */
  letters: (subscription, query = {}) => withQuery(`#${pathOf(subscription)}/dead-letters`, query),
  /** @type {(subscription: Named, letter: LetterPlace) => string} */
  letter: (subscription, letter) =>
    withQuery(`#${letterPath(subscription, letter)}`, { subscriber: letter.subscriber }),
  /** @type {(topic: string, query?: Query) => string} */
  events: (topic, query = {}) => withQuery(url`#/topics/${topic}/events`, query),
  /** @type {(topic: string, partition: number, offset: number) => string} */
  event: (topic, partition, offset) => url`#/topics/${topic}/events/${partition}/${offset}`,
};
