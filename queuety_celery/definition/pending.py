"""What a handler returns to leave its branch for something outside to complete."""

from datetime import timedelta

from ..errors import InvalidOutput
from .options import MAX_SECONDS, is_seconds


class Pending:
    """The branch goes on without a slot until `complete_branch` or `fail_branch` is called, or `timeout` has passed."""

    __slots__ = ("seconds",)

    def __init__(self, timeout: float | timedelta) -> None:
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if not (is_seconds(seconds) and seconds > 0):
            raise InvalidOutput(
                f"The timeout of Pending is a timedelta or a number of seconds, above 0 and at most {MAX_SECONDS:,}; "
                f"not {timeout!r:.80}."
            )
        self.seconds = seconds

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pending) and other.seconds == self.seconds

    def __hash__(self) -> int:
        return hash(self.seconds)

    def __repr__(self) -> str:
        return f"Pending(timeout={self.seconds:g})"
