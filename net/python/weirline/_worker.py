"""Runs a worker's handler, on threads or in tasks. The native module decides what runs, and settles the deliveries."""

from __future__ import annotations

import asyncio
import inspect
import logging
import os
import signal
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Self

from . import _native
from ._events import handled
from ._loop import finish
from ._native import Job

_log = logging.getLogger("weirline")
_started: set[Worker] = set()
# Those inside `run`, which SIGTERM stops.
_foreground: set[Worker | AsyncWorker] = set()

os.register_at_fork(after_in_child=_started.clear)
os.register_at_fork(after_in_child=_foreground.clear)


def close_all() -> None:
    with ExitStack() as stack:
        for worker in list(_started):
            worker.stop()
            stack.callback(worker.close)


def _terminate(*_: object) -> None:
    # A second one ends the process.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for worker in list(_foreground):
        worker.stop()


@contextmanager
def _stopped_by_sigterm(worker: Worker | AsyncWorker) -> Iterator[None]:
    """Leaves a handler of the program's own in place."""
    is_main = threading.current_thread() is threading.main_thread()
    _foreground.add(worker)
    if is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _terminate)
    try:
        yield
    finally:
        _foreground.discard(worker)
        if is_main and not _foreground and signal.getsignal(signal.SIGTERM) is _terminate:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextmanager
def _attempt(job: Job, verdict: _native.Verdict) -> Iterator[None]:
    """Acks if its body ends, and nacks if it raises. An error that is no `Exception` then goes on."""
    token = handled.set(job)
    try:
        yield
    except BaseException as error:
        verdict.give(f"{type(error).__name__}: {error}".encode(errors="replace").decode())
        if not isinstance(error, Exception):
            raise
        _log.exception("the handler failed on %r, in attempt %d", job, job.attempt)
    else:
        verdict.give(None)
    finally:
        handled.reset(token)


def _check_done(result: object) -> None:
    """The body of a coroutine or a generator has not run when the call returns, so an ack would lose the event."""
    if inspect.isawaitable(result) or inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise TypeError(f"the handler returned a {type(result).__name__}, so its work is not done")


class Worker:
    """Calls a handler for each delivery. Its return acks the delivery, and an exception nacks it.

    `run` it as a program's main loop. Or `start` and `close` it, as `with` does, to have it in the background.
    """

    def __init__(
        self, attach: _native.Operation[_native.Worker], handler: Callable[[Job], object], threads: int
    ) -> None:
        if inspect.iscoroutinefunction(handler) or not callable(handler):
            raise TypeError("the handler must be a plain function; for an async one, use AsyncClient")
        self._attach, self._handler, self._threads = attach, handler, threads
        self._native: _native.Worker | None = None
        self._is_stopped = False

    def start(self) -> None:
        """Attaches to the subscription, and returns."""
        if self._native is None:
            self._native = self._attach.wait()
            _started.add(self)
            for _ in range(self._threads):
                threading.Thread(target=self._serve, args=[self._native], name="weirline-worker", daemon=True).start()
            if self._is_stopped:
                self.stop()

    def _serve(self, native: _native.Worker) -> None:
        while work := native.next().wait(signals=False):
            try:
                with _attempt(*work):
                    _check_done(self._handler(work[0]))
            except BaseException:
                _log.exception("the handler asked to exit on %r, so the worker stops", work[0])
                self.stop()

    def run(self) -> None:
        """Works until `stop`, SIGTERM or Ctrl-C, and then lets the running handlers finish."""
        with _stopped_by_sigterm(self):
            try:
                self.start()
                self._wait()
            except KeyboardInterrupt:
                self.close()
                raise

    def stop(self) -> None:
        """Takes no more deliveries. It does not wait, so a handler may call it."""
        self._is_stopped = True
        if self._native:
            self._native.stop()

    def close(self) -> None:
        """Stops, and waits until the running handlers have finished and their acks are durable."""
        self.stop()
        try:
            self._wait()
        finally:
            _started.discard(self)

    def _wait(self) -> None:
        if self._native and self in _started:
            try:
                self._native.ended().wait()
            except Exception:
                _started.discard(self)
                raise
            _started.discard(self)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class AsyncWorker:
    """Awaits a handler for each delivery. Its return acks the delivery, and an exception nacks it.

    `run` it as a program's main loop. Or `start` and `close` it, as `async with` does, to have it in the background.
    """

    def __init__(
        self, attach: Callable[[], Awaitable[_native.Worker]], handler: Callable[[Job], Awaitable[object]]
    ) -> None:
        if not callable(handler):
            raise TypeError("the handler must be a function")
        self._attach, self._handler = attach, handler
        self._native: _native.Worker | None = None
        self._serving: asyncio.Task[None] | None = None
        self._is_stopped = False

    async def start(self) -> None:
        """Attaches to the subscription, and returns."""
        if self._native is None:
            self._native = await self._attach()
            self._serving = asyncio.create_task(self._serve(self._native))
            if self._is_stopped:
                self.stop()

    async def _serve(self, native: _native.Worker) -> None:
        running: set[asyncio.Task[None]] = set()
        try:
            while work := await finish(native.next()):
                task = asyncio.create_task(self._handle(*work))
                running.add(task)
                task.add_done_callback(running.discard)
            await finish(native.ended())
        finally:
            native.stop()
            for task in running:
                task.cancel()

    async def _handle(self, job: Job, verdict: _native.Verdict) -> None:
        with _attempt(job, verdict):
            result = self._handler(job)
            _check_done(await result if inspect.isawaitable(result) else result)

    async def run(self) -> None:
        """Works until `stop`, SIGTERM or its cancellation, and then lets the running handlers finish."""
        with _stopped_by_sigterm(self):
            try:
                await self.start()
                await self._wait()
            except asyncio.CancelledError:
                await self.close()
                raise

    def stop(self) -> None:
        """Takes no more deliveries. It does not wait, so a handler may call it."""
        self._is_stopped = True
        if self._native:
            self._native.stop()

    async def close(self) -> None:
        """Stops, and waits until the running handlers have finished and their acks are durable."""
        self.stop()
        await self._wait()

    async def _wait(self) -> None:
        if serving := self._serving:
            try:
                await asyncio.shield(serving)
            finally:
                if serving.done():
                    self._serving = None

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()
