// Who is signed in, and what they may do. The node decides; this only keeps the pages from offering what it would refuse.

/** @import {Caller} from "./types.js" */

import { get } from "./api.js";

/** @type {Caller} */
export const caller = { tenant: "", operator: false, monitor: false, grants: [] };

export const identify = async () => void Object.assign(caller, await get("/v1/whoami"));

/** @typedef {"publish" | "consume" | "manage" | "subscribe" | "inspect"} Action */

/** @type {Record<Action, string[]>} */
const GIVEN_BY = {
  publish: ["publish"],
  consume: ["consume"],
  manage: ["manage"],
  subscribe: ["subscribe", "manage"],
  inspect: ["consume", "subscribe", "manage", "mirror"],
};

/**
 * @param {string} pattern Each `*` stands for any run of characters.
 * @param {string} name
 */
export function fits(pattern, name) {
  const [head = "", ...rest] = pattern.split("*");
  const tail = rest.pop();
  if (tail === undefined) return pattern === name;
  let at = head.length;
  for (const part of rest) {
    const found = name.indexOf(part, at);
    if (found < 0) return false;
    at = found + part.length;
  }
  return name.startsWith(head) && name.slice(at).endsWith(tail);
}

/**
 * @param {Action} action
 * @param {string} topic `*` asks about every topic.
 * @param {string | null} [subscription] Without one it is about the whole topic; with null, about any subscription.
 */
export const may = (action, topic, subscription) =>
  caller.grants.some(
    ({ topics, actions, subscriptions }) =>
      fits(topics, topic) &&
      actions.some((it) => GIVEN_BY[action].includes(it)) &&
      (!subscriptions || action === "publish" || subscription === null || fits(subscriptions, subscription ?? "\0")),
  );
