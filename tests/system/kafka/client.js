// One of Node's clients, with its default settings. client.py explains the arguments.
const { once } = require("node:events");

const [name, servers, action, ...rest] = process.argv.slice(2);
const stopped = once(process, "SIGTERM");

function records(first, end) {
  const numbers = Array.from({ length: end - first }, (_, at) => Number(first) + at);
  return numbers.map((number) => ({ key: Buffer.from(`key-${number % 20}`), value: Buffer.from(`${number}`) }));
}

function kafkajs() {
  const { Kafka } = require("kafkajs");
  // Its log goes to stdout, which is for the results.
  console.info = console.warn;
  const kafka = new Kafka({ brokers: [servers] });
  const using = async (client, work) => {
    await client.connect();
    await work(client);
    await client.disconnect();
  };
  return {
    produce: (topic, first, end) =>
      using(kafka.producer(), (producer) => producer.send({ topic, messages: records(first, end) })),
    consume: (topic, groupId) =>
      using(kafka.consumer({ groupId }), async (consumer) => {
        await consumer.subscribe({ topics: [topic] });
        await consumer.run({ eachMessage: async ({ message }) => console.log(`${message.value}`) });
        await stopped;
      }),
    create: (topic) =>
      using(kafka.admin(), async (admin) => {
        await admin.createTopics({ topics: [{ topic, numPartitions: 3 }] });
        console.log((await admin.fetchTopicMetadata({ topics: [topic] })).topics[0].partitions.length);
      }),
    delete: (topic, group) =>
      using(kafka.admin(), async (admin) => {
        console.log(...(await admin.listGroups()).groups.map((listed) => listed.groupId));
        await admin.deleteGroups([group]);
        await admin.deleteTopics({ topics: [topic] });
      }),
  };
}

function platformatic() {
  const { Admin, Consumer, Producer } = require("@platformatic/kafka");
  const options = { clientId: "suite", bootstrapBrokers: [servers] };
  const using = async (client, work) => {
    await work(client);
    await client.close();
  };
  return {
    produce: (topic, first, end) =>
      using(new Producer(options), (producer) =>
        producer.send({ messages: records(first, end).map((record) => ({ topic, ...record })) }),
      ),
    consume: (topic, groupId) =>
      using(new Consumer({ ...options, groupId }), async (consumer) => {
        // Without this mode it does not look at its group's commits.
        const stream = await consumer.consume({ topics: [topic], mode: "committed" });
        stream.on("data", (message) => console.log(`${message.value}`));
        await stopped;
        await stream.close();
      }),
    create: (topic) =>
      using(new Admin(options), async (admin) => {
        await admin.createTopics({ topics: [topic], partitions: 3 });
        console.log((await admin.metadata({ topics: [topic] })).topics.get(topic).partitionsCount);
      }),
    delete: (topic, group) =>
      using(new Admin(options), async (admin) => {
        console.log(...(await admin.listGroups()).keys());
        await admin.deleteGroups({ groups: [group] });
        await admin.deleteTopics({ topics: [topic] });
      }),
  };
}

const client = { kafkajs, platformatic }[name]();
client[action](...rest);
