"""Which runs need a person. A run needs one if a descendant does, since people watch the runs that they started."""

from collections.abc import Callable
from enum import StrEnum

from ..engine.counting.outages import NEEDS_PERSON_SECONDS
from ..records.runs import FINISHED, RunStatus
from ..store import Reader
from ..store.failures import Origin, Scope
from ..transport.broker import celery_app
from ..transport.routing import queue_name
from .failures import written_off
from .lineage import in_batches, parent, parent_unless_stopped, ways_up
from .retries import Retries


class Need(StrEnum):
    """Why a run needs a person. If several hold, it is the first."""

    FAILED = "failed"
    TOLERATED = "tolerated"  # it has completed in spite of failures that nobody has retried
    STUCK = "stuck"
    LATE = "late"

    @property
    def statuses(self) -> set[RunStatus]:
        """Those of the runs that can have it."""
        ended = {Need.FAILED: RunStatus.FAILED, Need.TOLERATED: RunStatus.COMPLETED}.get(self)
        return {ended} if ended else set(RunStatus) - FINISHED


def runs_with(need: Need, reader: Reader, scope: Scope | None = None) -> set[int] | None:
    """Those that have it if their status allows and no earlier need holds. None means that the status is enough."""
    if need is Need.FAILED:
        return None
    if need is Need.TOLERATED:
        return _with_ancestors(reader, _with_tolerated_failures(reader, scope), parent_unless_stopped)
    if need is Need.STUCK:
        dead = [route for route in reader.routes() if not reader.has_worker(queue_name(celery_app(), route))]
        return _with_ancestors(reader, dict(reader.stuck_runs(scope, dead, NEEDS_PERSON_SECONDS)), parent)
    return _with_ancestors(reader, dict(reader.late_runs(scope)), parent)


def _with_ancestors(reader: Reader, parents: dict[int, int | None], above: Callable[[Origin], int | None]) -> set[int]:
    ways = ways_up(reader, filter(None, parents.values()), above)
    return {*parents, *(run_id for way in ways.values() for run_id in way)}


def _with_tolerated_failures(reader: Reader, scope: Scope | None) -> dict[int, int | None]:
    """Each with its parent. If a linked run has taken the failures over, it is that run which may need a person."""
    rows = reader.runs_with_tolerated_failures(scope)
    above = {run_id: parent_id or retried for run_id, parent_id, retried, _ in rows if parent_id or retried}
    dropped = written_off(above.values(), reader)
    settled = {run_id for run_id, higher in above.items() if higher in dropped}
    # A linked run may have done them all before it was cancelled, and so may the children of an earlier pass.
    for batch in in_batches({run_id for run_id, _, retried, has_linked_runs in rows if retried or has_linked_runs}):
        retries = Retries(reader, reader.readable_runs(batch))
        settled |= set(batch) - {step.run_id for step in reader.failing_steps(batch) if retries.unresolved(step)}
    return {run_id: parent_id for run_id, parent_id, *_ in rows if run_id not in settled}
