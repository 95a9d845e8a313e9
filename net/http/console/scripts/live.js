// A part of a page that keeps itself up to date. When a refresh fails, it says so above what it last knew.

/** @import {Child} from "./dom.js" */

import { messageOf, statusOf } from "./api.js";
import { html, redraw } from "./dom.js";
import { notice } from "./parts.js";

/** A slow answer makes the wait longer, so that an open console keeps a node busy for only this part of the time. */
const DUTY = 0.2;

/**
 * @template Data
 * @param {AbortSignal} left
 * @param {number} everyMs
 * @param {() => Promise<Data>} load
 * @param {(data: Data) => Child[]} draw
 * @param {() => void} [forget] If given, what was last known is not shown after a failure, and this is called.
 */
export function live(left, everyMs, load, draw, forget) {
  const trouble = html("div", { class: "stack", role: "alert" });
  const content = html("div", { class: "stack" }, html("p", { class: "empty" }, "Loading…"));
  let [shown, complaint, timer, round] = ["", "", 0, 0];

  async function refresh() {
    const [mine, started] = [++round, performance.now()];
    clearTimeout(timer);
    try {
      const data = await load();
      if (mine !== round || left.aborted) return;
      const text = fingerprint(data);
      const selection = getSelection();
      const isCopying = selection?.type === "Range" && content.contains(selection.anchorNode);
      if (text !== shown && !(shown && isCopying)) {
        redraw(content, draw(data));
        shown = text;
      }
      complain("", "");
    } catch (error) {
      if (mine !== round || left.aborted) return;
      const status = statusOf(error) ?? 0;
      const heading = { 400: "Not valid", 403: "Not allowed", 404: "Not found" }[status];
      if (heading || forget) shown = "";
      if (!shown) content.replaceChildren();
      forget?.();
      complain(heading ?? (shown ? "Out of date" : "Cannot load"), messageOf(error));
      // Asking again would only fill the audit log.
      if (status === 403) return;
    }
    wait(Math.max(everyMs, Math.min(30_000, (performance.now() - started) / DUTY)));
  }

  /** @param {number} ms */
  function wait(ms) {
    timer = setTimeout(() => (document.hidden ? wait(500) : refresh()), ms);
  }

  /**
   * @param {string} heading
   * @param {string} message
   */
  function complain(heading, message) {
    if (message !== complaint) redraw(trouble, [message && notice("bad", heading, message)]);
    complaint = message;
  }

  left.addEventListener("abort", () => clearTimeout(timer));
  refresh();
  return { element: html("div", { class: "stack" }, trouble, content), refresh };
}

/** @param {unknown} data */
function fingerprint(data) {
  // An event never changes, and its data may be large or deeply nested.
  return JSON.stringify(data, (key, value) => (key === "event" ? value.id : value));
}
