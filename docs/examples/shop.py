"""A small system on Weirline. README.md has its picture. Each function below would be a service of its own.

    python shop.py [TENANT]

It reads WEIRLINE_SERVER and WEIRLINE_TOKEN, places two orders, and prints what the consumers make of them.
"""

import base64
import hmac
import json
import queue
import secrets
import sys
import threading
import time
import urllib.request
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import weirline
from weirline import Event, Job

ORDERS = {"A-1": 4200, "A-2": 1900}
WEBHOOK_KEY, PROVIDER_KEY = secrets.token_bytes(32), secrets.token_bytes(32)
reports: queue.Queue[str] = queue.Queue()


client = weirline.Client()


def consequence(cause: Event, source: str, kind: str, data: Any) -> Event:
    """Its id follows from the cause's, so if the cause is delivered twice, the dedup window drops the second."""
    name = uuid.uuid5(uuid.NAMESPACE_URL, f"{cause['id']} {kind}")
    carried = {"tenantid": cause["tenantid"], "partitionkey": cause["partitionkey"]}
    return {"id": str(name), "source": source, "type": kind, "data": data} | carried


# The orders domain


def place_order(tenant: str, order: str, cents: int) -> None:
    placed = {"source": "/orders", "type": "order.placed", "partitionkey": order, "data": {"cents": cents}}
    client.publish("shop.orders", placed | {"tenantid": tenant, "correlationid": uuid.uuid4()})


def confirm_order(captured: Job) -> None:
    client.publish("shop.orders", consequence(captured.event, "/orders", "order.confirmed", {}))


# The payments domain, and its integration service


def request_payment(placed: Job, integration_url: str) -> None:
    requested = consequence(placed.event, "/payments", "payment.requested", placed.data)
    client.publish("shop.payments", requested)
    # The provider hands this back untouched, which is how the flow goes on after leaving the mesh.
    metadata = requested | {"correlationid": placed.event["correlationid"]}
    charge_at_provider(placed.data["cents"], metadata, integration_url)


def translate_provider_webhook(headers: Message, body: bytes) -> int:
    """Nobody else learns the provider's format. The 204 goes out only once the fact is durable."""
    if not hmac.compare_digest(headers.get("provider-signature", ""), hmac.digest(PROVIDER_KEY, body, "sha256").hex()):
        return 401
    notice = json.loads(body)
    if notice["state"] == "SETTLED":
        requested = notice["metadata"]
        captured = consequence(requested, "/payments", "payment.captured", {"cents": notice["amt"]})
        flow = {"correlationid": requested["correlationid"], "causationid": requested["id"]}
        client.publish("shop.payments", captured | flow)
    return 204


def charge_at_provider(cents: int, metadata: Event, callback_url: str) -> None:
    """Stands in for an outside company, which knows nothing of CloudEvents."""
    body = json.dumps({"state": "SETTLED", "amt": cents, "metadata": metadata}).encode()
    headers = {"provider-signature": hmac.digest(PROVIDER_KEY, body, "sha256").hex()}
    urllib.request.urlopen(urllib.request.Request(callback_url, body, headers)).close()


# The consumers


def notify(headers: Message, body: bytes) -> int:
    """A webhook, checked by Standard Webhooks."""
    sent_at = headers.get("webhook-timestamp", "")
    signed = f"{headers['webhook-id']}.{sent_at}.".encode() + body
    expected = "v1," + base64.b64encode(hmac.digest(WEBHOOK_KEY, signed, "sha256")).decode()
    if not hmac.compare_digest(headers.get("webhook-signature", ""), expected) or abs(time.time() - int(sent_at)) > 300:
        return 401
    reports.put(f"notification: order {json.loads(body)['partitionkey']} is confirmed")
    return 204


def analyse(captured: Job, takings: dict[str, int]) -> None:
    # Kept by id, so that an event that comes twice counts once.
    takings[captured.event["id"]] = captured.data["cents"]
    reports.put(f"analytics: {sum(takings.values())} cents taken")


def audit(job: Job) -> None:
    event = job.event
    flow, name, cause = (event.get(name, "-")[:8] for name in ("correlationid", "id", "causationid"))
    reports.put(f"audit: {event['type']:17} tenant={event['tenantid']} flow={flow} id={name} cause={cause}")


# The wiring


def listen(handle: Callable[[Message, bytes], int]) -> str:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            self.send_response(handle(self.headers, self.rfile.read(int(self.headers["content-length"]))))
            self.end_headers()

        def log_message(self, format: str, *arguments: Any) -> None:
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}/"


def work(topic: str, name: str, types: str, handler: Callable[[Job], None]) -> weirline.Worker:
    client.create_subscription(topic, name, filters=[{"prefix": {"type": types}}])
    return client.worker(topic, name, handler, concurrency=1)


def main() -> None:
    with ExitStack() as stack:
        for topic in ["shop.orders", "shop.payments"]:
            client.create_topic(topic, dedup_window_ms=600_000, required_attributes=["correlationid"])
            stack.callback(client.delete_topic, topic)
        run(stack, sys.argv[1] if len(sys.argv) > 1 else "default")


def run(stack: ExitStack, tenant: str) -> None:
    integration_url = listen(translate_provider_webhook)
    takings: dict[str, int] = {}
    sink = {"url": listen(notify), "mode": "structured", "secret": "whsec_" + base64.b64encode(WEBHOOK_KEY).decode()}
    client.create_subscription(
        "shop.orders", "notification", filters=[{"exact": {"type": "order.confirmed"}}], sink=sink
    )
    for worker in [
        work("shop.orders", "payments", "order.placed", lambda job: request_payment(job, integration_url)),
        work("shop.payments", "orders", "payment.captured", confirm_order),
        work("shop.payments", "analytics", "payment.captured", lambda job: analyse(job, takings)),
        work("shop.orders", "audit", "order.", audit),
        work("shop.payments", "audit", "payment.", audit),
    ]:
        stack.enter_context(worker)

    for order, cents in ORDERS.items():
        place_order(tenant, order, cents)
    # Each order makes four facts, a notification and a figure.
    for _ in range(6 * len(ORDERS)):
        print(reports.get(timeout=60))


if __name__ == "__main__":
    main()
