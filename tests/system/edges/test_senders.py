"""The manual's snippets for the CloudEvents SDKs as they are printed, and other people's HTTP/2 and compressors."""

import gzip
import json
import re
import subprocess
import sys
from pathlib import Path

from support import BINARY, HOST, Node, Test, event, ports, wait_for

TOKEN = "the-admin-token-of-these-tests"
SUBJECT = 'a "süß" 50%25'
ATTRIBUTES = {"id": "1", "source": "/manual", "type": "shown", "subject": SUBJECT}
STRUCTURED = "content-type: application/cloudevents+json"


def snippet(language):
    section = Path("docs/examples/README.md").read_text().split("## The CloudEvents SDKs")[1]
    return re.search(f"```{language}\n(.*?)```", section, re.DOTALL)[1]


class Senders(Test):
    def auth_table(self):
        file = self.folder() / "admin.token"
        file.write_text(TOKEN)
        return f'[auth]\nadmin_token_file = "{file}"\n'

    def test_manuals_snippets_fail_without_a_token_and_keep_every_attribute_with_one(self):
        node = self.node(self.auth_table())
        node.token = TOKEN
        node.call("PUT", "/v1/topics/orders", {"partitions": 1})
        server, attributes = json.dumps(node.url), json.dumps(ATTRIBUTES)
        python = "from cloudevents.core.v1.event import CloudEvent\n"
        python += f"server, event = {server}, CloudEvent({attributes})\n{snippet('python')}"
        script = f'const server = {server}, event = new (require("cloudevents").CloudEvent)({attributes});'
        script += f"(async () => {{ {snippet('js')} }})();"
        for command in [[sys.executable, "-c", python], ["node", "--eval", script]]:
            refused = self.finish(command, status=1, env=node.environment() | {"WEIRLINE_TOKEN": ""})
            self.assertIn("401", refused.stderr)
            self.finish(command, env=node.environment())
        self.assertEqual([stored["subject"] for stored in node.stored("orders")], [SUBJECT] * 2)

    def curl(self, *arguments):
        """The HTTP version, the status and the body."""
        done = self.finish(
            ["curl", "--silent", "--show-error", "--write-out", "\n%{http_version} %{http_code}", *arguments]
        )
        body, _, outcome = done.stdout.rpartition("\n")
        return outcome, body

    def test_curl_speaks_http2_with_prior_knowledge_and_sends_compressed_bodies(self):
        node, folder = self.node(), self.folder()
        node.call("PUT", "/v1/topics/orders", {"partitions": 1})
        sent = event("large") | {"data": "abc" * 300_000}
        text = json.dumps(sent).encode()
        zstd = subprocess.run(["zstd", "-19"], input=text, capture_output=True, check=True).stdout
        post = ["--http2-prior-knowledge", "--header", STRUCTURED, "--data-binary", f"@{folder}/body"]
        for encoding, body in [("gzip", gzip.compress(text)), ("zstd", zstd), ("identity", text)]:
            (folder / "body").write_bytes(body)
            answer = self.curl(
                *post, "--header", f"content-encoding: {encoding}", f"{node.url}/v1/topics/orders/events"
            )
            self.assertEqual(answer[0], "2 200", answer[1])
        self.assertTrue(node.stored("orders") == [sent] * 3)

        # It is refused while most of its body is still to come.
        outcome, body = self.curl(*post, f"{node.url}/v1/topics/absent/events")
        self.assertEqual((outcome, json.loads(body)["code"]), ("2 404", "not_found"))

    def test_curl_chooses_either_protocol_by_alpn_and_shakes_hands_only_with_a_token(self):
        pki, port = self.folder(), next(ports)
        self.finish([BINARY, "cert", "--dir", pki, "--node", f"one={HOST}"])
        tls = f'[tls]\ncertificate_file = "{pki}/nodes/one.pem"\nkey_file = "{pki}/nodes/one.key"\n'
        node = Node(self, port, settings=self.auth_table() + tls)
        wait_for("the node", lambda: node.assert_running() or "curl" in node.log())
        trusting, topic = ["--cacert", pki / "ca.pem"], f"https://{HOST}:{port}/v1/topics/orders"
        admin = [*trusting, "--oauth2-bearer", TOKEN]
        self.assertEqual(self.curl(*admin, "--request", "PUT", topic)[0], "2 201")
        self.assertEqual(self.curl(*admin, "--http1.1", topic)[0], "1.1 200")

        handshake = ["--include", "--request", "OPTIONS", "--header", "WebHook-Request-Origin: grid.example"]
        for who, status in [(trusting, "2 401"), (admin, "2 200")]:
            outcome, text = self.curl(*who, *handshake, f"{topic}/events")
            self.assertEqual((outcome, "webhook-allowed-origin: grid.example" in text), (status, who is admin))
