"""Which runs need a person. A run needs one if a descendant does, since people watch the runs that they started."""

from enum import StrEnum

from ..engine.counting.outages import NEEDS_PERSON_SECONDS
from ..records.runs import FINISHED, RunStatus
from ..store import Reader
from ..store.failures import Above, Scope
from ..transport.broker import celery_app
from ..transport.routing import queue_name
from .failures import unresolved_in, written_off
from .lineage import lineages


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
        parents, above = _with_tolerated_failures(reader, scope), Above.PARENT_UNLESS_STOPPED
    elif need is Need.STUCK:
        dead = [route for route in reader.routes() if not reader.has_worker(queue_name(celery_app(), route))]
        parents, above = dict(reader.stuck_runs(scope, dead, NEEDS_PERSON_SECONDS)), Above.PARENT
    else:
        parents, above = dict(reader.late_runs(scope)), Above.PARENT
    return set(parents).union(*lineages(filter(None, parents.values()), above).values())


def _with_tolerated_failures(reader: Reader, scope: Scope | None) -> dict[int, int | None]:
    """Each with its parent. If a linked run has taken the failures over, it is that run which may need a person."""
    rows = reader.runs_with_tolerated_failures(scope)
    above = {run_id: parent_id or retried for run_id, parent_id, retried, _ in rows if parent_id or retried}
    dropped = written_off(above.values())
    settled = {run_id for run_id, higher in above.items() if higher in dropped}
    # A linked run may have done them all before it was cancelled, and so may the children of an earlier pass.
    doubtful = {run_id for run_id, _, retried, has_linked_runs in rows if retried or has_linked_runs}
    settled |= doubtful - {step.run_id for step, left in unresolved_in(doubtful) if left}
    return {run_id: parent_id for run_id, parent_id, *_ in rows if run_id not in settled}
