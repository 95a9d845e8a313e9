"""Events as Python has them: dicts, and the objects of the package `cloudevents`. The native module calls these."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from contextvars import ContextVar
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias
from uuid import UUID

from .errors import Rejected

if TYPE_CHECKING:
    from cloudevents.core.v1.event import CloudEvent

    from ._native import Job


class CloudEventLike(Protocol):
    """An event of the package `cloudevents`, in its present or its earlier interface."""

    def get_attributes(self) -> Mapping[str, Any]: ...

    def get_data(self) -> Any: ...


Event: TypeAlias = dict[str, Any]
Publishable: TypeAlias = Mapping[str, Any] | CloudEventLike


class KeyEvent(NamedTuple):
    """A key's latest event, and where it is stored."""

    event: Event
    partition: int
    offset: int


# The job that the running handler was given. What it publishes continues that job's flow.
handled: ContextVar[Job | None] = ContextVar("weirline.handled", default=None)

_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode
_decode = json.JSONDecoder().decode


def _invalid(cause: str) -> Rejected:
    return Rejected(f"invalid event: {cause}", "invalid_event")


def dumps(data: object) -> str:
    try:
        return _encode(data)
    except (TypeError, ValueError, RecursionError) as error:
        raise _invalid(f"its data is neither bytes nor JSON: {error}") from error


def loads(text: str) -> tuple[Any] | None:
    try:
        return (_decode(text),)
    except (ValueError, RecursionError):
        return None


def _attribute(name: str, value: object) -> str | int | None:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, UUID):
        return str(value)
    if not isinstance(value, datetime):
        raise _invalid(f"attribute {name!r} must be a str, an int, a bool or a datetime, not {type(value).__name__}")
    if value.utcoffset() is None:
        raise _invalid(f"attribute {name!r} is a datetime without a time zone")
    return value.isoformat()


def plain(event: Publishable) -> Event:
    """The event as a dict with names in lower case, attributes of CloudEvents' own types, and bytes in `data`."""
    if isinstance(event, Mapping):
        members = dict(event)
    elif hasattr(event, "get_attributes"):
        members = dict(event.get_attributes()) | ({} if event.get_data() is None else {"data": event.get_data()})
    else:
        raise _invalid(f"it must be a dict or a CloudEvent, not {type(event).__name__}")
    made: Event = {}
    if "data" in members:
        data = members.pop("data")
        made["data"] = bytes(data) if isinstance(data, bytearray | memoryview) else data
    if (encoded := members.pop("data_base64", None)) is not None:
        if "data" in made:
            raise _invalid('it may have "data" or "data_base64", not both')
        try:
            made["data"] = base64.b64decode(encoded, validate=True)
        except (TypeError, ValueError) as error:
            raise _invalid(f'"data_base64" is not Base64: {error}') from error
    for name, given in members.items():
        if not (isinstance(name, str) and name.isascii()) or name.lower() in ("data", "data_base64"):
            raise _invalid(f"{name!r} cannot be the name of an attribute")
        value = _attribute(name, given)
        if value is not None and made.setdefault(name.lower(), value) != value:
            raise _invalid(f"attribute {name!r} is given twice, with different values (names are folded to lower case)")
    return made


def to_cloudevent(event: Mapping[str, Any]) -> CloudEvent:
    """An event that Weirline gave, as a `CloudEvent`. It needs the package `cloudevents`, from version 2."""
    from cloudevents.core.v1.event import CloudEvent

    attributes = {name: value for name, value in event.items() if name != "data"}
    if "time" in event:
        attributes["time"] = datetime.fromisoformat(event["time"].upper())
    made = CloudEvent(attributes, event.get("data"))
    if "time" not in event:
        # Its constructor has put the present time there.
        made.get_attributes().pop("time", None)
    return made


def like(asked: Publishable, reply: Event) -> Any:
    """The reply in the form that its request had."""
    return reply if isinstance(asked, Mapping) else to_cloudevent(reply)
