// Builds elements. A string always becomes a text node, and the page's policy forbids every way of parsing markup.

/** @typedef {Node | string | number | false | null | undefined} Child */
/** @typedef {Record<string, string | number | boolean | undefined | ((event: Event) => unknown)>} Attributes */

/**
 * @template {Element} Made
 * @param {Made} made
 * @param {Attributes} attributes A function listens to the event that its name gives.
 * @param {(Child | Child[])[]} children
 */
function fill(made, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") made.addEventListener(name, value);
    else if (value !== false && value !== undefined) made.setAttribute(name, value === true ? "" : String(value));
  }
  for (const child of children.flat()) {
    if (child || child === 0) made.append(child instanceof Node ? child : String(child));
  }
  return made;
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} attributes
 * @param {...(Child | Child[])} children
 */
export const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

/**
 * @param {string} tag
 * @param {Attributes} attributes
 * @param {...(Child | Child[])} children
 */
export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** @param {string} selector Of an element in index.html. */
export const fixed = (selector) => /** @type {HTMLElement} */ (document.querySelector(selector));

/**
 * Replaces a container's content, and keeps the focus and whatever was unfolded. Elements are told apart by `data-key`.
 * @param {HTMLElement} container
 * @param {Child[]} children
 */
export function redraw(container, children) {
  const keyOf = (/** @type {Element} */ element) =>
    [element.closest("[data-key]")?.getAttribute("data-key"), element.tagName, element.getAttribute("href")].join();
  const active = document.activeElement;
  const focused = active && container.contains(active) ? keyOf(active) : undefined;
  const unfolded = new Set([...container.querySelectorAll("details[open]")].map(keyOf));
  container.replaceChildren();
  fill(container, {}, children);
  for (const details of container.querySelectorAll("details")) details.open = unfolded.has(keyOf(details));
  if (focused) {
    const controls = /** @type {NodeListOf<HTMLElement>} */ (container.querySelectorAll("a, button, summary"));
    ([...controls].find((control) => keyOf(control) === focused) ?? fixed("main")).focus({ preventScroll: true });
  }
}
