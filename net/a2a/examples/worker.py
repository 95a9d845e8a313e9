#!/usr/bin/env python3
"""A worker of the A2A agent `counter`, over plain HTTP and with the standard library alone.

It counts aloud to the number in a message, and asks for one if there is none. Several can run at once.

    weirline agent create counter
    python3 worker.py [SERVER...]

The token, if one is needed, is taken from WEIRLINE_TOKEN.
"""

import http.client
import json
import os
import sys
import time
import urllib.error
import urllib.request
import uuid
from collections.abc import Iterator
from typing import Any

AGENT = "counter"
TOPIC = f"/v1/topics/a2a-tasks.{AGENT}"
WORKERS = f"{TOPIC}/subscriptions/workers"

Json = dict[str, Any]


class Mesh:
    """Requests that follow redirects with their token, and move on to the next server when one fails."""

    def __init__(self, servers: list[str], token: str | None) -> None:
        self.servers = servers
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}

    def call(self, path: str, body: Json | None = None, media_type: str = "application/json") -> Json:
        data = None if body is None else json.dumps(body).encode()
        url = self.servers[0] + path
        while True:
            request = urllib.request.Request(url, data, {**self.headers, "Content-Type": media_type})
            try:
                with urllib.request.urlopen(request, timeout=30) as response:
                    answer: Json = json.load(response)
                    return answer
            except urllib.error.HTTPError as error:
                if error.code == 307:
                    url = error.headers["Location"]
                    continue
                if error.code not in (429, 503):
                    raise
            except (OSError, http.client.HTTPException):
                self.servers.append(self.servers.pop(0))
            time.sleep(0.2)
            url = self.servers[0] + path


def count(message: Json) -> Iterator[tuple[str, Json]]:
    """The agent itself: it yields the type and data of each report."""
    words = " ".join(part.get("text", "") for part in message["parts"]).split()
    last = next((int(word) for word in words if word.isdecimal()), None)
    if last is None:
        question = {"parts": [{"text": "How far shall I count?"}]}
        yield "a2a.status", {"state": "TASK_STATE_INPUT_REQUIRED", "message": question}
        return
    yield "a2a.status", {"state": "TASK_STATE_WORKING"}
    for number in range(1, last + 1):
        artifact = {"artifactId": "numbers", "parts": [{"text": f"{number} "}]}
        yield "a2a.artifact", {"artifact": artifact, "append": number > 1, "lastChunk": number == last}
        time.sleep(0.1)
    yield "a2a.status", {"state": "TASK_STATE_COMPLETED"}


def is_wanted(mesh: Mesh, event: Json) -> bool:
    """False once the task is canceled, has a later message, has expired, or was answered by another worker."""
    try:
        return bool(mesh.call(f"/v1/agents/{AGENT}/tasks/{event['partitionkey']}")["turn"] == event["id"])
    except urllib.error.HTTPError as error:
        if error.code == 404:
            return False
        raise


def handle(mesh: Mesh, delivery: Json) -> None:
    event, ids = delivery["event"], {"delivery_ids": [delivery["delivery_id"]]}
    reports = count(event["data"]["message"])
    while is_wanted(mesh, event) and (step := next(reports, None)):
        # A resend has the same id, so the topic's dedup window stores it once.
        report = {
            "specversion": "1.0",
            "id": str(uuid.uuid4()),
            "source": f"/agents/{AGENT}",
            "type": step[0],
            "partitionkey": event["partitionkey"],
            "correlationid": event["correlationid"],
            "causationid": event["id"],
            "runid": delivery["delivery_id"],
            "data": step[1],
        }
        mesh.call(f"{TOPIC}/events", report, "application/cloudevents+json")
        mesh.call(f"{WORKERS}/extend", ids)
    mesh.call(f"{WORKERS}/ack", ids)


def main() -> None:
    mesh = Mesh(sys.argv[1:] or ["http://127.0.0.1:7680"], os.environ.get("WEIRLINE_TOKEN"))
    while True:
        for delivery in mesh.call(f"{WORKERS}/pull", {"max": 1, "wait_ms": 20_000})["deliveries"]:
            print(f"task {delivery['event']['partitionkey']}, attempt {delivery['attempt']}", flush=True)
            handle(mesh, delivery)


if __name__ == "__main__":
    main()
