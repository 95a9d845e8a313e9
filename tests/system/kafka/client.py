"""One of Python's clients, with its default settings. `client.js` takes the same arguments.

client.py CLIENT SERVERS produce TOPIC FIRST END   sends the numbers in that range, each with a key
client.py CLIENT SERVERS consume TOPIC GROUP       prints each value, until SIGTERM
client.py CLIENT SERVERS create TOPIC              makes three partitions, and prints how many it then sees
client.py CLIENT SERVERS delete TOPIC GROUP        prints the groups, then deletes that one and the topic
"""

import asyncio
import signal
import sys
import threading

stopped = threading.Event()


def records(first, end):
    return [(b"key-%d" % (number % 20), b"%d" % number) for number in range(int(first), int(end))]


class Confluent:
    def __init__(self, servers):
        import confluent_kafka.admin

        self.library, self.settings = confluent_kafka, {"bootstrap.servers": servers}

    def produce(self, topic, first, end):
        producer, errors = self.library.Producer(self.settings), []
        for key, value in records(first, end):
            producer.produce(topic, value, key, on_delivery=lambda error, _: errors.append(error))
        assert producer.flush() == 0 and not any(errors), errors

    def consume(self, topic, group):
        consumer = self.library.Consumer(self.settings | {"group.id": group})
        consumer.subscribe([topic])
        while not stopped.is_set():
            if (message := consumer.poll(0.1)) is not None:
                assert not message.error(), message.error()
                print(int(message.value()), flush=True)
        consumer.close()

    def create(self, topic):
        admin = self.library.admin.AdminClient(self.settings)
        admin.create_topics([self.library.admin.NewTopic(topic, 3)])[topic].result()
        print(len(admin.list_topics().topics[topic].partitions))

    def delete(self, topic, group):
        admin = self.library.admin.AdminClient(self.settings)
        print(*(listed.group_id for listed in admin.list_consumer_groups().result().valid))
        admin.delete_consumer_groups([group])[group].result()
        admin.delete_topics([topic])[topic].result()


class KafkaPython:
    def __init__(self, servers):
        import kafka.admin

        self.library, self.settings = kafka, {"bootstrap_servers": servers}

    def produce(self, topic, first, end):
        producer = self.library.KafkaProducer(**self.settings)
        for sending in [producer.send(topic, value, key) for key, value in records(first, end)]:
            sending.get()
        producer.close()

    def consume(self, topic, group):
        consumer = self.library.KafkaConsumer(topic, group_id=group, **self.settings)
        while not stopped.is_set():
            for message in sum(consumer.poll(100).values(), []):
                print(int(message.value), flush=True)
        consumer.close()

    def create(self, topic):
        admin = self.library.KafkaAdminClient(**self.settings)
        admin.create_topics([self.library.admin.NewTopic(topic, 3, 1)])
        print(len(admin.describe_topics([topic])[0]["partitions"]))
        admin.close()

    def delete(self, topic, group):
        admin = self.library.KafkaAdminClient(**self.settings)
        print(*(listed["group_id"] for listed in admin.list_groups()))
        admin.delete_groups([group])
        admin.delete_topics([topic])
        admin.close()


class Aiokafka:
    def __init__(self, servers):
        import aiokafka.admin

        self.library, self.settings = aiokafka, {"bootstrap_servers": servers}

    async def produce(self, topic, first, end):
        async with self.library.AIOKafkaProducer(**self.settings) as producer:
            await asyncio.gather(*[await producer.send(topic, value, key) for key, value in records(first, end)])

    async def consume(self, topic, group):
        async with self.library.AIOKafkaConsumer(topic, group_id=group, **self.settings) as consumer:
            while not stopped.is_set():
                for message in sum((await consumer.getmany(timeout_ms=100)).values(), []):
                    print(int(message.value), flush=True)

    async def create(self, topic):
        admin = self.library.admin.AIOKafkaAdminClient(**self.settings)
        await admin.start()
        await admin.create_topics([self.library.admin.NewTopic(topic, 3, 1)])
        print(len((await admin.describe_topics([topic]))[0]["partitions"]))
        await admin.close()

    async def delete(self, topic, _):
        """It has no call that deletes a group."""
        admin = self.library.admin.AIOKafkaAdminClient(**self.settings)
        await admin.start()
        print(*(listed[0] for listed in await admin.list_consumer_groups()))
        await admin.delete_topics([topic])
        await admin.close()


if __name__ == "__main__":
    name, servers, action, *arguments = sys.argv[1:]
    signal.signal(signal.SIGTERM, lambda *_: stopped.set())
    client = {"confluent-kafka": Confluent, "kafka-python": KafkaPython, "aiokafka": Aiokafka}[name](servers)
    if work := getattr(client, action)(*arguments):
        asyncio.run(work)
