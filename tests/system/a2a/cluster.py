"""Three nodes with authentication, and workers, on loopback addresses of their own."""

import os
import random
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

DEADLINE = 90
NODES = (1, 2, 3)
HTTP_WORKER = [sys.executable, Path(__file__).parents[3] / "net/a2a/examples/worker.py"]
RUST_WORKER = [os.environ["RUST_WORKER"]]


def wait_for(what, check):
    give_up_at = time.monotonic() + DEADLINE
    while not (found := check()):
        assert time.monotonic() < give_up_at, f"gave up waiting for {what}"
        time.sleep(0.05)
    return found


def end(process):
    process.kill()
    process.wait()


class Cluster:
    def __init__(self):
        self.directory = tempfile.TemporaryDirectory(prefix="weirline-a2a-")
        self.home = Path(self.directory.name)
        self.subnet = f"127.42.{random.randrange(256)}"
        self.admin = secrets.token_hex(24)
        self.http = httpx.Client(timeout=DEADLINE, trust_env=False)
        self.nodes = {}
        (self.home / "admin.token").write_text(self.admin)

    def url(self, node):
        return f"http://{self.subnet}.{node}:7680"

    def start(self, *nodes):
        seeds = ", ".join(f'{seed} = "{self.subnet}.{seed}:7900"' for seed in NODES)
        for node in nodes:
            host, settings = f"{self.subnet}.{node}", self.home / f"{node}.toml"
            settings.write_text(f"""
                [node]
                id = {node}
                data_dir = "{self.home}/data-{node}"
                cores = 1
                http = "{host}:7680"
                quic = "{host}:7700"
                peer = "{host}:7900"
                [cluster]
                name = "a2a"
                seeds = {{ {seeds} }}
                topology = "both"
                [webhooks]
                allow_private_targets = true
                [auth]
                admin_token_file = "{self.home}/admin.token"
            """)
            with open(self.home / f"{node}.log", "a") as log:
                command = [os.environ["WEIRLINE_BINARY"], "serve", "--config", settings]
                self.nodes[node] = subprocess.Popen(command, stdout=log, stderr=log)
        for node in nodes:
            wait_for(f"node {node} to be ready", lambda node=node: self.is_ready(node))

    def is_ready(self, node):
        assert self.nodes[node].poll() is None, (self.home / f"{node}.log").read_text()
        try:
            return self.http.get(self.url(node) + "/readyz").is_success
        except httpx.TransportError:
            return False

    def call(self, token, method, path, body=None, node=1):
        """Rides out an election."""

        def attempt():
            headers = {"Authorization": f"Bearer {token}"}
            response = self.http.request(method, self.url(node) + path, json=body, headers=headers)
            return response.status_code != 503 and response

        return wait_for(f"{method} {path}", attempt)

    def token(self, tenant, grants):
        self.call(self.admin, "PUT", f"/v1/tenants/{tenant}", {}).raise_for_status()
        grants = [{"topics": topics, "actions": actions.split()} for topics, actions in grants.items()]
        made = self.call(self.admin, "POST", f"/v1/tenants/{tenant}/tokens", {"grants": grants})
        return made.raise_for_status().json()["token"]

    def worker(self, program, token, nodes):
        command = [*program, *map(self.url, nodes)]
        return subprocess.Popen(command, env={"WEIRLINE_TOKEN": token}, stdout=subprocess.DEVNULL)

    def close(self):
        for process in self.nodes.values():
            end(process)
        self.http.close()
        self.directory.cleanup()
