"""A few requests written by hand, for what no client would send or show."""

import socket
import struct

from kafka.record.default_records import DefaultRecordBatchBuilder
from kafka.record.memory_records import MemoryRecords
from support import DEADLINE_S

PRODUCE, FETCH, LIST_OFFSETS, METADATA, API_VERSIONS = 0, 1, 2, 3, 18
SASL_HANDSHAKE, INIT_PRODUCER_ID, OFFSET_FOR_LEADER_EPOCH, SASL_AUTHENTICATE = 17, 22, 23, 36


def string(text):
    return struct.pack(">h", len(text)) + text.encode()


def blob(data):
    return struct.pack(">i", len(data)) + data


def one_partition(topic, partition):
    return struct.pack(">i", 1) + string(topic) + struct.pack(">ii", 1, partition)


def batch(values, key=None, timestamps=None, headers=(), producer=(-1, -1, -1), codec=0):
    """`producer` is an id, an epoch and a sequence."""
    builder = DefaultRecordBatchBuilder(2, codec, False, *producer, 1 << 30)
    for offset, value in enumerate(values):
        builder.append(offset, timestamps and timestamps[offset], key, value, list(headers))
    return bytes(builder.build())


class Wire:
    def __init__(self, test, address, core=0):
        host, port = address.split(":")
        self.socket = test.enterContext(socket.create_connection((host, int(port) + core), DEADLINE_S))

    def send(self, key, version, body=b""):
        self.socket.sendall(blob(struct.pack(">hhih", key, version, 7, -1) + body))

    def take(self, count):
        data = bytearray()
        while len(data) < count:
            if not (more := self.socket.recv(count - len(data))):
                raise ConnectionResetError
            data += more
        return bytes(data)

    def frame(self):
        return self.take(int.from_bytes(self.take(4)))

    def answer(self):
        return self.frame()[4:]

    def ask(self, key, version, body=b""):
        self.send(key, version, body)
        return self.answer()

    def is_closed(self):
        """Waits for the close, and says whether it came without a word."""
        try:
            return self.socket.recv(1) == b""
        except ConnectionResetError:
            return True

    def log_in(self, token, user="any"):
        """The error code, and the session's lifetime."""
        self.ask(SASL_HANDSHAKE, 1, string("PLAIN"))
        answer = self.ask(SASL_AUTHENTICATE, 1, blob(f"\0{user}\0{token}".encode()))
        return int.from_bytes(answer[:2]), int.from_bytes(answer[-8:])

    def new_producer(self):
        return struct.unpack(">ihqh", self.ask(INIT_PRODUCER_ID, 0, struct.pack(">hi", -1, 0)))[2]

    def begin_produce(self, topic, records, partition=0, acks=-1):
        self.send(PRODUCE, 3, struct.pack(">hhi", -1, acks, 30_000) + one_partition(topic, partition) + blob(records))

    def produced(self):
        """The error code and the first offset. It keeps the throttle time."""
        error, offset, _, self.throttle_ms = struct.unpack(">hqqi", self.answer()[-22:])
        return error, offset

    def produce(self, topic, records, **options):
        self.begin_produce(topic, records, **options)
        return self.produced()

    def begin_fetch(self, topic, offset, partition=0, wait_ms=0, least=1, most=1 << 20, epoch=-1):
        self.fetched_at = 24 + len(topic)
        head = struct.pack(">iiiibii", -1, wait_ms, least, 50 << 20, 0, 0, -1) + one_partition(topic, partition)
        self.send(FETCH, 9, head + struct.pack(">iqqii", epoch, offset, -1, most, 0))

    def fetched(self):
        """The error code and the records."""
        answer, records = self.answer()[self.fetched_at :], []
        batches = MemoryRecords(answer[34:])
        while found := batches.next_batch():
            records += found
        return int.from_bytes(answer[:2]), records

    def fetch(self, topic, offset, **options):
        self.begin_fetch(topic, offset, **options)
        return self.fetched()

    def place(self, topic, timestamp):
        """The error code, timestamp, offset and leader epoch that ListOffsets gives."""
        body = struct.pack(">ib", -1, 0) + one_partition(topic, 0) + struct.pack(">iq", -1, timestamp)
        return struct.unpack(">hqqi", self.ask(LIST_OFFSETS, 4, body)[-22:])
