"""One log for Kafka's clients and for those of HTTP and QUIC; and a topic's settings as both see them."""

import json

from cloudevents.core.bindings import kafka as binding
from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource, NewTopic
from support import BINARY, DEADLINE_S, Child, Test, hosts, wait_for


def event(name, **more):
    return {"specversion": "1.0", "id": str(name), "source": "/shop", "type": "sold"} | more


class BothWorlds(Test):
    def produce(self, servers, records, topic="t", **settings):
        """Gives each record's partition."""
        producer, reports = Producer({"bootstrap.servers": servers} | settings), {}
        for at, record in enumerate(records):
            producer.produce(topic, **record, on_delivery=lambda *report, at=at: reports.update({at: report}))
        producer.flush(DEADLINE_S)
        self.assertEqual([reports[at][0] for at in range(len(records))], [None] * len(records))
        return [reports[at][1].partition() for at in range(len(records))]

    def fetch(self, node, count):
        consumer = Consumer({"bootstrap.servers": node.kafka, "group.id": "g", "check.crcs": True})
        self.addCleanup(consumer.close)
        consumer.assign([TopicPartition("t", 0, 0)])
        return consumer.consume(count, DEADLINE_S)

    def command(self, node, words, **options):
        return self.finish([BINARY, *words.split(), "--server", node.url], **options)

    def test_record_comes_back_exactly_with_every_codec_and_acks(self):
        node = self.node()
        node.topic("t")
        fields = [None, b"", b"\xff\0" * 200]
        headers = [("a", b"1"), ("", None), ("a", b""), ("né e", b"\x80"), ("tenantid", b"x")]
        records = [{"key": key, "value": value, "headers": headers} for key in fields for value in fields]
        records = [record | {"timestamp": 1 + 10**at} for at, record in enumerate(records)]
        for codec, acks in [("none", 1), ("gzip", "all"), ("snappy", 1), ("lz4", "all"), ("zstd", 0)]:
            self.produce(node.kafka, records, **{"compression.type": codec, "acks": acks, "linger.ms": 100})
        fetched = [
            {"key": it.key(), "value": it.value(), "headers": it.headers(), "timestamp": it.timestamp()[1]}
            for it in self.fetch(node, 5 * len(records))
        ]
        self.assertEqual(fetched, records * 5)

    def test_cloudevents_sdk_round_trips_with_http_and_quic(self):
        node = self.node()
        node.topic("t")
        more = {
            "time": "2026-01-31T12:00:00Z",
            "datacontenttype": "application/json",
            "partitionkey": "k",
            "note": "é %",
        }
        events = [event(number, **more, data={"total": number}) for number in range(4)]
        headers = {"content-type": b"application/cloudevents+json"}
        in_sdk = [
            binding.from_kafka_event(binding.KafkaMessage(headers, None, json.dumps(it).encode())) for it in events
        ]
        messages = [binding.to_binary_event(in_sdk[0]), binding.to_structured_event(in_sdk[1])]
        self.produce(node.kafka, [{"key": it.key, "value": it.value, "headers": it.headers} for it in messages])
        node.publish("t", events[2:3])
        self.command(node, "publish t", input=json.dumps(events[3]))

        self.assertEqual(node.events("t"), events)
        self.command(node, "subscription create t s --start earliest")
        over_quic = self.command(node, "consume t --subscription s --max 4")
        self.assertEqual([json.loads(line) for line in over_quic.splitlines()], events)
        messages = [binding.KafkaMessage(dict(it.headers()), it.key(), it.value()) for it in self.fetch(node, 4)]
        for found, expected in zip(map(binding.from_kafka_event, messages), in_sdk, strict=True):
            self.assertEqual(
                (found.get_attributes(), found.get_data()), (expected.get_attributes(), expected.get_data())
            )

    def test_filters_and_trace_work_on_ordinary_records(self):
        node = self.node()
        node.topic("t")
        node.call("PUT", "/v1/topics/t/subscriptions/eu", {"filters": [{"exact": {"region": "eu"}}]})
        headers = [{"correlation-id": "order-1", "region": region} for region in ("us", "eu")]
        self.produce(node.kafka, [{"value": str(at), "headers": it} for at, it in enumerate(headers)])
        self.assertEqual(json.loads(self.command(node, "consume t --subscription eu --max 1"))["data"], 1)
        self.assertEqual(self.command(node, "trace order-1").count("kafka.record"), 2)

    def test_records_are_found_by_id_and_one_for_later_is_refused(self):
        node = self.node()
        node.topic("t")
        headers = {f"ce_{name}": value for name, value in event("due").items()}
        past, future = (headers | {"ce_deliverafter": f"{year}-01-01T00:00:00Z"} for year in (2001, 2999))
        self.produce(node.kafka, [{"value": "plain"}, {"value": "past", "headers": past}])
        producer, errors = Producer({"bootstrap.servers": node.kafka}), []
        producer.produce("t", "future", headers=future, on_delivery=lambda error, _: errors.append(error))
        producer.flush(DEADLINE_S)
        self.assertEqual([error and error.code() for error in errors], [KafkaError.INVALID_RECORD])
        answers = [node.call("GET", f"/v1/topics/t/events?id={stored['id']}") for stored in node.events("t")]
        self.assertEqual([[found["offset"] for found in answer["events"]] for answer in answers], [[0], [1]])

    def test_producers_agree_on_a_topics_hash_and_one_that_does_not_ends_the_order_by_key(self):
        node, keys = self.node(), ["a", "ab", "abc", "abcd", "order-42", "schlüssel", "k" * 31]
        records, events = [{"key": key} for key in keys], [event(key, partitionkey=key) for key in keys]
        for topic, partitioner in [("murmur2", "murmur2_random"), ("crc32", "consistent_random")]:
            node.topic(topic, partitions=7, key_hash=topic)
            chosen = self.produce(node.kafka, records, topic, partitioner=partitioner)
            self.assertEqual([result["partition"] for result in node.publish(topic, events)["results"]], chosen)
            self.command(node, f"publish {topic}", input="\n".join(map(json.dumps, events)))
            shown = node.call("GET", f"/v1/topics/{topic}")
            ends = [state["end_offset"] for state in shown["partition_states"]]
            self.assertEqual((shown["order"], ends), ("key", [3 * chosen.count(at) for at in range(7)]))
        self.assertEqual(self.produce(node.kafka, records, "murmur2"), chosen, "its choice stands")
        self.assertEqual(node.call("GET", "/v1/topics/murmur2")["order"], "partition")
        self.assertEqual(node.call("PUT", "/v1/topics/crc32", {"key_hash": "xxh3"})["order"], "partition")

    def test_admin_client_sets_and_reads_a_topics_settings(self):
        node = self.node(cores=2)
        admin, resource = AdminClient({"bootstrap.servers": node.kafka}), ConfigResource("topic", "t")
        self.assertEqual([broker.id for broker in admin.describe_cluster().result().nodes], [1000, 1001])

        def create(*topic, **options):
            error = admin.create_topics([NewTopic(*topic, **options)])[topic[0]].exception()
            return error and error.args[0].code()

        self.assertIsNone(create("t", 2, config={"retention.bytes": "1000000", "segment.ms": "1"}))
        errors = [
            create("t", 2),
            create("u", 2, 3),
            create("_u", 1),
            create("u", 1, config={"cleanup.policy": "shred"}),
        ]
        codes = ["TOPIC_ALREADY_EXISTS", "INVALID_REPLICATION_FACTOR", "TOPIC_EXCEPTION", "INVALID_CONFIG"]
        self.assertEqual(errors, [getattr(KafkaError, code) for code in codes])
        forever = ConfigEntry("retention.ms", "-1", incremental_operation=AlterConfigOpType.SET)
        admin.incremental_alter_configs([ConfigResource("topic", "t", incremental_configs=[forever])])[
            resource
        ].result()
        shown, configs = node.call("GET", "/v1/topics/t"), admin.describe_configs([resource])[resource].result()
        self.assertEqual(
            [shown[name] for name in ("retention_ms", "retention_bytes", "key_hash")], [None, 2_000_000, "murmur2"]
        )
        self.assertEqual([configs[name].value for name in ("retention.ms", "retention.bytes")], ["-1", "1000000"])

    def test_records_are_fetched_and_found_by_time_in_the_archive(self):
        node = self.node(f'[archive]\nurl = "file://{self.folder()}"\n')
        admin = AdminClient({"bootstrap.servers": node.kafka})
        tiered = {"remote.storage.enable": "true", "local.retention.ms": "0"}
        admin.create_topics([NewTopic("t", 1, config=tiered)])["t"].result()
        records = [{"key": b"\xff", "value": b"%d" % at, "timestamp": 1000 + at} for at in range(60)]
        self.produce(node.kafka, records[:50])

        def is_archived():
            return node.call("GET", "/v1/topics/t")["partition_states"][0]["local_start_offset"] == 50

        wait_for("the records to leave the disk", is_archived)
        node.topic("t", local_retention_ms=3_600_000)
        self.produce(node.kafka, records[50:])
        fetched = [
            {"key": it.key(), "value": it.value(), "timestamp": it.timestamp()[1]} for it in self.fetch(node, 60)
        ]
        self.assertEqual(fetched, records)
        consumer = Consumer({"bootstrap.servers": node.kafka, "group.id": "g"})
        self.addCleanup(consumer.close)
        self.assertEqual(consumer.get_watermark_offsets(TopicPartition("t", 0), DEADLINE_S), (0, 60))
        self.assertEqual(consumer.offsets_for_times([TopicPartition("t", 0, 1017)], DEADLINE_S)[0].offset, 17)

    def test_transactional_producer_is_told_at_once(self):
        producer = Producer({"bootstrap.servers": self.node().kafka, "transactional.id": "x", "log_level": 0})
        with self.assertRaises(KafkaException) as refusal:
            producer.init_transactions(DEADLINE_S)
        self.assertIn("does not support transactions", str(refusal.exception))
        self.assertTrue(refusal.exception.args[0].fatal())

    def test_local_cluster_serves_kafka_and_makes_a_topic_at_its_first_use(self):
        first, *_ = next(hosts), next(hosts), next(hosts)
        ports = [f"--{name}={first}:{port}" for name, port in [("http", 17680), ("quic", 17700), ("peer", 17900)]]
        command = [BINARY, "serve", "--local-cluster", "3", "--data-dir", self.folder(), f"--kafka={first}:19092"]
        cluster = Child(self, command + ports)
        self.addCleanup(cluster.stop)
        wait_for("the cluster", lambda: cluster.assert_running() or cluster.out.read_text().count("Kafka 127.") == 3)
        self.produce(f"{first}:19092", [{"value": "1"}])
        partitions = AdminClient({"bootstrap.servers": f"{first}:19092"}).list_topics().topics["t"].partitions
        self.assertEqual([sorted(it.replicas) for it in partitions.values()], [[1000, 2000, 3000]] * 8)
