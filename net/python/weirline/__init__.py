"""The Python SDK for Weirline. `Client` blocks, and `AsyncClient` is the same for asyncio."""

import atexit
import os

from . import _native, _worker
from ._asyncio import AsyncClient, AsyncConsumer, AsyncProducer
from ._blocking import Client, Consumer, Producer
from ._events import CloudEventLike, Event, KeyEvent, to_cloudevent
from ._found import FoundEvent, FoundEvents, ScheduledPage
from ._native import Delivery, Job, Position, Receipt
from ._options import Gap, SubscriptionSettings, TopicSettings
from ._worker import AsyncWorker, Worker
from .errors import Error, NoReply, OutcomeUnknown, PublishError, Rejected

__version__: str = _native.VERSION
__all__ = [
    "AsyncClient",
    "AsyncConsumer",
    "AsyncProducer",
    "AsyncWorker",
    "Client",
    "CloudEventLike",
    "Consumer",
    "Delivery",
    "Error",
    "Event",
    "FoundEvent",
    "FoundEvents",
    "Gap",
    "Job",
    "KeyEvent",
    "NoReply",
    "OutcomeUnknown",
    "Position",
    "Producer",
    "PublishError",
    "Receipt",
    "Rejected",
    "ScheduledPage",
    "SubscriptionSettings",
    "TopicSettings",
    "Worker",
    "to_cloudevent",
]


@atexit.register
def _finish() -> None:
    # The workers go first, since their handlers may still publish.
    try:
        _worker.close_all()
    finally:
        if closing := _native.close_all():
            closing.wait()


os.register_at_fork(after_in_child=_native.note_fork)
