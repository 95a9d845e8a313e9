"""The official CloudEvents SDKs and the Standard Webhooks library, on both sides of a node."""

import base64
import itertools
import json
import os
import re
import threading
from datetime import UTC, datetime
from pathlib import Path

from cloudevents.core.bindings.http import HTTPMessage, from_http_event, to_binary_event, to_structured_event
from cloudevents.core.v1.event import CloudEvent
from cloudevents.v1 import conversion as older_conversion
from cloudevents.v1 import http as older
from standardwebhooks import Webhook, WebhookVerificationError
from support import DEADLINE_S, Test, event, wait_for

SCRIPT = "tests/system/edges/sdk.js"
SECRET = "whsec_" + base64.b64encode(os.urandom(32)).decode()
TIME = datetime(2024, 1, 2, 3, 4, 5, tzinfo=UTC)
COMMON = {"source": "/sdk", "type": "sdk.sent", "correlationid": "flow"}
KINDS = {
    "json": ("application/json", {"total": 42, "note": "grüße"}),
    "text": ("text/plain", "plain grüße"),
    "bytes": ("application/octet-stream", bytes([0, 255, 254])),
}
SUBJECTS = {"python": 'a "süß" 100%', "older": "a-subject", "js": "a-subject"}
MODES = ["binary", "structured"]
IDS = sorted("-".join(parts) for parts in itertools.product(SUBJECTS, MODES, KINDS))


def python_messages():
    for mode, (kind, (media_type, data)) in itertools.product(MODES, KINDS.items()):
        attributes = COMMON | {"datacontenttype": media_type}
        made = CloudEvent(
            attributes | {"id": f"python-{mode}-{kind}", "subject": SUBJECTS["python"], "time": TIME}, data
        )
        message = (to_binary_event if mode == "binary" else to_structured_event)(made)
        yield message.headers, message.body

        own = {"id": f"older-{mode}-{kind}", "subject": SUBJECTS["older"], "time": TIME.isoformat()}
        convert = older_conversion.to_binary if mode == "binary" else older_conversion.to_structured
        # Its default writes text as a JSON string whatever the type.
        headers, body = convert(older.CloudEvent(attributes | own, data), (lambda it: it) if kind == "text" else None)
        yield headers, body.encode() if isinstance(body, str) else body


class Sdks(Test):
    def test_sdks_publish_in_each_mode_and_parse_signed_webhooks_in_each_mode(self):
        node, requests = self.node(), {mode: [] for mode in MODES}
        node.call("PUT", "/v1/topics/sdk", {"partitions": 2})
        for mode, seen in requests.items():
            url = self.receiver(lambda *request, seen=seen: seen.append(request) or 200)
            sink = {"url": url, "mode": mode, "secret": SECRET, "handshake": True}
            node.call("PUT", f"/v1/topics/sdk/subscriptions/{mode}", {"sink": sink})
        for headers, body in python_messages():
            node.send("POST", "/v1/topics/sdk/events", body, headers)
        self.finish(["node", SCRIPT, "publish", f"{node.url}/v1/topics/sdk/events"])

        wait_for("the webhooks", lambda: all(len(seen) > len(IDS) for seen in requests.values()))
        for mode, (handshake, *posts) in requests.items():
            with self.subTest(mode):
                self.assertEqual(handshake[0], "OPTIONS")
                self.assertEqual({"ce-id" in headers for _, headers, _ in posts}, {mode == "binary"})
                self.check_signatures(posts)
                self.check_in_python(posts)
                self.check_in_javascript(posts)

    def check_signatures(self, posts):
        for _, headers, body in posts:
            Webhook(SECRET).verify(body, headers, json_parse=False)
            for secret, content in [(SECRET, body + b" "), ("whsec_b3RoZXI=", body)]:
                self.assertRaises(WebhookVerificationError, Webhook(secret).verify, content, headers, json_parse=False)

    def check_in_python(self, posts):
        events = [from_http_event(HTTPMessage(headers, body)) for _, headers, body in posts]
        self.assertEqual(sorted(parsed.get_id() for parsed in events), IDS)
        for parsed in events:
            sdk, _, kind = parsed.get_id().split("-")
            expected = COMMON | {"subject": SUBJECTS[sdk], "time": TIME, "datacontenttype": KINDS[kind][0]}
            self.assertEqual(parsed.get_attributes(), expected | {"id": parsed.get_id(), "specversion": "1.0"})
            self.assertEqual(parsed.get_data(), KINDS[kind][1], parsed.get_id())
        self.assertEqual(sorted(older.from_http(headers, body)["id"] for _, headers, body in posts), IDS)

    def check_in_javascript(self, posts):
        recorded = [{"headers": headers, "body": base64.b64encode(body).decode()} for _, headers, body in posts]
        events = json.loads(self.finish(["node", SCRIPT, "parse"], input=json.dumps(recorded)).stdout)
        self.assertEqual(sorted(parsed["id"] for parsed in events), IDS)
        for parsed in events:
            data = KINDS[parsed["id"].split("-")[2]][1]
            expected = COMMON | {"id": parsed["id"], "data": list(data) if isinstance(data, bytes) else data}
            self.assertEqual(datetime.fromisoformat(parsed.pop("time")), TIME)
            self.assertEqual(parsed, expected)


class Manual(Test):
    def test_manuals_verify_line_and_the_sdks_take_text_bytes_and_no_data(self):
        (line,) = re.findall(r"^Webhook\(secret\)\.verify.*", Path("docs/webhooks.md").read_text(), re.MULTILINE)
        node, posts = self.node(), []
        url = self.receiver(lambda *request: posts.append(request) or 200)
        node.call("PUT", "/v1/topics/sdk", {"partitions": 1})
        node.call("PUT", "/v1/topics/sdk/subscriptions/s", {"ordered": True, "sink": {"url": url, "secret": SECRET}})
        bare = {name: value for name, value in event("e").items() if name != "data"}
        node.publish(
            "sdk", [bare, bare | {"datacontenttype": "text/plain", "data": "hi"}, bare | {"data_base64": "/w=="}]
        )
        wait_for("the webhooks", lambda: len(posts) == 3)
        for _, headers, body in posts:
            exec(line, {"Webhook": Webhook, "secret": SECRET, "body": body, "headers": headers})
        parsed = [from_http_event(HTTPMessage(headers, body)).get_data() for _, headers, body in posts]
        self.assertEqual(parsed, [None, "hi", b"\xff"])
        self.assertEqual([older.from_http(headers, body)["id"] for _, headers, body in posts], ["e"] * 3)
        recorded = [{"headers": headers, "body": base64.b64encode(body).decode()} for _, headers, body in posts]
        events = json.loads(self.finish(["node", SCRIPT, "parse"], input=json.dumps(recorded)).stdout)
        self.assertEqual([it.get("data") or None for it in events], [None, "hi", [255]])


class Failover(Test):
    def test_ordered_webhook_loses_nothing_when_its_node_is_killed_with_requests_open(self):
        nodes, accepted, stalled, killed = self.cluster(), [], [], threading.Event()
        self.addCleanup(killed.set)

        def handle(_, headers, body):
            Webhook(SECRET).verify(body, headers)
            if len(accepted) >= 100 and not killed.is_set():
                stalled.append(headers["webhook-id"])
                killed.wait(DEADLINE_S)
                return 500
            accepted.append((int(headers["ce-id"]), headers["webhook-id"]))
            return 200

        path = "/v1/topics/orders/subscriptions/hook"
        nodes[1].call("PUT", "/v1/topics/orders", {"partitions": 4})
        nodes[1].call("PUT", path, {"ordered": True, "sink": {"url": self.receiver(handle), "secret": SECRET}})
        nodes[1].publish("orders", [event(number, f"key-{number % 10}") for number in range(300)])
        wait_for("open requests", lambda: stalled)
        nodes.pop(nodes[1].call("GET", path)["cursors"][0]["holder"]).kill()
        killed.set()

        survivor = next(iter(nodes.values()))
        wait_for("every event to be settled", lambda: survivor.call("GET", path)["lag"] == 0)
        firsts = list(dict.fromkeys(number for number, _ in accepted))
        for key in range(10):
            self.assertEqual([number for number in firsts if number % 10 == key], list(range(key, 300, 10)))
        self.assertEqual(len(set(accepted)), 300)
        self.assertLessEqual(set(stalled), {name for _, name in accepted})
