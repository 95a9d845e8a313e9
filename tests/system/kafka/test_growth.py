"""A topic that is given more partitions, and one with a schema, as librdkafka meets them."""

import json

from confluent_kafka import Consumer, KafkaError, Producer
from confluent_kafka.admin import AdminClient, NewPartitions
from support import DEADLINE_S, Test, wait_for
from test_groups import PROTOCOLS, outcome


class Growth(Test):
    def test_groups_read_added_partitions_from_their_first_event(self):
        node = self.node("[groups]\ninitial_delay_ms = 0\n")
        node.topic("t")
        common = {"bootstrap.servers": node.kafka, "log_level": 0}
        admin, consumers, seen = AdminClient(common), [], {name: set() for name in PROTOCOLS}
        for name, settings in PROTOCOLS.items():
            consumer = Consumer(common | settings | {"group.id": name, "topic.metadata.refresh.interval.ms": 500})
            self.addCleanup(consumer.close)
            consumer.subscribe(["t"])
            consumers.append((consumer, seen[name]))

        def poll():
            for consumer, values in consumers:
                values.update(message.value() for message in consumer.consume(100, 0.05) if not message.error())

        wait_for("the assignments", lambda: poll() or all(consumer.assignment() for consumer, _ in consumers))
        self.assertIsNone(outcome(admin.create_partitions([NewPartitions("t", 3)], validate_only=True)))
        self.assertEqual(node.call("GET", "/v1/topics/t")["partitions"], 1)
        self.assertIsNone(outcome(admin.create_partitions([NewPartitions("t", 3)])))
        self.assertEqual(outcome(admin.create_partitions([NewPartitions("t", 2)])), KafkaError.INVALID_PARTITIONS)

        # By default a consumer would begin at the end, and these are stored before it has heard of their partitions.
        producer = Producer(common)
        for partition in (1, 2):
            producer.produce("t", str(partition), partition=partition)
        self.assertEqual(producer.flush(DEADLINE_S), 0)
        wait_for("both events in each group", lambda: poll() or all(it == {b"1", b"2"} for it in seen.values()))

    def test_record_that_breaks_a_schema_is_refused(self):
        node = self.node()
        node.topic("t")
        node.call("PUT", "/v1/topics/t/schemas/sold", {"properties": {"total": {"minimum": 0}}})
        producer, errors = Producer({"bootstrap.servers": node.kafka, "log_level": 0}), []
        for total in (1, -1):
            headers = {"ce_specversion": "1.0", "ce_id": str(total), "ce_source": "/shop", "ce_type": "sold"}
            headers["content-type"] = "application/json"
            value = json.dumps({"total": total})
            producer.produce("t", value, headers=headers, on_delivery=lambda error, _: errors.append(error))
            producer.flush(DEADLINE_S)
        self.assertEqual([error and error.code() for error in errors], [None, KafkaError.INVALID_RECORD])
        self.assertEqual([event["data"] for event in node.events("t")], [{"total": 1}])
