"""The client that blocks. Every wait lets go of the GIL and ends at Ctrl-C, and threads may share each object."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, Self, Unpack, overload
from weakref import WeakSet, finalize

from . import _native
from ._events import CloudEventLike, Event, KeyEvent, Publishable, handled, like
from ._found import FoundEvents, ScheduledPage, found
from ._native import Delivery, Job, Position, Receipt
from ._options import (
    ClientOptions,
    ConsumerOptions,
    Gap,
    ProducerOptions,
    SubscriptionSettings,
    TopicSettings,
    connection,
)
from ._worker import Worker
from .errors import Error

if TYPE_CHECKING:
    from cloudevents.core.v1.event import CloudEvent


class Producer:
    """Publishes to one topic in batches. Events with one `partitionkey` are stored in the order sent."""

    def __init__(self, native: _native.Producer) -> None:
        self._native = native

    def send(self, event: Publishable) -> Receipt:
        """Accepts an event, waiting only for room in the buffer."""
        sent = self._native.send(event, handled.get())
        return sent if isinstance(sent, Receipt) else sent.wait()

    def publish(self, event: Publishable) -> Position:
        """Sends an event and waits until it is durable."""
        return self.send(event).result()

    def flush(self) -> None:
        """Waits for every event sent so far, and raises the first failure since the last flush."""
        self._native.flush().wait()

    def close(self) -> None:
        """Takes no more events, and flushes."""
        self._native.close().wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class Consumer:
    """An iterator over a subscription's deliveries. It rides out restarts and failovers, so an error is final."""

    def __init__(self, native: _native.Consumer) -> None:
        self._native = native

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delivery:
        if delivery := self._native.take() or self._native.next().wait():
            return delivery
        raise StopIteration

    def receive(self, timeout: float | None = None) -> Delivery | None:
        """The next delivery. None if there is none within `timeout` seconds, or the consumer has ended."""
        try:
            return self._native.take() or self._native.next().wait(timeout)
        except TimeoutError:
            return None

    def take_gaps(self) -> list[Gap]:
        """What a `drop_oldest` topic has dropped unsettled since the last call."""
        return [Gap(*gap) for gap in self._native.take_gaps()]

    def flush(self) -> int:
        """Waits until every settlement so far is durable. Gives how many were stale, so that their events come back."""
        return self._native.flush().wait()

    def close(self) -> int:
        """Flushes, and hands the unsettled deliveries on."""
        return self._native.close().wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _note_dropped(closing: deque[_native.Operation[object]], producer: _native.Producer) -> None:
    # A forked child leaves its parent's alone.
    with suppress(Error):
        closing.append(producer.close())


class Client:
    """A handle on a cluster. `url` is the HTTP address of any node, or several of them."""

    def __init__(self, url: str | Sequence[str] | None = None, **options: Unpack[ClientOptions]) -> None:
        self._native: _native.Client | None = _native.connect(connection(url, options)).wait()
        self._streams: WeakSet[Producer | Consumer] = WeakSet()
        self._workers: WeakSet[Worker] = WeakSet()
        # A producer that is dropped goes on sending in the background, and `close` waits for the latest of those.
        self._closing: deque[_native.Operation[object]] = deque(maxlen=256)

    def _open(self) -> _native.Client:
        if self._native is None:
            raise Error("the client is closed", "closed")
        return self._native

    def create_topic(self, topic: str, **settings: Unpack[TopicSettings]) -> dict[str, Any]:
        """Makes a topic, or changes the settings that are named. Gives the topic."""
        return dict(json.loads(self._open().create_topic(topic, json.dumps(settings)).wait()))

    def create_subscription(self, topic: str, name: str, **settings: Unpack[SubscriptionSettings]) -> dict[str, Any]:
        """Makes a subscription, or changes the settings that are named. Gives the subscription.

        A pattern such as `orders.*` in place of `topic` makes it one over many topics.
        """
        return dict(json.loads(self._open().create_subscription(topic, name, json.dumps(settings)).wait()))

    def set_schema(
        self, topic: str, event_type: str, schema: Mapping[str, Any] | bool, *, force: bool = False
    ) -> dict[str, Any]:
        """Holds the data of one type of event to a JSON Schema. Gives it as stored, with its `version`.

        Without `force`, a version that would refuse what the present one takes is a conflict.
        """
        return dict(json.loads(self._open().set_schema(topic, event_type, json.dumps(schema), force).wait()))

    def delete_schema(self, topic: str, event_type: str) -> None:
        """Deletes a type's schema, if it is there."""
        self._open().delete_schema(topic, event_type).wait()

    def delete_topic(self, topic: str) -> None:
        """Deletes a topic with its events and subscriptions, if it is there."""
        self._open().delete_topic(topic).wait()

    def delete_subscription(self, topic: str, name: str) -> None:
        """Deletes a subscription with its dead letters, if it is there."""
        self._open().delete_subscription(topic, name).wait()

    def publish(self, topic: str, event: Publishable) -> Position:
        """Publishes one event and waits until it is durable. For many events from one thread, use a `producer`."""
        return self._open().publish(topic, event, handled.get()).wait()

    def find(self, topic: str, id: str, source: str | None = None) -> FoundEvents:
        """The stored events with this `id`, from any source unless one is given."""
        return found(*self._open().find(topic, id, source).wait())

    def scheduled(self, topic: str, after: str | None = None) -> ScheduledPage:
        """A page of the events that wait for their `deliverafter`. `after` is the `next` of the page before."""
        return ScheduledPage(*self._open().scheduled(topic, after).wait())

    def cancel_scheduled(self, topic: str, source: str, id: str) -> bool:
        """Cancels a scheduled event. False if none was waiting, perhaps by a try whose answer was lost."""
        return self._open().cancel_scheduled(topic, source, id).wait()

    def producer(self, topic: str, **options: Unpack[ProducerOptions]) -> Producer:
        """A producer for an existing topic."""
        native = self._open().producer(topic, **options).wait()
        producer = Producer(native)
        finalize(producer, _note_dropped, self._closing, native).atexit = False
        self._streams.add(producer)
        return producer

    def consume(self, topic: str, subscription: str, **options: Unpack[ConsumerOptions]) -> Consumer:
        """A consumer of an existing subscription."""
        consumer = Consumer(self._open().consumer(topic, subscription, **options).wait())
        self._streams.add(consumer)
        return consumer

    def worker(
        self,
        topic: str,
        subscription: str,
        handler: Callable[[Job], object],
        *,
        concurrency: int = 16,
        subscriber: str | None = None,
        grace: float = 30,
    ) -> Worker:
        """A worker that calls `handler` on `concurrency` threads, once it is run or started."""
        attach = self._open().worker(topic, subscription, concurrency, subscriber, grace)
        worker = Worker(attach, handler, concurrency)
        self._workers.add(worker)
        return worker

    @overload
    def request(self, topic: str, event: Mapping[str, Any], timeout: float = 30) -> Event: ...

    @overload
    def request(self, topic: str, event: CloudEventLike, timeout: float = 30) -> CloudEvent: ...

    def request(self, topic: str, event: Publishable, timeout: float = 30) -> Any:
        """Publishes a request and gives its reply: a dict for a dict, and a `CloudEvent` for one of those."""
        return like(event, self._open().request(topic, event, handled.get(), timeout).wait())

    def get(self, topic: str, key: str) -> KeyEvent | None:
        """The latest acknowledged event of a key in a compacted topic, or None if it has none or is deleted."""
        latest = self._open().get(topic, key).wait()
        return None if latest is None else KeyEvent(*latest)

    def reply(self, request: Job, event: Publishable) -> None:
        """Publishes `event` as the reply to a delivery or a job, and waits until it is durable."""
        self._open().reply(request, event).wait()

    def close(self) -> None:
        """Closes its workers, and then its producers and consumers."""
        with ExitStack() as stack:
            stack.callback(setattr, self, "_native", None)
            stack.callback(self._wait_for_dropped)
            for stream in list(self._streams):
                stack.callback(stream.close)
            for worker in list(self._workers):
                worker.stop()
                stack.callback(worker.close)

    def _wait_for_dropped(self) -> None:
        with ExitStack() as stack:
            while self._closing:
                stack.callback(self._closing.pop().wait)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
