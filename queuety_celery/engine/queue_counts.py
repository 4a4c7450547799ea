"""The numbers of unfinished branches on each queue, for `workflow_stats` and the metrics."""

from collections import defaultdict
from collections.abc import Iterable

from celery import Celery

from ..definition.options import Options
from ..records import Backlog
from ..store import Reader
from ..transport.routing import shown_queue


def backlog_by_queue(app: Celery, reader: Reader, always: Iterable[str] = ()) -> dict[str, Backlog]:
    """The queues in `always` are there even if nothing waits on them, so that a poller sees a zero."""
    found: dict[str, Backlog] = defaultdict(Backlog, dict.fromkeys(always, Backlog()))
    for route, backlog in reader.backlogs(Options().route).items():
        queue = shown_queue(app, route)
        found[queue] = found[queue].plus(backlog)
    return {queue: own if own.due else own._replace(oldest_due_seconds=None) for queue, own in sorted(found.items())}
