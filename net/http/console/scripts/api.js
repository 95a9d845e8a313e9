// Calls the node's public API. The token stays in this tab's session storage, and goes to this origin alone.

import { parseKeeping } from "./json.js";

const TOKEN_KEY = "weirline.token";
const LIMIT_MS = 30_000;
/** A browser opens six connections to a host. Two are left for whatever the user does meanwhile. */
const AT_ONCE = 4;

export class ApiError extends Error {
  /**
   * @param {number} status 0 if no answer came.
   * @param {string} message
   * @param {string} [outcome] What the node says has become of a publish.
   */
  constructor(status, message, outcome) {
    super(message);
    this.status = status;
    /** Whether a change that was asked for has surely not been made. */
    this.isRefusal = outcome ? outcome === "rejected" : status >= 400 && status < 500;
  }
}

/** @param {unknown} error */
export const statusOf = (error) => (error instanceof ApiError ? error.status : undefined);

/**
 * As a sentence.
 * @param {unknown} error
 */
export function messageOf(error) {
  const text = error instanceof Error ? error.message : String(error);
  return text.charAt(0).toUpperCase() + text.slice(1) + (/[.?!]$/.test(text) ? "" : ".");
}

export const token = {
  get: () => sessionStorage.getItem(TOKEN_KEY),
  set: (/** @type {string} */ value) => sessionStorage.setItem(TOKEN_KEY, value),
  clear: () => sessionStorage.removeItem(TOKEN_KEY),
};

/** The tenant is part of the address, so that a link means the same to whoever opens it. */
export const namedTenant = () => new URLSearchParams(location.search).get("tenant") ?? "";

/**
 * A template tag for addresses: each value becomes one segment or query value, whatever it holds.
 * @param {TemplateStringsArray} parts
 * @param {(string | number)[]} values
 */
export function url(parts, ...values) {
  return String.raw({ raw: parts }, ...values.map(encodeURIComponent));
}

/** @typedef {Record<string, string | number | null | undefined>} Query */

/**
 * Leaves out the values that are empty.
 * @param {string} path
 * @param {Query} query
 */
export function withQuery(path, query) {
  const given = Object.entries(query).filter(([, value]) => value || value === 0);
  return given.length > 0 ? `${path}?${given.map(([name, value]) => url`${name}=${value ?? ""}`).join("&")}` : path;
}

/**
 * @param {string} path
 * @param {{method?: string, body?: string, headers?: Record<string, string>, signal?: AbortSignal, keep?: string[]}} options
 *   The members of the answer that `keep` names stay JSON text.
 * @returns {Promise<any>}
 */
export async function call(path, { keep = [], headers = {}, signal, ...options }) {
  const sent = token.get();
  if (sent) headers.authorization = `Bearer ${sent}`;
  if (namedTenant()) headers["weirline-tenant"] = encodeURIComponent(namedTenant());
  let response, text;
  try {
    const limit = AbortSignal.any([AbortSignal.timeout(LIMIT_MS), ...(signal ? [signal] : [])]);
    response = await fetch(path, { ...options, headers, cache: "no-store", signal: limit });
    text = await response.text();
  } catch {
    throw new ApiError(0, `The node at ${location.host} does not answer.`);
  }
  if (response.ok) return text && parseKeeping(text, keep);
  if (response.status === 401 && sent === token.get()) dispatchEvent(new Event("unauthenticated"));
  const problem = response.headers.get("content-type")?.includes("problem+json") ? JSON.parse(text) : {};
  throw new ApiError(response.status, problem.detail ?? `The node answered ${response.status}.`, problem.outcome);
}

let visit = new AbortController();

/** Ends the requests of the page that is being left. What it gives is aborted when the next is left. */
export function beginVisit() {
  visit.abort();
  visit = new AbortController();
  return visit.signal;
}

/** @type {(path: string, query?: Query, keep?: string[]) => Promise<any>} */
export const get = (path, query = {}, keep = []) => call(withQuery(path, query), { keep, signal: visit.signal });

/** @type {(path: string, query?: Query) => Promise<any>} Each `event` of the answer is its JSON text. */
export const getEvents = (path, query) => get(path, query, ["event"]);

/**
 * For `catch`: gives null for what does not exist.
 * @param {unknown} error
 */
export function absent(error) {
  if (statusOf(error) === 404) return null;
  throw error;
}

/**
 * For `catch`: gives null for what the node cannot find out, so that the rest of a page is still shown.
 * @param {unknown} error
 */
export function unknown(error) {
  if ((statusOf(error) ?? 0) >= 500) return null;
  throw error;
}

/**
 * Like `Promise.all` over `items.map(work)`, a few at a time.
 * @template Item, Result
 * @param {Item[]} items
 * @param {(item: Item) => Promise<Result>} work
 */
export async function mapLimited(items, work) {
  /** @type {Result[]} */
  const results = [];
  const queue = items.entries();
  const worker = async () => {
    for (const [index, item] of queue) results[index] = await work(item);
  };
  await Promise.all(Array.from({ length: AT_ONCE }, worker));
  return results;
}
