"""The load of the Kafka trials, through librdkafka. It says `measuring` when it begins, and then prints its figures."""

import json
import os
import resource
import socket
import ssl
import struct
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from confluent_kafka import Consumer, KafkaError, Message, Producer, TopicPartition

scenario, servers, authority, topic = sys.argv[1:5]
partitions, size, seconds = int(sys.argv[5]), int(sys.argv[6]), float(sys.argv[7])
SECURE = {"bootstrap.servers": servers, "security.protocol": "SSL", "ssl.ca.location": authority}
VALUES = [os.urandom(size) for _ in range(1024)]
CONNECTIONS = 1000


def fail(error: KafkaError, _: Message) -> None:
    sys.exit(f"a record was refused: {error}")


def produce(duration: float) -> int:
    # Python is slower than the node, so the linger stands in for the queue that fills a batch under full load.
    reports = {"on_delivery": fail, "delivery.report.only.error": True}
    client = Producer(SECURE | reports | {"enable.idempotence": True, "linger.ms": 50})
    sent, end = 0, time.monotonic() + duration
    while time.monotonic() < end:
        while len(client) > 32 * len(VALUES):
            client.poll(0.005)
        for value in VALUES:
            client.produce(topic, value, partition=sent // len(VALUES) % partitions)
        sent += len(VALUES)
    if client.flush(60):
        sys.exit("records were left unanswered")
    return sent


def fetch(count: int) -> int:
    client = Consumer(SECURE | {"group.id": "bench", "enable.auto.commit": False, "fetch.queue.backoff.ms": 10})
    client.assign([TopicPartition(topic, partition, 0) for partition in range(partitions)])
    read = 0
    while read < count:
        read += len(client.consume(min(10_000, count - read), 1))
    return read


def request(key: int, version: int, head: bytes, partition: int, rest: bytes) -> bytes:
    named = struct.pack(">ih", 1, len(topic)) + topic.encode() + struct.pack(">ii", 1, partition)
    body = struct.pack(">hhih", key, version, 0, -1) + head + named + rest
    return struct.pack(">i", len(body)) + body


def crowd(duration: float) -> int:
    """Half of the connections produce at once, and half fetch at once. librdkafka would need thousands of threads."""
    tls, (host, port) = ssl.create_default_context(cafile=authority), servers.split(":")

    def connect(_: int) -> Any:
        return tls.wrap_socket(socket.create_connection((host, int(port))), server_hostname=host).makefile("rwb")

    with ThreadPoolExecutor(50) as pool:
        streams = list(pool.map(connect, range(CONNECTIONS)))

    def send(stream: Any, frame: bytes) -> None:
        stream.write(frame)
        stream.flush()

    def answer(stream: Any) -> bytes:
        return stream.read(int.from_bytes(stream.read(4)))

    fetching = request(1, 4, struct.pack(">iiiib", -1, 0, 1, 1 << 20, 0), 0, struct.pack(">qi", 0, 1 << 20))
    send(streams[0], fetching)
    records = answer(streams[0])[48 + len(topic) :]
    batch = records[: 12 + int.from_bytes(records[8:12])]
    head, sized = struct.pack(">hhi", -1, -1, 60_000), struct.pack(">i", len(batch)) + batch
    producing = [request(0, 3, head, partition, sized) for partition in range(partitions)]

    def work(at: int) -> int:
        sent = 0
        together.wait()
        end = time.monotonic() + duration
        while time.monotonic() < end:
            send(streams[at], fetching if at % 2 else producing[at // 2 % partitions])
            answered = answer(streams[at])
            if at % 2 == 0:
                assert answered[-22:-20] == bytes(2), "a batch was refused"
                sent += int.from_bytes(batch[57:61])
        return sent

    together = threading.Barrier(CONNECTIONS)
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        return sum(pool.map(work, range(CONNECTIONS)))


resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
backlog = produce(seconds if scenario == "fetch" else seconds / 4)
print("measuring", file=sys.stderr, flush=True)
started = time.monotonic()
events = fetch(backlog) if scenario == "fetch" else (produce if scenario == "produce" else crowd)(seconds)
print(json.dumps({"events": events, "seconds": time.monotonic() - started}))
