"""Making runs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from .. import telemetry
from ..definition.workflow import Definition
from ..errors import DatabaseUnavailable, IdempotencyConflict
from ..records import refs
from ..records.actors import Via, current_actor
from ..records.runs import FlowState, Run
from ..records.values import Page
from ..store import DuplicateKey, Transaction
from ..values import packing
from .engine import Engine
from .flow import reruns
from .flow.advance import begin
from .transaction import Effects, RunTransaction


class Overlap(Exception):
    """A run with the same name and start state is still at work."""

    def __init__(self, run_id: int) -> None:
        self.run_id = run_id


class NewRun(NamedTuple):
    """A run that is ready to be stored, with the pages that it needs."""

    run: Run
    definition: Definition
    pages: list[Page]
    start: str  # the start of its fingerprint, which leaves the context out


def new_run(
    packer: packing.Packer,
    definition: Definition,
    start_state: Mapping[str, Any],
    given_context: Mapping[str, Any],
    tags: dict[str, str],
    more_pages: Sequence[Page] = (),
) -> NewRun:
    state, pages = packer.mapping(start_state)
    context, context_pages = packer.value(given_context, "context")
    start = refs.digest(definition.name, packing.fingerprint(state, pages))
    run = Run(
        name=definition.name,
        definition=definition.digest,
        state=state,
        context=context,
        tags=tags or None,
        trace=telemetry.current_trace(),
        fingerprint=start + packing.fingerprint({"": context}, context_pages),
    )
    for page in more_pages:
        packer.fitting(page.text, "A task's message")
    stored_definition = Page(definition.digest, 0, 0, packer.fitting(definition.text, "The definition"))
    return NewRun(run, definition, [stored_definition, *pages, *context_pages, *more_pages], start)


def with_care(new: NewRun, pause_after: int | None, dry_run: bool) -> NewRun:
    """A dry run has a fingerprint of its own, so that no real run takes it for its twin."""
    fingerprint = refs.digest("dry", new.run.fingerprint) if dry_run else new.run.fingerprint
    flow = FlowState(pause_after=pause_after, dry_run=dry_run)
    return new._replace(run=replace(new.run, flow=flow, fingerprint=fingerprint))


def stored_key(definition: Definition, idempotency_key: object) -> str:
    return refs.digest(definition.name, str(idempotency_key))


def dispatch(engine: Engine, new: NewRun, idempotency_key: object = None, skip_overlap: bool = False) -> int:
    """The new run's id, or that of the run with the same key. Raises `Overlap` if asked to."""
    definition, start = new.definition, new.start
    key = None if idempotency_key is None else stored_key(definition, idempotency_key)

    def create(db: Transaction, effects: Effects) -> int:
        if skip_overlap:
            # Written too, so that a transaction whose snapshot cannot show the other's run fails instead.
            db.lock_name(start)
            db.stamp_name(start, db.now())
            twin = db.unfinished_twin(definition.name, start)
            if twin and not (key and db.run_with_key(key)):
                raise Overlap(twin)
        run = replace(new.run, idempotency=key, created_at=db.now())
        db.add_run(run)
        db.add_pages(run.id, new.pages)
        txn = RunTransaction(db, run, definition, effects, engine.enforces_limits, run.created_at)
        if current_actor().via is Via.ADMIN:  # elsewhere there is no user to name, and a start must stay cheap
            care = {"dry_run": run.flow.dry_run, "pause_after": run.flow.pause_after}
            txn.record("start", definition.steps[0].name, **{key: value for key, value in care.items() if value})
        begin(txn)
        return run.id

    try:
        return engine.transact(create)
    except DuplicateKey:
        assert key is not None
        # As a write, because only then can it see past the snapshot of the caller's transaction.
        existing = engine.store.write(lambda db: db.run_with_key(key))
    if existing is None:
        raise DatabaseUnavailable("Another transaction has just used this idempotency key. Try again in a new one.")
    if existing.fingerprint != new.run.fingerprint:
        raise IdempotencyConflict(
            f"Run {existing.id} of {definition.name!r} has this idempotency key, with another state or context."
        )
    return existing.id


def dispatch_rerun(txn: RunTransaction, step: str | None) -> int:
    """A linked run over the branches of this one that failed. The lock on this run makes it the only one."""
    run, planned = txn.run, reruns.plan(txn, step)
    if isinstance(planned, Run):
        return planned.id
    key, rerun = planned
    linked = Run(
        name=run.name,
        definition=run.definition,
        path=run.path,
        state={},
        context=run.context,
        flow=FlowState(rerun=rerun, dry_run=run.flow.dry_run),
        overrides=run.overrides,
        tags=run.tags,
        trace=telemetry.current_trace() or run.trace,
        fingerprint=run.fingerprint,
        idempotency=key,
        root_id=run.family,
        retried_run_id=run.id,
    )
    begin(txn.on_new_run(linked, txn.definition))
    txn.record("retry_failed", txn.definition.steps[rerun.position].name, run_id=linked.id)
    return linked.id
