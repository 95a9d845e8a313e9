"""Publishes 1 KiB events for some seconds, consumes them all, and prints the two rates.

    load.py weirline|confluent-kafka ADDRESS CA_FILE TOPIC SECONDS

Both clients use TLS, wait until each event and each ack is durable, and read each event's data. The data is random.
Kafka's records have no key and no headers, which spares its client the attributes that Weirline's sends.
"""

import json
import os
import sys
import time
from collections.abc import Iterator

EVENT_BYTES = 1024
PAYLOADS = [os.urandom(EVENT_BYTES) for _ in range(2048)]
name, address, ca_file, topic, seconds = sys.argv[1:]


class Clock:
    """It runs from the first event, so that connecting and joining a group are left out."""

    def __init__(self) -> None:
        self.started, self.events = time.perf_counter(), 0

    def rounds(self) -> Iterator[list[bytes]]:
        while time.perf_counter() - self.started < float(seconds):
            self.events += len(PAYLOADS)
            yield PAYLOADS

    def rate(self, events: int) -> float:
        return events / (time.perf_counter() - self.started)


def with_weirline() -> tuple[int, float, float]:
    import weirline

    client = weirline.Client(address, ca_file=ca_file)
    client.create_subscription(topic, "load")
    with client.producer(topic) as producer:
        producer.publish({"source": "/load", "type": "loaded", "data": PAYLOADS[0]})
        clock = Clock()
        for payloads in clock.rounds():
            for payload in payloads:
                producer.send({"source": "/load", "type": "loaded", "data": payload})
    events, publish_rate, read = clock.events, clock.rate(clock.events), 0
    with client.consume(topic, "load") as consumer:
        next(consumer).ack()
        clock = Clock()
        for delivery in consumer:
            read += len(delivery.data)
            delivery.ack()
            if read == events * EVENT_BYTES:
                break
    return events, publish_rate, clock.rate(events)


def with_confluent_kafka() -> tuple[int, float, float]:
    from confluent_kafka import Consumer, Producer

    common = {"bootstrap.servers": address, "security.protocol": "ssl", "ssl.ca.location": ca_file}
    producer = Producer(common | {"enable.idempotence": True, "delivery.report.only.error": True})
    producer.produce(topic, PAYLOADS[0])
    producer.flush()
    clock = Clock()
    for payloads in clock.rounds():
        for payload in payloads:
            while True:
                try:
                    producer.produce(topic, payload)
                    break
                except BufferError:
                    producer.poll(0.005)
    producer.flush()
    events, publish_rate, read = clock.events, clock.rate(clock.events), 0
    # By default it stops fetching for a second whenever its queue is full.
    consumer = Consumer(common | {"group.id": "load", "auto.offset.reset": "earliest", "fetch.queue.backoff.ms": 10})
    consumer.subscribe([topic])
    consumer.poll()
    clock = Clock()
    while left := events - read // EVENT_BYTES:
        for message in consumer.consume(min(left, 1000)):
            read += len(message.value())
    consumer.commit(asynchronous=False)
    consume_rate = clock.rate(events)
    consumer.close()
    return events, publish_rate, consume_rate


figures = with_weirline() if name == "weirline" else with_confluent_kafka()
print(json.dumps(dict(zip(["events", "events_per_s", "consume_events_per_s"], figures, strict=True))))
