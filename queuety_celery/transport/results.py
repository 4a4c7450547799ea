"""Copying each run's outcome to the project's Celery result backend, if it has one."""

from operator import methodcaller

from celery import Celery, states
from celery.app.task import Context
from celery.backends.base import DisabledBackend

from ..errors import WorkflowCancelled, WorkflowFailed
from ..records.runs import RunOutcome, RunStatus
from ..store import Store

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
