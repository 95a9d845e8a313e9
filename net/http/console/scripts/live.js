// A part of a page that keeps itself up to date, and says so whenever it is not.

/** @import {Child} from "./dom.js" */

import { messageOf, statusOf } from "./api.js";
import { fixed, html, redraw } from "./dom.js";
import { duration, time } from "./format.js";
import { notice } from "./parts.js";

/** A slow answer makes the wait longer, so that an open console keeps a node busy for only this part of the time. */
const DUTY = 0.2;
const LONGEST_WAIT_MS = 6000;
const TICK_MS = 250;
/** @type {Record<number, string>} Answers that tell the truth about the thing asked for, so what was shown is dropped. */
const VERDICTS = { 400: "Not valid", 403: "Not allowed", 404: "Not found" };

/** @typedef {{staleSince: number | null, silentSince: number, cause: string, isHeld: boolean, catchUp: () => void}} Freshness */

/** @type {Set<Freshness>} Of the parts of the page. */
const parts = new Set();

/** @param {number} since */
export const age = (since) => `${duration(Math.max(1, Math.round((Date.now() - since) / 1000)) * 1000)} ago`;

/** The bar floats, so that it moves nothing. */
function showFreshness() {
  const [oldest] = [...parts].filter((it) => it.staleSince).sort((a, b) => Number(a.staleSince) - Number(b.staleSince));
  const held = [...parts].filter((it) => it.isHeld);
  const since = Number(oldest?.staleSince);
  const catchUp = html("button", { click: () => held.forEach((it) => it.catchUp()) }, "Show changes");
  redraw(fixed("#freshness"), [
    oldest && notice("bad", "Out of date", `What is greyed is from ${age(since)}, ${time(since)}. ${oldest.cause}`),
    !oldest && held.length > 0 && notice("first", "Paused", "Rows keep their places while you work on them. ", catchUp),
  ]);
}

/**
 * @template Data
 * @param {AbortSignal} left
 * @param {{everyMs: number, patienceMs?: number}} pace After `patienceMs` without an answer, what is shown is out of date.
 * @param {() => Promise<Data>} load
 * @param {(data: Data, staleSince: number | null) => (Child | Child[])[]} draw
 */
export function live(left, { everyMs, patienceMs = 8000 }, load, draw) {
  const element = html("div", { class: "stack live" }, html("p", { class: "empty" }, "Loading…"));
  /** @type {Freshness} */
  const state = { staleSince: null, silentSince: 0, cause: "", isHeld: false, catchUp: () => show(false) };
  /** @type {{data: Data, text: string, at: number} | null} */
  let known = null;
  let [round, askedAt, waitMs, dueAt, isAsking, failure] = [0, 0, 0, 0, false, ""];

  /** @param {boolean} mayHold */
  function show(mayHold) {
    if (known) state.isHeld = redraw(element, draw(known.data, state.staleSince), mayHold);
    showFreshness();
  }

  /** @param {boolean} [isAnew] The user has asked for other rows, so those that are shown are not held. */
  async function refresh(isAnew = false) {
    const mine = ++round;
    [askedAt, isAsking] = [Date.now(), true];
    element.ariaBusy = isAnew ? "true" : null;
    const answer = await load().then(
      (data) => ({ data }),
      (error) => ({ error }),
    );
    if (mine !== round || left.aborted) return;
    const [now, isFirst] = [Date.now(), !known];
    [isAsking, element.ariaBusy] = [false, null];
    waitMs = Math.max(everyMs, Math.min(LONGEST_WAIT_MS, (now - askedAt) / DUTY));
    dueAt = now + waitMs;
    if ("data" in answer) {
      const text = JSON.stringify(answer.data);
      const hasChanged = text !== known?.text || state.isHeld || isAnew;
      [known, failure] = [{ data: answer.data, text, at: now }, ""];
      if (!judge() && hasChanged) show(!isAnew);
      if (isFirst) dispatchEvent(new Event("drawn"));
      return;
    }
    const status = statusOf(answer.error) ?? 0;
    failure = messageOf(answer.error);
    dueAt = now + everyMs;
    // Asking again would only fill the audit log.
    if (status === 403) dueAt = Infinity;
    if (VERDICTS[status] || isAnew) [known, state.isHeld] = [null, false];
    if (!known) redraw(element, [notice("bad", VERDICTS[status] ?? "Cannot load", failure)]);
    judge();
  }

  /** Says whether it has drawn anew. */
  function judge() {
    const now = Date.now();
    // A tab that was hidden has old data for a moment, which is not worth a word.
    const isLate = isAsking && now - askedAt > 2000 && now - (known?.at ?? askedAt) > waitMs + patienceMs;
    // While the node keeps one part waiting, nothing that came before is taken for new.
    state.silentSince = isLate ? askedAt : 0;
    const isBehind = [...parts].some(({ silentSince }) => known && known.at < silentSince);
    const [before, isStale] = [state.staleSince, failure || isLate || isBehind];
    state.staleSince = known && isStale ? known.at : null;
    state.cause = failure || `The node at ${location.host} has not answered yet.`;
    element.classList.toggle("stale", state.staleSince !== null);
    if (!known && !failure && isLate) redraw(element, [html("p", { class: "empty" }, `Loading… ${state.cause}`)]);
    const hasChanged = before !== state.staleSince;
    if (hasChanged) show(true);
    else showFreshness();
    return hasChanged;
  }

  const ticker = setInterval(() => {
    if (document.hidden) return;
    if (!isAsking && Date.now() >= dueAt) refresh();
    judge();
  }, TICK_MS);
  const onAction = (/** @type {Event} */ event) => (event.type === "acted" ? refresh() : show(true));
  for (const type of ["acting", "acted"]) addEventListener(type, onAction, { signal: left });
  parts.add(state);
  left.addEventListener("abort", () => {
    clearInterval(ticker);
    parts.delete(state);
    showFreshness();
  });
  refresh();
  return { element, reload: () => refresh(true) };
}
