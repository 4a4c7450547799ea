"""A chunk whose call has raised is halved until the items at fault are alone.

A split only gives the items' rows a `chunk_limit`. Each part is then a range like any other, so rate limits, caps,
pauses and crashes need nothing of their own.
"""

from collections.abc import Sequence

from ...records.branches import Attempt


def split(attempts: Sequence[Attempt], max_attempts: int) -> list[Attempt] | None:
    """The same attempts, to be made again in smaller chunks; or None if they have all failed."""
    if len(attempts) == 1 or max_attempts == 1:
        return None
    return [attempt._replace(chunk_limit=(len(attempts) + 1) // 2) for attempt in attempts]
