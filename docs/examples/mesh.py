"""As much of a Weirline client as shop.py needs, on the standard library alone."""

import json
import os
import urllib.error
import urllib.request
import uuid
from collections.abc import Callable
from datetime import UTC, datetime
from http.client import HTTPResponse
from typing import Any

SERVER = os.environ.get("WEIRLINE_SERVER", "http://127.0.0.1:7680")
TOKEN = os.environ.get("WEIRLINE_TOKEN", "")

Event = dict[str, Any]


def send(method: str, url: str, body: Any = None, media_type: str = "application/json") -> HTTPResponse:
    """Follows a 307 to the node that holds the cursor, and keeps the token."""
    headers = {"content-type": media_type} | ({"authorization": f"Bearer {TOKEN}"} if TOKEN else {})
    request = urllib.request.Request(url, None if body is None else json.dumps(body).encode(), headers, method=method)
    try:
        answer: HTTPResponse = urllib.request.urlopen(request)
    except urllib.error.HTTPError as refusal:
        if refusal.code == 307:
            return send(method, refusal.headers["location"], body, media_type)
        raise RuntimeError(f"{method} {url}: {refusal.read().decode()}") from None
    return answer


def call(method: str, path: str, body: Any = None) -> Any:
    with send(method, f"{SERVER}/v1/{path}", body) as answer:
        return json.load(answer)


def publish(topic: str, event: Event) -> None:
    send("POST", f"{SERVER}/v1/topics/{topic}/events", event, "application/cloudevents+json").close()


def fact(source: str, kind: str, key: str, data: Any) -> Event:
    """An event that starts a flow. Events with one key stay in order."""
    name, now = str(uuid.uuid4()), datetime.now(UTC).isoformat()
    envelope = {"specversion": "1.0", "id": name, "source": source, "type": kind, "time": now, "partitionkey": key}
    return envelope | {"correlationid": name, "data": data}


def consequence(cause: Event, source: str, kind: str, data: Any) -> Event:
    """An event in the flow of its cause.

    Its id follows from the cause's, so if the cause is delivered twice, the topic's dedup window drops the second.
    """
    carried = {name: cause[name] for name in ("tenantid", "correlationid")}
    name = str(uuid.uuid5(uuid.NAMESPACE_URL, f"{cause['id']} {kind}"))
    return fact(source, kind, cause["partitionkey"], data) | carried | {"id": name, "causationid": cause["id"]}


def pull(topic: str, subscription: str, handle: Callable[[Event], None]) -> None:
    """Consumes for ever. An event is acked only after it has been handled."""
    path = f"topics/{topic}/subscriptions/{subscription}"
    while True:
        for delivery in call("POST", f"{path}/pull", {"wait_ms": 10_000})["deliveries"]:
            handle(delivery["event"])
            call("POST", f"{path}/ack", {"delivery_ids": [delivery["delivery_id"]]})


def stream(topic: str, subscription: str, handle: Callable[[Event], None]) -> None:
    """The same, over Server-Sent Events."""
    path = f"topics/{topic}/subscriptions/{subscription}"
    while True:
        with send("GET", f"{SERVER}/v1/{path}/stream") as lines:
            for line in lines:
                message = json.loads(line[5:]) if line.startswith(b"data:") else {}
                if "delivery_id" in message:
                    handle(message["event"])
                    call("POST", f"{path}/ack", {"delivery_ids": [message["delivery_id"]]})
