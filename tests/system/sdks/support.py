"""One cluster of three nodes with TLS and tokens, which all tests share, and the programs that use it."""

import atexit
import functools
import itertools
import json
import os
import random
import secrets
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
INSTALLED = Path(os.environ["WEIRLINE_SDKS"])
PYTHON = INSTALLED / "python/bin/python"
DRIVERS = {
    "Rust": [os.path.abspath(os.environ["RUST_DRIVER"])],
    "Python": [PYTHON, "driver.py", "blocking"],
    "Asyncio": [PYTHON, "driver.py", "asyncio"],
    "TypeScript": ["node", "driver.mjs"],
}
NODES = (1, 2, 3)
DEADLINE_S = 120
numbers = itertools.count()


def wait_for(what, check):
    give_up_at = time.monotonic() + DEADLINE_S
    while not (found := check()):
        assert time.monotonic() < give_up_at, f"gave up waiting for {what}"
        time.sleep(0.05)
    return found


def event(name, key=None, **members):
    made = {"specversion": "1.0", "id": str(name), "source": "/tests", "type": "tested"}
    return made | ({} if key is None else {"partitionkey": key}) | members


class Cluster:
    def __init__(self):
        self.folder = tempfile.TemporaryDirectory(prefix="weirline-sdks-")
        self.home, self.subnet, self.nodes = Path(self.folder.name), f"127.43.{random.randrange(256)}", {}
        atexit.register(self.close)
        names = [word for node in NODES for word in ("--node", f"n{node}={self.subnet}.{node}")]
        subprocess.run([BINARY, "cert", "--dir", self.home, *names], check=True, capture_output=True)
        self.ca, self.token = self.home / "ca.pem", secrets.token_hex(24)
        (self.home / "admin.token").write_text(self.token)
        https = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=self.ca))
        self.opener = urllib.request.build_opener(https, urllib.request.ProxyHandler({}))
        self.start(*NODES)
        self.call("PUT", "/v1/tenants/acme", {})
        grants = [{"topics": "*", "actions": actions} for actions in (["publish", "consume", "manage"], ["consume"])]
        tokens = [self.call("POST", "/v1/tenants/acme/tokens", {"grants": [grant]})["token"] for grant in grants]
        self.admin, self.token, self.reader = self.token, *tokens

    def url(self, node):
        return f"https://{self.subnet}.{node}:7680"

    def start(self, *nodes):
        seeds = ", ".join(f'{seed} = "{self.subnet}.{seed}:7900"' for seed in NODES)
        for node in nodes:
            host, settings = f"{self.subnet}.{node}", self.home / f"{node}.toml"
            settings.write_text(f"""
                node = {{ id = {node}, data_dir = "{self.home}/{node}", cores = 1, http = "{host}:7680", quic = "{host}:7700" }}
                cluster = {{ seeds = {{ {seeds} }}, topology = "both" }}
                auth.admin_token_file = "{self.home}/admin.token"
                webhooks.allow_private_targets = true
                [tls]
                certificate_file = "{self.home}/nodes/n{node}.pem"
                key_file = "{self.home}/nodes/n{node}.key"
                peer_ca_file = "{self.ca}"
            """)  # noqa: E501
            with open(self.home / f"{node}.log", "a") as log:
                self.nodes[node] = subprocess.Popen([BINARY, "serve", "--config", settings], stdout=log, stderr=log)
        for node in nodes:
            self.call("GET", "/readyz", node=node)

    def kill(self, node):
        self.nodes[node].kill()
        self.nodes[node].wait()

    def call(self, method, path, body=None, node=3, token=None):
        """Rides out a start and an election. A list is a batch of events."""
        media_type = "application/cloudevents-batch+json" if isinstance(body, list) else "application/json"
        headers = {"authorization": f"Bearer {token or self.token}", "content-type": media_type}
        content = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url(node) + path, content, headers, method=method)

        def attempt():
            assert self.nodes[node].poll() is None, (self.home / f"{node}.log").read_text()
            try:
                with self.opener.open(request, timeout=DEADLINE_S) as answer:
                    return [json.loads(answer.read() or "{}")]
            except urllib.error.HTTPError as refusal:
                with refusal:
                    assert refusal.code in (503, 504), f"{method} {path}: {refusal.read().decode()}"
            except OSError:
                return None

        return wait_for(f"{method} {path}", attempt)[0]

    def publish(self, topic, events):
        self.call("POST", f"/v1/topics/{topic}/events?producer={secrets.token_hex(8)}&sequence=1", events)

    def stored(self, topic):
        """Every event of the topic by its partition and offset, in that order."""
        events = {}
        for partition in range(self.call("GET", f"/v1/topics/{topic}")["partitions"]):
            path, offset = f"/v1/topics/{topic}/partitions/{partition}/events", 0
            while (page := self.call("GET", f"{path}?offset={offset}&max=10000"))["events"]:
                events |= {(partition, entry["offset"]): entry["event"] for entry in page["events"]}
                offset = page["next_offset"]
        return events

    def subscription(self, topic, below=""):
        return self.call("GET", f"/v1/topics/{topic}/subscriptions/s{below}")

    def close(self):
        for node in self.nodes:
            self.kill(node)
        self.folder.cleanup()


cluster = functools.cache(Cluster)


class Program:
    """A process in the folder of the installed packages. It knows only node 1, and prints a JSON value a line."""

    def __init__(self, test, command, **variables):
        self.output, self.errors = (test.enterContext(tempfile.NamedTemporaryFile("a+")) for _ in range(2))
        given = {"WEIRLINE_SERVER": cluster().url(1), "WEIRLINE_TOKEN": cluster().token, "WEIRLINE_CA": cluster().ca}
        self.process = subprocess.Popen(
            command,
            cwd=INSTALLED,
            env=os.environ | given | {"PYTHONUNBUFFERED": "1"} | variables,
            stdin=subprocess.PIPE,
            stdout=self.output,
            stderr=self.errors,
            # A shell's background job ignores it, and so would its children.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        test.addCleanup(self.kill)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()

    def text(self):
        return Path(self.output.name).read_text()

    def log(self):
        return self.text()[-2000:] + Path(self.errors.name).read_text()[-4000:]

    def lines(self, having=None):
        lines = [json.loads(line) for line in self.text().split("\n")[:-1]]
        return [line for line in lines if having is None or having in line]

    def feed(self, events):
        self.process.stdin.write("".join(json.dumps(made) + "\n" for made in events).encode())
        self.process.stdin.flush()
        return self

    def wait_for(self, what, check):
        def check_while_running():
            has_ended, found = self.process.poll() is not None, check()
            assert found or not has_ended, f"it ended before {what}: {self.log()}"
            return found

        return wait_for(what, check_while_running)

    def wait_lines(self, having, count):
        self.wait_for(f"{count} lines with {having}", lambda: len(self.lines(having)) >= count)
        return self.lines(having)

    def wait(self, status=0):
        self.process.stdin.close()
        assert self.process.wait(DEADLINE_S) == status, f"status {self.process.returncode}: {self.log()}"
        return self

    def finish(self, status=0):
        return self.wait(status).lines()

    def stop(self, status=0):
        self.process.terminate()
        return self.finish(status)


class Test(unittest.TestCase):
    maxDiff = 4000

    def setUp(self):
        self.cluster = cluster()

    def topic(self, subscription=None, **settings):
        """A new topic, with the subscription `s` if it has settings for one."""
        name = f"t{next(numbers)}"
        self.cluster.call("PUT", f"/v1/topics/{name}", {"partitions": 1} | settings)
        self.addCleanup(self.cluster.call, "DELETE", f"/v1/topics/{name}")
        if subscription is not None:
            self.cluster.call("PUT", f"/v1/topics/{name}/subscriptions/s", subscription)
        return name

    def drive(self, sdk, command, variables=None, **given):
        return Program(self, [*DRIVERS[sdk], command, json.dumps(given)], **(variables or {}))

    def gate(self):
        """The name of a file that is not there yet."""
        return f"{self.enterContext(tempfile.TemporaryDirectory())}/gate"

    def assert_keys_in_order(self, events):
        keys = {}
        for made in events:
            keys.setdefault(made.get("partitionkey"), []).append(int(made["id"]))
        keys.pop(None, None)
        self.assertEqual(keys, {key: sorted(ids) for key, ids in keys.items()})
