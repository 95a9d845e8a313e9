"""What is special to the Python and the npm package, each as it is installed."""

import json
import signal
import socket
import sys
import sysconfig
import textwrap
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from support import INSTALLED, NODES, PYTHON, Program, Test, event

PRELUDE = """
import asyncio, json, os, sys, threading, weirline
topic, EVENT = sys.argv[1], {"source": "/tests", "type": "tested"}
def say(value): print(json.dumps(value))
def code(call, *arguments):
    try: call(*arguments)
    except weirline.Error as error: return error.code
"""


class PythonPackage(Test):
    def python(self, topic, source, **variables):
        return Program(self, [PYTHON, "-c", PRELUDE + textwrap.dedent(source), topic], **variables)

    def test_wait_lets_other_threads_run_and_ends_at_ctrl_c(self):
        topic = self.topic({})
        waits = {
            "consumer": 'next(client.consume(topic, "s"))',
            "worker": 'client.worker(topic, "s", print).run()',
            "asyncio": 'asyncio.run(weirline.AsyncClient().consume(topic, "s").receive())',
            "asyncio worker": 'asyncio.run(weirline.AsyncClient().worker(topic, "s", print).run())',
        }
        source = "client = weirline.Client(); threading.Timer(1, say, [['ran']]).start(); {}"
        for name, program in {name: self.python(topic, source.format(wait)) for name, wait in waits.items()}.items():
            with self.subTest(name):
                program.wait_lines("ran", 1)
                program.process.send_signal(signal.SIGINT)
                self.assertIn("KeyboardInterrupt", program.wait(-signal.SIGINT).log())

    def test_forked_child_gets_a_clear_error_and_can_make_its_own_client(self):
        topic = self.topic({})
        source = """
            client = weirline.Client()
            producer, consumer = client.producer(topic), client.consume(topic, "s")
            producer.publish(EVENT)
            delivery = next(consumer)
            if child := os.fork():
                say(os.waitpid(child, 0)[1])
                producer.publish(EVENT)
            else:
                say([code(client.publish, topic, EVENT), code(producer.send, EVENT), code(delivery.ack)])
                weirline.Client().publish(topic, EVENT)
        """
        self.assertEqual(self.python(topic, source).finish(), [["forked"] * 3, 0])
        self.assertEqual(len({made["id"] for made in self.cluster.stored(topic).values()}), 3)

    def test_consumer_and_worker_of_many_topics_are_told_each_topic(self):
        topic = self.topic({})
        source = """
            client, done = weirline.Client(), threading.Event()
            for name in ("read", "work"): client.create_subscription(topic + ".*", topic + name)
            client.create_topic(topic + ".later", partitions=1)
            for name in (topic, topic + ".later"): client.publish(name, EVENT)
            say(next(client.consume(topic, "s")).topic)
            say(next(client.consume("*", topic + "read")).topic)
            with client.worker("*", topic + "work", lambda job: (say(job.topic), done.set())): done.wait()
        """
        self.assertEqual(self.python(topic, source).finish(), [topic, f"{topic}.later", f"{topic}.later"])

    def test_blocked_udp_is_named_before_the_connect_timeout(self):
        silent = self.enterContext(socket.socket(type=socket.SOCK_DGRAM))
        silent.bind(("127.0.0.1", 0))
        quic = f"127.0.0.1:{silent.getsockname()[1]}"

        class Node(BaseHTTPRequestHandler):
            def do_GET(self):
                member = {"id": 1, "http": self.headers["host"], "quic": quic, "certificate_sha256": "00"}
                self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps({"nodes": [member]}).encode())

        server = self.enterContext(HTTPServer(("127.0.0.1", 0), Node))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.addCleanup(server.shutdown)
        source = f'weirline.Client("http://127.0.0.1:{server.server_port}", connect_timeout=900).publish(topic, EVENT)'
        log = self.python("t", source).wait(1).log()
        self.assertIn(f"Rejected: the cluster answers over HTTP but not over QUIC, so UDP to {quic} seems", log)

    def test_events_and_acks_are_not_lost_at_an_exit_without_close(self):
        topic = self.topic({})
        source = """
            producer = weirline.Client().producer(topic)
            for _ in range(500): producer.send(EVENT | {"data": os.urandom(20_000)})
        """
        self.python(topic, source).wait()
        self.assertEqual(self.cluster.subscription(topic)["lag"], 500)
        self.python(topic, 'for it in weirline.Client().consume(topic, "s", max_events=500): it.ack()').wait()
        self.assertEqual(self.cluster.subscription(topic)["lag"], 0)

    def test_close_waits_for_a_producer_that_was_dropped(self):
        topic = self.topic({})
        source = """
            def send(producer):
                for _ in range(200): producer.send(EVENT | {"data": os.urandom(20_000)})
            with weirline.Client() as client: send(client.producer(topic))
            os._exit(0)
        """
        self.python(topic, source).wait()
        self.assertEqual(self.cluster.subscription(topic)["lag"], 200)

    def test_schema_holds_until_it_is_deleted(self):
        source = """
            client = weirline.Client()
            client.set_schema(topic, EVENT["type"], True)
            say(client.set_schema(topic, EVENT["type"], False, force=True)["version"])
            try: client.publish(topic, EVENT)
            except weirline.Error as error: say(error.code)
            client.delete_schema(topic, EVENT["type"])
            say(client.publish(topic, EVENT).offset)
        """
        self.assertEqual(self.python(self.topic(), source).finish(), [2, "invalid_event", 0])

    def test_publish_goes_on_when_its_topic_is_made_again(self):
        source = """
            client = weirline.Client()
            for _ in range(2):
                say(client.publish(topic, EVENT).offset)
                client.delete_topic(topic)
                client.create_topic(topic, partitions=1)
        """
        self.assertEqual(self.python(self.topic(), source).finish(), [0, 0])

    def test_handler_whose_work_has_not_run_is_not_acked(self):
        topic = self.topic({"max_attempts": 1})
        self.cluster.publish(topic, [event(1)])
        source = 'weirline.Client().worker(topic, "s", lambda job: asyncio.sleep(0)).run()'
        worker = self.python(topic, source)
        worker.wait_for("a settlement", lambda: self.cluster.subscription(topic)["lag"] == 0)
        [letter] = self.cluster.subscription(topic, "/dead-letters")["dead_letters"]
        self.assertIn("returned a coroutine", letter["reason"])

    def test_cancelled_wait_takes_no_delivery(self):
        source = """
            async def main():
                async with weirline.AsyncClient() as client, client.consume(topic, "s") as consumer:
                    say(await consumer.receive(0.05))
                    waits = [asyncio.create_task(consumer.receive()) for _ in range(3)]
                    await asyncio.sleep(0.05)
                    waits.pop(0).cancel()
                    await asyncio.gather(*(client.publish(topic, EVENT) for _ in waits))
                    say([(await wait).offset for wait in waits])
            asyncio.run(main())
        """
        self.assertEqual(self.python(self.topic({}), source).finish(), [None, [0, 1]])

    def test_bad_events_are_rejected_with_their_cause(self):
        source = """
            from datetime import datetime
            producer = weirline.Client().producer(topic)
            bad = [{"source": None}, {"time": datetime.now()}, {"n": 2**31}, {"n": 0.5}, {"N": 1, "n": 2}, {1: 1},
                   {"data": {1}}, {"data": float("nan")}, {"data": "\\ud800"}, {"data_base64": "!"}]
            for made in [EVENT | members for members in bad] + ["text"]:
                try: producer.send(made)
                except weirline.Rejected as error: say(str(error))
        """
        causes = ["source", "time zone", "32 bits", "not float", "twice", "the name", "set", "float", "surrogate"]
        for cause, said in zip([*causes, "Base64", "not str"], self.python(self.topic(), source).finish(), strict=True):
            self.assertIn(cause, said)

    def test_events_of_the_package_cloudevents_go_in_and_come_out(self):
        source = """
            from cloudevents.core.v1.event import CloudEvent
            from cloudevents.v1.http import CloudEvent as Earlier
            client = weirline.Client()
            sent = [CloudEvent(dict(EVENT), data) for data in ({"big": 10**30}, b"\\0\\xff", None)]
            for made in [*sent, Earlier(EVENT, "text"), EVENT | {"data": b"[1]", "datacontenttype": "a/b+json"}]:
                client.publish(topic, made)
            got = [delivery.cloudevent() for delivery in client.consume(topic, "s", max_events=5)]
            say([(a.get_attributes(), a.get_data()) == (b.get_attributes(), b.get_data()) for a, b in zip(sent, got)])
            say([got[3].get_data(), got[4].get_data(), got[4].get_time()])
        """
        said = self.python(self.topic({}), source, PYTHONPATH=sysconfig.get_path("purelib")).finish()
        self.assertEqual(said, [[True] * 3, ["text", [1], None]])

    def test_types_match_the_native_module(self):
        [packages] = INSTALLED.glob("python/lib/*/site-packages")
        self.assertTrue((packages / "weirline/py.typed").exists())
        Program(self, [sys.executable, "-m", "mypy.stubtest", "weirline._native"], PYTHONPATH=packages).wait()

    def test_shop_carries_tenant_correlation_and_causation_through_each_flow(self):
        lines = Program(self, [PYTHON, "shop.py", "acme"]).wait().text()
        for line in ["order A-1 is confirmed", "order A-2 is confirmed", "analytics: 6100 cents taken"]:
            self.assertIn(line, lines)
        flows = {}
        for _, kind, *fields in (line.split() for line in lines.splitlines() if line.startswith("audit:")):
            fields = dict(field.split("=") for field in fields)
            flows.setdefault(fields["flow"], {})[kind] = fields
        self.assertEqual(len(flows), 2)
        for flow in flows.values():
            cause = "-"
            for kind in ["order.placed", "payment.requested", "payment.captured", "order.confirmed"]:
                self.assertEqual((flow[kind]["tenant"], flow[kind]["cause"]), ("acme", cause))
                cause = flow[kind]["id"]


class Credentials(Test):
    def test_token_file_and_tenant_come_from_the_environment(self):
        topic, file = self.topic(), self.cluster.home / "admin.token"
        operator = {"WEIRLINE_TOKEN": "", "WEIRLINE_TOKEN_FILE": file, "WEIRLINE_TENANT": "acme"}
        for offset, sdk in enumerate(["Python", "TypeScript"]):
            [position] = self.drive(sdk, "publish", operator, topic=topic).feed([event(sdk)]).finish()
            self.assertEqual(position["offset"], offset)


class TypeScriptPackage(Test):
    def test_redirects_retries_and_mistakes(self):
        topic, nodes = self.topic({}, partitions=6), ",".join(map(self.cluster.url, NODES))
        Program(self, ["node", "typescript.test.mjs"], TOPIC=topic, NODES=nodes).wait()
        self.assertEqual(len(self.cluster.stored(topic)), 60)

    def test_failure_that_nobody_has_seen_is_printed_at_the_exit(self):
        source = 'new (require("weirline").Client)().producer("absent").send({source: "/tests", type: "tested"})'
        self.assertIn("weirline: a publish failed: ", Program(self, ["node", "-e", source]).wait().log())
