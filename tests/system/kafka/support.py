"""Nodes and client processes, all on loopback and all ended with their test."""

import itertools
import json
import os
import signal
import ssl
import subprocess
import tempfile
import time
import unittest
import urllib.error
import urllib.request
from pathlib import Path

BINARY = os.environ["WEIRLINE_BINARY"]
DEADLINE_S = 120
ADMIN = "the-admin-token-of-the-kafka-suite"
hosts = (f"127.{192 + (os.getpid() >> 8 & 7)}.{os.getpid() & 255}.{number % 250 + 1}" for number in itertools.count())


def wait_for(what, check):
    deadline = time.monotonic() + DEADLINE_S
    while not (value := check()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value


class Child:
    """A process that can be killed and started again."""

    def __init__(self, test, command):
        self.command, self.process, folder = command, None, test.folder()
        self.out, self.err = folder / "out", folder / "err"
        test.addCleanup(self.kill)
        self.start()

    def start(self):
        self.kill()
        with self.out.open("a") as out, self.err.open("a") as err:
            self.process = subprocess.Popen(self.command, stdin=subprocess.DEVNULL, stdout=out, stderr=err)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def stop(self):
        self.process.terminate()
        assert self.process.wait(DEADLINE_S) == 0, self.log()

    def log(self):
        return self.err.read_text()

    def assert_running(self):
        assert self.process.poll() is None, self.log()

    def await_log(self, text):
        wait_for(f"{text!r} in the log", lambda: self.assert_running() or text in self.log())


class Node(Child):
    """`kafka` is its first core's address."""

    def __init__(self, test, host, settings="", number=1, cores=1):
        folder, self.host, self.token, self.tls = test.folder(), host, None, None
        self.url, self.kafka = f"http://{host}:17680", f"{host}:19092"
        (folder / "node.toml").write_text(
            f'[node]\nid = {number}\ncores = {cores}\ndata_dir = "{folder}/data"\n'
            f'http = "{host}:17680"\nquic = "{host}:17700"\n{settings}'
        )
        super().__init__(test, [BINARY, "serve", "--config", folder / "node.toml", "--kafka", self.kafka])

    def wait_ready(self):
        def is_ready():
            self.assert_running()
            try:
                return self.send("GET", "/readyz")
            except (OSError, AssertionError):
                return False

        wait_for("the node to be ready", is_ready)
        return self

    def restart(self):
        self.start()
        self.wait_ready()

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def send(self, method, path, body=None, headers=None, token=None):
        token = token or self.token
        headers = (headers or {}) | ({"authorization": f"Bearer {token}"} if token else {})
        request = urllib.request.Request(self.url + path, body, headers, method=method)
        try:
            with urllib.request.urlopen(request, timeout=DEADLINE_S, context=self.tls) as answer:
                return answer.read()
        except urllib.error.HTTPError as refusal:
            with refusal:
                raise AssertionError(f"{method} {path}: {refusal.read().decode()}") from None

    def call(self, method, path, body=None, media_type="application/json", token=None):
        body = None if body is None else json.dumps(body).encode()
        return json.loads(self.send(method, path, body, {"content-type": media_type}, token) or "null")

    def topic(self, name, token=None, **settings):
        def attempt():
            try:
                return self.call("PUT", f"/v1/topics/{name}", {"partitions": 1} | settings, token=token)
            except AssertionError as refusal:
                if '"unavailable"' not in str(refusal):
                    raise

        return wait_for(f"topic {name}", attempt)

    def publish(self, topic, events):
        return self.call("POST", f"/v1/topics/{topic}/events", events, "application/cloudevents-batch+json")

    def events(self, topic, partition=0, token=None):
        page = self.call("GET", f"/v1/topics/{topic}/partitions/{partition}/events?max=10000", token=token)
        return [entry["event"] for entry in page["events"]]

    def metric(self, series):
        lines = self.send("GET", "/metrics").decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"weirline_{series} "))

    def issue(self, tenant, grants, **request):
        """A token's id and text. `grants` has the actions for each pattern of topics."""
        request["grants"] = [{"topics": topics, "actions": actions.split()} for topics, actions in grants.items()]
        made = self.call("POST", f"/v1/tenants/{tenant}/tokens", request)
        return made["id"], made.get("token")


class Test(unittest.TestCase):
    maxDiff = 4000

    def folder(self):
        return Path(self.enterContext(tempfile.TemporaryDirectory(prefix="weirline-kafka-")))

    def node(self, settings="", cores=1):
        return Node(self, next(hosts), settings, cores=cores).wait_ready()

    def guarded_node(self, settings=""):
        """With authentication, and without TLS."""
        (token := self.folder() / "admin.token").write_text(ADMIN)
        node = self.node(f'[auth]\nadmin_token_file = "{token}"\n{settings}')
        node.token = ADMIN
        return node

    def secure_node(self):
        """With TLS too. Its `certificates` folder has the authority, and a certificate for the client `shop`."""
        folder, host = self.folder(), next(hosts)
        (folder / "admin.token").write_text(ADMIN)
        self.finish([BINARY, "cert", "--dir", folder, "--node", f"1={host}", "--client", "shop"])
        settings = (
            f'[auth]\nadmin_token_file = "{folder}/admin.token"\n[tls]\nclient_ca_file = "{folder}/client-ca.pem"\n'
            f'certificate_file = "{folder}/nodes/1.pem"\nkey_file = "{folder}/nodes/1.key"\n'
        )
        node = Node(self, host, settings)
        node.url, node.token, node.certificates = node.url.replace("http", "https"), ADMIN, folder
        node.tls = ssl.create_default_context(cafile=folder / "ca.pem")
        return node.wait_ready()

    def cluster(self):
        own = {number: next(hosts) for number in (1, 2, 3)}
        seeds = ", ".join(f'{number} = "{host}:17900"' for number, host in own.items())
        settings = f'[cluster]\ntopology = "both"\nseeds = {{ {seeds} }}\n'
        nodes = {number: Node(self, host, settings, number) for number, host in own.items()}
        return {number: node.wait_ready() for number, node in nodes.items()}

    def finish(self, command, **options):
        done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_S, **options)
        self.assertEqual(done.returncode, 0, done.stderr)
        return done.stdout
