"""Nodes on loopback addresses of their own, each of which can be started with any binary."""

import json
import os
import random
import signal
import subprocess
import time
import urllib.error
import urllib.request

RELEASE = os.environ["WEIRLINE_RELEASE_BINARY"]
DEADLINE = 90
# With these, a node has in its checkpoints what the others still have in their logs.
SMALL_SEGMENT = 32 << 10
WEB = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_for(what, check):
    give_up_at = time.monotonic() + DEADLINE
    while not (found := check()):
        assert time.monotonic() < give_up_at, f"gave up waiting for {what}"
        time.sleep(0.05)
    return found


class Cluster:
    def __init__(self, home, size):
        self.home, self.nodes, self.processes = home, range(1, size + 1), {}
        self.subnet = f"127.43.{random.randrange(256)}"
        home.mkdir(parents=True, exist_ok=True)

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        self.end(signal.SIGKILL)
        for node in self.nodes if failure else ():
            print(f"-- node {node}\n{self.log(node)[-4000:]}")

    def url(self, node=1):
        return f"http://{self.subnet}.{node}:7680"

    def log(self, node):
        return (self.home / f"{node}.output").read_text()

    def spawn(self, binary, node):
        """The cluster's name is the simulator's, so that it can open these directories too."""
        host, settings = f"{self.subnet}.{node}", self.home / f"{node}.toml"
        seeds = ", ".join(f'{seed} = "{self.subnet}.{seed}:7900"' for seed in self.nodes)
        settings.write_text(f"""
            [node]
            id = {node}
            data_dir = "{self.home}/node-{node}"
            cores = {min(2, len(os.sched_getaffinity(0)))}
            http = "{host}:7680"
            quic = "{host}:7700"
            peer = "{host}:7900"
            [cluster]
            name = "simulated"
            seeds = {{ {seeds} }}
            topology = "both"
            [replication]
            reserve_bytes = 0
            [storage]
            segment_bytes = {SMALL_SEGMENT if node == 2 else 8 << 20}
        """)
        with open(self.home / f"{node}.output", "w") as log:
            self.processes[node] = subprocess.Popen([binary, "serve", "--config", settings], stdout=log, stderr=log)
        return self.processes[node]

    def start(self, binary, nodes=None):
        for node in nodes or self.nodes:
            self.spawn(binary, node)
        for node in nodes or self.nodes:
            wait_for(f"node {node} to be ready", lambda node=node: self.is_ready(node))

    def is_ready(self, node):
        assert self.processes[node].poll() is None, f"node {node} has ended"
        try:
            return WEB.open(self.url(node) + "/readyz", timeout=DEADLINE).status == 200
        except OSError:
            return False

    def end(self, how, nodes=None):
        processes = [self.processes.pop(node) for node in nodes or list(self.processes)]
        for process in processes:
            process.send_signal(how)
        for process in processes:
            process.wait(DEADLINE)

    def send(self, method, path, body=None, content_type="application/json"):
        """Rides out elections, and follows a subscription to the node that has it."""
        data, url = None if body is None else json.dumps(body).encode(), self.url() + path

        def attempt():
            nonlocal url
            request = urllib.request.Request(url, data, {"content-type": content_type}, method=method)
            try:
                return [WEB.open(request, timeout=DEADLINE).read()]
            except urllib.error.HTTPError as error:
                assert error.code in (307, 503), f"{method} {path}: {error.code} {error.read()}"
                url = error.headers.get("location", self.url() + path)
                return None

        return wait_for(f"{method} {path}", attempt)[0]

    def call(self, method, path, body=None):
        return json.loads(self.send(method, path, body) or "null")

    def publish(self, topic, events):
        answer = self.send("POST", f"/v1/topics/{topic}/events", events, "application/cloudevents-batch+json")
        return json.loads(answer)["results"]

    def run(self, binary, *arguments):
        subprocess.run([binary, *arguments, "--server", self.url()], check=True, stdout=subprocess.DEVNULL)
