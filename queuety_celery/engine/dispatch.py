"""Making runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

from ..backend import packer_for
from ..definition.steps import ForEach
from ..definition.workflow import Definition
from ..errors import DatabaseUnavailable, IdempotencyConflict, InvalidTransition, UsageError
from ..records import Page, Run, RunStatus, StepStatus, Visit
from ..store import DuplicateKey, Reader, Transaction
from ..values import packing, refs
from .control import begin
from .core import Engine
from .turn import Effects, Turn


class Overlap(Exception):
    def __init__(self, run_id: int) -> None:
        self.run_id = run_id


@dataclass(frozen=True, kw_only=True)
class Request:
    definition: Definition
    state: Mapping[str, Any]
    context: Mapping[str, Any]
    idempotency_key: str | None = None
    skip_overlap: bool = False


def dispatch(engine: Engine, request: Request) -> int:
    """The new run's id, or that of the run with the same key. Raises `Overlap` if asked to."""
    definition = request.definition
    packer = packer_for(engine.store)
    state, pages = packer.mapping(request.state)
    context, context_pages = packer.value(request.context, "context")
    start = refs.digest(definition.name, packing.fingerprint(state, pages))
    fingerprint = start + packing.fingerprint({"": context}, context_pages)
    key = None if request.idempotency_key is None else refs.digest(definition.name, request.idempotency_key)
    stored_definition = Page(definition.digest, 0, 0, packer.fitting(definition.text, "The definition"))

    def create(tx: Transaction, effects: Effects) -> int:
        if request.skip_overlap:
            tx.lock_budget(start)  # serves as a mutex for starts that would overlap
            if twin := tx.unfinished_twin(definition.name, start):
                raise Overlap(twin)
        run = Run(
            name=definition.name,
            task_id=str(uuid4()),
            key=uuid4().hex,
            definition=definition.digest,
            state=state,
            context=context,
            fingerprint=fingerprint,
            idempotency=key,
            created_at=tx.now(),
        )
        tx.add_run(run)
        tx.add_pages(run.id, [stored_definition, *pages, *context_pages])
        begin(Turn(tx=tx, run=run, definition=definition, effects=effects, now=run.created_at))
        return run.id

    try:
        return engine.transact(create)
    except DuplicateKey:
        assert key is not None
        existing = engine.store.read(lambda reader: reader.run_with_key(key))
    if existing is None:
        raise DatabaseUnavailable("Another transaction has just used this idempotency key. Try again in a new one.")
    if existing.fingerprint != fingerprint:
        raise IdempotencyConflict(
            f"Run {existing.id} of {definition.name!r} has this idempotency key, with another state or context."
        )
    return existing.id


def tolerated_failures(reader: Reader, run: Run, step: str | None = None) -> Visit | None:
    """The latest for_each visit, of that name if one is given, that succeeded in spite of failures."""
    fan_outs = [visit for visit in reader.visits(run.id, step) if visit.kind == ForEach.kind]
    if step is not None and not fan_outs:
        raise UsageError(f"Run {run.id} has not been through a for_each named {step!r}.")
    return next((visit for visit in fan_outs if visit.failed and visit.status is StepStatus.SUCCEEDED), None)


def rerun_key(run: Run, visit_number: int) -> str:
    """The idempotency key of the run that retries this visit's failures."""
    return refs.digest("failures of", run.task_id, str(visit_number))


def rerun_failures(turn: Turn, step: str | None) -> int:
    """A linked run over the branches of this one that failed. The lock on this run makes it the only one."""
    run = turn.run
    if run.status is not RunStatus.COMPLETED:
        advice = " Use retry_workflow." if run.status is RunStatus.FAILED else ""
        raise InvalidTransition(f"Run {run.id} is {run.status}; retry_failed is for a completed run.{advice}")
    source = tolerated_failures(turn.tx, run, step)
    if source is None:
        raise InvalidTransition(f"Run {run.id} has no failed branches{f' in {step!r}' if step else ''}.")
    if (source.quorum or 0) > source.failed:
        raise InvalidTransition(
            f"The {source.failed} failed branch(es) of run {run.id} could not reach the quorum of {source.quorum}."
        )
    key = rerun_key(run, source.number)
    if existing := turn.tx.run_with_key(key):
        return existing.id
    linked = Run(
        name=run.name,
        task_id=str(uuid4()),
        key=uuid4().hex,
        definition=run.definition,
        path=run.path,
        state=source.state,
        context=run.context,
        fingerprint=run.fingerprint,
        idempotency=key,
        root_id=run.family,
        source_id=run.id,
        created_at=turn.now,
    )
    begin(turn.on_new_run(linked, turn.definition), source)
    return linked.id
