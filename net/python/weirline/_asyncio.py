"""The client for asyncio. Each object connects at its first use, or when it is awaited or entered."""

from __future__ import annotations

import asyncio
import json
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Generator, Mapping, Sequence
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, Unpack, overload
from weakref import WeakSet

from . import _native
from ._events import CloudEventLike, Event, KeyEvent, Publishable, handled, like
from ._found import FoundEvents, ScheduledPage, found
from ._loop import Lazy, finish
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
from ._worker import AsyncWorker
from .errors import Error

if TYPE_CHECKING:
    from cloudevents.core.v1.event import CloudEvent

T = TypeVar("T")
# A loop whose calls never have to wait lets other tasks run after this many.
_CALLS_A_TURN = 256


class _Opening(ABC, Generic[T]):
    def __init__(self, make: Callable[[], Awaitable[T]]) -> None:
        self._native, self._calls = Lazy(make), 0

    @abstractmethod
    async def close(self) -> object: ...

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        await self._native.get()
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()


class AsyncProducer(_Opening[_native.Producer]):
    """Publishes to one topic in batches. Events with one `partitionkey` are stored in the order sent."""

    async def send(self, event: Publishable) -> Receipt:
        """Accepts an event, waiting only for room in the buffer. Await the receipt for the event's position."""
        self._calls += 1
        if not self._calls % _CALLS_A_TURN:
            await asyncio.sleep(0)
        sent = (self._native.value or await self._native.get()).send(event, handled.get())
        return sent if isinstance(sent, Receipt) else await finish(sent)

    async def publish(self, event: Publishable) -> Position:
        """Sends an event and waits until it is durable."""
        sent = (await self._native.get()).send(event, handled.get())
        return await (sent if isinstance(sent, Receipt) else await finish(sent))

    async def flush(self) -> None:
        """Waits for every event sent so far, and raises the first failure since the last flush."""
        if native := self._native.value:
            await finish(native.flush())

    async def close(self) -> None:
        """Takes no more events, and flushes."""
        if native := await self._native.end():
            await finish(native.close())


class AsyncConsumer(_Opening[_native.Consumer]):
    """An iterator over a subscription's deliveries. It rides out restarts and failovers, so an error is final."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delivery:
        self._calls += 1
        if not self._calls % _CALLS_A_TURN:
            await asyncio.sleep(0)
        native = self._native.value or await self._native.get()
        if delivery := native.take() or await finish(native.next()):
            return delivery
        raise StopAsyncIteration

    async def receive(self, timeout: float | None = None) -> Delivery | None:
        """The next delivery. None if there is none within `timeout` seconds, or the consumer has ended."""
        native = await self._native.get()
        try:
            async with asyncio.timeout(timeout):
                return native.take() or await finish(native.next())
        except TimeoutError:
            return None

    def take_gaps(self) -> list[Gap]:
        """What a `drop_oldest` topic has dropped unsettled since the last call."""
        return [Gap(*gap) for gap in self._native.value.take_gaps()] if self._native.value else []

    async def flush(self) -> int:
        """Waits until every settlement so far is durable. Gives how many were stale, so that their events come back."""
        return await finish(self._native.value.flush()) if self._native.value else 0

    async def close(self) -> int:
        """Flushes, and hands the unsettled deliveries on."""
        native = await self._native.end()
        return await finish(native.close()) if native else 0


class AsyncClient(_Opening[_native.Client]):
    """A handle on a cluster. `url` is the HTTP address of any node, or several of them."""

    def __init__(self, url: str | Sequence[str] | None = None, **options: Unpack[ClientOptions]) -> None:
        given = connection(url, options)
        super().__init__(lambda: finish(_native.connect(given)))
        self._streams: WeakSet[AsyncProducer | AsyncConsumer] = WeakSet()
        self._workers: WeakSet[AsyncWorker] = WeakSet()

    async def _call(self, begin: Callable[[_native.Client], _native.Operation[T]]) -> T:
        if self._native.is_ended:
            raise Error("the client is closed", "closed")
        return await finish(begin(await self._native.get()))

    async def create_topic(self, topic: str, **settings: Unpack[TopicSettings]) -> dict[str, Any]:
        """Makes a topic, or changes the settings that are named. Gives the topic."""
        return dict(json.loads(await self._call(lambda it: it.create_topic(topic, json.dumps(settings)))))

    async def create_subscription(
        self, topic: str, name: str, **settings: Unpack[SubscriptionSettings]
    ) -> dict[str, Any]:
        """Makes a subscription, or changes the settings that are named. Gives the subscription.

        A pattern such as `orders.*` in place of `topic` makes it one over many topics.
        """
        return dict(json.loads(await self._call(lambda it: it.create_subscription(topic, name, json.dumps(settings)))))

    async def set_schema(
        self, topic: str, event_type: str, schema: Mapping[str, Any] | bool, *, force: bool = False
    ) -> dict[str, Any]:
        """Holds the data of one type of event to a JSON Schema. Gives it as stored, with its `version`.

        Without `force`, a version that would refuse what the present one takes is a conflict.
        """
        stored = await self._call(lambda it: it.set_schema(topic, event_type, json.dumps(schema), force))
        return dict(json.loads(stored))

    async def delete_schema(self, topic: str, event_type: str) -> None:
        """Deletes a type's schema, if it is there."""
        await self._call(lambda it: it.delete_schema(topic, event_type))

    async def delete_topic(self, topic: str) -> None:
        """Deletes a topic with its events and subscriptions, if it is there."""
        await self._call(lambda it: it.delete_topic(topic))

    async def delete_subscription(self, topic: str, name: str) -> None:
        """Deletes a subscription with its dead letters, if it is there."""
        await self._call(lambda it: it.delete_subscription(topic, name))

    async def publish(self, topic: str, event: Publishable) -> Position:
        """Publishes one event and waits until it is durable. Calls for one topic share their batches."""
        return await self._call(lambda it: it.publish(topic, event, handled.get()))

    async def find(self, topic: str, id: str, source: str | None = None) -> FoundEvents:
        """The stored events with this `id`, from any source unless one is given."""
        return found(*await self._call(lambda it: it.find(topic, id, source)))

    async def scheduled(self, topic: str, after: str | None = None) -> ScheduledPage:
        """A page of the events that wait for their `deliverafter`. `after` is the `next` of the page before."""
        return ScheduledPage(*await self._call(lambda it: it.scheduled(topic, after)))

    async def cancel_scheduled(self, topic: str, source: str, id: str) -> bool:
        """Cancels a scheduled event. False if none was waiting, perhaps by a try whose answer was lost."""
        return await self._call(lambda it: it.cancel_scheduled(topic, source, id))

    def producer(self, topic: str, **options: Unpack[ProducerOptions]) -> AsyncProducer:
        """A producer for an existing topic."""
        producer = AsyncProducer(lambda: self._call(lambda it: it.producer(topic, **options)))
        self._streams.add(producer)
        return producer

    def consume(self, topic: str, subscription: str, **options: Unpack[ConsumerOptions]) -> AsyncConsumer:
        """A consumer of an existing subscription."""
        consumer = AsyncConsumer(lambda: self._call(lambda it: it.consumer(topic, subscription, **options)))
        self._streams.add(consumer)
        return consumer

    def worker(
        self,
        topic: str,
        subscription: str,
        handler: Callable[[Job], Awaitable[object]],
        *,
        concurrency: int = 16,
        subscriber: str | None = None,
        grace: float = 30,
    ) -> AsyncWorker:
        """A worker that calls `handler` in up to `concurrency` tasks, once it is run or started."""
        worker = AsyncWorker(
            lambda: self._call(lambda it: it.worker(topic, subscription, concurrency, subscriber, grace)), handler
        )
        self._workers.add(worker)
        return worker

    @overload
    async def request(self, topic: str, event: Mapping[str, Any], timeout: float = 30) -> Event: ...

    @overload
    async def request(self, topic: str, event: CloudEventLike, timeout: float = 30) -> CloudEvent: ...

    async def request(self, topic: str, event: Publishable, timeout: float = 30) -> Any:
        """Publishes a request and gives its reply: a dict for a dict, and a `CloudEvent` for one of those."""
        return like(event, await self._call(lambda it: it.request(topic, event, handled.get(), timeout)))

    async def get(self, topic: str, key: str) -> KeyEvent | None:
        """The latest acknowledged event of a key in a compacted topic, or None if it has none or is deleted."""
        latest = await self._call(lambda it: it.get(topic, key))
        return None if latest is None else KeyEvent(*latest)

    async def reply(self, request: Job, event: Publishable) -> None:
        """Publishes `event` as the reply to a delivery or a job, and waits until it is durable."""
        await self._call(lambda it: it.reply(request, event))

    async def close(self) -> None:
        """Closes its workers, and then its producers and consumers."""
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._native.end)
            for stream in list(self._streams):
                stack.push_async_callback(stream.close)
            for worker in list(self._workers):
                worker.stop()
                stack.push_async_callback(worker.close)
