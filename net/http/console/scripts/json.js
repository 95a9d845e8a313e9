// JSON as text. `JSON.parse` would round numbers, reorder keys and drop repeated ones, so an event never goes through it.

const TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|[{}[\]:,]|[^\s{}[\]:,"]+/g;
/** Deeper values are indented no further. */
const LEVELS = 24;

/** @param {string} token */
const nesting = (token) => (token === "{" || token === "[" ? 1 : token === "}" || token === "]" ? -1 : 0);

/**
 * Where the value of each member with one of these names begins and ends. It does not look into those values.
 * @param {string} text Valid JSON.
 * @param {string[]} names
 */
function valuesOf(text, names) {
  const quoted = names.map((name) => JSON.stringify(name));
  const found = [];
  let [last, name, start, depth] = ["", "", -1, 0];
  for (const { 0: token, index } of text.matchAll(TOKEN)) {
    if (!name) {
      if (token === ":" && quoted.includes(last)) name = last;
      last = token;
      continue;
    }
    if (start < 0) start = index;
    depth += nesting(token);
    if (depth === 0) {
      found.push({ name, start, end: index + token.length });
      [name, start] = ["", -1];
    }
  }
  return found;
}

/**
 * Parses `text`, but gives the value of each member with one of these names as the JSON text that it has.
 * @param {string} text
 * @param {string[]} names
 * @returns {any}
 */
export function parseKeeping(text, names) {
  let [kept, at] = ["", 0];
  for (const { start, end } of names.length > 0 ? valuesOf(text, names) : []) {
    kept += text.slice(at, start) + JSON.stringify(text.slice(start, end));
    at = end;
  }
  return JSON.parse(kept + text.slice(at));
}

/**
 * The tokens of `text` as they are, with line breaks and indents between them.
 * @param {string} text
 * @returns {Generator<[text: string, kind?: "key" | "string" | "literal"]>}
 */
export function* indented(text) {
  let [depth, last] = [0, ""];
  for (const { 0: token, index } of text.matchAll(TOKEN)) {
    const [opened, closes] = [nesting(last) > 0, nesting(token) < 0];
    depth += Number(opened) - Number(closes);
    if (last === ":") yield [" "];
    else if (last === "," || opened !== closes) yield [`\n${"  ".repeat(Math.min(depth, LEVELS))}`];
    const after = index + token.length;
    if (token.startsWith('"')) yield [token, /^\s*:/.test(text.slice(after, after + 16)) ? "key" : "string"];
    else yield "{}[]:,".includes(token) ? [token] : [token, "literal"];
    last = token;
  }
}
