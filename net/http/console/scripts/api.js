// Calls the node's public API. The token stays in this tab's session storage, and goes to this origin alone.

const TOKEN_KEY = "weirline.token";
const TENANT_KEY = "weirline.tenant";
const LIMIT_MS = 30_000;
/** A browser opens six connections to a host. Two are left for whatever the user does meanwhile. */
const AT_ONCE = 4;

export class ApiError extends Error {
  /**
   * @param {number} status 0 if no answer came.
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** @param {unknown} error */
export const statusOf = (error) => (error instanceof ApiError ? error.status : undefined);

/** @param {unknown} error */
export const messageOf = (error) => (error instanceof Error ? error.message : String(error));

/** Addresses that refused this token. They are not asked again, because each refusal is audited. */
const refused = new Set();

export const token = {
  get: () => sessionStorage.getItem(TOKEN_KEY),
  /** The tenant that the admin token acts in, or "" for the token's own. */
  tenant: () => (token.get() && sessionStorage.getItem(TENANT_KEY)) || "",
  set(/** @type {string} */ value, /** @type {string} */ tenant) {
    refused.clear();
    sessionStorage.setItem(TOKEN_KEY, value);
    sessionStorage.setItem(TENANT_KEY, tenant);
  },
  clear: () => sessionStorage.removeItem(TOKEN_KEY),
};

/**
 * A template tag for addresses: each value becomes one segment or query value, whatever it holds.
 * @param {TemplateStringsArray} parts
 * @param {(string | number)[]} values
 */
export function url(parts, ...values) {
  return String.raw({ raw: parts }, ...values.map(encodeURIComponent));
}

/**
 * Parses JSON. Where the browser can, a number in an event keeps its digits, though a double cannot hold it.
 * @param {string} text
 */
function parse(text) {
  const { rawJSON } = /** @type {{rawJSON?: (text: string) => unknown}} */ (JSON);
  /** @type {(key: string, value: unknown, context?: {source?: string}) => unknown} */
  const keepDigits = (_, value, context) =>
    rawJSON && typeof value === "number" && context?.source && context.source !== String(value)
      ? rawJSON(context.source)
      : value;
  try {
    return text.includes('"specversion"') ? JSON.parse(text, keepDigits) : JSON.parse(text);
  } catch {
    // Data can nest too deeply for a reviver.
    return JSON.parse(text);
  }
}

/**
 * @param {string} path
 * @param {RequestInit} options
 * @returns {Promise<any>}
 */
async function call(path, options) {
  /** @type {Record<string, string>} */
  const headers = token.get() ? { authorization: `Bearer ${token.get()}` } : {};
  if (token.tenant()) headers["weirline-tenant"] = encodeURIComponent(token.tenant());
  let response, text;
  try {
    response = await fetch(path, { ...options, headers, cache: "no-store", signal: AbortSignal.timeout(LIMIT_MS) });
    text = await response.text();
  } catch {
    throw new ApiError(0, `The node at ${location.host} does not answer.`);
  }
  if (response.ok) return parse(text);
  if (response.status === 401) dispatchEvent(new Event("unauthenticated"));
  const isProblem = response.headers.get("content-type")?.includes("problem+json");
  throw new ApiError(response.status, isProblem ? parse(text).detail : `The node answered ${response.status}.`);
}

/** @param {string} path */
export const get = (path) => call(path, {});

/**
 * Gives null for what this token may not see.
 * @param {string} path
 */
export async function getIfAllowed(path) {
  try {
    return refused.has(path) ? null : await get(path);
  } catch (error) {
    if (statusOf(error) !== 403) throw error;
    refused.add(path);
    return null;
  }
}

/**
 * @param {string} path
 * @param {object} body
 */
export const post = (path, body) => call(path, { method: "POST", body: JSON.stringify(body) });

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
