// Commands to copy. They have this node's address and the tenant, and never the token.

import { namedTenant, token } from "./api.js";
import { html } from "./dom.js";
import { copyButton } from "./parts.js";

/** @param {string} word It stays one word of a shell, whatever it holds. */
const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'\\''`)}'`);

/** @param {...string} words */
export const weirline = (...words) =>
  [
    ["weirline", ...words],
    ["--server", location.origin, ...(namedTenant() ? ["--tenant", namedTenant()] : [])],
  ]
    .map((line) => line.map(quoted).join(" "))
    .join(" \\\n  ");

/** @type {(path: string, ...options: string[][]) => string} Each option has a line. */
export const curl = (path, ...options) =>
  [
    `curl ${quoted(location.origin + path)}`,
    token.get() && `-H "authorization: Bearer $WEIRLINE_TOKEN"`,
    namedTenant() && `-H ${quoted(`weirline-tenant: ${namedTenant()}`)}`,
    ...options.map((words) => words.map(quoted).join(" ")),
  ]
    .filter(Boolean)
    .join(" \\\n  ");

/** @param {...string} lines */
export const command = (...lines) =>
  html(
    "div",
    { class: "command" },
    html("pre", {}, lines.join("\n")),
    copyButton(() => lines.join("\n")),
  );
