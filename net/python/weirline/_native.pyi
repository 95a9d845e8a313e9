from collections.abc import Generator
from typing import Any, Generic, TypeVar, final

from cloudevents.core.v1.event import CloudEvent
from typing_extensions import disjoint_base

from ._events import Event, Publishable

_T = TypeVar("_T")

__all__ = [
    "VERSION",
    "Bell",
    "Client",
    "Consumer",
    "Delivery",
    "Job",
    "Operation",
    "Position",
    "Producer",
    "Receipt",
    "Verdict",
    "Worker",
    "close_all",
    "connect",
    "note_fork",
]

VERSION: str

def connect(options: dict[str, Any]) -> Operation[Client]: ...
def note_fork() -> None: ...
def close_all() -> Operation[None] | None: ...

@final
class Operation(Generic[_T]):
    def wait(self, timeout: float | None = None, signals: bool = True) -> _T: ...
    def poll(self, bell: Bell, token: int) -> tuple[_T] | None: ...
    def cancel(self) -> None: ...

@final
class Bell:
    def fileno(self) -> int: ...
    def take(self) -> list[int]: ...

@final
class Client:
    def create_topic(self, topic: str, settings: str) -> Operation[str]: ...
    def create_subscription(self, topic: str, name: str, settings: str) -> Operation[str]: ...
    def set_schema(self, topic: str, event_type: str, schema: str, force: bool) -> Operation[str]: ...
    def delete_schema(self, topic: str, event_type: str) -> Operation[object]: ...
    def delete_topic(self, topic: str) -> Operation[object]: ...
    def delete_subscription(self, topic: str, name: str) -> Operation[object]: ...
    def publish(self, topic: str, event: Publishable, cause: Job | None) -> Operation[Position]: ...
    def find(self, topic: str, id: str, source: str | None) -> Operation[tuple[list[tuple[int, int, Event]], bool]]: ...
    def scheduled(self, topic: str, after: str | None) -> Operation[tuple[list[Event], int, str | None]]: ...
    def cancel_scheduled(self, topic: str, source: str, id: str) -> Operation[bool]: ...
    def request(self, topic: str, event: Publishable, cause: Job | None, timeout: float) -> Operation[Event]: ...
    def get(self, topic: str, key: str) -> Operation[tuple[Event, int, int] | None]: ...
    def reply(self, request: Job, event: Publishable) -> Operation[object]: ...
    def producer(
        self,
        topic: str,
        *,
        batch_bytes: int | None = None,
        linger: float | None = None,
        buffer_bytes: int | None = None,
        deadline: float | None = None,
        compression: str | None = None,
    ) -> Operation[Producer]: ...
    def consumer(
        self,
        topic: str,
        subscription: str,
        *,
        subscriber: str | None = None,
        max_events: int | None = None,
        prefetch: int | None = None,
    ) -> Operation[Consumer]: ...
    def worker(
        self, topic: str, subscription: str, concurrency: int, subscriber: str | None, grace: float
    ) -> Operation[Worker]: ...

@final
class Producer:
    def send(self, event: Publishable, cause: Job | None) -> Receipt | Operation[Receipt]: ...
    def flush(self) -> Operation[object]: ...
    def close(self) -> Operation[object]: ...

@final
class Receipt:
    """The outcome of an event that a producer has accepted. Dropping it does not withdraw the event."""

    def result(self, timeout: float | None = None) -> Position:
        """Blocks until the event is durable, and gives its position. With asyncio, await the receipt."""

    def __await__(self) -> Generator[Any, None, Position]: ...

@final
class Position:
    """Where an event is stored."""

    @property
    def partition(self) -> int: ...
    @property
    def offset(self) -> int | None:
        """None for an event that is scheduled."""
    @property
    def duplicate(self) -> bool:
        """The topic's dedup window had seen the event, and this is its first position."""
    @property
    def scheduled(self) -> bool:
        """The event is durable, and waits for its `deliverafter`."""

@final
class Consumer:
    def take(self) -> Delivery | None: ...
    def next(self) -> Operation[Delivery | None]: ...
    def take_gaps(self) -> list[tuple[int, int, int, str]]: ...
    def flush(self) -> Operation[int]: ...
    def close(self) -> Operation[int]: ...

@disjoint_base
class Job:
    """An event and the broker's facts about it, as a worker's handler gets them."""

    @property
    def event(self) -> Event:
        """The attributes, and `data` if there is any."""

    @property
    def data(self) -> Any:
        """The data alone: a JSON value, `bytes`, or `None`."""

    @property
    def topic(self) -> str: ...
    @property
    def partition(self) -> int: ...
    @property
    def offset(self) -> int: ...
    @property
    def attempt(self) -> int:
        """From 1."""

    def cloudevent(self) -> CloudEvent:
        """The event as a `CloudEvent` of the package `cloudevents`."""

@final
class Delivery(Job):
    """A job that its consumer's caller settles. Each call is queued at once, and `flush` waits for them."""

    def ack(self) -> None:
        """The event has been handled."""

    def nack(self, reason: str | None = None, *, delay: float | None = None) -> None:
        """The attempt failed. The event comes again after `delay` seconds, or else after the backoff."""

    def release(self, *, delay: float | None = None) -> None:
        """Hands the event back with no attempt counted."""

    def extend(self) -> None:
        """Starts the ack timeout again."""

@final
class Worker:
    def next(self) -> Operation[tuple[Job, Verdict] | None]: ...
    def stop(self) -> None: ...
    def ended(self) -> Operation[object]: ...

@final
class Verdict:
    def give(self, reason: str | None) -> None: ...
