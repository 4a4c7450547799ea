"""Starting and steering runs. Each call joins the caller's transaction."""

import logging
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Literal, Unpack
from uuid import UUID

from .backend import packer_for
from .caller_engine import caller_engine
from .definition import registry
from .definition.careful_starts import check_trial, dry_run_obstacle
from .definition.overrides import UpdateOptions
from .definition.tags import checked_tags
from .definition.workflow import Definition
from .engine.branch_actions import RETRY, SKIP
from .engine.dispatch import Overlap, dispatch, dispatch_rerun, new_run, with_care
from .engine.flow import waits
from .engine.steering import control, updates
from .engine.steering.branches import Selection
from .engine.sweep import Sweeper, Swept
from .errors import DatabaseUnavailable, UnreadableRun, UsageError
from .status.lookup import checked_id
from .transport import messages
from .transport.broker import Broker, celery_app
from .transport.results import report_outcomes

logger = logging.getLogger("queuety")

SWEEP_LIMIT = 500


def mapping(value: object, name: str) -> Mapping[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise UsageError(f"The {name} must be a dict, not a value of type {type(value).__name__}.")
    return value or {}


def dispatch_definition(
    definition: Definition,
    state: Mapping[str, Any] | None,
    idempotency_key: str | int | UUID | None,
    context: Mapping[str, Any] | None,
    tags: Mapping[str, object] | None,
    *,
    skip_overlap: bool = False,
    pause_after: int | None = None,
    dry_run: bool = False,
    request_key: str | None = None,
) -> int:
    """`request_key` stands for one press of a button. Unlike an idempotency key, it holds for a dry run too."""
    if idempotency_key == "" or not isinstance(idempotency_key, str | int | UUID | None):
        raise UsageError("An idempotency key is a str that is not empty, an int or a UUID.")
    state, context = mapping(state, "state"), mapping(context, "context")
    if pause_after is not None:
        check_trial(definition, pause_after)
    if not isinstance(dry_run, bool):
        raise UsageError(f"dry_run is True or False, not {dry_run!r:.80}.")
    if dry_run and (obstacle := dry_run_obstacle(definition)):
        raise UsageError(obstacle)
    engine = caller_engine()
    new = new_run(packer_for(engine.store), definition, state, context, checked_tags(tags))
    new = with_care(new, pause_after, dry_run)
    if dry_run or request_key:
        return dispatch(engine, new, request_key)
    return dispatch(engine, new, idempotency_key, skip_overlap)


def start_workflow(
    name: str,
    state: Mapping[str, Any] | None = None,
    *,
    idempotency_key: str | int | UUID | None = None,
    context: Mapping[str, Any] | None = None,
    tags: Mapping[str, object] | None = None,
    overlap: Literal["allow", "skip"] = "allow",
    pause_after: int | None = None,
    dry_run: bool = False,
) -> int | None:
    """Dispatch a registered workflow. Returns None if `overlap="skip"` skipped it."""
    if overlap not in ("allow", "skip"):
        raise UsageError(f'overlap is "allow" or "skip", not {overlap!r}.')
    try:
        definition = registry.lookup(name)
        return dispatch_definition(
            definition,
            state,
            idempotency_key,
            context,
            tags,
            skip_overlap=overlap == "skip",
            pause_after=pause_after,
            dry_run=dry_run,
        )
    except Overlap as overlapping:
        logger.warning("Skipped a start of %s: run %s has not finished.", name, overlapping.run_id)
        return None


def retry_workflow(run_id: int) -> None:
    """Resume a failed run at its failed step, with fresh attempts for the branches that have not succeeded."""
    caller_engine().steer(checked_id(run_id), control.retry_for_caller)


def retry_failed(run_id: int, step: str | None = None) -> int:
    """Start a linked run over the items that failed in a completed run, and return its id."""
    return caller_engine().steer(checked_id(run_id), lambda txn: dispatch_rerun(txn, step))


def cancel_workflow(run_id: int) -> bool:
    engine, run_id = caller_engine(), checked_id(run_id)
    try:
        return engine.steer(run_id, control.cancel)
    except UnreadableRun as problem:
        return engine.transact(partial(control.cancel_unreadable, run_id=run_id, problem=problem))


def pause_workflow(run_id: int) -> bool:
    return caller_engine().steer(checked_id(run_id), control.pause)


def resume_workflow(run_id: int) -> bool:
    return caller_engine().steer(checked_id(run_id), control.resume)


def signal_workflow(run_id: int, signal: str, payload: Any = None, *, token: str | None = None) -> bool:
    """Whether the signal ended a wait or was kept for the first one. False means that it came too late."""
    engine = caller_engine()
    ref, pages = packer_for(engine.store).value(payload, "payload")
    return engine.steer(checked_id(run_id), lambda txn: waits.deliver_signal(txn, signal, ref, pages, token))


def update_workflow(run_id: int, step: str | None = None, **options: Unpack[UpdateOptions]) -> None:
    """Change the options of the named step, or of the current one. None lifts a limit."""
    if not options:
        raise UsageError("update_workflow() needs an option to change, such as max_concurrency=5.")
    caller_engine().steer(checked_id(run_id), lambda txn: updates.update(txn, step, options))


def skip_branches(
    run_id: int, indexes: Iterable[int] | None = None, *, error_type: str | None = None, reason: str = ""
) -> int:
    """Give up on failed or waiting branches of the latest fan-out, and return how many."""
    return SKIP.apply(caller_engine(), checked_id(run_id), Selection.checked(indexes, error_type, reason))


def retry_branches(run_id: int, indexes: Iterable[int] | None = None, *, error_type: str | None = None) -> int:
    """Give failed branches of the current step fresh attempts, make waiting ones due now, and return how many."""
    return RETRY.apply(caller_engine(), checked_id(run_id), Selection.checked(indexes, error_type))


def sweep() -> Swept:
    """Do once what every worker does each `SWEEP_SECONDS`."""
    engine, app = caller_engine(), celery_app()
    sweeper, swept = Sweeper(engine, SWEEP_LIMIT), Swept()
    sweeper.check_clock()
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
