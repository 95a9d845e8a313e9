// The official JavaScript SDK, as test_sdks.py drives it.
//
//     node sdk.js publish URL    publishes an event with each kind of data, in each mode
//     node sdk.js parse          reads recorded webhook requests, and prints the events in them
const { readFileSync } = require("node:fs");
const { CloudEvent, HTTP, Mode, emitterFor, httpTransport } = require("cloudevents");

const KINDS = {
  json: ["application/json", { total: 42, note: "grüße" }],
  text: ["text/plain", "plain grüße"],
  bytes: ["application/octet-stream", new Uint8Array([0, 255, 254])],
};

async function publish(url) {
  for (const mode of [Mode.BINARY, Mode.STRUCTURED]) {
    for (const [kind, [datacontenttype, data]] of Object.entries(KINDS)) {
      const attributes = { source: "/sdk", type: "sdk.sent", time: "2024-01-02T03:04:05.000Z", correlationid: "flow" };
      const event = new CloudEvent({
        id: `js-${mode}-${kind}`,
        subject: "a-subject",
        datacontenttype,
        data,
        ...attributes,
      });
      const { body } = await emitterFor(httpTransport(url), { mode })(event);
      if (!JSON.parse(body).results) throw new Error(body);
    }
  }
}

function parse() {
  const events = JSON.parse(readFileSync(0, "utf8")).map(({ headers, body }) => {
    const bytes = Buffer.from(body, "base64");
    const event = HTTP.toEvent({
      headers,
      body: headers["content-type"] === KINDS.bytes[0] ? bytes : bytes.toString(),
    });
    event.validate();
    const { id, source, type, time, correlationid, data } = event;
    return { id, source, type, time, correlationid, data: ArrayBuffer.isView(data) ? Array.from(data) : data };
  });
  console.log(JSON.stringify(events));
}

if (process.argv[2] === "publish") publish(process.argv[3]);
else parse();
