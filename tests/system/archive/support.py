"""MinIO and nodes on a loopback address of their own."""

import base64
import contextlib
import json
import os
import random
import signal
import subprocess
import tempfile
import time
import unittest
import urllib.error
import urllib.request
from pathlib import Path
from xml.etree import ElementTree

DEADLINE = 90
BUCKET, USER, PASSWORD = "weirline", "tester", "not-a-secret"
WEB = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_for(what, check):
    give_up_at = time.monotonic() + DEADLINE
    while not (found := check()):
        assert time.monotonic() < give_up_at, f"gave up waiting for {what}"
        time.sleep(0.05)
    return found


class Server:
    """A process with its output in a file."""

    def __init__(self, home, command, environment, probe):
        self.home, self.command, self.environment, self.probe = home, command, environment, probe
        self.process = None
        home.mkdir()

    def start(self):
        with open(self.home / "output", "a") as log:
            self.process = subprocess.Popen(self.command, env=self.environment, cwd=self.home, stdout=log, stderr=log)
        wait_for(self.probe, self.is_ready)

    def is_ready(self):
        assert self.process.poll() is None, f"it has ended:\n{(self.home / 'output').read_text()[-4000:]}"
        try:
            return WEB.open(self.probe, timeout=DEADLINE).status == 200
        except OSError:
            return False

    @contextlib.contextmanager
    def stopped(self):
        self.process.send_signal(signal.SIGSTOP)
        yield
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        if self.process:
            self.process.send_signal(signal.SIGKILL)
            self.process.wait(DEADLINE)


class Minio(Server):
    def __init__(self, home, host):
        self.url = f"http://{host}:9000"
        environment = {
            "HOME": str(home),
            "MINIO_ROOT_USER": USER,
            "MINIO_ROOT_PASSWORD": PASSWORD,
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_BROWSER": "off",
            # Without it, MinIO refuses the disk that holds the system.
            "MINIO_CI_CD": "on",
        }
        command = [os.environ["MINIO_BINARY"], "server", "--quiet", "--address", f"{host}:9000", "data"]
        super().__init__(home, command, environment, f"{self.url}/minio/health/cluster")

    def client_environment(self):
        """With an endpoint and keys, no client looks for credentials anywhere else."""
        keys = {"AWS_ACCESS_KEY_ID": USER, "AWS_SECRET_ACCESS_KEY": PASSWORD}
        return {**keys, "AWS_ENDPOINT": self.url, "AWS_REGION": "us-east-1", "XDG_CONFIG_HOME": "/dev/null"}

    def request(self, method, path):
        signed = ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", f"{USER}:{PASSWORD}"]
        command = ["curl", "--silent", "--fail", "--retry", "10", "--noproxy", "*", *signed, "--request", method]
        return subprocess.run([*command, f"{self.url}/{BUCKET}{path}"], check=True, capture_output=True).stdout

    def objects(self, prefix):
        """The size of each, by its name."""
        found = ElementTree.fromstring(self.request("GET", "")).findall("{*}Contents")
        sizes = {it.findtext("{*}Key"): int(it.findtext("{*}Size")) for it in found}
        return {name: size for name, size in sizes.items() if name.startswith(prefix) and ".claims/" not in name}


class Node(Server):
    def __init__(self, home, host, minio, settings):
        self.url = f"http://{host}:7680"
        command = [os.environ["WEIRLINE_BINARY"], "serve", "--config", "node.toml"]
        super().__init__(home, command, minio.client_environment(), f"{self.url}/readyz")
        (home / "node.toml").write_text(f"""
            [node]
            data_dir = "data"
            cores = 1
            http = "{host}:7680"
            quic = "{host}:7700"
            peer = "{host}:7900"
            [replication]
            reserve_bytes = 0
            [storage]
            segment_bytes = 262144
            {settings}
        """)

    def send(self, method, path, body=None, content_type="application/json"):
        """The status and the answer."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"content-type": content_type}, method=method)
        try:
            answer = WEB.open(request, timeout=DEADLINE)
        except urllib.error.HTTPError as error:
            answer = error
        with answer:
            return answer.status, json.loads(answer.read() or "null")

    def call(self, *request):
        """Rides out a 503."""
        status, answer = wait_for(request[:2], lambda: next((it for it in [self.send(*request)] if it[0] != 503), None))
        assert status < 300, f"{request[:2]}: {status} {answer}"
        return answer

    def publish(self, topic, ids, size=2000):
        """Events whose data is random, and the same for the same id."""
        for first in range(0, len(ids), 50):
            events = [event(number, size) for number in ids[first : first + 50]]
            self.call("POST", f"/v1/topics/{topic}/events", events, "application/cloudevents-batch+json")

    def events(self, topic):
        found, offset = [], 0
        while True:
            page = self.call("GET", f"/v1/topics/{topic}/partitions/0/events?offset={offset}&max=1000")
            if not page["events"]:
                return found
            found, offset = found + page["events"], page["next_offset"]

    def partition(self, topic):
        return self.call("GET", f"/v1/topics/{topic}")["partition_states"][0]

    def health(self):
        return json.dumps(self.send("GET", "/v1/cluster/health")[1])

    def spawn(self, *arguments, **variables):
        command = [os.environ["WEIRLINE_BINARY"], *arguments, "--json", "--server", self.url]
        environment = {**self.environment, **variables}
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def run(self, *arguments):
        process = self.spawn(*arguments)
        printed, said = process.communicate(timeout=DEADLINE)
        assert process.returncode == 0, f"{arguments}: {said}"
        return json.loads(printed)


def event(number, size):
    data = base64.b64encode(random.Random(number).randbytes(size)).decode()
    return {"specversion": "1.0", "id": str(number), "source": "/tests", "type": "made", "data": data}


def ids_of(events):
    return [int(stored["event"]["id"]) for stored in events]


class Case(unittest.TestCase):
    """Has MinIO, with an empty bucket."""

    def setUp(self):
        self.home = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.subnet, self.nodes = f"127.44.{random.randrange(256)}", 0
        self.minio = Minio(self.home / "minio", f"{self.subnet}.100")
        self.addCleanup(self.minio.kill)
        self.minio.start()
        self.minio.request("PUT", "")

    def start_node(self, archive=None):
        self.nodes += 1
        settings = f'[archive]\nurl = "s3://{BUCKET}/{archive}"' if archive else ""
        node = Node(self.home / f"node-{self.nodes}", f"{self.subnet}.{self.nodes}", self.minio, settings)
        self.addCleanup(node.kill)
        node.start()
        return node
