"""Compacted topics as Kafka's clients see them: tombstones, and holes in the offsets up to the very end."""

import kafka
from confluent_kafka import Consumer, KafkaError, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, ConfigResource, NewTopic
from support import DEADLINE_S, Test, wait_for

CONFIG = {"cleanup.policy": "compact", "delete.retention.ms": "0", "min.compaction.lag.ms": "0", "retention.ms": "1"}
# They differ only beyond what an attribute can show of them.
LONG = [b"\xff" * 70_000 + end for end in (b"a", b"b")]


class Compaction(Test):
    def test_clients_read_each_keys_last_record_and_reach_the_end(self):
        node = self.node("[storage]\ncompaction_rest_ms = 100\n")
        admin, resource = AdminClient({"bootstrap.servers": node.kafka}), ConfigResource("topic", "t")
        admin.create_topics([NewTopic("t", 1, config=CONFIG)])["t"].result()
        configs = admin.describe_configs([resource])[resource].result()
        self.assertEqual({name: configs[name].value for name in CONFIG}, CONFIG)

        records = [(b"a", b"1"), (b"\0\1", b"2"), (b"a", b""), (LONG[0], b"3"), (b"", b"4"), (LONG[1], b"5")]
        records += [(b"\0\1", b"6"), (b"gone", b"7"), (b"gone", None)]
        producer, errors = Producer({"bootstrap.servers": node.kafka}), []
        for batch in (records, [(None, b"no key")]):
            for key, value in batch:
                producer.produce("t", value, key, on_delivery=lambda error, _: errors.append(error and error.code()))
            producer.flush(DEADLINE_S)
        self.assertEqual(errors, [None] * len(records) + [KafkaError.INVALID_RECORD])
        kept = [(offset, *records[offset]) for offset in range(2, 7)]
        wait_for("a pass", lambda: len(node.events("t")) == len(kept))
        self.assertEqual(
            [node.call("GET", f"/v1/topics/t/keys/{key}")["offset"] for key in ("a", "base64:AAE=")], [2, 6]
        )

        consumer = Consumer({"bootstrap.servers": node.kafka, "group.id": "g", "enable.partition.eof": True})
        self.addCleanup(consumer.close)
        consumer.assign([TopicPartition("t", 0, 0)])
        *fetched, end = consumer.consume(len(kept) + 1, DEADLINE_S)
        self.assertEqual([(it.offset(), it.key(), it.value()) for it in fetched], kept)
        self.assertEqual((end.error().code(), end.offset()), (KafkaError._PARTITION_EOF, len(records)))

        other, partition, fetched = kafka.KafkaConsumer(bootstrap_servers=node.kafka), kafka.TopicPartition("t", 0), []
        self.addCleanup(other.close)
        other.assign([partition])
        other.seek(partition, 1)

        def is_at_end():
            fetched.extend(other.poll(100).get(partition, []))
            return other.position(partition) == len(records)

        wait_for("the end", is_at_end)
        self.assertEqual([(it.offset, it.key, it.value) for it in fetched], kept)
