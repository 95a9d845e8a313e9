"""What the calls that look events up give."""

from dataclasses import dataclass

from ._events import Event


@dataclass(frozen=True)
class FoundEvent:
    """A stored event, and where it is."""

    partition: int
    offset: int
    event: Event


@dataclass(frozen=True)
class FoundEvents:
    """The stored events that have one `id`, the earliest first. If `truncated`, there are more."""

    events: list[FoundEvent]
    truncated: bool


@dataclass(frozen=True)
class ScheduledPage:
    """Some scheduled events, the earliest first. `count` is all that wait, and `next` the `after` of the next page."""

    events: list[Event]
    count: int
    next: str | None


def found(events: list[tuple[int, int, Event]], truncated: bool) -> FoundEvents:
    return FoundEvents([FoundEvent(*event) for event in events], truncated)
