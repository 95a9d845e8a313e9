"""TLS, SASL, certificates, tenants, grants, quotas and the audit trail, as Kafka's clients meet them."""

import subprocess
import time

from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic
from support import ADMIN, BINARY, DEADLINE_S, Test, wait_for
from wire import METADATA, SASL_HANDSHAKE, Wire, batch, blob, string

UNKNOWN_TOPIC, TOPIC_FORBIDDEN, SASL_FAILED = 3, 29, 58
EVERYTHING = {"*": "publish consume manage"}


class Security(Test):
    def logged_in(self, node, token, **options):
        wire = Wire(self, node.kafka)
        self.assertEqual(wire.log_in(token, **options)[0], 0)
        return wire

    def test_librdkafka_logs_in_over_tls_by_each_method(self):
        node = self.secure_node()
        node.call("PUT", "/v1/tenants/shop", {})
        _, token = node.issue("shop", EVERYTHING)
        node.issue("shop", EVERYTHING, certificate="shop")
        tls = {"bootstrap.servers": node.kafka, "ssl.ca.location": str(node.certificates / "ca.pem")}
        sasl, own = tls | {"security.protocol": "SASL_SSL"}, node.certificates / "clients/shop"
        plain = sasl | {"sasl.mechanism": "PLAIN", "sasl.username": "any", "sasl.password": token}
        bearer = sasl | {"sasl.mechanism": "OAUTHBEARER", "oauth_cb": lambda _: (token, time.time() + 3600)}
        shown = tls | {"security.protocol": "SSL", "ssl.certificate.location": f"{own}.pem"}
        admin = AdminClient(plain)
        admin.create_topics([NewTopic("t", 1)])["t"].result()
        values = [bytes([number]) * 700_000 for number in range(3)]
        for settings, value in zip([plain, bearer, shown | {"ssl.key.location": f"{own}.key"}], values, strict=True):
            producer = Producer(settings)
            producer.produce("t", value)
            self.assertEqual(producer.flush(DEADLINE_S), 0)
        consumer = Consumer(plain | {"group.id": "g", "enable.auto.commit": False})
        self.addCleanup(consumer.close)
        consumer.assign([TopicPartition("t", 0, 0)])
        self.assertTrue([message.value() for message in consumer.consume(3, DEADLINE_S)] == values)
        self.assertEqual(node.call("GET", "/v1/topics")["topics"], [], "the topic is the tenant's")

    def test_client_without_tls_at_the_https_port_is_named_in_the_log(self):
        node = self.secure_node()
        Wire(self, node.url.removeprefix("https://")).send(METADATA, 1, b"\xff" * 4)
        node.await_log(f"bootstrap.servers to {node.kafka}")

    def test_nothing_is_served_before_a_login(self):
        node = self.guarded_node("[kafka]\nlogin_timeout_ms = 2000")
        silent, asking, wrong = (Wire(self, node.kafka) for _ in range(3))
        asking.send(METADATA, 1, b"\xff" * 4)
        self.assertEqual(wrong.log_in("not-the-token")[0], SASL_FAILED)
        self.assertEqual([wire.is_closed() for wire in (asking, wrong, silent)], [True] * 3)

        node.topic("t")
        old = Wire(self, node.kafka)
        old.ask(SASL_HANDSHAKE, 0, string("PLAIN"))
        old.socket.sendall(blob(f"\0\0{ADMIN}".encode()))
        self.assertEqual((old.frame(), old.produce("t", batch([b"1"]))), (b"", (0, 0)))

    def test_grants_and_tenants_hold_and_denials_are_recorded(self):
        node = self.guarded_node()
        node.topic("t")
        node.call("PUT", "/v1/tenants/other", {})
        limited = {"grants": [{"topics": "t", "actions": ["consume"], "subscriptions": "billing"}]}
        tokens = [node.issue("default", {"t": action})[1] for action in ("publish", "consume")]
        tokens += [
            node.call("POST", "/v1/tenants/default/tokens", limited)["token"],
            node.issue("other", EVERYTHING)[1],
        ]
        wires = [self.logged_in(node, token) for token in tokens] + [self.logged_in(node, ADMIN, user="tenant:other")]
        errors = [(wire.produce("t", batch([b"1"]))[0], wire.fetch("t", 0)[0]) for wire in wires]
        denied, unknown = TOPIC_FORBIDDEN, (UNKNOWN_TOPIC, UNKNOWN_TOPIC)
        self.assertEqual(errors, [(0, denied), (denied, 0), (denied, denied), unknown, unknown])

        wildcard = self.logged_in(node, node.issue("default", {"*": "publish"})[1])
        wildcard.ask(METADATA, 1, b"\0\0\0\1" + string("new"))
        self.assertEqual([topic["name"] for topic in node.call("GET", "/v1/topics")["topics"]], ["t"])
        self.assertEqual(wires[0].log_in(ADMIN)[0], SASL_FAILED, "a connection keeps its principal")

        def trail():
            partitions = range(node.call("GET", "/v1/topics/_audit")["partitions"])
            return [event for partition in partitions for event in node.events("_audit", partition)]

        wait_for(
            "a denial", lambda: any("denied" in it["type"] and it["data"]["operation"] == "kafka" for it in trail())
        )

    def test_revocation_ends_a_waiting_fetch(self):
        node = self.guarded_node()
        node.topic("t")
        token_id, token = node.issue("default", EVERYTHING)
        wire = self.logged_in(node, token)
        wire.begin_fetch("t", 0, wait_ms=60_000)
        node.call("DELETE", f"/v1/tenants/default/tokens/{token_id}")
        self.assertTrue(wire.is_closed())

    def test_rate_quota_comes_as_a_throttle_time_and_refuses_nothing(self):
        node = self.guarded_node()
        node.call("PUT", "/v1/tenants/slow", {"quotas": {"publish_events_per_s": 100}})
        _, token = node.issue("slow", EVERYTHING)
        node.topic("t", token=token)
        wire = self.logged_in(node, token)
        self.assertEqual(wire.produce("t", batch([b"1"] * 400)), (0, 0))
        self.assertGreater(wire.throttle_ms, 0)
        self.assertEqual(wire.produce("t", batch([b"1"])), (0, 400))
        self.assertEqual(node.metric('quota_refusals_total{tenant="slow",quota="publish_events_per_s"}'), 1)

    def test_node_refuses_to_serve_other_hosts_unsecured(self):
        command = [BINARY, "serve", "--data-dir", self.folder(), "--kafka", "0.0.0.0:19092"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_S)
        self.assertNotEqual(done.returncode, 0)
        self.assertIn("node.kafka is 0.0.0.0:19092, outside the loopback range", done.stderr)
