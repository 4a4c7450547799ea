"""Deleting finished runs.

Runs go by family: a root, its children and the runs that retry its failures all share the root's stored values.
One transaction marks a family as pruned, which hides it from the engine. Its rows then go in chunks, the root last,
so the next prune finishes whatever a crash has left.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from django.db import connections, models, transaction
from django.db.models import Q, QuerySet
from django.db.models.functions import Coalesce

from queuety_celery.backend import get_backend
from queuety_celery.batching import in_batches
from queuety_celery.errors import RunNotFound, UsageError
from queuety_celery.records.runs import FINISHED, RunEventKind, RunStatus
from queuety_celery.status.lookup import checked_id

from .managers import database_alias
from .models import Consumer, Handoff, NamedLock, Range, RateLimit, RunEvent, Value, WorkflowRun
from .store.errors import translated_errors
from .store.stores import write_transaction

_RUNS_PER_CHUNK = 400
_ROWS_PER_CHUNK = 5000
_PAGES_PER_CHUNK = 500  # a value's row is a page of a quarter of a megabyte
# Far more than clocks differ. A rate limit or a lock whose times have passed is the same as none.
_IDLE_SECONDS = 24 * 3600
_MAX_DAYS = 1_000_000

_UNFINISHED = ~Q(status__in=sorted(FINISHED))
# Each is a condition on one run that keeps its whole family, and the words for it.
_Spare = list[tuple[Q, str]]


@dataclass
class Deleted:
    deleted: list[int] = field(default_factory=list)
    skipped: dict[int, str] = field(default_factory=dict)  # why, as a sentence
    runs: int = 0  # children and linked runs included


@dataclass
class Pruned:
    runs: int = 0  # children and linked runs included
    spared: int = 0  # old enough, but failed or related to a run that must stay


def delete_runs(run_ids: Iterable[int], *, newest: int | None = None, dry_run: bool = False) -> Deleted:
    """Delete these finished runs, failed ones too, each with its family. A child goes only with its root.

    With `newest`, a family that has gained a run of a higher id since is kept.
    """
    result = Deleted()
    wanted = list(dict.fromkeys(map(checked_id, run_ids)))
    spare: _Spare = [] if newest is None else [(Q(pk__gt=newest), "has been started since you were asked")]
    with translated_errors(connections[database_alias()]):
        family_of: dict[int, int] = {}
        for chunk in in_batches(wanted, _RUNS_PER_CHUNK):
            family_of.update(WorkflowRun.objects.filter(pk__in=chunk).values_list("pk", _family()))
        obstacles: dict[int, str] = {}
        for roots in in_batches([run_id for run_id in wanted if family_of.get(run_id) == run_id], _RUNS_PER_CHUNK):
            kept, removed = _remove(roots, spare, dry_run=dry_run)
            obstacles |= kept
            result.runs += removed
    chosen = set(wanted)
    for run_id in wanted:
        root = family_of.get(run_id)
        if root is None:
            result.skipped[run_id] = str(RunNotFound(run_id))
        elif root not in chosen:
            result.skipped[run_id] = f"It belongs to run {root}, and is deleted only with that run."
        elif root in obstacles:
            result.skipped[run_id] = obstacles[root]
        else:
            result.deleted.append(run_id)
    return result


def prune(older_than_days: float, *, include_failed: bool = False, dry_run: bool = False) -> Pruned:
    """Delete every family whose runs all finished more than that many days ago."""
    if type(older_than_days) not in (int, float) or not 0 <= older_than_days <= _MAX_DAYS:
        raise UsageError(f"The age to prune at is a number of days, 0 to {_MAX_DAYS:,}, not {older_than_days!r}.")
    if type(include_failed) is not bool:  # "false", typed into a schedule, would be true
        raise UsageError(f"include_failed is true or false, not {include_failed!r}.")
    now = get_backend().shared_store.read(lambda reader: reader.now())
    cutoff = now - timedelta(days=older_than_days).total_seconds()
    spare: _Spare = [(Q(finished_at__gt=cutoff), "finished too recently")]
    if not include_failed:
        spare.append((Q(status=RunStatus.FAILED, parent=None), "failed"))
    result = Pruned()
    with translated_errors(connections[database_alias()]):
        for roots in _id_chunks(WorkflowRun.objects.filter(Q(finished_at__lte=cutoff) | Q(pruned=True), root=None)):
            kept, removed = _remove(roots, spare, dry_run=dry_run)
            result.spared += len(kept)
            result.runs += removed
        if not dry_run:
            idle = now - _IDLE_SECONDS
            _delete_in_chunks(RateLimit.objects.filter(last_start__lt=idle, held_until__lt=idle), _RUNS_PER_CHUNK)
            Consumer.objects.filter(expires_at__lt=idle).delete()
            _delete_in_chunks(NamedLock.objects.filter(stamp__lt=idle), _RUNS_PER_CHUNK)
    return result


def _remove(roots: Collection[int], spare: _Spare, *, dry_run: bool) -> tuple[dict[int, str], int]:
    """Gives why each family that must stay does, and how many runs the others had."""
    obstacles = _obstacles(_unmarked(roots), spare) if dry_run else _retire(roots, spare)
    doomed = [root for root in roots if root not in obstacles]
    return obstacles, sum(runs.count() for runs in _members(doomed)) if dry_run else _erase(doomed)


def _retire(roots: Collection[int], spare: _Spare) -> dict[int, str]:
    """Mark these families as pruned, except those that must stay. Returns why each of those must."""
    alias = database_alias()
    roots = _unmarked(roots)
    obstacles = _obstacles(roots, spare)  # first without locks, so that no live run waits for us
    while doomed := [root for root in roots if root not in obstacles]:
        with write_transaction(connections[alias]):
            for runs in _members(doomed):
                runs.update(pruned=True, idempotency=None, due_at=None, route=None, report_due=None)
            # That waited for any transaction in progress and holds every lock, so this look is final.
            late = _obstacles(doomed, [*spare, (Q(pruned=False), "has just begun")])
            if not late:
                break
            obstacles |= late
            transaction.set_rollback(True, using=alias)
    return obstacles


def _unmarked(roots: Collection[int]) -> list[int]:
    return list(WorkflowRun.objects.filter(pk__in=roots, pruned=False).values_list("pk", flat=True))


def _obstacles(roots: Collection[int], spare: _Spare) -> dict[int, str]:
    orders = RunEvent.objects.exclude(kind__in=[RunEventKind.FINISHED, RunEventKind.EARLIER_TURN])
    conditions = [
        (_UNFINISHED, "has not finished"),
        (_pointed_at_by(Range.objects.all(), "run"), "still has branches running"),
        (_pointed_at_by(Handoff.objects.exclude(expires_at=None), "run"), "still has branches that wait for an answer"),
        (Q(has_shares=True), "has yet to give back its places under a concurrency_key"),
        (_pointed_at_by(orders, "run"), "has yet to act on an order from its parent"),
        *_protections(),
        *spare,
    ]
    first_to_meet = {f"meets_{n}": models.Min("pk", filter=condition) for n, (condition, _) in enumerate(conditions)}
    found: dict[int, str] = {}
    for runs in _members(roots):
        for root, *run_ids in runs.values_list(_family()).annotate(**first_to_meet):
            for run_id, (_, problem) in zip(run_ids, conditions, strict=True):
                if run_id:
                    found.setdefault(root, f"Run {run_id} {problem}.")
    return found


def _pointed_at_by(rows: QuerySet[Any], key: str) -> Q:
    return Q(models.Exists(rows.filter(**{key: models.OuterRef("pk")})))


def _protections() -> Iterator[tuple[Q, str]]:
    """The project's own foreign keys that would refuse the last step, when the run's history is already gone."""
    for relation in WorkflowRun._meta.get_fields(include_hidden=True):
        if isinstance(relation, models.ManyToOneRel) and relation.on_delete in (models.PROTECT, models.RESTRICT):
            model: Any = relation.related_model
            rows = model._base_manager.using(database_alias())
            yield _pointed_at_by(rows, relation.field.name), f"is protected by a {model._meta.verbose_name}"


def _erase(roots: Collection[int]) -> int:
    """Delete families that are marked as pruned, and count their runs."""
    count, ours = 0, WorkflowRun._meta.app_config.get_models()
    tables: list[Any] = [model for model in ours if hasattr(model, "run_id")]
    for runs in reversed(_members(roots)):
        for run_ids in _id_chunks(runs):
            for model in tables:
                size = _PAGES_PER_CHUNK if model is Value else _ROWS_PER_CHUNK
                _delete_in_chunks(model.objects.filter(run_id__in=run_ids), size)
            count += _delete_in_chunks(WorkflowRun.objects.filter(pk__in=run_ids), _RUNS_PER_CHUNK)
    return count


def _members(roots: Collection[int]) -> tuple[QuerySet[Any], QuerySet[Any]]:
    """The roots, and the rest of their families. Joined by OR, they could not use their indexes everywhere."""
    return WorkflowRun.objects.filter(pk__in=roots), WorkflowRun.objects.filter(root_id__in=roots)


def _family() -> Coalesce:
    return Coalesce("root_id", "pk", output_field=models.BigIntegerField())


def _delete_in_chunks(rows: QuerySet[Any], size: int) -> int:
    count, connection = 0, connections[database_alias()]
    while rows.exists():
        chunk = rows.values_list("pk", flat=True)[:size]
        # Sending the ids back takes Django longer than deleting them takes the database.
        ids = chunk if connection.features.allow_sliced_subqueries_with_in else list(chunk)
        with write_transaction(connection):
            # A project's own delete signals make Django load the rows.
            deleted = rows.filter(pk__in=ids).only("pk").delete()[1].get(rows.model._meta.label, 0)
        count += deleted
        if deleted < size:
            break
    return count


def _id_chunks(runs: QuerySet[Any]) -> Iterator[list[int]]:
    last = 0
    while ids := list(runs.filter(pk__gt=last).order_by("pk").values_list("pk", flat=True)[:_RUNS_PER_CHUNK]):
        yield ids
        last = ids[-1]
