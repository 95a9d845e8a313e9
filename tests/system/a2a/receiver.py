"""A receiver of push notifications on loopback, which reads them strictly, by the official client's types."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from a2a.types import StreamResponse
from google.protobuf.json_format import Parse


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        update = Parse(self.rfile.read(int(self.headers["Content-Length"])), StreamResponse())
        self.server.credentials.add(self.headers["Authorization"])
        self.server.updates.append(update)
        self.send_response_only(204)
        self.end_headers()


class Receiver(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/"
        self.updates, self.credentials = [], set()
        threading.Thread(target=self.serve_forever).start()

    def close(self):
        self.shutdown()
        self.server_close()
