"""Publishes a JSON Lines file of CloudEvents over QUIC, by docs/wire-protocol.md and docs/batch-format.md.

    pip install aioquic xxhash
    python quic_producer.py TOPIC FILE

It reads WEIRLINE_SERVER and WEIRLINE_TOKEN. It stops at the first refusal; the protocol page says how to retry.
"""

import asyncio
import base64
import hashlib
import json
import os
import ssl
import struct
import sys
import urllib.request
import zlib
from collections.abc import Iterable, Iterator
from contextlib import AsyncExitStack
from typing import Any

import xxhash
from aioquic.asyncio import QuicConnectionProtocol, connect
from aioquic.quic.configuration import QuicConfiguration
from aioquic.quic.events import HandshakeCompleted, QuicEvent
from cryptography.hazmat.primitives.serialization import Encoding

HELLO, LOOKUP, PUBLISH = 1, 2, 3
FAILED = 255
NO_DATA, JSON_DATA, BINARY_DATA = 0, 2, 3
BATCH_BYTES = 128 * 1024

SERVER = os.environ.get("WEIRLINE_SERVER", "http://127.0.0.1:7680")
TOKEN = os.environ.get("WEIRLINE_TOKEN", "")

Event = dict[str, Any]


class Refused(Exception):
    pass


def text(value: str) -> bytes:
    return struct.pack("<H", len(value.encode())) + value.encode()


def read_text(body: bytes, at: int) -> tuple[str, int]:
    end = at + 2 + struct.unpack_from("<H", body, at)[0]
    return body[at + 2 : end].decode(), end


def as_text(value: str | int | bool) -> bytes:
    return (value if isinstance(value, str) else json.dumps(value)).encode()


def encode_event(event: Event) -> bytes:
    attributes = {name.lower(): value for name, value in event.items() if value is not None}
    kind, data = NO_DATA, b""
    if "data_base64" in attributes:
        kind, data = BINARY_DATA, base64.b64decode(attributes["data_base64"])
    elif "data" in event:
        kind = JSON_DATA
        data = json.dumps(event["data"], ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()
    required = [attributes.pop(name, "").encode() for name in ("id", "source", "type")]
    names = sorted(attributes.keys() - {"specversion", "data", "data_base64"})
    table, texts = b"", b"".join(required)
    for name in names:
        value = attributes[name]
        table += struct.pack("<BBH", len(name), {bool: 2, int: 1}.get(type(value), 0), len(as_text(value)))
        texts += name.encode() + as_text(value)
    start = 20 + len(table) + len(texts)
    header = struct.pack("<IBBHI4H", start + len(data), 1, kind, len(names), start, *map(len, required), 0)
    return header + table + texts + data


def encode_batch(events: list[bytes]) -> bytes:
    """With producer id 0, since nothing is sent twice."""
    body = b"".join(events)
    covered = struct.pack("<IIQQ", 32 + len(body), len(events), 0, 0) + body
    return struct.pack("<B3xI", 1, zlib.crc32(covered)) + covered


def partition_of(event: Event, partitions: int) -> int:
    """Keyless events go by their identity, which a topic with a dedup window needs and any other allows."""
    if event.get("partitionkey") is not None:
        return int(xxhash.xxh3_64_intdigest(as_text(event["partitionkey"])) % partitions)
    return int(xxhash.xxh3_128_intdigest(f"{event.get('source')}\0{event.get('id')}".encode()) % 2**64 % partitions)


class Connection(QuicConnectionProtocol):
    fingerprint = ""

    def quic_event_received(self, event: QuicEvent) -> None:
        if isinstance(event, HandshakeCompleted):
            self.fingerprint = hashlib.sha256(event.peer_certificates[0].public_bytes(Encoding.DER)).hexdigest()
        super().quic_event_received(event)


class Session:
    """The first stream of a connection to one core."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer
        self.window_batches = self.window_bytes = self.requests = 0
        self.unanswered: dict[int, int] = {}

    @classmethod
    async def open(cls, stack: AsyncExitStack, address: str, pin: str) -> "Session":
        host, port = address.rsplit(":", 1)
        # The pin takes the place of an authority, and is checked before the token goes out.
        configuration = QuicConfiguration(alpn_protocols=["weirline"], verify_mode=ssl.CERT_NONE)
        opening = connect(host.strip("[]"), int(port), configuration=configuration, create_protocol=Connection)
        connection = await stack.enter_async_context(opening)
        if not isinstance(connection, Connection) or connection.fingerprint != pin:
            raise Refused(f"{address} has another certificate than the cluster lists")
        session = cls(*await connection.create_stream())
        session.send(HELLO, text(TOKEN))
        session.window_batches, session.window_bytes = struct.unpack_from("<II", await session.receive(), 16)
        return session

    def send(self, kind: int, body: bytes) -> None:
        self.writer.write(struct.pack("<BBHI", 1, kind, 0, len(body)) + body)

    async def receive(self) -> bytes:
        _version, kind, _, length = struct.unpack("<BBHI", await self.reader.readexactly(8))
        body = await self.reader.readexactly(length)
        if kind == FAILED:
            raise Refused(f"{read_text(body, 19)[0]} (code {struct.unpack_from('<H', body, 8)[0]})")
        return body

    async def look_up(self, topic: str) -> tuple[int, list[tuple[int, str]]]:
        """The topic's id, and the node and address of each partition's leader."""
        self.requests += 1
        self.send(LOOKUP, struct.pack("<Q", self.requests) + text(topic) + b"\0")
        body = await self.receive()
        _request, topic_id, _by_identity, count = struct.unpack_from("<QQBI", body)
        leaders, at = [], 21
        for _ in range(count):
            node = struct.unpack_from("<I", body, at)[0]
            address, at = read_text(body, at + 4)
            leaders.append((node, address))
        return topic_id, leaders

    async def publish(self, topic_id: int, partition: int, batch: bytes) -> None:
        """Waits only for room in the window."""
        while self.unanswered and (
            len(self.unanswered) >= self.window_batches
            or sum(self.unanswered.values()) + len(batch) > self.window_bytes
        ):
            await self.await_answer()
        self.requests += 1
        self.unanswered[self.requests] = len(batch)
        self.send(PUBLISH, struct.pack("<QQI", self.requests, topic_id, partition) + batch)
        await self.writer.drain()

    async def await_answer(self) -> None:
        del self.unanswered[struct.unpack_from("<Q", await self.receive())[0]]


def fetch_nodes() -> dict[int, dict[str, str]]:
    headers = {"authorization": f"Bearer {TOKEN}"} if TOKEN else {}
    with urllib.request.urlopen(urllib.request.Request(f"{SERVER}/v1/cluster", headers=headers)) as answer:
        return {node["id"]: node for node in json.load(answer)["nodes"] if node["state"] != "down"}


async def publish(topic: str, events: Iterable[Event]) -> int:
    """Gives the number of events, once all of them are durable."""
    nodes = fetch_nodes()
    sessions: dict[str, Session] = {}
    async with AsyncExitStack() as stack:

        async def session_at(node: int, address: str) -> Session:
            if not address:
                raise Refused("a partition has no leader just now")
            if address not in sessions:
                sessions[address] = await Session.open(stack, address, nodes[node]["certificate_sha256"])
            return sessions[address]

        async def send(partition: int) -> None:
            session = await session_at(*leaders[partition])
            await session.publish(topic_id, partition, encode_batch(gathered.pop(partition)))

        topic_id, leaders = await (await session_at(min(nodes), nodes[min(nodes)]["quic"])).look_up(topic)
        gathered: dict[int, list[bytes]] = {}
        count = 0
        for event in events:
            count += 1
            partition = partition_of(event, len(leaders))
            gathered.setdefault(partition, []).append(encode_event(event))
            if sum(map(len, gathered[partition])) >= BATCH_BYTES:
                await send(partition)
        for partition in list(gathered):
            await send(partition)
        for session in sessions.values():
            while session.unanswered:
                await session.await_answer()
        return count


def read_events(lines: Iterable[str]) -> Iterator[Event]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            event = json.loads(line)
        except ValueError:
            event = None
        if not isinstance(event, dict):
            raise ValueError(f"line {number} is not a JSON object; give one event a line")
        yield event


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    try:
        with open(sys.argv[2], encoding="utf-8-sig") as lines:
            count = asyncio.run(publish(sys.argv[1], read_events(lines)))
    except (Refused, OSError, EOFError, ValueError) as error:
        sys.exit(f"error: {error}")
    print(f"published {count} events")


if __name__ == "__main__":
    main()
