// Publishes 1 KiB events for some seconds, consumes them all, and prints the two rates.
//
//     load.js weirline|kafkajs ADDRESS CA_FILE TOPIC SECONDS
//
// Both clients use TLS, and wait until each event and each ack is durable. The data is random text, which each gets and
// gives as a string. Kafka's records have no key and no headers. The clocks run from the first event.

const { randomBytes } = require("node:crypto");
const { readFileSync } = require("node:fs");

const EVENT_BYTES = 1024;
const PAYLOADS = Array.from({ length: 1000 }, () => randomBytes(EVENT_BYTES * 0.75).toString("base64"));
/** kafkajs sends what one call gives it, so several calls run at once, as the batches of Weirline's producer do. */
const CALLS_AT_ONCE = 4;
const [name, address, caFile, topic, seconds] = process.argv.slice(2);

const rate = (events, started) => (events * 1000) / (performance.now() - started);
const isRunning = (started) => performance.now() - started < 1000 * Number(seconds);

async function withWeirline() {
  const client = new (require("weirline").Client)(address, { caFile });
  await client.createSubscription(topic, "load");
  const producer = client.producer(topic);
  await producer.publish({ source: "/load", type: "loaded", data: PAYLOADS[0] });
  let [started, events, read] = [performance.now(), 0, 0];
  for (; isRunning(started); events += PAYLOADS.length) {
    for (const data of PAYLOADS) await producer.send({ source: "/load", type: "loaded", data });
  }
  await producer.close();
  const events_per_s = rate(events, started);
  for await (const delivery of client.consume(topic, "load", { maxEvents: events + 1 })) {
    if (read === 0) started = performance.now();
    read += delivery.data.length;
    delivery.ack();
  }
  return { events, events_per_s, consume_events_per_s: rate(read / EVENT_BYTES - 1, started) };
}

async function withKafkajs() {
  const { Kafka, logLevel } = require("kafkajs");
  const kafka = new Kafka({ brokers: [address], ssl: { ca: [readFileSync(caFile)] }, logLevel: logLevel.ERROR });
  const producer = kafka.producer();
  await producer.connect();
  await producer.send({ topic, messages: [{ value: PAYLOADS[0] }] });
  let [started, events, read] = [performance.now(), 0, 0];
  const publish = async () => {
    for (; isRunning(started); events += PAYLOADS.length) {
      await producer.send({ topic, messages: PAYLOADS.map((value) => ({ value })) });
    }
  };
  await Promise.all(Array.from({ length: CALLS_AT_ONCE }, publish));
  const events_per_s = rate(events, started);
  await producer.disconnect();

  const consumer = kafka.consumer({ groupId: "load" });
  await consumer.subscribe({ topic, fromBeginning: true });
  const committed = new Promise((resolve) => {
    consumer.on(consumer.events.COMMIT_OFFSETS, () => read === (events + 1) * EVENT_BYTES && resolve());
  });
  consumer.on(consumer.events.GROUP_JOIN, () => (started = performance.now()));
  await consumer.run({
    async eachBatch({ batch }) {
      for (const message of batch.messages) read += message.value.toString().length;
    },
  });
  await committed;
  return { events, events_per_s, consume_events_per_s: rate(events, started) };
}

(name === "weirline" ? withWeirline() : withKafkajs()).then((figures) => {
  console.log(JSON.stringify(figures));
  process.exit();
});
