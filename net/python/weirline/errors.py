"""What can go wrong, and for a publish, whether the event may have been stored all the same."""


class Error(Exception):
    """A failure. `code` is stable: the server's error code, or one of the SDK's own, such as `unreachable`."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message, code)
        self.code = code

    def __str__(self) -> str:
        return str(self.args[0])


class PublishError(Error):
    """An event has no position."""


class Rejected(PublishError):
    """The event is not stored and never will be. Sending it again makes no duplicate."""


class OutcomeUnknown(PublishError):
    """The event may be stored. Sending it again may make a duplicate, unless the topic has a dedup window."""


class NoReply(Error):
    """The request is stored and may yet be acted on, but its reply will be dropped."""
