"""Share groups through librdkafka's ShareConsumer: acks, retries and dead letters of a subscription."""

from collections import Counter

from confluent_kafka import AcknowledgeType, KafkaError, Producer, ShareConsumer
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource
from support import DEADLINE_S, Test, wait_for

SUBSCRIPTION = "/v1/topics/t/subscriptions/g"


def produce(node, numbers, topic="t", partitions=1):
    producer = Producer({"bootstrap.servers": node.kafka, "log_level": 0})
    for number in numbers:
        producer.produce(topic, str(number), f"key-{number}", number % partitions, headers=[("seen by", b"\xff")])
    assert producer.flush(DEADLINE_S) == 0


def backlog(node):
    view = node.call("GET", SUBSCRIPTION)
    return view["lag"], view["dead_letters"]


class Shares(Test):
    def member(self, node, topics=("t",), **settings):
        consumer = ShareConsumer({"bootstrap.servers": node.kafka, "group.id": "g", "log_level": 0} | settings)
        self.addCleanup(consumer.close)
        consumer.subscribe(list(topics))
        return consumer

    def test_members_with_default_settings_share_all_topics_from_their_ends_on_every_core(self):
        node, seen = self.node(cores=2), Counter()
        for name in ("t", "u"):
            node.topic(name, partitions=2)
        produce(node, [1000])
        members = [self.member(node, ("t", "u")) for _ in range(3)]

        def poll():
            for message in (message for member in members for message in member.poll(0.05)):
                number = int(message.value())
                self.assertEqual((message.key(), message.headers()), (b"key-%d" % number, [("seen by", b"\xff")]))
                seen[number] += 1

        wait_for("the group", lambda: poll() or node.call("GET", "/v1/topics/u/subscriptions")["subscriptions"])
        produce(node, range(100), "t", 2)
        produce(node, range(100, 200), "u", 2)
        wait_for("all to be accepted", lambda: poll() or (len(seen) == 200 and backlog(node) == (0, 0)))
        self.assertEqual(seen, Counter(range(200)))

    def test_release_is_a_retry_and_a_reject_or_the_last_release_a_dead_letter(self):
        node, seen, records = self.node(), [], set()
        node.topic("t")
        node.call("PUT", SUBSCRIPTION, {"max_attempts": 3, "backoff_ms": [10]})
        produce(node, range(3))
        member = self.member(node, **{"share.acknowledgement.mode": "explicit"})
        verdicts = [AcknowledgeType.ACCEPT, AcknowledgeType.RELEASE, AcknowledgeType.REJECT]

        def work():
            for message in member.poll(0.1):
                seen.append((message.offset(), message.delivery_count()))
                records.add((message.offset(), message.key(), tuple(message.headers()), message.timestamp()))
                member.acknowledge(message, verdicts[message.offset()])
            self.assertEqual([error for error in member.commit_sync().values() if error], [])
            return backlog(node) == (0, 2)

        wait_for("two dead letters", work)
        self.assertEqual(sorted(seen), [(0, 1), (1, 1), (1, 2), (1, 3), (2, 1)])
        letters = node.call("GET", f"{SUBSCRIPTION}/dead-letters")["dead_letters"]
        reasons = [(it["offset"], it["attempts"], it["reason"]) for it in letters]
        self.assertEqual(reasons, [(1, 3, "the consumer released it"), (2, 1, "the consumer rejected it")])

        node.call("POST", f"{SUBSCRIPTION}/dead-letters/replay", {})
        verdicts = [AcknowledgeType.ACCEPT] * 3
        wait_for("the replays to be accepted", lambda: work() or backlog(node) == (0, 0))
        self.assertEqual(len(records), 3, "a replay has the key, the headers and the timestamp of its record")

    def test_groups_settings_make_its_subscription_and_change_it(self):
        node = self.node()
        node.topic("t")
        produce(node, [0])
        admin = AdminClient({"bootstrap.servers": node.kafka, "log_level": 0})

        def alter(name, value):
            entry = ConfigEntry(f"share.{name}", value, incremental_operation=AlterConfigOpType.SET)
            resource = ConfigResource("group", "g", incremental_configs=[entry])
            error = admin.incremental_alter_configs([resource])[resource].exception(DEADLINE_S)
            return error and error.args[0].code()

        self.assertEqual([alter("auto.offset.reset", "earliest"), alter("delivery.count.limit", "2")], [None, None])
        self.assertEqual([alter("record.lock.duration.ms", "5"), alter("other", "1")], [KafkaError.INVALID_CONFIG] * 2)
        member = self.member(node)
        wait_for("the event from before the group", lambda: member.poll(0.1))
        self.assertIsNone(alter("record.lock.duration.ms", "15000"))
        view = node.call("GET", SUBSCRIPTION)
        self.assertEqual((view["max_attempts"], view["ack_timeout_ms"]), (2, 15000))
        (described,) = admin.describe_configs([ConfigResource("group", "g")]).values()
        self.assertEqual(described.result(DEADLINE_S)["share.auto.offset.reset"].value, "earliest")

    def test_what_a_member_holds_when_it_closes_goes_to_another_with_no_attempt_counted(self):
        node = self.node()
        node.topic("t")
        node.call("PUT", SUBSCRIPTION, {"ack_timeout_ms": 3_600_000})
        produce(node, [0])
        leaver = self.member(node, **{"share.acknowledgement.mode": "explicit"})
        wait_for("the event", lambda: leaver.poll(0.1))
        leaver.close()
        heir = self.member(node)
        self.assertEqual([it.delivery_count() for it in wait_for("the event again", lambda: heir.poll(0.1))], [1])

    def test_group_on_three_nodes_accepts_everything_although_one_is_killed(self):
        nodes, seen = self.cluster(), set()
        nodes[1].topic("t", partitions=3)
        nodes[1].call("PUT", SUBSCRIPTION, {"ack_timeout_ms": 3000, "backoff_ms": [10]})
        member = self.member(nodes[1], **{"max.poll.records": 20})

        def has_settled(count):
            seen.update(int(message.value()) for message in member.poll(0.1))
            return len(seen) >= count and (count < 300 or backlog(nodes[1]) == (0, 0))

        produce(nodes[1], range(300), partitions=3)
        wait_for("some events", lambda: has_settled(50))
        nodes[2].kill()
        wait_for("all events", lambda: has_settled(300))
