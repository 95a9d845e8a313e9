"""The options and settings that both clients take. Times are in seconds, unless a name ends in `_ms`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, TypedDict

from .errors import Error

Path: TypeAlias = str | os.PathLike[str]


class ClientOptions(TypedDict, total=False):
    token: str | None
    token_file: Path | None
    tenant: str | None
    ca_file: Path | None
    client_cert: Path | None
    client_key: Path | None
    connect_timeout: float


class ProducerOptions(TypedDict, total=False):
    batch_bytes: int
    linger: float
    buffer_bytes: int
    deadline: float
    compression: Literal["none", "lz4", "zstd"]


class ConsumerOptions(TypedDict, total=False):
    subscriber: str | None
    max_events: int | None
    prefetch: int


class TopicSettings(TypedDict, total=False):
    partitions: int
    replicas: int
    retention_ms: int | None
    retention_bytes: int | None
    local_retention_ms: int | None
    on_full: Literal["reject", "drop_oldest"]
    dedup_window_ms: int
    compact: bool
    delete_retention_ms: int
    compact_after_ms: int
    expire_keys: bool
    key_hash: Literal["xxh3", "murmur2", "crc32"]
    required_attributes: Sequence[str]


class SubscriptionSettings(TypedDict, total=False):
    mode: Literal["load_balance", "broadcast", "multicast"]
    start: str
    filters: Sequence[Mapping[str, Any]]
    ordered: bool
    ack_timeout_ms: int
    max_attempts: int
    backoff_ms: Sequence[int]
    max_in_flight: int
    subscriber_idle_ms: int
    sink: Mapping[str, Any] | None


class Gap(NamedTuple):
    """Offsets that retention dropped unsettled, from `start` up to but not including `end`."""

    partition: int
    start: int
    end: int
    topic: str


def _variable(name: str) -> str | None:
    return os.environ.get(f"WEIRLINE_{name}") or None


def connection(url: str | Sequence[str] | None, options: ClientOptions) -> dict[str, Any]:
    """What the native module connects with. The environment fills in what the caller leaves out."""
    if unknown := options.keys() - ClientOptions.__optional_keys__:
        raise TypeError(f"a client has no option {min(unknown)!r}")
    given: dict[str, Any] = {"ca_file": _variable("CA"), "tenant": _variable("TENANT"), "connect_timeout": 15}
    credentials = ("token", "token_file", "client_cert", "client_key")
    # A credential of the caller's own replaces all of the environment's.
    is_own = any(name in options for name in credentials)
    given |= {name: None if is_own else _variable(name.upper()) for name in credentials} | dict(options)
    identity = (given["client_cert"], given["client_key"])
    if any(identity) and not all(identity):
        raise Error("give client_cert and client_key together", "invalid_option")
    if url is None:
        url = _variable("SERVER") or "http://127.0.0.1:7680"
    servers = url.split(",") if isinstance(url, str) else list(url)
    return given | {"servers": servers, "identity": identity if all(identity) else None}
