"""Copying each run's outcome to the project's Celery result backend, if it has one."""

from contextlib import suppress
from operator import methodcaller

from celery import Celery, states
from celery.app.task import Context
from celery.backends.base import DisabledBackend

from ..definition.celery_tasks import RESULT_IDS
from ..definition.overrides import definition_of
from ..errors import RunNotFound, UnreadableRun, WorkflowCancelled, WorkflowFailed
from ..records.branches import BranchStatus
from ..records.runs import RunOutcome, RunStatus, StepId
from ..store import Store
from ..values import codec
from ..values.loading import ValueLoader

_CHUNK = 200


def report_outcomes(app: Celery, store: Store) -> bool:
    """Bring some entries up to date, and say whether more are waiting.

    The run's row stays marked until its entry is written, so a crash or a dead backend only delays it.
    """
    runs = store.read(lambda reader: reader.unreported_runs(_CHUNK))
    done: list[RunOutcome] = []
    try:
        for run in runs:
            if not isinstance(app.backend, DisabledBackend):
                _store_result(app, run)
                if run.hands_off and run.status in (RunStatus.COMPLETED, RunStatus.CANCELLED):
                    _revoke_unfinished_members(app, store, run.id)
            done.append(run)
    except Exception:
        # If it is this entry that the backend refuses, the others must not wait behind it.
        store.write_unlocked(methodcaller("postpone_result_sync", runs[len(done)].id, 5))
        raise
    finally:
        marked = store.write_unlocked(methodcaller("mark_results_synced", done)) if done else 0
    return marked == _CHUNK


def backend_is_the_database(app: Celery) -> bool:
    return type(app.backend).__module__ == "django_celery_results.backends.database"


def _store_result(app: Celery, run: RunOutcome) -> None:
    result: object = {"run_id": run.id, "workflow": run.name, "status": run.status.value}
    state: str = states.SUCCESS if run.status is RunStatus.COMPLETED else states.STARTED
    if run.status is RunStatus.FAILED:
        result, state = WorkflowFailed(run.id, run.error or ""), states.FAILURE
    elif run.status is RunStatus.CANCELLED:
        result, state = WorkflowCancelled(run.id), states.REVOKED
    request = Context(id=run.task_id, task=run.name, args=[run.id], kwargs={})
    app.backend.store_result(run.task_id, result, state, request=request)


def _revoke_unfinished_members(app: Celery, store: Store, run_id: int) -> None:
    """Those of a chord or group that were skipped, cancelled or beaten in a race. `get()` would wait for them."""
    with suppress(UnreadableRun, RunNotFound):
        run, step = store.read(lambda reader: reader.run_and_step(StepId(run_id, 1))) or (None, None)
        if not (run and step) or step.succeeded + step.failed == step.total or run.retried_run_id:
            return
        if not store.read(lambda reader: definition_of(run, reader)).steps[0].is_recorded:
            return
        item_text = ValueLoader(store.read, run.family).item_texts(step.items)
        for start in range(0, step.total, _CHUNK):
            indexes = range(start, min(start + _CHUNK, step.total))
            rows = store.read(methodcaller("branches_at", step, indexes, 1))
            ended = {row.index for row in rows if row.status in (BranchStatus.SUCCEEDED, BranchStatus.FAILED)}
            for index in set(indexes) - ended:
                for task_id in codec.decode(item_text(index))[RESULT_IDS]:
                    if app.backend.get_state(task_id) not in states.READY_STATES:
                        app.backend.mark_as_revoked(task_id, "its branch was called off")
