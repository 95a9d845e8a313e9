"""The load of the Kafka trials, through librdkafka. It says `measuring` when it begins, and then prints its figures."""

import json
import os
import sys
import time
from typing import Any

from confluent_kafka import Consumer, KafkaError, Message, Producer, TopicPartition

scenario, servers, authority, topic = sys.argv[1:5]
partitions, size, seconds = int(sys.argv[5]), int(sys.argv[6]), float(sys.argv[7])
SECURE = {"bootstrap.servers": servers, "security.protocol": "SSL", "ssl.ca.location": authority}
VALUES = [os.urandom(size) for _ in range(1024)]
CONNECTIONS = 1000


def fail(error: KafkaError, _: Message) -> None:
    sys.exit(f"a record was refused: {error}")


def producer() -> Producer:
    # Python is slower than the node, so the linger stands in for the queue that fills a batch under full load.
    reports = {"on_delivery": fail, "delivery.report.only.error": True}
    return Producer(SECURE | reports | {"enable.idempotence": True, "linger.ms": 50})


def consumer(assigned: range, **settings: Any) -> Consumer:
    made = Consumer(SECURE | {"group.id": "bench", "enable.auto.commit": False} | settings)
    made.assign([TopicPartition(topic, partition, 0) for partition in assigned])
    return made


def produce(producers: list[Producer], duration: float) -> int:
    sent, end = 0, time.monotonic() + duration
    while time.monotonic() < end:
        turn = sent // len(VALUES)
        client = producers[turn % len(producers)]
        while len(client) > 32 * len(VALUES):
            client.poll(0.005)
        for value in VALUES:
            client.produce(topic, value, partition=turn % partitions)
        sent += len(VALUES)
    if any(client.flush(60) for client in producers):
        sys.exit("records were left unanswered")
    return sent


def fetch(count: int) -> int:
    client, read = consumer(range(partitions), **{"fetch.queue.backoff.ms": 10}), 0
    while read < count:
        read += len(client.consume(min(10_000, count - read), 1))
    return read


producers = [producer() for _ in range(CONNECTIONS // 2 if scenario == "connections" else 1)]
backlog = produce(producers[:1], seconds if scenario == "fetch" else seconds / 4)
if scenario == "connections":
    # Half of them fetch once, all at the same time, and then hold what they have.
    stalled = {"queued.max.messages.kbytes": 256}
    consumers = [consumer(range(at % partitions, at % partitions + 1), **stalled) for at in range(CONNECTIONS // 2)]
    for client in producers:
        client.produce(topic, VALUES[0], partition=0)
print("measuring", file=sys.stderr, flush=True)
started = time.monotonic()
events = fetch(backlog) if scenario == "fetch" else produce(producers, seconds)
print(json.dumps({"events": events, "seconds": time.monotonic() - started}), flush=True)
# Closing a thousand clients one by one would take longer than the trial.
os._exit(0)
