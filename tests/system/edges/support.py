"""Nodes, child processes and a webhook receiver, all on loopback and all ended with their test."""

import itertools
import json
import os
import subprocess
import tempfile
import threading
import time
import unittest
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

BINARY = os.environ["WEIRLINE_BINARY"]
DEADLINE_S = 120
HOST = f"127.208.{os.getpid() >> 8 & 255}.{os.getpid() % 250 + 1}"
ports = itertools.count(17000, 10)


def wait_for(what, check):
    deadline = time.monotonic() + DEADLINE_S
    while not (value := check()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value


def event(name, key="k"):
    return {"specversion": "1.0", "id": str(name), "source": "/tests", "type": "tested", "partitionkey": key, "data": 1}


class Child:
    """A process that can be killed and started again."""

    def __init__(self, test, command, **options):
        self.command, self.options, self.process = command, options, None
        self.output = tempfile.NamedTemporaryFile("a+")
        test.addCleanup(self.output.close)
        test.addCleanup(self.kill)
        self.start()

    def start(self):
        self.kill()
        self.process = subprocess.Popen(self.command, stdout=self.output, stderr=self.output, **self.options)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def log(self):
        return Path(self.output.name).read_text()

    def assert_running(self):
        assert self.process.poll() is None, self.log()

    def await_log(self, text, times=1):
        wait_for(repr(text), lambda: self.assert_running() or self.log().count(text) >= times)


class Node(Child):
    def __init__(self, test, port, number=1, settings=""):
        folder = test.folder()
        self.url, self.token = f"http://{HOST}:{port}", None
        (folder / "node.toml").write_text(
            f'[node]\nid = {number}\ncores = 1\ndata_dir = "{folder}/data"\n'
            f'http = "{HOST}:{port}"\nquic = "{HOST}:{port}"\n{settings}'
        )
        super().__init__(test, [BINARY, "serve", "--config", folder / "node.toml"])

    def wait_ready(self):
        def is_ready():
            self.assert_running()
            try:
                return self.call("GET", "/readyz")
            except (OSError, AssertionError):
                return False

        wait_for("the node to be ready", is_ready)
        return self

    def environment(self):
        return os.environ | {"WEIRLINE_SERVER": self.url, "WEIRLINE_TOKEN": self.token or ""}

    def send(self, method, path, body=None, headers=None):
        headers = (headers or {}) | ({"authorization": f"Bearer {self.token}"} if self.token else {})
        request = urllib.request.Request(self.url + path, body, headers, method=method)
        try:
            with urllib.request.urlopen(request, timeout=DEADLINE_S) as answer:
                return json.load(answer)
        except urllib.error.HTTPError as refusal:
            with refusal:
                raise AssertionError(f"{method} {path}: {refusal.read().decode()}") from None

    def call(self, method, path, body=None, media_type="application/json"):
        return self.send(
            method, path, None if body is None else json.dumps(body).encode(), {"content-type": media_type}
        )

    def publish(self, topic, events):
        return self.call("POST", f"/v1/topics/{topic}/events", events, "application/cloudevents-batch+json")

    def stored(self, topic):
        """Every event of the topic, each partition's in order."""
        events = []
        for state in self.call("GET", f"/v1/topics/{topic}")["partition_states"]:
            path, offset = f"/v1/topics/{topic}/partitions/{state['partition']}/events", 0
            while (page := self.call("GET", f"{path}?offset={offset}&max=10000"))["events"]:
                events += [entry["event"] for entry in page["events"]]
                offset = page["next_offset"]
        return events


class Test(unittest.TestCase):
    maxDiff = 4000

    def folder(self):
        return Path(self.enterContext(tempfile.TemporaryDirectory(prefix="weirline-edges-")))

    def node(self, settings=""):
        return Node(self, next(ports), settings=settings).wait_ready()

    def cluster(self):
        own = {number: next(ports) for number in (1, 2, 3)}
        seeds = ", ".join(f'{number} = "{HOST}:{port + 5}"' for number, port in own.items())
        settings = f'[cluster]\ntopology = "both"\nseeds = {{ {seeds} }}\n'
        nodes = {number: Node(self, port, number, settings) for number, port in own.items()}
        return {number: node.wait_ready() for number, node in nodes.items()}

    def finish(self, command, status=0, **options):
        done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_S, **options)
        self.assertEqual(done.returncode, status, done.stderr)
        return done

    def receiver(self, handle):
        """The URL of a server that answers with the status that `handle(method, headers, body)` gives."""

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def do_POST(self):
                body = self.rfile.read(int(self.headers.get("content-length", 0)))
                self.send_response(handle(self.command, dict(self.headers), body))
                self.send_header("webhook-allowed-origin", self.headers["webhook-request-origin"])
                self.send_header("content-length", "0")
                self.end_headers()

            do_OPTIONS = do_POST

            def log_message(self, *arguments):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 128

            def handle_error(self, *arguments):
                """A killed node leaves broken connections."""

        server = Server((HOST, 0), Handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.addCleanup(server.server_close)
        self.addCleanup(server.shutdown)
        return f"http://{HOST}:{server.server_port}/events"
