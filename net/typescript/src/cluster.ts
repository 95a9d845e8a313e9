// What a client knows of the cluster, and how a call finds a node that serves it.
//
// The token goes only to the addresses that the caller gave and to the members that those list.

import { isIPv4 } from "node:net";

import { type Answer, type Call, type ClientOptions, Connection, type Problem, variable } from "./connection.js";
import { WeirlineError, within } from "./errors.js";
import { pause } from "./waits.js";

const DISCOVERY_TIMEOUT_MS = 5000;
/** How long a node has to itself before the next is asked for the members too. */
const HEAD_START_MS = 100;
const MEMBERS_FRESH_MS = 60_000;
const REFRESH_AT_MOST_EVERY_MS = 1000;
const MOST_REDIRECTS = 3;
const [FIRST_WAIT_MS, LONGEST_WAIT_MS] = [20, 500];

/** The node that a run of calls goes to. A failure or a redirect changes it. */
export interface Route {
  server?: string;
}

export interface Persistence {
  route: Route;
  /** For the first try. It doubles after a try that has run out of time. */
  timeoutMs: number;
  /** By `performance.now()`. No try begins later. */
  deadline: number;
  /** Ends the retries, but not a try that is under way. */
  signal?: AbortSignal;
  /** Sees each problem, and says whether the call may be repeated if that could help. */
  mayRepeat?: (problem: Problem) => boolean;
}

function isTransient({ status, code }: Problem): boolean {
  return [0, 307, 408, 429, 502, 503, 504].includes(status) && code !== "foreign_redirect";
}

export function failure({ code, detail }: Problem): WeirlineError {
  return new WeirlineError(detail, code);
}

/** A pattern in place of a topic's name stands for a subscription over many topics. */
export function isPattern(topic: unknown): boolean {
  return typeof topic === "string" && topic.includes("*");
}

/** A path has no pattern, so it may lead to a subscription over other topics. A plain `*` stands for any. */
export function needsCheck(topic: string): boolean {
  return isPattern(topic) && topic !== "*";
}

export function checkPattern(topic: string, { name, topics }: Patterned): void {
  if (topics === topic) return;
  throw new WeirlineError(`subscription ${name} is on topics ${topics}, not ${topic.slice(0, 200)}`, "not_found");
}

export interface Patterned {
  name: string;
  topics: string;
}

/** A name may be anybody's text, and must not lead to another route. */
export function pathOf(topic: string, ...subscription: [string] | []): string {
  const isOverMany = subscription.length > 0 && isPattern(topic);
  for (const name of (isOverMany ? subscription : [topic, ...subscription]) as unknown[]) {
    if (typeof name === "string" && /^[A-Za-z0-9][\w.-]{0,199}$/.test(name)) continue;
    throw new WeirlineError(`${JSON.stringify(String(name).slice(0, 200))} is not a valid name`, "invalid_request");
  }
  return [isOverMany ? "/v1" : `/v1/topics/${topic}`, ...subscription].join("/subscriptions/");
}

/** A URL takes dots alone, even escaped, for a step along its path. */
export function schemaPathOf(topic: string, type: unknown): string {
  if (typeof type !== "string" || /^\.*$/.test(type)) {
    throw new WeirlineError(`${JSON.stringify(String(type).slice(0, 200))} can have no schema`, "invalid_request");
  }
  return `${pathOf(topic)}/schemas/${encodeURIComponent(type)}`;
}

/** Off loopback a node has TLS, and a token must not go out in plain text to learn that. */
function baseUrl(server: string, hasTls: boolean): string {
  const full = server.includes("://") ? server : `https://${server}`;
  const url = URL.canParse(full) ? new URL(full) : undefined;
  if (!url || !/^https?:$/.test(url.protocol) || url.username || url.password) {
    throw new WeirlineError("a server's address must be like https://host:7680, with no password", "invalid_option");
  }
  const host = url.hostname;
  const isLoopback = host === "localhost" || host === "[::1]" || (isIPv4(host) && host.startsWith("127."));
  const chosen = full !== server && isLoopback && !hasTls ? new URL(`http://${server}`) : url;
  return chosen.origin + chosen.pathname.replace(/\/+$/, "");
}

export class Cluster {
  readonly connection: Connection;
  readonly patienceMs: number;
  /** For the calls that any node can serve. */
  readonly anyNode: Route = {};
  readonly #seeds: string[];
  #members: string[] | undefined;
  #refreshedAt = -Infinity;
  #refreshing: Promise<Problem | undefined> | undefined;

  constructor(url: string | readonly string[] | undefined, options: ClientOptions) {
    const given = url ?? variable("SERVER") ?? "http://127.0.0.1:7680";
    this.connection = new Connection(options);
    this.patienceMs = within("connectTimeoutMs", options.connectTimeoutMs ?? 15_000, 1);
    const servers = typeof given === "string" ? given.split(",") : given;
    this.#seeds = servers.map((server) => baseUrl(server.trim(), this.connection.hasTls));
    if (this.#seeds.length === 0) throw new WeirlineError("no server was given", "invalid_option");
  }

  /** Repeats `call` through failures that may pass, on one node after another. Gives the last answer. */
  async call<Body>(call: Call, { route, timeoutMs, deadline, signal, mayRepeat }: Persistence): Promise<Answer<Body>> {
    for (let waitMs = FIRST_WAIT_MS; ; waitMs = Math.min(2 * waitMs, LONGEST_WAIT_MS)) {
      const unmet = this.#members ? undefined : await this.#refresh();
      // An address at which nobody has ever answered is most likely wrong, and is reported at once.
      if (unmet && (unmet.status === 0 || !isTransient(unmet))) return { problem: { ...unmet, outcome: "rejected" } };
      const answer = await this.#follow<Body>(call, route, timeoutMs);
      const { problem } = answer;
      if (!problem || mayRepeat?.(problem) === false || !isTransient(problem)) return answer;
      if (problem.status === 0) void this.#refreshIfOlder(REFRESH_AT_MOST_EVERY_MS);
      if (problem.status === 0 && problem.code === "timeout") timeoutMs = Math.min(2 * timeoutMs, 600_000);
      const advisedMs = problem.status === 429 ? problem.retryAfterMs : 0;
      const pauseMs = advisedMs || waitMs * (0.5 + Math.random() / 2);
      if (performance.now() + pauseMs > deadline) return answer;
      await pause(pauseMs, signal);
      if (signal?.aborted) return answer;
    }
  }

  /** The same, for a call whose failure is an error. */
  async expect<Body>(call: Call): Promise<Body> {
    const deadline = performance.now() + this.patienceMs;
    const answer = await this.call<Body>(call, { route: this.anyNode, timeoutMs: 5000, deadline });
    if (answer.problem) throw failure(answer.problem);
    return answer.body;
  }

  #servers(): string[] {
    return [...new Set([...this.#seeds, ...(this.#members ?? [])])];
  }

  /** One try, with its redirects. It leaves `route` at the node that answered, or after a failure at the next one. */
  async #follow<Body>(call: Call, route: Route, timeoutMs: number): Promise<Answer<Body>> {
    void this.#refreshIfOlder(MEMBERS_FRESH_MS);
    const first = (route.server ??= this.anyNode.server ?? this.#seeds[0] ?? "");
    for (let [server, hops] = [first, 0]; ; hops++) {
      const answer = await this.connection.exchange<Body>(server, call, timeoutMs);
      const { problem } = answer;
      if (problem?.status === 307 && hops < MOST_REDIRECTS) {
        const member = await this.#memberAt(problem.location ?? "");
        if (member === undefined) {
          const detail = `${server} redirects to ${JSON.stringify(problem.location)}, which is not in the cluster`;
          return { problem: { status: 307, code: "foreign_redirect", detail, outcome: "rejected" } };
        }
        server = member;
        continue;
      }
      const servers = this.#servers();
      const isDown = problem && isTransient(problem) && problem.status !== 429;
      // Another call may have moved the route on meanwhile.
      if (route.server === first)
        route.server = isDown ? servers[(servers.indexOf(first) + 1) % servers.length] : server;
      return answer;
    }
  }

  async #memberAt(location: string): Promise<string | undefined> {
    const origin = URL.canParse(location) ? new URL(location).origin : "";
    if (!this.#servers().includes(origin)) await this.#refresh();
    return this.#servers().find((server) => server === origin);
  }

  async #refreshIfOlder(ageMs: number): Promise<void> {
    if (performance.now() - this.#refreshedAt > ageMs) await this.#refresh();
  }

  /** Learns the members from whichever node answers first. On failure the old list stays. */
  #refresh(): Promise<Problem | undefined> {
    return (this.#refreshing ??= this.#askAll().finally(() => {
      [this.#refreshing, this.#refreshedAt] = [undefined, performance.now()];
    }));
  }

  async #askAll(): Promise<Problem | undefined> {
    const [problems, found] = [[] as Problem[], new AbortController()];
    // A member is never asked over plain HTTP if a seed is asked over HTTPS.
    const scheme = this.#seeds.some((seed) => seed.startsWith("https:")) ? "https" : "http";
    const ask = async (server: string) => {
      const call = { method: "GET", path: "/v1/cluster" };
      const answer = await this.connection.exchange<{ nodes?: { http: string }[] }>(server, call, DISCOVERY_TIMEOUT_MS);
      if (answer.problem) return void problems.push(answer.problem);
      const urls = Array.isArray(answer.body.nodes) ? answer.body.nodes.map(({ http }) => `${scheme}://${http}`) : [];
      if (found.signal.aborted) return;
      this.#members = urls.filter((url) => URL.canParse(url)).map((url) => new URL(url).origin);
      this.anyNode.server ??= server;
      found.abort();
    };
    const asked = [];
    for (const server of this.#servers()) {
      asked.push(ask(server));
      await Promise.race([asked.at(-1), pause(HEAD_START_MS, found.signal)]);
      if (found.signal.aborted) return undefined;
    }
    await Promise.race([Promise.all(asked), new Promise((end) => found.signal.addEventListener("abort", end))]);
    return found.signal.aborted ? undefined : (problems.find(({ status }) => status !== 0) ?? problems[0]);
  }
}
