// Buttons that change something. Each names what it acts on, acts once, and reports no more than is known.

/** @import {Child} from "./dom.js" */
/** @import {Tone} from "./parts.js" */

import { ApiError, messageOf } from "./api.js";
import { fixed, html } from "./dom.js";
import { notice } from "./parts.js";

const SHOWN_MS = 8000;
const SHOWN_OUTCOMES = 3;

/**
 * @typedef {object} Action
 * @property {string} key Tells it from every other action, whichever page draws it.
 * @property {string} label On its button.
 * @property {string} name Says in full what it does, such as "Replay 3 dead letters of billing".
 * @property {Child[]} [warning] If given, it asks first, with this text.
 * @property {boolean} [isFinal] It cannot be undone.
 * @property {string} [doneLabel] On its button, once it has been done.
 * @property {() => Promise<string>} perform Gives a sentence on what has happened.
 */

/** @type {Map<string, "busy" | "done">} */
const states = new Map();
addEventListener("hashchange", () => states.forEach((state, key) => state === "done" && states.delete(key)));

/**
 * Good news goes away by itself, and the rest stays until it is dismissed.
 * @type {(tone: Tone, heading: string, text: string) => void}
 */
function report(tone, heading, text) {
  const dismiss = html("button", { class: "quiet", "aria-label": "Dismiss", click: () => shown.remove() }, "✕");
  const shown = notice(tone, heading, text, dismiss);
  fixed("#outcomes").append(shown);
  [...fixed("#outcomes").children].slice(0, -SHOWN_OUTCOMES).forEach((old) => old.remove());
  if (tone === "good") setTimeout(() => shown.remove(), SHOWN_MS);
}

/**
 * The second click of a double click may land on whatever the first has brought there.
 * @param {Event} event
 */
const isRepeat = (event) => event instanceof MouseEvent && event.detail > 1;

/**
 * @param {Action} action
 * @returns {Promise<boolean>}
 */
function ask({ name, warning = [], isFinal }) {
  const answer = (/** @type {string} */ value) => (/** @type {Event} */ event) =>
    isRepeat(event) || dialog.close(value);
  /** @type {HTMLDialogElement} */
  const dialog = html(
    "dialog",
    { class: "card", "aria-label": name },
    html("h2", {}, `${name}?`),
    html("p", {}, warning),
    html(
      "div",
      { class: "row" },
      html("button", { autofocus: true, click: answer("") }, "Go back"),
      html("button", { class: isFinal ? "primary bad" : "primary", click: answer("yes") }, name.split(" ")[0]),
    ),
  );
  document.body.append(dialog);
  dialog.showModal();
  addEventListener("hashchange", () => dialog.close(""), { once: true });
  return new Promise((resolve) =>
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    }),
  );
}

/** @param {Action} action */
export async function act(action) {
  const { key, name, warning, doneLabel, perform } = action;
  if (states.has(key) || (warning && !(await ask(action)))) return;
  states.set(key, "busy");
  dispatchEvent(new Event("acting"));
  try {
    report("good", "Done", await perform());
    if (doneLabel) states.set(key, "done");
    else states.delete(key);
  } catch (error) {
    states.delete(key);
    if (!(error instanceof ApiError) || error.isRefusal) report("bad", "Not done", `${name}. ${messageOf(error)}`);
    else report("warn", "Outcome unknown", `${name}: it may have happened, or may yet. ${messageOf(error)}`);
  }
  dispatchEvent(new Event("acting"));
  dispatchEvent(new Event("acted"));
}

/**
 * @param {Action} action
 * @param {string} [style]
 */
export function actionButton(action, style) {
  const state = states.get(action.key);
  return html(
    "button",
    {
      type: "button",
      class: style,
      title: action.name,
      "data-key": action.key,
      // Not `disabled`, which would drop the focus.
      "aria-disabled": state && "true",
      "aria-busy": state === "busy" && "true",
      click: (event) => isRepeat(event) || act(action),
    },
    state === "done" ? action.doneLabel : action.label,
  );
}
