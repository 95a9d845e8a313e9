"""Produce, fetch and offsets at their edges, and input that is wrong."""

import select
import struct
import time

from support import Test, wait_for
from wire import API_VERSIONS, METADATA, OFFSET_FOR_LEADER_EPOCH, PRODUCE, Wire, batch, one_partition

OUT_OF_RANGE, UNKNOWN_TOPIC, NOT_LEADER, TOO_LARGE, INVALID_ACKS, UNSUPPORTED_VERSION = 1, 3, 6, 10, 21, 35
OUT_OF_ORDER, OLD_PRODUCER_EPOCH, FENCED_EPOCH, UNKNOWN_EPOCH, INVALID_RECORD = 45, 47, 74, 75, 87


def offsets(fetched):
    return fetched[0], [record.offset for record in fetched[1]]


class Protocol(Test):
    def start(self, settings="", **topic):
        node = self.node(settings)
        node.topic("t", **topic)
        return node, Wire(self, node.kafka)

    def test_repeat_is_answered_with_its_first_offset_also_after_a_kill(self):
        node, wire = self.start()
        producer = wire.new_producer()

        def send(epoch, sequence):
            return wire.produce("t", batch([b"a", b"b"], producer=(producer, epoch, sequence)))

        self.assertEqual([send(0, 2), send(0, 0), send(0, 2), send(0, 0)], [(OUT_OF_ORDER, -1), (0, 0), (0, 2), (0, 0)])
        for stop in (node.kill, node.stop):
            stop()
            node.restart()
            wire = Wire(self, node.kafka)
            self.assertEqual(wait_for("a leader", lambda: (sent := send(0, 2))[0] != NOT_LEADER and sent), (0, 2))
        self.assertEqual([send(0, 5), send(1, 0), send(0, 4)], [(OUT_OF_ORDER, -1), (0, 4), (OLD_PRODUCER_EPOCH, -1)])

    def test_batch_is_stored_whole_or_refused_whole(self):
        node, wire = self.start(dedup_window_ms=600_000, required_attributes=["subject"])
        attributes = {"specversion": "1.0", "id": "1", "source": "/", "type": "t", "subject": "s"}
        headers = [(f"ce_{name}", value.encode()) for name, value in attributes.items()]
        self.assertEqual([wire.produce("t", batch([b"1"] * 2, headers=headers)) for _ in range(2)], [(0, 0), (0, 2)])
        self.assertTrue(node.publish("t", [attributes])["results"][0]["duplicate"])
        self.assertEqual(wire.produce("t", batch([b"1"])), (INVALID_RECORD, -1))
        self.assertEqual(wire.produce("t", batch([b"1", bytes(1 << 20)], headers=headers)), (TOO_LARGE, -1))
        self.assertEqual(wire.produce("t", batch([bytes(1 << 19)] * 33, headers=headers, codec=1)), (TOO_LARGE, -1))
        self.assertEqual(wire.produce("t", batch([b"1"], headers=headers), acks=2), (INVALID_ACKS, -1))
        self.assertEqual(wire.produce("t", batch([b"1"]), partition=1), (UNKNOWN_TOPIC, -1))
        self.assertEqual(offsets(wire.fetch("t", 0)), (0, [0, 1, 2, 3]))

    def test_records_without_acks_are_stored_though_their_producer_leaves_at_once(self):
        node, wire = self.start()
        for number in range(300):
            wire.begin_produce("t", batch([b"%d" % number]), acks=0)
        wire.socket.close()
        wait_for("the records", lambda: [event["data"] for event in node.events("t")] == list(range(300)))
        wire = Wire(self, node.kafka)
        wire.begin_produce("other", batch([b"1"]), acks=0)
        self.assertTrue(wire.is_closed())

    def test_fetch_begins_inside_a_batch_and_keeps_to_its_limit(self):
        _, wire = self.start()
        wire.produce("t", batch([bytes(1000)] * 600))
        self.assertEqual(offsets(wire.fetch("t", 597)), (0, [597, 598, 599]))
        self.assertEqual(offsets(wire.fetch("t", 255, most=2500)), (0, [255, 256]))
        self.assertEqual(offsets(wire.fetch("t", 7, most=1)), (0, [7]))
        self.assertEqual([wire.fetch("t", at)[0] for at in (600, 601, -1)], [0, OUT_OF_RANGE, OUT_OF_RANGE])

    def test_fetch_waits_for_its_least_bytes_and_ends_when_the_node_stops(self):
        node, wire = self.start()
        waiting = Wire(self, node.kafka)
        waiting.begin_fetch("t", 0, wait_ms=60_000, least=2500)
        for _ in range(3):
            self.assertEqual(select.select([waiting.socket], [], [], 0.2)[0], [])
            wire.produce("t", batch([bytes(1000)]))
        self.assertEqual(offsets(waiting.fetched()), (0, [0, 1, 2]))
        waiting.begin_fetch("t", 3, wait_ms=60_000)
        wait_for("the fetch", lambda: node.metric('kafka_requests_total{api="Fetch"}') == 2)
        node.stop()
        self.assertEqual(waiting.fetched(), (0, []))

    def test_offset_by_time_goes_by_the_records_own_timestamps(self):
        node, wire = self.start()
        self.assertEqual([wire.place("t", at)[1:3] for at in (-2, -1, -3, 0)], [(-1, 0), (-1, 0), (-1, -1), (-1, -1)])
        future = int(time.time() * 1000) + 10**9
        wire.produce("t", batch([b""] * 3, timestamps=[500, 100, 900]))
        # Enough for the rest to lie in another stretch of the index.
        for _ in range(5):
            wire.produce("t", batch([bytes(900_000)], timestamps=[700]))
        node.publish("t", [{"specversion": "1.0", "id": "1", "source": "/", "type": "t"}])
        wire.produce("t", batch([b""] * 2, timestamps=[future, 1000]))
        stored = wire.fetch("t", 8)[1][0].timestamp
        expected = {0: (500, 0), 501: (900, 2), 901: (stored, 8), stored + 1: (future, 9), -3: (future, 9)}
        expected |= {future + 1: (-1, -1), -1: (-1, 11), -4: (-1, 0), -5: (-1, -1)}
        self.assertEqual({at: wire.place("t", at)[1:3] for at in expected}, expected)

    def test_leader_epoch_rises_with_each_leader_and_truncates_nothing(self):
        node, wire = self.start()
        wire.produce("t", batch([b"1"] * 3))
        old = wire.place("t", -1)[3]
        node.restart()
        wire = Wire(self, node.kafka)
        new = wait_for("a leader", lambda: max(wire.place("t", -1)[3], 0))
        errors = [wire.fetch("t", 0, epoch=epoch)[0] for epoch in (old, new, new + 1)]
        self.assertEqual(errors, [FENCED_EPOCH, 0, UNKNOWN_EPOCH])
        answer = wire.ask(OFFSET_FOR_LEADER_EPOCH, 2, one_partition("t", 0) + struct.pack(">ii", new, old))
        self.assertEqual(struct.unpack(">hiiq", answer[-18:]), (0, 0, old, 3))

    def test_each_core_takes_only_the_partitions_that_it_leads(self):
        node = self.node(cores=2)
        node.topic("t", partitions=2)
        wires = [Wire(self, node.kafka, core) for core in (0, 1)]
        errors = [[wire.produce("t", batch([b"1"]), partition=at)[0] for at in (0, 1)] for wire in wires]
        self.assertEqual(sorted(errors), [[0, NOT_LEADER], [NOT_LEADER, 0]])

    def test_wrong_frame_closes_its_own_connection_and_says_why(self):
        node, wire = self.start()
        head = struct.pack(">hhih", METADATA, 1, 7, -1)
        frames = {
            "kafka.request_bytes": struct.pack(">i", 5 << 20) + head,
            "limits.batch_bytes": struct.pack(">ih", 100 << 20, PRODUCE),
            "is malformed": struct.pack(">i", 14) + head + struct.pack(">i", 2**31 - 1),
            "lists too much": struct.pack(">i", 14 + 10**6) + head + struct.pack(">i", 500_000) + bytes(10**6),
            "not a Kafka API key": struct.pack(">ihhih", 10, 9999, 0, 7, -1),
            "speaks HTTP": b"GET / HTTP/1.1\r\n\r\n",
        }

        def is_told(cause):
            # The log takes one such line in a second.
            wrong = Wire(self, node.kafka)
            wrong.socket.sendall(frames[cause])
            self.assertTrue(wrong.is_closed(), cause)
            return any(cause in line for line in node.log().splitlines()[seen:])

        for cause in frames:
            seen = len(node.log().splitlines())
            wait_for(cause, lambda cause=cause: is_told(cause))
        self.assertEqual(wire.ask(API_VERSIONS, 99, b"\0")[:2], struct.pack(">h", UNSUPPORTED_VERSION))
        self.assertEqual(wire.produce("t", batch([b"1"])), (0, 0))

    def test_client_at_the_http_port_is_closed_and_the_log_names_the_right_one(self):
        node = self.node()
        wire = Wire(self, node.url.removeprefix("http://"))
        wire.send(API_VERSIONS, 0)
        self.assertTrue(wire.is_closed())
        node.await_log(f"bootstrap.servers to {node.kafka}")

    def test_clients_that_never_read_stay_within_the_budget_and_make_way(self):
        budget = 1 << 20
        node, wire = self.start(f"[kafka]\nfetch_memory_bytes = {budget}\nbody_timeout_ms = 500")
        wire.produce("t", batch([bytes(600_000)]))
        for stalled in [Wire(self, node.kafka) for _ in range(4)]:
            for _ in range(30):
                stalled.begin_fetch("t", 0)
        node.await_log("reads too slowly")
        self.assertLessEqual(node.metric('kafka_memory_bytes{use="answers"}'), budget)
        self.assertEqual(offsets(wire.fetch("t", 0)), (0, [0]))
