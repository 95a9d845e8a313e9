"""What every SDK must do. Each has a driver, which takes a command and a JSON object, and prints JSON lines.

create, delete  A `topic`, or its `subscription`, with `settings`.
publish         Sends each line of stdin through one producer, and at its end prints each one's position or error.
consume         Prints and acks deliveries until it has `count` events. One with `first` gets that, `nack` or
                `release`, at its first sight.
request         Sends `event` and prints the reply.
work            Runs a worker until SIGTERM. Its handler prints `start`, does what the data says, and prints `end`:
                `sleep_ms`; `wait_for` a file; fail in the first `failures` attempts, with `crash` in the language's
                rudest way; `publish` and `send` an event to `topic`; `reply`.

A failure is printed as its `kind`, `code` and `message`, and the status is then 1.
"""

import signal
import time
from pathlib import Path

from support import DRIVERS, NODES, Test, event, numbers, wait_for

TRACE = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


class Scenarios:
    def run_sdk(self, command, variables=None, **given):
        return self.drive(type(self).__name__, command, variables, **given)

    def failure(self, command, variables=None, **given):
        [failed] = self.run_sdk(command, variables, **given).finish(1)
        return failed["kind"], failed["code"]

    def work(self, topic, **given):
        return self.run_sdk("work", topic=topic, subscription="s", **given)

    def test_topics_and_subscriptions_are_made_and_deleted(self):
        topic = f"made{next(numbers)}"
        [made] = self.run_sdk("create", topic=topic, settings={"partitions": 2}).finish()
        self.assertEqual((made["name"], made["partitions"]), (topic, 2))
        self.run_sdk("create", topic=topic, subscription="s", settings={"ordered": True}).finish()
        self.assertTrue(self.cluster.subscription(topic)["ordered"])
        self.run_sdk("delete", topic=topic, subscription="s").finish()
        self.assertEqual(self.failure("consume", topic=topic, subscription="s"), ("error", "not_found"))
        for _ in range(2):
            self.run_sdk("delete", topic=topic).finish()
        self.assertNotIn(topic, [it["name"] for it in self.cluster.call("GET", "/v1/topics")["topics"]])

    def test_refusals_have_their_codes(self):
        topic = self.topic({})
        self.assertEqual(self.failure("create", topic=topic, settings={"partitons": 2})[1], "invalid_request")
        self.assertEqual(self.failure("delete", topic=f"{topic}/subscriptions/s")[1], "invalid_request")
        self.assertEqual(self.failure("delete", {"WEIRLINE_TOKEN": self.cluster.reader}, topic=topic)[1], "forbidden")
        self.assertEqual(self.failure("delete", {"WEIRLINE_TOKEN": "wrong"}, topic=topic)[1], "unauthenticated")
        nobody = {"WEIRLINE_SERVER": self.cluster.url(9)}
        self.assertEqual(self.failure("delete", nobody, topic=topic)[1], "unreachable")
        self.assertEqual(self.cluster.subscription(topic)["name"], "s")

    def test_events_come_out_as_they_went_in_and_a_bad_one_fails_alone(self):
        topic = self.topic({}, required_attributes=["partitionkey"], dedup_window_ms=600_000)
        kinds = [
            {"data": {"text": 'é "\n🙂', "list": [1, 2.5, None]}, "time": "2024-01-02T03:04:05.60+01:00"},
            {"data": None, "count": -3, "urgent": True},
            {"data_base64": "AP8="},
            {"data": "plain", "datacontenttype": "text/plain"},
            {"data": "x" * 900_000},
            {},
        ]
        good = [event(number, "k", **kind) for number, kind in enumerate(kinds)]
        bad = [event("keyless"), event("nested", "k", extra={}), event("large", "k", data="x" * 1_100_000)]
        sent = [good[0], bad[0], *good[1:3], *bad[1:], *good[3:], good[0]]
        results = self.run_sdk("publish", topic=topic).feed(sent).finish()
        outcomes = [result.get("kind", result.get("offset")) for result in results]
        self.assertEqual(outcomes, [0, "rejected", 1, 2, "rejected", "rejected", 3, 4, 5, 0])
        self.assertTrue(results[-1]["duplicate"])
        self.assertEqual(list(self.cluster.stored(topic).values()), good)
        consumed = self.run_sdk("consume", topic=topic, subscription="s", count=len(good)).finish()
        self.assertEqual([line["event"] for line in consumed], good)
        self.assertEqual(self.cluster.subscription(topic)["lag"], 0)

    def test_nack_counts_an_attempt_and_release_does_not(self):
        topic = self.topic({"mode": "broadcast"})
        self.cluster.publish(topic, [event("nack", first="nack"), event("release", first="release")])
        consumed = self.run_sdk("consume", topic=topic, subscription="s", subscriber="me", count=2).finish()
        attempts = sorted((line["event"]["id"], line["attempt"]) for line in consumed)
        self.assertEqual(attempts, [("nack", 1), ("nack", 2), ("release", 1), ("release", 1)])

    def test_worker_acks_on_return_and_nacks_with_the_error(self):
        topic = self.topic({"max_attempts": 2, "backoff_ms": [0]})
        todo = {"fine": {}, "once": {"failures": 1}, "always": {"failures": 9}, "crash": {"failures": 9, "crash": 1}}
        self.cluster.publish(topic, [event(name, data=data) for name, data in todo.items()])
        worker = self.work(topic, concurrency=2)
        worker.wait_for("all to be settled", lambda: self.cluster.subscription(topic)["lag"] == 0)
        self.assertEqual(sorted(line["end"] for line in worker.stop() if "end" in line), ["fine", "once"])
        letters = self.cluster.subscription(topic, "/dead-letters")["dead_letters"]
        self.assertEqual([letter["event"]["id"] for letter in letters], ["always", "crash"])
        for letter in letters:
            self.assertIn("failed on purpose", letter["reason"])

    def test_worker_runs_keys_side_by_side_and_each_in_order_within_its_concurrency(self):
        topic, gate = self.topic({}), self.gate()
        events = [event(number, f"k{number // 3 % 6}", data={"wait_for": gate, "sleep_ms": 5}) for number in range(54)]
        self.cluster.publish(topic, events)
        worker = self.work(topic, concurrency=4)
        worker.wait_lines("start", 4)
        Path(gate).touch()
        worker.wait_lines("end", len(events))
        running, started = set(), []
        for line in worker.stop():
            made = events[int(line.get("start", line.get("end")))]
            if "end" in line:
                running.remove(made["partitionkey"])
                continue
            self.assertNotIn(made["partitionkey"], running)
            running.add(made["partitionkey"])
            started.append(made)
            self.assertLessEqual(len(running), 4)
        self.assertEqual(len(started), len(events))
        self.assert_keys_in_order(started)

    def test_worker_extends_what_runs_and_what_waits_behind_it(self):
        topic = self.topic({"ack_timeout_ms": 2000, "backoff_ms": [0]})
        self.cluster.publish(topic, [event("slow", "k", data={"sleep_ms": 3500}), event("behind", "k", data={})])
        worker = self.work(topic, concurrency=4)
        worker.wait_lines("end", 2)
        worker.wait_for("the acks", lambda: self.cluster.subscription(topic)["lag"] == 0)
        # Anything that had timed out would be ahead of this one.
        self.cluster.publish(topic, [event("last", "k", data={})])
        worker.wait_lines("end", 3)
        self.assertEqual([line["start"] for line in worker.stop() if "start" in line], ["slow", "behind", "last"])

    def test_what_a_handler_publishes_continues_the_flow(self):
        topic, out = self.topic({}), self.topic()
        flow = {"correlationid": "flow", "traceparent": TRACE, "tracestate": "a=b"}
        own = {"correlationid": "own", "causationid": "own", "traceparent": TRACE.replace("0af7", "1111")}
        causes = [
            event("traced", **flow, data={"topic": out, "publish": event(0), "send": event(1, **own)}),
            event("bare", data={"topic": out, "publish": event(2), "send": event(3)}),
        ]
        self.cluster.publish(topic, causes)
        self.work(topic, concurrency=2).wait_lines("end", 2)
        bare = {"correlationid": "bare", "causationid": "bare"}
        expected = [event(0, **flow, causationid="traced"), event(1, **own), event(2, **bare), event(3, **bare)]
        self.assertEqual(sorted(self.cluster.stored(out).values(), key=lambda made: made["id"]), expected)

    def test_worker_that_stops_finishes_what_runs_and_hands_the_rest_back(self):
        topic, gate = self.topic({"max_attempts": 1, "ack_timeout_ms": 3_600_000}), self.gate()
        self.cluster.publish(topic, [event(number, "k", data={"wait_for": gate}) for number in range(4)])
        worker = self.work(topic, concurrency=4)
        worker.wait_lines("start", 1)
        worker.process.terminate()
        # Nothing outside shows that it has seen the signal.
        time.sleep(1)
        Path(gate).touch()
        self.assertEqual(worker.finish(), [{"start": "0", "attempt": 1}, {"end": "0"}])
        state = self.cluster.subscription(topic)
        self.assertEqual([state[name] for name in ("lag", "suspects", "dead_letters")], [3, 0, 0])
        rest = self.run_sdk("consume", topic=topic, subscription="s", count=3).finish()
        self.assertEqual(sorted(line["event"]["id"] for line in rest), ["1", "2", "3"])

    def test_handler_that_outlasts_the_grace_is_given_up_with_no_attempt_counted(self):
        topic = self.topic({"max_attempts": 1, "ack_timeout_ms": 3_600_000})
        self.cluster.publish(topic, [event("stuck", data={"wait_for": self.gate()})])
        worker = self.work(topic, grace_ms=200)
        worker.wait_lines("start", 1)
        self.assertEqual(worker.stop(1)[-1]["code"], "timeout")
        [again] = self.run_sdk("consume", topic=topic, subscription="s", count=1).finish()
        self.assertEqual(again["attempt"], 1)

    def test_request_gets_its_reply_or_says_that_it_is_stored(self):
        topic = self.topic({})
        self.addCleanup(self.cluster.call, "DELETE", f"/v1/topics/{topic}.replies")
        self.work(topic)
        asked = event("asked", tenantid="acme", correlationid="flow", data={"reply": event("answer", data=[42])})
        [reply] = self.run_sdk("request", topic=topic, event=asked, timeout_ms=100_000).finish()
        self.assertEqual(reply, event("answer", data=[42], causationid="asked", tenantid="acme", correlationid="flow"))
        unanswered = event("ignored", data={})
        self.assertEqual(self.failure("request", topic=topic, event=unanswered, timeout_ms=50), ("no_reply", "timeout"))
        self.assertEqual(self.failure("request", topic="absent", event=asked), ("rejected", "not_found"))


class Rust(Scenarios, Test):
    pass


class Python(Scenarios, Test):
    pass


class Asyncio(Scenarios, Test):
    pass


class TypeScript(Scenarios, Test):
    pass


class Failover(Test):
    """All SDKs go through one failure together. It is that of the only node whose address they were given."""

    def ride_out(self, fail, recover):
        events = [event(number, f"k{number % 7}" if number % 5 else None, data={}) for number in range(600)]
        topics = {sdk: self.topic({"ordered": True}, partitions=len(NODES)) for sdk in DRIVERS}
        for topic in topics.values():
            self.cluster.call("PUT", f"/v1/topics/{topic}/subscriptions/all", {"mode": "broadcast"})
            self.cluster.call("PUT", f"/v1/topics/{topic}/subscriptions/all/subscribers/me", {})
        whole = {"subscription": "all", "subscriber": "me", "count": len(events)}
        producers, consumers, workers = {}, {}, {}
        for sdk, topic in topics.items():
            producers[sdk] = self.drive(sdk, "publish", topic=topic).feed(events[:100])
            consumers[sdk] = self.drive(sdk, "consume", topic=topic, **whole)
            consumers[sdk].wait_lines("event", 20)
            workers[sdk] = self.drive(sdk, "work", topic=topic, subscription="s", concurrency=8)
            workers[sdk].wait_lines("end", 20)

        def feed(start, end):
            for producer in producers.values():
                producer.feed(events[start:end])

        # With the others paused, node 1 takes batches that it cannot confirm, and its followers find them afterwards.
        self.pause(2, 3)
        feed(100, 300)
        time.sleep(0.2)
        fail()
        self.addCleanup(self.settle)
        self.addCleanup(recover)
        self.resume(2, 3)
        feed(300, 600)

        for sdk, topic in topics.items():
            with self.subTest(sdk):
                positions = [(line["partition"], line["offset"]) for line in producers[sdk].finish()]
                stored = self.cluster.stored(topic)
                self.assertEqual(stored, dict(zip(positions, events, strict=True)))
                self.assert_keys_in_order(stored.values())
                self.assertEqual(len({line["event"]["id"] for line in consumers[sdk].finish()}), len(events))
                worker = workers[sdk]
                worker.wait_for("all", lambda it=worker: len({line["end"] for line in it.lines("end")}) == len(events))
                firsts = dict.fromkeys(line["end"] for line in worker.stop() if "end" in line)
                self.assert_keys_in_order(events[int(name)] for name in firsts)
                self.assertEqual(self.cluster.subscription(topic)["dead_letters"], 0)

    def pause(self, *nodes):
        for node in nodes:
            self.cluster.nodes[node].send_signal(signal.SIGSTOP)

    def resume(self, *nodes):
        for node in nodes:
            self.cluster.nodes[node].send_signal(signal.SIGCONT)

    def settle(self):
        health = lambda: self.cluster.call("GET", "/v1/cluster/health", token=self.cluster.admin)  # noqa: E731
        wait_for("the cluster to be in sync", lambda: health()["in_sync"])

    def test_nothing_is_lost_or_stored_twice_when_a_node_is_killed(self):
        self.ride_out(lambda: self.cluster.kill(1), lambda: self.cluster.start(1))

    def test_nothing_is_lost_or_stored_twice_when_a_node_falls_silent(self):
        self.ride_out(lambda: self.pause(1), lambda: self.resume(1))
