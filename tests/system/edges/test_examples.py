"""The examples of docs/examples, run as their README says."""

import json
import sys
import unittest
from pathlib import Path

from support import Child, Test, event

GITHUB_EVENTS = Path("../shared/data/github-events/events.jsonl")
PRODUCER = [sys.executable, "docs/examples/quic_producer.py"]


def own_events():
    kinds = [{"data": {"text": "é" * 3000}}, {"data": None, "count": -3}, {"data_base64": "AP8=", "urgent": True}, {}]
    for number in range(200):
        made = event(number, f"key-{number % 7}") | {"time": "2024-01-02T03:04:05.60+01:00"}
        del made["data"]
        if number % 5 == 0:
            del made["partitionkey"]
        yield made | kinds[number % 4]


def by_key(events):
    keys = {}
    for made in events:
        keys.setdefault(made.get("partitionkey", made["id"]), []).append(made)
    return keys


class Examples(Test):
    def secured_node(self):
        """With the token of a tenant that is not the default."""
        file = self.folder() / "admin.token"
        file.write_text("a-long-enough-secret-for-the-administrator")
        settings = "[quic]\nwindow_batches = 2\n"
        node = self.node(f'[auth]\nadmin_token_file = "{file}"\n{settings}')
        node.token = file.read_text()
        node.call("PUT", "/v1/tenants/acme", {})
        grants = [{"topics": "*", "actions": ["publish", "consume", "manage"]}]
        node.token = node.call("POST", "/v1/tenants/acme/tokens", {"grants": grants})["token"]
        return node

    def check_producer(self, node, file):
        events = [json.loads(line) for line in file.read_text("utf-8-sig").split("\n") if line]
        node.call("PUT", "/v1/topics/github", {"dedup_window_ms": 600_000})
        done = self.finish([*PRODUCER, "github", file], env=node.environment())
        self.assertEqual(done.stdout, f"published {len(events)} events\n")
        self.assertEqual(by_key(node.stored("github")), by_key(events))
        # They are found again only if each went to the partition that the broker itself would choose.
        self.assertTrue(all(result["duplicate"] for result in node.publish("github", events)["results"]))

    @unittest.skipUnless(GITHUB_EVENTS.exists(), f"needs {GITHUB_EVENTS}")
    def test_aioquic_producer_streams_the_github_events_unchanged_to_each_leader(self):
        self.check_producer(self.cluster()[1], GITHUB_EVENTS)

    def test_aioquic_producer_keeps_every_kind_of_data_within_a_small_window_and_shows_a_refusal(self):
        node, file = self.secured_node(), self.folder() / "events.jsonl"
        file.write_text("\ufeff" + "".join(json.dumps(made) + "\r\n" for made in own_events()))
        self.check_producer(node, file)
        self.assertIn("no topic", self.finish([*PRODUCER, "absent", file], 1, env=node.environment()).stderr)
        file.write_text("\n# a comment\n")
        self.assertIn("line 2 is", self.finish([*PRODUCER, "github", file], 1, env=node.environment()).stderr)

    def test_javascript_replier_answers_a_request(self):
        node = self.secured_node()
        node.call("PUT", "/v1/topics/echo", {"partitions": 1})
        node.call("PUT", "/v1/topics/echo/subscriptions/replier", {})
        Child(self, ["node", "docs/examples/replier.js", "echo", "replier"], env=node.environment())
        path = "/v1/topics/echo/requests?timeout_ms=100000"
        reply = node.call("POST", path, event("asked") | {"data": ["hello"]}, "application/cloudevents+json")
        self.assertEqual((reply["causationid"], reply["data"]), ("asked", ["hello"]))
