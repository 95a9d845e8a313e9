"""Consumer groups through librdkafka: both protocols, static members, commits, the admin requests and the lag."""

from confluent_kafka import Consumer, ConsumerGroupState, ConsumerGroupTopicPartitions, KafkaError, TopicPartition
from confluent_kafka.admin import AdminClient
from support import BINARY, DEADLINE_S, Test, wait_for

PROTOCOLS = {
    "classic": {"partition.assignment.strategy": "cooperative-sticky", "heartbeat.interval.ms": 200},
    "consumer": {"group.protocol": "consumer"},
}


def events(count):
    return [{"specversion": "1.0", "id": str(number), "source": "/test", "type": "step"} for number in range(count)]


class Member:
    """It notes what it is given, and what is taken from it."""

    def __init__(self, test, node, group, topic="t", **settings):
        self.consumer = Consumer({"bootstrap.servers": node.kafka, "group.id": group, "log_level": 0} | settings)
        self.held, self.revoked, self.errors = set(), [], []
        test.addCleanup(self.consumer.close)
        self.consumer.subscribe([topic], on_assign=self.assign, on_revoke=self.revoke)

    def assign(self, _, partitions):
        self.held |= {(it.topic, it.partition) for it in partitions}

    def revoke(self, _, partitions):
        self.revoked += partitions
        self.held -= {(it.topic, it.partition) for it in partitions}

    def poll(self):
        if (message := self.consumer.poll(0)) is not None and message.error():
            self.errors.append(message.error().code())


def settle(members, counts):
    def have_their_shares():
        for member in members:
            member.poll()
        held = [partition for member in members for partition in member.held]
        assert len(held) == len(set(held)), "a partition has two owners"
        return [len(member.held) for member in members] == counts

    wait_for(f"the members to have {counts} partitions", have_their_shares)


def outcome(futures):
    """The one result, or its error code."""
    (future,) = futures.values()
    return future.exception(DEADLINE_S).args[0].code() if future.exception(DEADLINE_S) else future.result()


class Groups(Test):
    def start(self):
        node = self.node("[groups]\ninitial_delay_ms = 0\n", cores=2)
        node.topic("t", partitions=4)
        return node, AdminClient({"bootstrap.servers": node.kafka, "log_level": 0})

    def test_newcomer_takes_only_its_share_and_the_group_is_described_listed_and_deleted(self):
        node, admin = self.start()
        for name, settings in PROTOCOLS.items():
            with self.subTest(name):
                first = Member(self, node, name, **settings)
                settle([first], [4])
                second = Member(self, node, name, **settings)
                settle([first, second], [2, 2])
                self.assertEqual(len(first.revoked), 2)
                group = outcome(admin.describe_consumer_groups([name]))
                self.assertEqual((group.type.name.lower(), group.state), (name, ConsumerGroupState.STABLE))
                self.assertEqual([len(it.assignment.topic_partitions) for it in group.members], [2, 2])
                listed = admin.list_consumer_groups(states={ConsumerGroupState.STABLE}).result(DEADLINE_S)
                self.assertEqual(([it.group_id for it in listed.valid], listed.errors), ([name], []))
                self.assertEqual(outcome(admin.delete_consumer_groups([name])), KafkaError.NON_EMPTY_GROUP)
                second.consumer.close()
                settle([first], [4])
                first.consumer.close()
                self.assertIsNone(outcome(admin.delete_consumer_groups([name])))
                self.assertEqual(outcome(admin.delete_consumer_groups([name])), KafkaError.GROUP_ID_NOT_FOUND)

    def test_static_member_restarts_and_so_does_the_node_while_the_other_keeps_its_partitions(self):
        node, _ = self.start()
        for name, settings in PROTOCOLS.items():
            with self.subTest(name):
                one, other = (Member(self, node, name, **settings, **{"group.instance.id": it}) for it in "ab")
                settle([one, other], [2, 2])
                held, one.revoked = set(other.held), []
                other.consumer.close()
                node.restart()
                back = Member(self, node, name, **settings, **{"group.instance.id": "b"})
                settle([one, back], [2, 2])
                self.assertEqual((back.held, one.revoked), (held, []))

    def test_pattern_gains_a_topic_that_is_made_later(self):
        node, _ = self.start()
        member = Member(self, node, "g", "^t.*", **PROTOCOLS["consumer"])
        settle([member], [4])
        for name in ("other", "two"):
            node.topic(name)
        settle([member], [5])
        self.assertIn(("two", 0), member.held)

    def test_commit_keeps_its_metadata_and_epoch_through_a_kill_and_shows_as_lag(self):
        node, admin = self.start()
        node.topic("one")
        node.publish("one", events(5))
        commit = TopicPartition("one", 0, 2, "noted é", 1)
        outcome(admin.alter_consumer_group_offsets([ConsumerGroupTopicPartitions("g", [commit])]))
        node.restart()
        admin = AdminClient({"bootstrap.servers": node.kafka, "log_level": 0})
        (found,) = outcome(admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions("g")])).topic_partitions
        self.assertEqual((found.topic, found.offset, found.metadata, found.leader_epoch), ("one", 2, "noted é", 1))
        table = self.finish([BINARY, "subscription", "list", "one", "--server", node.url])
        self.assertEqual(table.splitlines()[1].split(), ["g", "kafka_group", "0", "3", "-"])
        self.assertEqual(node.metric('group_lag_events{tenant="default",topic="one",group="g"}'), 3)

    def test_token_joins_only_the_groups_that_its_grant_names(self):
        node = self.guarded_node()
        node.topic("t")
        grant = {"topics": "t", "subscriptions": "billing*", "actions": ["consume"]}
        token = node.call("POST", "/v1/tenants/default/tokens", {"grants": [grant]})["token"]
        login = {"security.protocol": "sasl_plaintext", "sasl.mechanism": "PLAIN", "sasl.username": "any"}
        allowed, refused = (Member(self, node, it, **login, **{"sasl.password": token}) for it in ("billing", "audit"))
        settle([allowed], [1])
        wait_for("a refusal", lambda: refused.poll() or refused.errors)
        self.assertEqual(refused.errors[0], KafkaError.GROUP_AUTHORIZATION_FAILED)
