"""Starting and steering runs. Each call joins the caller's transaction."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal
from uuid import UUID

from .backend import packer_for
from .caller_engine import caller_engine
from .definition import registry
from .definition.workflow import Definition
from .engine import control, waits
from .engine.abandoning import cancel_unreadable
from .engine.dispatch import DispatchRequest, Overlap, dispatch, dispatch_rerun
from .engine.sweep import Sweeper, Swept
from .errors import DatabaseUnavailable, UnreadableRun, UsageError
from .status import checked_id
from .transport import messages
from .transport.broker import Broker, celery_app
from .transport.results import report_outcomes

logger = logging.getLogger("queuety")

SWEEP_LIMIT = 500


def _mapping(value: object, name: str) -> Mapping[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise UsageError(f"The {name} must be a dict, not a value of type {type(value).__name__}.")
    return value or {}


def dispatch_definition(
    definition: Definition,
    state: Mapping[str, Any] | None,
    idempotency_key: str | int | UUID | None,
    context: Mapping[str, Any] | None,
    *,
    skip_overlap: bool = False,
) -> int:
    if idempotency_key == "" or not isinstance(idempotency_key, str | int | UUID | None):
        raise UsageError("An idempotency key is a str that is not empty, an int or a UUID.")
    request = DispatchRequest(
        definition=definition,
        state=_mapping(state, "state"),
        context=_mapping(context, "context"),
        idempotency_key=None if idempotency_key is None else str(idempotency_key),
        skip_overlap=skip_overlap,
    )
    return dispatch(caller_engine(), request)


def start_workflow(
    name: str,
    state: Mapping[str, Any] | None = None,
    *,
    idempotency_key: str | int | UUID | None = None,
    context: Mapping[str, Any] | None = None,
    overlap: Literal["allow", "skip"] = "allow",
) -> int | None:
    """Dispatch a registered workflow. Returns None if `overlap="skip"` skipped it."""
    if overlap not in ("allow", "skip"):
        raise UsageError(f'overlap is "allow" or "skip", not {overlap!r}.')
    try:
        definition = registry.lookup(name)
        return dispatch_definition(definition, state, idempotency_key, context, skip_overlap=overlap == "skip")
    except Overlap as overlapping:
        logger.warning("Skipped a start of %s: run %s has not finished.", name, overlapping.run_id)
        return None


def retry_workflow(run_id: int) -> None:
    """Resume a failed run at its failed step, with fresh attempts for the branches that have not succeeded."""
    caller_engine().steer(checked_id(run_id), control.retry)


def retry_failed(run_id: int, step: str | None = None) -> int:
    """Start a linked run over the items that failed in a completed run, and return its id."""
    return caller_engine().steer(checked_id(run_id), lambda txn: dispatch_rerun(txn, step))


def cancel_workflow(run_id: int) -> bool:
    engine, run_id = caller_engine(), checked_id(run_id)
    try:
        return engine.steer(run_id, control.cancel)
    except UnreadableRun as problem:
        return engine.transact(partial(cancel_unreadable, run_id=run_id, problem=problem))


def pause_workflow(run_id: int) -> bool:
    return caller_engine().steer(checked_id(run_id), control.pause)


def resume_workflow(run_id: int) -> bool:
    return caller_engine().steer(checked_id(run_id), control.resume)


def signal_workflow(run_id: int, signal: str, payload: Any = None, *, token: str | None = None) -> bool:
    """Whether the signal ended a wait or was kept for the first one. False means that it came too late."""
    engine = caller_engine()
    ref, pages = packer_for(engine.store).value(payload, "payload")
    return engine.steer(checked_id(run_id), lambda txn: waits.deliver_signal(txn, signal, ref, pages, token))


def sweep() -> Swept:
    """Do once what every worker does each `SWEEP_SECONDS`."""
    engine, app = caller_engine(), celery_app()
    sweeper, swept = Sweeper(engine, SWEEP_LIMIT), Swept()
    sweeper.sweep_ranges(swept)
    sweeper.sweep_runs(swept, newest=False)
    routes, cutoff = sweeper.stale_routes()
    with Broker(app) as broker:
        for route in routes:
            try:
                if sweeper.check_route(route, cutoff, swept, is_empty=broker.depth(route) == 0):
                    broker.send_tasks([messages.probe(route, cutoff)])
            except DatabaseUnavailable:
                raise
            except Exception as error:
                logger.warning("Could not check a queue (%r). Waiting runs will be announced later.", error)
    while report_outcomes(app, engine.store):
        pass
    return swept
