// The links by which this cluster mirrors the topics of others.

/** @import {Tone} from "./parts.js" */
/** @import {Link, Visit} from "./types.js" */

import { get } from "./api.js";
import { html } from "./dom.js";
import { count, duration } from "./format.js";
import { withinGrants } from "./lists.js";
import { live } from "./live.js";
import { badge, card, code, empty, facts, faint, figure, footer, heading, named, notice, table } from "./parts.js";
import { to } from "./places.js";

const MIRRORS = 50;

/** @type {Record<Link["state"], [Tone, string]>} */
const STATES = {
  connecting: ["first", "It has not reached the other cluster yet."],
  running: ["good", "It copies events as they come."],
  failing: ["bad", "It keeps trying, and goes on by itself once the cause is gone."],
  diverged: ["bad", "The source no longer has what was copied, so copying has stopped."],
  held: ["warn", "It came from a backup, and waits for weirline restore --resume."],
  suspended: ["bad", "The token that set it up was revoked. Put the link again to resume."],
  promoted: ["plain", "It copies no more, and its topics take publishes here."],
};

/** @returns {Promise<Link[]>} */
export const loadLinks = async () => (await get("/v1/links")).links;

/** @param {Link} link */
export const isLinkTroubled = ({ state }) => ["bad", "warn"].includes(STATES[state][0]);

/** @param {number | null} seconds */
const delay = (seconds) => (seconds === null ? "unknown" : seconds === 0 ? "0 s" : duration(seconds * 1000));

/** @param {Link} link */
function linkCard({ name, server, topics, tenant, state, problem, lag_events, lag_seconds, mirrors }) {
  const [[tone, meaning], isCopying] = [STATES[state], state !== "promoted"];
  const worst = mirrors.toSorted(
    (a, b) => Number(Boolean(b.problem)) - Number(Boolean(a.problem)) || (b.lag_events ?? 0) - (a.lag_events ?? 0),
  );
  return card(
    name,
    badge(tone, state),
    problem && html("div", { class: "padded" }, notice(tone === "good" ? "warn" : tone, "Problem", problem)),
    facts([
      ["State", meaning],
      ["From", code(server), tenant && `, tenant ${tenant}`],
      ["Topics", code(topics)],
      isCopying && [
        "Behind by",
        lag_events === null ? "unknown" : `${count(lag_events)} events, ${delay(lag_seconds)}`,
      ],
    ]),
    table(
      ["@Mirror", isCopying && "#Events behind", isCopying && "#Time behind"],
      worst
        .slice(0, MIRRORS)
        .map((it) => [
          it.topic,
          [named(it.topic, to.topic(it.topic)), it.problem && html("p", { class: "reason" }, it.problem)],
          figure(it.lag_events),
          figure(it.lag_seconds, delay),
        ]),
    ),
    footer(mirrors.length > MIRRORS && faint(`The ${MIRRORS} furthest behind, of ${count(mirrors.length)}.`)),
  );
}

/** @param {Visit} visit */
export function linksPage({ main, left }) {
  const none = () =>
    html(
      "div",
      { class: "card" },
      empty("No links", "A link mirrors topics of another cluster into this one. Make one with weirline link create."),
    );
  const view = live(left, { everyMs: 2000 }, loadLinks, (links) => (links.length > 0 ? links.map(linkCard) : [none()]));
  main.append(heading("Links", [], withinGrants()), view.element);
}
