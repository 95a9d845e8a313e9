// Builds elements, and brings them up to date in place. A string always becomes a text node, and the page's policy
// forbids every way of parsing markup.

/** @typedef {Node | string | number | false | null | undefined} Child */
/** @typedef {(event: Event) => unknown} Listener */
/** @typedef {Record<string, string | number | boolean | undefined | Listener>} Attributes */

/** @type {WeakMap<EventTarget, Record<string, Listener>>} Kept apart, so that a redraw can swap them. */
const listeners = new WeakMap();

/** @param {Event} event */
const dispatch = (event) => event.currentTarget && listeners.get(event.currentTarget)?.[event.type]?.(event);

/** @type {(element: Element, own: Record<string, Listener>) => void} */
function listen(element, own) {
  listeners.set(element, own);
  for (const type of Object.keys(own)) element.addEventListener(type, dispatch);
}

/** @param {(Child | Child[])[]} children */
const nodesOf = (children) =>
  children
    .flat()
    .flatMap((child) => (child instanceof Node ? child : child || child === 0 ? new Text(`${child}`) : []));

/**
 * @template {Element} Made
 * @param {Made} made
 * @param {Attributes} attributes A function listens to the event that its name gives.
 * @param {(Child | Child[])[]} children
 */
function fill(made, attributes, children) {
  /** @type {Record<string, Listener>} */
  const own = {};
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") own[name] = value;
    else if (value !== false && value !== undefined) made.setAttribute(name, value === true ? "" : String(value));
  }
  listen(made, own);
  for (const node of nodesOf(children)) made.append(node);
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

/** @param {Node} node */
function isSelected(node) {
  const selection = getSelection();
  return selection?.type === "Range" && selection.containsNode(node, true);
}

/** @param {Element} list */
const isWorkedOn = (list) => list.matches(":hover, :has(:focus-visible, details[open])") || isSelected(list);

/**
 * The nodes by what tells each from its siblings: its `data-key`, or else its turn among those of its kind.
 * @param {Node[]} nodes
 */
function byIdentity(nodes) {
  /** @type {[Map<string, Node>, Map<string, number>]} */
  const [found, seen] = [new Map(), new Map()];
  for (const node of nodes) {
    const kind = `${node.nodeName} ${node instanceof Element ? (node.getAttribute("data-key") ?? node.classList[0]) : ""}`;
    seen.set(kind, (seen.get(kind) ?? 0) + 1);
    found.set(`${seen.get(kind)} ${kind}`, node);
  }
  return found;
}

/** @typedef {{mayHold: boolean, isHeld: boolean}} Pass */

/** @type {(shown: Node, fresh: Node, pass: Pass) => void} */
function update(shown, fresh, pass) {
  if (!(shown instanceof Element && fresh instanceof Element)) {
    if (shown.nodeValue === fresh.nodeValue) return;
    if (pass.mayHold && isSelected(shown)) pass.isHeld = true;
    else shown.nodeValue = fresh.nodeValue;
    return;
  }
  if (shown.hasAttribute("data-own")) return;
  for (const name of shown.getAttributeNames()) if (!fresh.hasAttribute(name)) shown.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    // The page's policy forbids the attribute, and allows the property.
    if (name === "style" && shown instanceof HTMLElement) shown.style.cssText = value;
    else if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
  listen(shown, listeners.get(fresh) ?? {});
  updateChildren(shown, [...fresh.childNodes], pass);
}

/** @type {(parent: Element, children: Node[], pass: Pass) => void} */
function updateChildren(parent, children, pass) {
  const [shown, fresh] = [byIdentity([...parent.childNodes]), byIdentity(children)];
  const holdsRows = pass.mayHold && parent.hasAttribute("data-rows") && isWorkedOn(parent);
  if (holdsRows && [...shown.keys()].join("\n") !== [...fresh.keys()].join("\n")) pass.isHeld = true;
  for (const [identity, node] of shown) {
    const successor = fresh.get(identity);
    if (successor) update(node, successor, pass);
    else if (holdsRows && node instanceof Element) node.classList.add("gone");
    else parent.removeChild(node);
  }
  if (holdsRows) return;
  let next = parent.firstChild;
  for (const [identity, made] of fresh) {
    const node = shown.get(identity) ?? made;
    if (next && node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/**
 * Makes a container's content like `children`, and touches only what differs, so the focus, the scrolling and the
 * selection stay. An element with `data-own` looks after its own content.
 *
 * While someone points at, tabs through, selects or unfolds the rows of a `data-rows` list, none of them comes, goes or
 * moves; one that should go is marked. Selected text stays too. The answer is whether anything was so held back.
 * @param {HTMLElement} container
 * @param {(Child | Child[])[]} children
 * @param {boolean} [mayHold]
 */
export function redraw(container, children, mayHold = false) {
  const [pass, row] = [{ mayHold, isHeld: false }, document.querySelector("[data-rows] > :hover")];
  const top = row?.getBoundingClientRect().top ?? 0;
  updateChildren(container, nodesOf(children), pass);
  if (row?.isConnected && mayHold) scrollBy(0, row.getBoundingClientRect().top - top);
  return pass.isHeld;
}
