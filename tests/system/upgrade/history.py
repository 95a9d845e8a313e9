"""What the release is made to store, and what a user then finds of it."""

import http.server
import threading
from concurrent.futures import ThreadPoolExecutor

from cluster import wait_for

CENTURY_MS = 100 * 365 * 24 * 3_600_000
EVENTS = 40
TOPIC = "/v1/topics/t"
# Every subscriber that has events left, as (subscription, subscriber).
READERS = [("holes", None), ("letters", None), ("fan", "a"), ("fan", "b"), ("some", "odd"), ("moved", None)]


def event(number, **more):
    attributes = {"specversion": "1.0", "id": str(number), "source": "/test", "partitionkey": str(number)}
    return {**attributes, "type": "odd" if number % 2 else "even", "data": {"number": number}, **more}


def path_of(subscription):
    return f"{TOPIC}/subscriptions/{subscription}"


def take(cluster, path, count, subscriber=None):
    """That many deliveries, by their events' ids."""
    taken = {}

    def pull():
        request = {"max": count - len(taken), "wait_ms": 1000, "subscriber": subscriber}
        taken.update((it["event"]["id"], it) for it in cluster.call("POST", f"{path}/pull", request)["deliveries"])
        return len(taken) == count

    wait_for(f"{count} deliveries of {path}", pull)
    return taken


def settle(cluster, path, verb, deliveries, **more):
    cluster.call("POST", f"{path}/{verb}", {"delivery_ids": [it["delivery_id"] for it in deliveries], **more})


def sort_out(cluster, path, count, subscriber=None, acked=(), failed=()):
    """Takes `count` events, settles some by their numbers, and leaves the others open."""
    taken = take(cluster, path, count, subscriber)
    settle(cluster, path, "ack", [taken[str(number)] for number in acked])
    for number in failed:
        settle(
            cluster, path, "nack", [taken[str(number)]], reason=f"{subscriber or 'one'} failed on {number}", delay_ms=0
        )


def await_letters(cluster, path, count):
    wait_for(f"{count} dead letters of {path}", lambda: cluster.call("GET", path)["dead_letters"] == count)


def choose(cluster, path, verb, numbers):
    for letter in cluster.call("GET", f"{path}/dead-letters")["dead_letters"]:
        if int(letter["event"]["id"]) in numbers:
            selection = {name: letter.get(name) for name in ("subscriber", "partition")}
            cluster.call("POST", f"{path}/dead-letters/{verb}", {**selection, "offsets": [letter["offset"]]})


def subscribe(cluster, name, **settings):
    cluster.call("PUT", path_of(name), {"ack_timeout_ms": 600_000, "subscriber_idle_ms": CENTURY_MS, **settings})
    return path_of(name)


def write_first_half(cluster):
    cluster.call("PUT", TOPIC, {"partitions": 4, "retention_ms": None, "dedup_window_ms": CENTURY_MS})
    cluster.publish("t", [event(number, expirytime="2020-01-01T00:00:00Z") for number in range(100, 103)])
    cluster.publish("t", [event(number) for number in range(EVENTS)])

    letters = subscribe(cluster, "letters", max_attempts=1)
    sort_out(cluster, letters, EVENTS, acked=range(20, EVENTS), failed=range(20))
    await_letters(cluster, letters, 20)
    choose(cluster, letters, "purge", [0, 7])
    choose(cluster, letters, "replay", [1, 2, 3, 4])
    sort_out(cluster, letters, 4, acked=[1, 2], failed=[3, 4])
    await_letters(cluster, letters, 16)

    moved = subscribe(cluster, "moved", start="latest")
    cluster.call("POST", f"{moved}/seek", {"to": "earliest"})
    subscribe(cluster, "moved", ordered=True)
    cluster.call("DELETE", subscribe(cluster, "deleted"))
    cluster.call("PUT", "/v1/topics/deleted", {"partitions": 1})
    cluster.call("PUT", "/v1/topics/deleted/subscriptions/s", {})
    cluster.call("DELETE", "/v1/topics/deleted")

    cluster.call("PUT", "/v1/topics/short", {"partitions": 1, "retention_ms": 1})
    cluster.publish("short", [event(0)])
    wait_for("retention", lambda: cluster.call("GET", "/v1/topics/short")["partition_states"][0]["start_offset"])


class Gone(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.send_error(410)

    def log_message(self, *_):
        pass


def use_receiver(cluster):
    """Leaves a suspended sink and a task that has failed, so that nothing is sent later."""
    with http.server.HTTPServer(("127.0.0.1", 0), Gone) as receiver:
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{receiver.server_port}/"
        hook = subscribe(cluster, "hook", sink={"url": url, "handshake": False}, max_in_flight=1)
        wait_for("the suspension", lambda: cluster.call("GET", hook)["sink"]["suspended"])

        def call(method, **parameters):
            request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": parameters}
            return cluster.call("POST", "/a2a/echo/?A2A-Version=1.0", request)["result"]

        cluster.call("PUT", "/v1/agents/echo", {})
        cluster.call("PUT", "/v1/topics/a2a-tasks.echo", {"retention_ms": None})
        message = {"messageId": "first", "role": "ROLE_USER", "parts": [{"text": "hello"}]}
        task = call("SendMessage", message=message, configuration={"returnImmediately": True})["task"]["id"]
        call("CreateTaskPushNotificationConfig", taskId=task, id="push", url=url)
        call("DeleteTaskPushNotificationConfig", taskId=task, id="push")
        workers = "/v1/topics/a2a-tasks.echo/subscriptions/workers"
        cluster.call("PUT", workers, {"max_attempts": 1})
        settle(cluster, workers, "nack", take(cluster, workers, 1).values())
        wait_for("the task to fail", lambda: call("GetTask", id=task)["status"]["state"] == "TASK_STATE_FAILED")
        receiver.shutdown()


def write_second_half(cluster):
    use_receiver(cluster)
    holes = subscribe(cluster, "holes")
    sort_out(cluster, holes, EVENTS, acked=range(0, EVENTS, 3), failed=[1, 5, 10])
    sort_out(cluster, holes, 3, failed=[5])

    fan = subscribe(cluster, "fan", mode="broadcast", max_attempts=1)
    sort_out(cluster, fan, EVENTS, "a", acked=range(10, 30), failed=[5, 6, 35])
    sort_out(cluster, fan, EVENTS, "b", acked=range(4), failed=[5, 8])
    await_letters(cluster, fan, 5)
    choose(cluster, fan, "replay", [8])
    choose(cluster, path_of("letters"), "replay", [3, 9, 10])
    sort_out(cluster, path_of("letters"), 3, acked=[9])

    some = subscribe(cluster, "some", mode="multicast")
    cluster.call("PUT", f"{some}/subscribers/odd", {"filters": [{"exact": {"type": "odd"}}]})
    sort_out(cluster, some, EVENTS // 2, "odd", acked=[1, 3, 21])
    cluster.call("PUT", f"{some}/subscribers/deleted", {})
    cluster.call("DELETE", f"{some}/subscribers/deleted")
    wait_for("the expired events", lambda: cluster.call("GET", holes)["expired"] == 3)


def drain(cluster, subscription, subscriber):
    """Acks all that comes until a pull has waited in vain, and gives each event's id with its attempt."""
    path, found = path_of(subscription), {}
    request = {"max": 100, "wait_ms": 1500, "subscriber": subscriber}
    while deliveries := cluster.call("POST", f"{path}/pull", request)["deliveries"]:
        found.update((it["event"]["id"], it["attempt"]) for it in deliveries)
        settle(cluster, path, "ack", deliveries)
    return found


def drain_all(cluster, readers):
    with ThreadPoolExecutor(len(readers)) as pool:
        drained = pool.map(lambda reader: drain(cluster, *reader), readers)
        return dict(zip((f"{name}/{subscriber or ''}" for name, subscriber in readers), drained, strict=True))


def findings(cluster):
    """Reads the dead letters, consumes what is left, and then replays and consumes the letters."""
    fields = ("subscriber", "partition", "offset", "attempts", "reason", "time", "event")
    found = {"letters": {}, "expired": cluster.call("GET", path_of("holes"))["expired"]}
    for name in ("letters", "fan"):
        letters = cluster.call("GET", f"{path_of(name)}/dead-letters")["dead_letters"]
        kept = [{field: letter.get(field) for field in fields} for letter in letters]
        found["letters"][name] = sorted(kept, key=lambda it: (it["subscriber"], it["partition"], it["offset"]))
    found["left"] = drain_all(cluster, READERS)
    for name in found["letters"]:
        cluster.call("POST", f"{path_of(name)}/dead-letters/replay", {})
    found["replayed"] = drain_all(cluster, [reader for reader in READERS if reader[0] in found["letters"]])
    assert cluster.publish("t", [event(1)])[0]["duplicate"]
    assert cluster.call("GET", path_of("hook"))["sink"]["suspended"]
    return found
