// Answers the requests of a subscription over plain HTTP, with the data that each came with. Needs Node.js 18.
//
//     node replier.js TOPIC SUBSCRIPTION
//
// It reads WEIRLINE_SERVER and WEIRLINE_TOKEN.

/** @typedef {{id: string, replyto?: string, correlationid?: string, data?: unknown}} Question */
/** @typedef {{deliveries: {delivery_id: string, event: Question}[]}} Pulled */

const topics = `${process.env.WEIRLINE_SERVER ?? "http://127.0.0.1:7680"}/v1/topics`;
const token = process.env.WEIRLINE_TOKEN;

/**
 * Follows a 307 itself, because `fetch` would drop the token.
 * @param {string} url
 * @param {unknown} body
 * @returns {Promise<unknown>}
 */
async function post(url, body, mediaType = "application/json") {
  const headers = { "content-type": mediaType, ...(token ? { authorization: `Bearer ${token}` } : {}) };
  const answer = await fetch(url, { method: "POST", headers, body: JSON.stringify(body), redirect: "manual" });
  const text = await answer.text();
  if (answer.status === 307) return post(answer.headers.get("location") ?? url, body, mediaType);
  if (!answer.ok) throw new Error(`${url}: ${text}`);
  return JSON.parse(text);
}

/** @param {Question} request */
async function reply({ id, replyto, correlationid, data }) {
  if (replyto === undefined) return;
  const event = { specversion: "1.0", id: `re-${id}`, source: "/replier", type: "echoed", correlationid, data };
  const url = `${topics}/${encodeURIComponent(replyto)}/events`;
  await post(url, { ...event, causationid: id }, "application/cloudevents+json");
}

/** @param {string} subscription its URL */
async function serve(subscription) {
  for (;;) {
    const { deliveries } = /** @type {Pulled} */ (await post(`${subscription}/pull`, { wait_ms: 10_000 }));
    for (const { delivery_id, event } of deliveries) {
      const delivery_ids = [delivery_id];
      await reply(event).then(
        () => post(`${subscription}/ack`, { delivery_ids }),
        (error) => post(`${subscription}/nack`, { delivery_ids, reason: String(error) }),
      );
    }
  }
}

if (process.argv.length === 4) {
  serve(`${topics}/${process.argv[2]}/subscriptions/${process.argv[3]}`);
} else {
  console.error("usage: node replier.js TOPIC SUBSCRIPTION");
  process.exitCode = 2;
}
