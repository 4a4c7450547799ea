"""Sums over all runs, for an autoscaler or a health check."""

from dataclasses import dataclass

from ..definition.options import Options
from ..records.branches import BlockReason
from ..records.limits import Backlog
from ..records.runs import RunStatus
from ..store import Reader
from ..transport.broker import celery_app
from ..transport.routing import backlog_by_queue, shown_queue
from .lookup import read


@dataclass(frozen=True, kw_only=True)
class Stats:
    """What `workflow_stats` gives."""

    queues: dict[str, Backlog]
    workflows: dict[str, dict[RunStatus, int]]  # the number of runs
    held: dict[str, dict[BlockReason, int]]  # of those that are running, for the workflows that have any
    late: dict[str, int]  # of those that are unfinished, likewise


def workflow_stats() -> Stats:
    return read(_stats)


def _stats(reader: Reader) -> Stats:
    app, counts = celery_app(), sorted(reader.run_counts().items())
    held: dict[str, dict[BlockReason, int]] = {}
    for name, reason, count in sorted(reader.hold_counts()):
        held.setdefault(name, {})[BlockReason(reason)] = count
    return Stats(
        queues=backlog_by_queue(app, reader, [shown_queue(app, Options().route)]),
        workflows={name: dict.fromkeys(RunStatus, 0) | by_status for name, by_status in counts},
        held=held,
        late=reader.late_counts(),
    )
