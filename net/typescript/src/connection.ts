// One HTTP exchange with one node, with the client's credentials. It follows no redirect and repeats nothing.

import { isAscii } from "node:buffer";
import { readFileSync } from "node:fs";

import { describe, WeirlineError } from "./errors.js";
import type { Position } from "./events.js";

/** Who is asking, and whom it trusts. The variables `WEIRLINE_*` fill in what is left out. */
export interface ClientOptions {
  /** The bearer token, or a function that gives the latest. */
  token?: string | (() => string | Promise<string>);
  /** A file with the token, which is read again as it changes. */
  tokenFile?: string;
  /** With the admin token or a JWT of several tenants, the tenant to act in. */
  tenant?: string;
  /** A file of PEM certificates that the nodes must chain to, in place of those that Node.js trusts. */
  caFile?: string;
  /** The files of a client certificate and its key, in place of a token. */
  clientCert?: string;
  clientKey?: string;
  /** How long a call that makes or deletes something waits for a cluster that is not ready. 15,000 by default. */
  connectTimeoutMs?: number;
}

/** @internal */
export interface Call {
  method: string;
  /** With its query. */
  path: string;
  body?: string | Uint8Array;
  type?: string;
}

/** @internal What a node answers with when it refuses. One that gave no answer has the status 0. */
export interface Problem {
  status: number;
  code: string;
  detail: string;
  location?: string;
  retryAfterMs?: number;
  index?: number;
  outcome?: "rejected" | "unknown" | "partial" | "stored";
  results?: ((Position & { outcome: "stored" }) | { outcome: "rejected" | "unknown"; code: string })[];
}

/** @internal */
export type Answer<Body> = { body: Body; bytes: number; problem?: never } | { problem: Problem };

const TOKEN_FILE_PERIOD_MS = 1000;
/** Failures that come before any of the request is sent. */
const UNSENT = /^(ECONNREFUSED|EHOSTUNREACH|ENETUNREACH|ENOTFOUND|EAI_AGAIN|UND_ERR_CONNECT_TIMEOUT)$|CERT|VERIFY/;

/** @internal */
export function variable(name: string): string | undefined {
  return process.env[`WEIRLINE_${name}`] || undefined;
}

function read(file: string): string {
  try {
    return readFileSync(file, "utf8").trim();
  } catch (error) {
    throw new WeirlineError(`cannot use ${file}: ${describe(error)}`, "invalid_option");
  }
}

/** The error of `fetch` for a bad header would quote the token. */
function checked(token: string): string {
  if (/^[!-~]+$/.test(token)) return token;
  throw new WeirlineError("a token must be one word of printable ASCII", "invalid_option");
}

/** A file that is just being replaced may be missing or empty, and then its last token is given. */
function watched(file: string): () => string {
  let [token, readAt] = [checked(read(file)), performance.now()];
  return () => {
    if (performance.now() - readAt < TOKEN_FILE_PERIOD_MS) return token;
    readAt = performance.now();
    try {
      return (token = checked(read(file)));
    } catch {
      return token;
    }
  };
}

/** The global `fetch` takes no certificates, so those need the package that it is made from. */
async function fetchWith(connect: { ca?: string; cert?: string; key?: string }): Promise<typeof fetch> {
  const undici = await import("undici");
  const dispatcher = new undici.Agent({ connect });
  const bound = (url: string, init: object) => undici.fetch(url, { ...init, dispatcher });
  return bound as unknown as typeof fetch;
}

/** `text()` decodes even ASCII, which for a large answer costs as much as parsing it. */
async function textOf({ body }: Response): Promise<string> {
  const chunks: Uint8Array[] = [];
  if (body) for await (const chunk of body as AsyncIterable<Uint8Array>) chunks.push(chunk);
  const bytes = Buffer.concat(chunks);
  return bytes.toString(isAscii(bytes) ? "latin1" : "utf8");
}

function parsed(text: string): unknown {
  try {
    return JSON.parse(text || "{}");
  } catch {
    return undefined;
  }
}

/** @internal */
export class Connection {
  /** Whether a certificate was given, so that an address without a scheme means HTTPS. */
  readonly hasTls: boolean;
  /** What to add to this machine's clock to get the cluster's, to within a second. */
  clockOffsetMs = 0;
  readonly #fetch: Promise<typeof fetch> | undefined;
  readonly #token: ClientOptions["token"];
  readonly #tenant: string | undefined;

  constructor(options: ClientOptions) {
    // A credential of the caller's own replaces all of the environment's.
    const { token, tokenFile, clientCert, clientKey } =
      (options.token ?? options.tokenFile ?? options.clientCert ?? options.clientKey) !== undefined
        ? options
        : {
            token: variable("TOKEN"),
            tokenFile: variable("TOKEN_FILE"),
            clientCert: variable("CLIENT_CERT"),
            clientKey: variable("CLIENT_KEY"),
          };
    if (token && tokenFile) throw new WeirlineError("give a token or a token file, not both", "invalid_option");
    if (!clientCert !== !clientKey) throw new WeirlineError("give clientCert and clientKey together", "invalid_option");
    this.#token = tokenFile ? watched(tokenFile) : token && typeof token === "string" ? checked(token) : token;
    this.#tenant = options.tenant ?? variable("TENANT");
    const [ca, cert, key] = [options.caFile ?? variable("CA"), clientCert, clientKey].map((file) => file && read(file));
    this.hasTls = ca !== undefined || cert !== undefined;
    this.#fetch = this.hasTls ? fetchWith({ ca, cert, key }) : undefined;
  }

  async exchange<Body>(server: string, call: Call, timeoutMs: number): Promise<Answer<Body>> {
    const headers: Record<string, string> = { "content-type": call.type ?? "application/json" };
    if (this.#tenant) headers["weirline-tenant"] = this.#tenant;
    try {
      const token = typeof this.#token === "function" ? checked(await this.#token()) : this.#token;
      if (token) headers.authorization = `Bearer ${token}`;
    } catch (error) {
      const detail = `there is no token: ${describe(error)}`;
      return { problem: { status: 0, code: "unauthenticated", detail, outcome: "rejected" } };
    }
    const abort = new AbortController();
    const timer = setTimeout(() => abort.abort(), timeoutMs);
    try {
      const init = { method: call.method, headers, body: call.body, redirect: "manual", signal: abort.signal } as const;
      const response = await ((await this.#fetch) ?? fetch)(server + call.path, init);
      this.#noteClock(response.headers.get("date"));
      return this.#read(server, response, await textOf(response));
    } catch (error) {
      if (abort.signal.aborted) {
        return { problem: { status: 0, code: "timeout", detail: `no answer from ${server} in ${timeoutMs} ms` } };
      }
      const cause = ((error as Error).cause ?? error) as { code?: string; message?: string };
      const detail = `cannot reach ${server}: ${cause.message || (cause.code ?? describe(error))}`;
      const outcome = UNSENT.test(cause.code ?? "") ? "rejected" : "unknown";
      return { problem: { status: 0, code: "unreachable", detail, outcome } };
    } finally {
      clearTimeout(timer);
    }
  }

  #noteClock(date: string | null): void {
    const offsetMs = Date.parse(date ?? "") - Date.now();
    if (!Number.isNaN(offsetMs)) this.clockOffsetMs = Math.abs(offsetMs) > 2000 ? offsetMs : 0;
  }

  #read<Body>(server: string, { ok, status, headers }: Response, text: string): Answer<Body> {
    const body = parsed(text);
    if (ok && body) return { body: body as Body, bytes: text.length };
    const foreign = {
      code: status >= 500 ? "unavailable" : status === 413 ? "too_large" : "protocol",
      detail: `${server} answers ${status}, and not as a Weirline node would`,
      outcome: status >= 300 && status < 500 ? ("rejected" as const) : undefined,
    };
    const own = headers.get("content-type")?.includes("problem+json") ? (body as Partial<Problem>) : {};
    const [location, retryAfterMs] = [headers.get("location") ?? undefined, Number(headers.get("retry-after")) * 1000];
    return { problem: { ...foreign, ...own, status, location, retryAfterMs } };
  }
}
