"""A small system on Weirline. README.md has its picture. Each function below would be a service of its own.

    python shop.py

It reads WEIRLINE_SERVER and WEIRLINE_TOKEN, places two orders, and prints what the consumers make of them.
"""

import base64
import hmac
import json
import queue
import secrets
import threading
import time
import urllib.request
from collections.abc import Callable
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import mesh
from mesh import Event

ORDERS = {"A-1": 4200, "A-2": 1900}
WEBHOOK_KEY, PROVIDER_KEY = secrets.token_bytes(32), secrets.token_bytes(32)
reports: queue.Queue[str] = queue.Queue()


# The orders domain


def place_order(tenant: str, order: str, cents: int) -> None:
    mesh.publish("shop.orders", mesh.fact("/orders", "order.placed", order, {"cents": cents}) | {"tenantid": tenant})


def confirm_order(captured: Event) -> None:
    mesh.publish("shop.orders", mesh.consequence(captured, "/orders", "order.confirmed", {}))


# The payments domain, and its integration service


def request_payment(placed: Event, integration_url: str) -> None:
    requested = mesh.consequence(placed, "/payments", "payment.requested", placed["data"])
    mesh.publish("shop.payments", requested)
    # The provider hands this back untouched, which is how the flow goes on after leaving the mesh.
    metadata = {name: requested[name] for name in ("id", "tenantid", "correlationid", "partitionkey")}
    charge_at_provider(requested["data"]["cents"], metadata, integration_url)


def translate_provider_webhook(headers: Message, body: bytes) -> int:
    """Nobody else learns the provider's format. The 204 goes out only once the fact is durable."""
    if not hmac.compare_digest(headers.get("provider-signature", ""), hmac.digest(PROVIDER_KEY, body, "sha256").hex()):
        return 401
    notice = json.loads(body)
    if notice["state"] == "SETTLED":
        data = {"cents": notice["amt"]}
        mesh.publish("shop.payments", mesh.consequence(notice["metadata"], "/payments", "payment.captured", data))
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


def analyse(captured: Event, takings: dict[str, int]) -> None:
    # Kept by id, so that an event that comes twice counts once.
    takings[captured["id"]] = captured["data"]["cents"]
    reports.put(f"analytics: {sum(takings.values())} cents taken")


def audit(event: Event) -> None:
    flow, name, cause = (event.get(name, "-")[:8] for name in ("correlationid", "id", "causationid"))
    reports.put(f"audit: {event['type']:17} tenant={event['tenantid']} flow={flow} id={name} cause={cause}")


# The wiring


def start(work: Callable[..., None], *arguments: Any) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


def listen(handle: Callable[[Message, bytes], int]) -> str:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            self.send_response(handle(self.headers, self.rfile.read(int(self.headers["content-length"]))))
            self.end_headers()

        def log_message(self, format: str, *arguments: Any) -> None:
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    start(server.serve_forever)
    return f"http://127.0.0.1:{server.server_port}/"


def subscribe(topic: str, name: str, types: str, **settings: Any) -> tuple[str, str]:
    mesh.call("PUT", f"topics/{topic}/subscriptions/{name}", {"filters": [{"prefix": {"type": types}}]} | settings)
    return topic, name


def main() -> None:
    topics = ["shop.orders", "shop.payments"]
    for topic in topics:
        mesh.call("PUT", f"topics/{topic}", {"dedup_window_ms": 600_000, "required_attributes": ["correlationid"]})
    try:
        run()
    finally:
        # The consumers end with their subscriptions.
        threading.excepthook = lambda _: None
        for topic in topics:
            mesh.send("DELETE", f"{mesh.SERVER}/v1/topics/{topic}").close()


def run() -> None:
    integration_url = listen(translate_provider_webhook)
    takings: dict[str, int] = {}
    sink = {"url": listen(notify), "mode": "structured", "secret": "whsec_" + base64.b64encode(WEBHOOK_KEY).decode()}
    subscribe("shop.orders", "notification", "order.confirmed", sink=sink)
    start(
        mesh.pull,
        *subscribe("shop.orders", "payments", "order.placed"),
        lambda it: request_payment(it, integration_url),
    )
    start(mesh.pull, *subscribe("shop.payments", "orders", "payment.captured"), confirm_order)
    start(mesh.pull, *subscribe("shop.payments", "analytics", "payment.captured"), lambda it: analyse(it, takings))
    start(mesh.stream, *subscribe("shop.orders", "audit", "order."), audit)
    start(mesh.stream, *subscribe("shop.payments", "audit", "payment."), audit)

    tenant = mesh.call("GET", "whoami")["tenant"]
    for order, cents in ORDERS.items():
        place_order(tenant, order, cents)
    # Each order makes four facts, a notification and a figure.
    for _ in range(6 * len(ORDERS)):
        print(reports.get(timeout=60))


if __name__ == "__main__":
    main()
