"""Three nodes that are killed and paused under an idempotent producer and a group of three."""

import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from confluent_kafka import Consumer, Producer
from support import DEADLINE_S, Test, wait_for
from wire import Wire, batch

PARTITIONS = 6
UNKNOWN_TOPIC, NOT_LEADER, OUT_OF_ORDER = 3, 6, 45


class Failover(Test):
    def test_deposed_leader_does_not_call_a_producer_out_of_order(self):
        nodes = self.cluster()
        nodes[1].topic("t", partitions=1)
        wires = {number: Wire(self, node.kafka) for number, node in nodes.items()}
        producer = wires[1].new_producer()

        def records(sequence):
            return batch([b"a"], producer=(producer, 0, sequence))

        def taker(sequence, numbers):
            return next((it for it in numbers if wires[it].produce("t", records(sequence)) == (0, sequence)), None)

        old = wait_for("a leader", lambda: taker(0, nodes))
        nodes[old].pause()
        wait_for("a new leader", lambda: taker(1, nodes.keys() - {old}))
        wires[old].begin_produce("t", records(2))
        nodes[old].resume()
        # Or it is the leader again by now.
        self.assertIn(wires[old].produced(), [(NOT_LEADER, -1), (0, 2)])

    def test_batch_behind_one_that_came_too_early_is_not_called_out_of_order(self):
        node = self.node()
        wire = Wire(self, node.kafka)
        producer = wire.new_producer()

        def send(sequence):
            return wire.produce("t", batch([b"a"], producer=(producer, 0, sequence)))

        self.assertEqual(send(0), (UNKNOWN_TOPIC, -1))
        node.topic("t")
        reader = Wire(self, node.kafka)
        wait_for("a leader", lambda: not reader.fetch("t", 0)[0])
        self.assertEqual([send(it) for it in (1, 1, 0, 1)], [(NOT_LEADER, -1), (OUT_OF_ORDER, -1), (0, 0), (0, 1)])

    def test_gap_that_a_later_leader_sees_is_called_out_of_order_only_the_second_time(self):
        node = self.node()
        node.topic("t")
        producer = Wire(self, node.kafka).new_producer()
        node.restart()
        wire = Wire(self, node.kafka)
        wait_for("a leader", lambda: not wire.fetch("t", 0)[0])
        answers = [wire.produce("t", batch([b"a"], producer=(producer, 0, it))) for it in (1, 1, 0)]
        self.assertEqual(answers, [(NOT_LEADER, -1), (OUT_OF_ORDER, -1), (0, 0)])

    def test_nothing_is_lost_stored_twice_or_out_of_order(self):
        nodes = self.cluster()
        nodes[1].topic("t", partitions=PARTITIONS)
        servers = {"bootstrap.servers": ",".join(node.kafka for node in nodes.values()), "log_level": 0}
        # Each partition's values count from 0, so that each must be stored at the offset that it equals.
        sent, acknowledged, read, faults = 0, defaultdict(int), set(), []
        producing, consuming = threading.Event(), threading.Event()

        def note(error, message):
            # It has no offset if only a later batch's answer has shown that it is stored.
            if error or message.offset() not in (None, int(message.value())):
                faults.append((error, message.partition(), message.offset(), message.value()))
            acknowledged[message.partition()] += 1

        def produce():
            nonlocal sent
            producer = Producer(servers | {"enable.idempotence": True})
            while not producing.wait(0.02):
                for partition in range(PARTITIONS):
                    producer.produce("t", b"%d" % sent, partition=partition, on_delivery=note)
                sent += 1
                producer.poll(0)
            return producer.flush(DEADLINE_S)

        def consume():
            consumer, last = Consumer(servers | {"group.id": "g", "auto.offset.reset": "earliest"}), {}
            consumer.subscribe(["t"], on_assign=lambda *_: last.clear())
            while not consuming.is_set():
                for message in [message for message in consumer.consume(500, 0.1) if not message.error()]:
                    partition, offset = message.partition(), message.offset()
                    if offset != int(message.value()) or last.get(partition, offset - 1) != offset - 1:
                        faults.append(("read", partition, last.get(partition), offset, message.value()))
                    last[partition] = offset
                    read.add((partition, offset))
            consumer.close()

        def leaders(node):
            return {state["leader"] for state in node.call("GET", "/v1/topics/t")["partition_states"]}

        def await_progress():
            goal = sent
            wait_for("every partition to go on", lambda: all((at, goal) in read for at in range(PARTITIONS)) or faults)

        pool = self.enterContext(ThreadPoolExecutor(4))
        self.addCleanup(consuming.set)
        self.addCleanup(producing.set)
        producer, consumers = pool.submit(produce), [pool.submit(consume) for _ in range(3)]
        await_progress()
        for number, is_paused in [(1, False), (2, True), (3, False)]:
            node, other = nodes[number], nodes[number % 3 + 1]
            wait_for(f"node {number} to lead", lambda number=number, other=other: number in leaders(other))
            if is_paused:
                node.pause()
                wait_for("new leaders", lambda number=number, other=other: not leaders(other) & {number, None})
                node.resume()
            else:
                node.kill()
                await_progress()
                node.restart()
            await_progress()

        producing.set()
        self.assertEqual(producer.result(), 0)
        wait_for("the group to read all", lambda: len(read) >= sent * PARTITIONS or faults)
        consuming.set()
        for consumer in consumers:
            consumer.result()
        self.assertEqual((faults, set(acknowledged.values())), ([], {sent}), faults[:20])

        def ends():
            return {state["end_offset"] for state in nodes[1].call("GET", "/v1/topics/t")["partition_states"]}

        self.assertEqual(wait_for("every leader", lambda: None not in (found := ends()) and found), {sent})
