"""What must be true of every run, whatever went wrong on the way. One checker serves all the tests."""

import json
from collections import Counter, defaultdict
from contextlib import contextmanager
from functools import cache

from django.db import connections, transaction
from django.db.models import Q

from django_queuety.managers import database_alias
from django_queuety.models import (
    Branch,
    FailedAttempt,
    Handoff,
    Intervention,
    Range,
    RunEvent,
    Share,
    StepRun,
    Value,
    WorkflowRun,
)
from queuety_celery.backend import get_backend
from queuety_celery.definition.overrides import definition_of
from queuety_celery.definition.steps import Call
from queuety_celery.records.runs import Track
from queuety_celery.status.lookup import load_run


@contextmanager
def one_snapshot():
    """Losers and sweepers may still be writing, so the tables must be read as they were at one moment."""
    connection = connections[database_alias()]
    is_outermost = not connection.in_atomic_block
    with transaction.atomic(using=connection.alias):
        if is_outermost and connection.vendor != "sqlite":
            with connection.cursor() as cursor:
                cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        yield


@one_snapshot()
def check_invariants(ledger=None, *, retries=0, finished=True, strict=False, earlier_successes=None, terminated=()):
    """Call it when the runs are at rest.

    retries: the most times that an operator has retried any one run, or that number by the id of each root run.
    strict: no loser is still running, and every handler notes its "start" and "end" in the ledger.
    earlier_successes: what `recorded_successes` said at some earlier time.
    terminated: the processes that were sent SIGTERM, whose interrupted attempts are free.
    """
    if finished:
        stuck = WorkflowRun.objects.filter(status__in=["running", "waiting", "paused"])
        assert not list(stuck.values_list("id", "name", "status", "current_step")), "every run ends"
    _counters_equal_rows()
    _steps_close_once()
    if strict:
        _nothing_is_left_over()
    if earlier_successes:
        assert earlier_successes.items() - recorded_successes().items() == set(), "no success runs again"
    if ledger:
        _hold_against_ledger(ledger, retries, strict, terminated)


def recorded_successes(**filters):
    rows = Branch.objects.filter(status="succeeded", **filters)
    return {row[:3]: row[3:] for row in rows.values_list("run_id", "visit", "index", "attempts", "task_id", "output")}


def _counters_equal_rows():
    rows = defaultdict(Counter)
    in_ranges = Counter(Branch.objects.filter(due_at__lt=0).values_list("run_id", "visit"))
    for run_id, visit, status in Branch.objects.values_list("run_id", "visit", "status"):
        rows[run_id, visit][status] += 1
    tried = Branch.objects.filter(Q(attempts__gt=0) | Q(deferrals__gt=0), status="pending", due_at__gte=0)
    retrying = Counter(tried.values_list("run_id", "visit"))
    skipped_by_hand = Counter()
    for run_id, details in Intervention.objects.filter(action="skip").values_list("run_id", "details"):
        skipped_by_hand[run_id] += json.loads(details)["count"]
    in_trial = set(WorkflowRun.objects.filter(flow__contains='"pause_after"').values_list("id", flat=True))
    ranges = defaultdict(list)
    for one in Range.objects.all():
        ranges[one.run_id, one.step_number].append(one)
    for step in StepRun.objects.all():
        where, counted = f"run {step.run_id}, step {step.number}", rows[step.run_id, step.number]
        every_range = ranges[step.run_id, step.number]
        own = [one for one in every_range if one.first >= 0]
        uncounted = sum(one.succeeded for one in own)
        if not step.keeps_results:
            # A row is the proof of an atomic handler's commit, until its range has been counted.
            assert own or not counted["succeeded"], f"successes leave no rows: {where}"
            assert counted["skipped"] <= skipped_by_hand[step.run_id], f"rows that are gone leave none: {where}"
            counted["succeeded"], counted["skipped"] = step.succeeded + uncounted, step.skipped
        pending = step.queued + in_ranges[step.run_id, step.number]
        expected = (step.succeeded + uncounted, step.failed, step.skipped, pending)
        assert expected == (counted["succeeded"], counted["failed"], counted["skipped"], counted["pending"]), (
            f"counters equal rows: {where}"
        )
        without_rows = sum(one.size - one.succeeded for one in own if one.listed is None) + step.end - step.cursor
        without_rows -= len(json.loads(step.skipped_ahead or "[]"))
        if step.kind == "for_each" and step.run_id in in_trial:
            without_rows += step.total - step.end
        assert step.retrying == retrying[step.run_id, step.number], f"retrying branches are counted: {where}"
        # The item of a probe may be listed with no row.
        without_rows += sum(not attempt[4] for one in own if one.listed for attempt in json.loads(one.listed))
        if all(one.state in ("ready", "offered", "sent") or one.listed is None for one in own):
            assert counted.total() + without_rows == step.total, f"no branch is lost: {where}"
        assert step.in_flight == counted["running"], f"every branch outside a slot is counted out: {where}"
        if step.hands_off:
            _timeouts_equal_rows(step, where)
        numbers = range(step.oldest_range, step.next_range)
        assert all(one.number in numbers for one in every_range), f"no range is overlooked: {where}"
        if step.status == "succeeded" and step.mode != "all_settled":
            needed = {"all": step.total - step.skipped, "first_success": 1, "quorum": step.quorum}[step.mode]
            assert step.succeeded == needed, f"counting stops at the deciding success: {where}"
        elif step.status == "succeeded":
            ended = step.succeeded + step.failed + step.skipped
            assert ended == step.total, f"a settled step has no unfinished branch: {where}"
        if step.source:
            _source_is_in_order(step, [one.first for one in every_range if -(2**31) < one.first < 0], where)


def _timeouts_equal_rows(step, where):
    handoffs = Handoff.objects.filter(run=step.run_id, step_number=step.number)
    timeouts = dict(handoffs.exclude(expires_at=None).values_list("index", "expires_at"))
    running = Branch.objects.filter(run=step.run_id, visit=step.number, status="running")
    assert timeouts.keys() == set(running.values_list("index", flat=True)), f"pending branches have timeouts: {where}"
    assert all(step.wake_at <= time for time in timeouts.values()), f"no timeout is overlooked: {where}"
    assert step.status != "succeeded" or not handoffs.exists(), f"a decided step keeps no answers: {where}"


def _source_is_in_order(step, reads, where):
    """`reads` are the negative indexes of its ranges that read a page."""
    record = get_backend().shared_store.read(lambda reader: reader.step(step.run_id, step.number))
    source = record.source
    if step.status != "succeeded":
        assert reads == [-1 - source.pages] * source.in_a_range, f"only the next page is being read: {where}"
    elif step.mode in ("all", "all_settled"):
        assert not record.has_more_pages, f"a settled step has read its whole source: {where}"
    pages = Value.objects.filter(digest=record.items.digest).order_by("first").values_list("first", "last")
    stored = [index for first, last in pages for index in range(first, last + 1)]
    if step.keeps_results:
        assert stored == list(range(step.total)), f"each item is stored once: {where}"
        return
    branches = Branch.objects.filter(run=step.run_id, visit=step.number).exclude(status="succeeded")
    needed = {
        *branches.values_list("index", flat=True),
        *set(range(step.cursor, step.end)).difference(record.taken_ahead or ()),
    }
    assert not needed.difference(stored), f"an item is kept until it has succeeded: {where}"


def _steps_close_once():
    visits = defaultdict(list)
    for step in StepRun.objects.order_by("number"):
        visits[step.run_id].append(step)
    for run in WorkflowRun.objects.all():
        own = visits[run.id]
        assert [step.number for step in own] == list(range(1, run.step_count + 1)), f"each step opens once: {run}"
        still_open = [step.number for step in own if step.status == "open"]
        assert still_open in ([], [run.step_number]), f"only the current step is open: {run}"
        assert not (run.finished_at and still_open), f"a finished run has no open step: {run}"


def _nothing_is_left_over():
    assert not list(Range.objects.values_list("run_id", "holder")), "every range ends"
    assert not list(RunEvent.objects.values_list("run_id", "kind")), "every event is read"
    assert not list(Share.objects.values_list("run_id", "held")), "every place is given back"
    assert not list(Branch.objects.filter(status="running").values_list("run_id", "index")), "no row stays running"
    finished = WorkflowRun.objects.exclude(finished_at=None)
    assert not list(finished.exclude(due_at=None, route=None)), "a finished run gives the sweeper no work"


def _hold_against_ledger(ledger, retries, strict, terminated):
    """Hold the database against the handlers' own record."""
    noted = defaultdict(lambda: defaultdict(Counter))  # by branch, then event, then attempt
    entries = [(entry, key) for entry in ledger.entries() for key in getattr(entry, "keys", [entry.key])]
    starts = {(entry.run, key, entry.attempt, entry.deferrals) for entry, key in entries if entry.event == "start"}
    for entry, key in entries:
        noted[entry.run, key][entry.event][entry.attempt] += 1
        if entry.event == "start" and entry.pid in terminated:
            later = range(entry.deferrals + 1, entry.deferrals + 4)  # a shutdown may also come just before a start
            noted[entry.run, key]["defer"][entry.attempt] += any(
                (entry.run, key, entry.attempt, n) in starts for n in later
            )
    steps = {(step.run_id, step.key): step for step in StepRun.objects.all()}
    keys = {(step.run_id, step.number): step.key for step in steps.values()}
    successes = {
        (run_id, f"{keys[run_id, visit]}-{index}"): attempts
        for (run_id, visit, index), (attempts, *_) in recorded_successes().items()
    }
    failures = defaultdict(list)
    for run_id, visit, index, number in FailedAttempt.objects.values_list("run_id", "visit", "index", "number"):
        failures[run_id, f"{keys[run_id, visit]}-{index}"].append(number)

    refusals = FailedAttempt.objects.filter(error_type="ServiceDown").values_list("run_id", "visit", "index")
    in_outages = {(run_id, f"{keys[run_id, visit]}-{index}") for run_id, visit, index in refusals}

    @cache
    def load(run_id):
        run = load_run(run_id)
        return run, get_backend().shared_store.read(lambda reader: definition_of(run, reader))

    started = {branch for branch, events in noted.items() if events["start"]}
    for branch in sorted(started | successes.keys() if strict else started):
        run_id, key = branch
        step_key, _, index = key.partition("-")  # the index of a read is negative
        step, (run, definition) = steps[run_id, step_key], load(run_id)
        work = definition.spec(Track(step.track), step.position).work(int(index))
        if not isinstance(work, Call) or work.handler.path.startswith("queuety_celery."):  # ours note nothing
            continue
        if work.handler.is_recorded:  # one branch may be several tasks
            continue
        where = f"run {run_id}, step {step.name}, branch {index}"
        rounds = 1 + (retries if isinstance(retries, int) else retries.get(run.family, 0))
        events = noted[branch]
        charged = events["start"] - events["defer"]
        if work.options.chunk_size and work.options.max_attempts > 1:  # a split repeats an attempt at no cost
            charged = Counter(set(charged))
        assert charged.total() <= work.options.max_attempts * rounds, f"max_attempts holds: {where}"
        assert max(charged.values(), default=0) <= rounds, f"each attempt starts once: {where}"
        if (winning := successes.get(branch)) is None:
            continue
        if step.hands_off:  # an answer may count for an attempt that was lost, or for one that had yet to start
            continue
        assert events["end"][winning] or not strict, f"a recorded success really happened: {where}"
        if rounds == 1:
            # Attempts are numbered as they are claimed, so a start after the recorded success would show here.
            assert max(events["start"]) == winning, f"no success runs again: {where}"
            on_record = sorted(failures[branch])
            if branch in in_outages:  # attempts that were given back are on record too
                on_record = sorted(set(on_record).intersection(range(winning)))
            assert on_record == list(range(1, winning)), f"each failed attempt is on record: {where}"
