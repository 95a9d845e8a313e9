"""Drives the native module's operations from an event loop, which it wakes through a socket and without the GIL."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

from . import _native
from .errors import Error

T = TypeVar("T")


class _Waiters:
    """The operations that wait on one loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.bell = _native.Bell()
        self.futures: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self.bell.fileno(), self._wake)

    def _wake(self) -> None:
        for token in self.bell.take():
            if (future := self.futures.get(token)) and not future.done():
                future.set_result(None)


_waiters: WeakKeyDictionary[asyncio.AbstractEventLoop, _Waiters] = WeakKeyDictionary()
_tokens = itertools.count()


async def finish(operation: _native.Operation[T]) -> T:
    """The operation's result. Cancelling this cancels the operation."""
    loop, token = asyncio.get_running_loop(), next(_tokens)
    waiters = _waiters.get(loop) or _waiters.setdefault(loop, _Waiters(loop))
    try:
        while (ended := operation.poll(waiters.bell, token)) is None:
            waiters.futures[token] = loop.create_future()
            await waiters.futures[token]
        return ended[0]
    finally:
        waiters.futures.pop(token, None)
        operation.cancel()


class Lazy(Generic[T]):
    """A value that is made at its first use. After a failure, the next use tries again."""

    def __init__(self, make: Callable[[], Awaitable[T]]) -> None:
        self.value: T | None = None
        self._make, self._lock = make, asyncio.Lock()
        self._failure: Exception | None = None
        self.is_ended = False

    async def end(self) -> T | None:
        """The value, if it has been made or is being made. It will not be made later."""
        async with self._lock:
            self.is_ended = True
            return self.value

    async def get(self) -> T:
        if self.value is not None:
            return self.value
        earlier = self._failure
        async with self._lock:
            if self.value is None:
                if self.is_ended:
                    raise Error("already closed", "closed")
                if self._failure is not None and self._failure is not earlier:
                    raise self._failure
                try:
                    self.value = await self._make()
                except Exception as failure:
                    self._failure = failure
                    raise
            return self.value
