"""Six clients with their default settings: admin, produce, a group that rebalances, commits and a restart."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from confluent_kafka import Consumer, TopicPartition
from support import DEADLINE_S, Child, Test, wait_for

HERE = Path(__file__).parent
PYTHON, NODE = [sys.executable, HERE / "client.py"], ["node", HERE / "client.js"]
PROGRAMS = {
    "confluent-kafka": PYTHON,
    "kafka-python": PYTHON,
    "aiokafka": PYTHON,
    "kafkajs": NODE,
    "platformatic": NODE,
}
PARTITIONS = [TopicPartition("t", partition, 0) for partition in range(3)]
ROUND = 20


class Program:
    def __init__(self, test, name, node):
        self.test, self.node, self.command = test, node, [*PROGRAMS[name], name, node.kafka]

    def create(self):
        return int(self.test.finish([*self.command, "create", "t"]))

    def produce(self, first, end):
        self.test.finish([*self.command, "produce", "t", str(first), str(end)])

    def consume(self):
        return Child(self.test, [*self.command, "consume", "t", "g"])

    def delete(self):
        self.test.assertEqual(self.test.finish([*self.command, "delete", "t", "g"]).split(), ["g"])


class Kcat:
    """Of the admin requests it has only the one for metadata."""

    def __init__(self, test, _, node):
        self.test, self.node, self.command = test, node, ["kcat", "-b", node.kafka]

    def create(self):
        self.node.topic("t", partitions=3)
        return len(json.loads(self.test.finish([*self.command, "-L", "-J"]))["topics"][0]["partitions"])

    def produce(self, first, end):
        lines = "".join(f"key-{number % 20}:{number}\n" for number in range(first, end))
        self.test.finish([*self.command, "-P", "-t", "t", "-K:"], input=lines)

    def consume(self):
        return Child(self.test, [*self.command, "-u", "-G", "g", "t"])

    def delete(self):
        self.node.call("DELETE", "/v1/topics/t")


def values(consumer):
    return [int(line) for line in consumer.out.read_text().split("\n")[:-1]]


class Clients(Test):
    def test_each_client_with_its_default_settings(self):
        # They mostly wait for heartbeats, so they run side by side.
        with ThreadPoolExecutor(6) as pool:
            runs = {name: pool.submit(self.run_client, name) for name in ["kcat", *PROGRAMS]}
        for name, run in runs.items():
            with self.subTest(name):
                run.result()

    def run_client(self, name):
        node, sent = self.node(cores=2), 0
        client = (Kcat if name == "kcat" else Program)(self, name, node)
        self.assertEqual(client.create(), 3)
        # A new group would begin wherever the end is at that moment.
        outsider = Consumer({"bootstrap.servers": node.kafka, "group.id": "g", "log_level": 0})
        self.addCleanup(outsider.close)
        outsider.commit(offsets=PARTITIONS, asynchronous=False)

        def send_round(running, stopped=()):
            def have_all():
                for consumer in running:
                    consumer.assert_running()
                return {value for consumer in [*running, *stopped] for value in values(consumer)} >= wanted

            nonlocal sent
            client.produce(sent, sent + ROUND)
            sent, wanted = sent + ROUND, set(range(sent, sent + ROUND))
            wait_for(f"{name} to read up to {sent}", have_all)
            return wanted

        first = client.consume()
        send_round([first])
        second = client.consume()

        def is_shared():
            # Each round has every key, and so reaches every partition.
            wanted = send_round([first, second])
            return all(wanted & set(values(consumer)) for consumer in (first, second))

        wait_for(f"{name} to rebalance", is_shared)
        first.stop()
        send_round([second])
        second.stop()
        self.assertEqual(sum(commit.offset for commit in outsider.committed(PARTITIONS, DEADLINE_S)), sent)

        node.restart()
        third = client.consume()
        wanted = send_round([third])
        third.stop()
        self.assertEqual(sorted(values(third)), sorted(wanted))
        client.delete()
        self.assertEqual(node.call("GET", "/v1/topics")["topics"], [])
