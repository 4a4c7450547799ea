"""A run's lock, and the statements on runs, steps and ranges. `queuety_celery.store.Transaction` describes them."""

import json
import secrets
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from django.db import IntegrityError

from queuety_celery.errors import UnreadableRun
from queuety_celery.records import (
    FlowState,
    Holder,
    Intervention,
    Range,
    Run,
    RunEvent,
    RunEventKind,
    RunStatus,
    StepId,
    StepRun,
)
from queuety_celery.store import DuplicateKey, LastSeen, Locked, RunBusy

from .branch_writes import SqlBranchWrites
from .overview import UNFINISHED
from .prepared import Frequent
from .run_events import EVENT, SqlRunEvents
from .session import Session, Statement, numbers
from .shared_limits import SqlSharedLimits
from .tables import RANGES, RUNS, STEPS, R, Table, dump_flow_state
from .unlocked_writes import RANGES_OF_STEP, take_offered

_RECORDS_PER_INSERT = 50
_HAS_EVENTS = "EXISTS (SELECT 1 FROM queuety_run_event WHERE run_id = %s)"
_FREE_RANGE = (
    "queuety_range (run_id, step_number, state, route, overdue, succeeded, "
    '"number", "first", "size", max_attempts, listed)'
)


def _new_revision() -> int:
    # Not a count, which a database restored to an earlier time would reach again with other contents.
    return secrets.randbits(62)


class SqlTransaction(SqlBranchWrites, SqlRunEvents, SqlSharedLimits):
    """Owns the records that one transaction has read or made, and saves those that have changed."""

    def __init__(self, session: Session, *, reads_old_snapshot: bool) -> None:
        super().__init__(session)
        self.reads_old_snapshot = reads_old_snapshot
        # A step changes only under its run's lock, so it needs none of its own unless that could show an old version.
        self._lock_step = session.dialect.for_update if reads_old_snapshot else ""
        if reads_old_snapshot and session.vendor == "mysql":
            self._latest = session.dialect.for_share
        self._loaded: list[tuple[Table[Any], Any, tuple[Any, ...]]] = []
        self._steps: dict[StepId, StepRun] = {}
        self._reserved: list[tuple[Any, ...]] = []  # ids for new runs, each with the time
        self._new_runs: list[Run] = []
        self._new_steps: list[StepRun] = []
        self._new_ranges: list[Range] = []
        self._known_ranges: dict[StepId, list[Range]] = {}

    def _track(self, table: Table[R], record: R) -> R:
        self._loaded.append((table, record, table.snapshot(record)))
        return record

    def save(self) -> None:
        changed = [step for table, step, before in self._loaded if table is STEPS and STEPS.snapshot(step) != before]
        revised = {step.run_id for step in changed + self._new_steps}
        for table, record, before in self._loaded:
            if table is RUNS and (record.id in revised or table.snapshot(record) != before):
                record.revision = _new_revision()
            if update := table.update(record, before):
                self._db.write(*update)
        for run in self._new_runs:
            run.revision = _new_revision()
        self._insert(RUNS, self._new_runs)
        self._insert(STEPS, self._new_steps)
        others: list[Range] = []
        for shared, group in groupby(self._new_ranges, lambda new: (*new.step_id, new.state.value, new.route)):
            alike = list(group)
            if len(alike) > 2 and alike[0].is_free:
                self._insert_free_ranges(shared, alike)
            else:
                others += alike
        self._insert(RANGES, others)

    def _insert(self, table: Table[R], records: Sequence[R]) -> None:
        # Elsewhere a statement costs less, and its length is limited.
        at_once = _RECORDS_PER_INSERT if self._db.vendor == "postgresql" else 1
        for start in range(0, len(records), at_once):
            self._db.write(*table.insert(*records[start : start + at_once]))

    def _insert_free_ranges(self, shared: tuple[int, int, str, str], ranges: list[Range]) -> None:
        rows = [
            (*shared, False, 0, new.number, new.first, new.size, new.max_attempts, RANGES.dump("listed", new.listed))
            for new in ranges
        ]
        self._db.insert_rows(_FREE_RANGE, rows)

    def lock(self, run_id: int, *, wait: bool, last_seen: LastSeen | None = None) -> Locked | None:
        how = self._db.dialect.for_update + ("" if wait else self._db.skip_locked)
        if last_seen and not wait and (unchanged := self._lock_unchanged(*last_seen, how)):
            return unchanged
        # Later statements see what the lock's last holder committed, and the time after waiting for it.
        current = f"(SELECT step_number FROM queuety_run WHERE id = %s AND NOT pruned{self._lock_step})"
        queries: list[Statement] = [
            (Frequent(f"{RUNS.select} WHERE id = %s AND NOT pruned{how}"), [run_id]),
            (self._step_query(current, f", {self._now}, {_HAS_EVENTS}"), [run_id] * 3),
        ]
        if self._db.keeps_results and not wait:  # a slot is sure to need them, and they can come in this round trip
            oldest = f'(SELECT oldest_range FROM queuety_step WHERE run_id = %s AND "number" = {current})'
            queries.append((self._ranges_query(current, oldest), [run_id] * 4))
        runs, steps, *ranges = self._db.rows_of_each(queries)
        if not runs:
            if steps:
                raise RunBusy
            return None
        if not steps:
            raise UnreadableRun("Its current step is missing from the database.")
        run, step, (*_, now, has_any) = self._track(RUNS, RUNS.load(runs[0])), self._track_step(steps[0]), steps[0]
        if ranges:
            self._known_ranges[step.id] = list(map(RANGES.load, ranges[0]))
        return Locked(run, step, now, bool(has_any))

    def _lock_unchanged(self, run: Run, step: StepRun, leased: Range | None, how: str) -> Locked | None:
        """If the slot holds the step's only range, and the run's revision is the same, there is nothing new to read."""
        if leased is None or leased.step_id != step.id or not step.oldest_range == leased.number == step.next_range - 1:
            return None
        same = "id = %s AND revision = %s AND step_number = %s AND NOT pruned"
        sql = Frequent(f"SELECT {self._now}, {_HAS_EVENTS} FROM queuety_run WHERE {same}{how}")
        if not (locked := self._db.rows(sql, [run.id, run.id, run.revision, step.number])):
            return None
        ((now, has_events),) = locked
        self._known_ranges[step.id] = [leased]
        self._steps[step.id] = step = self._track(STEPS, STEPS.copy(step))
        return Locked(self._track(RUNS, RUNS.copy(run)), step, now, bool(has_events))

    def _step_query(self, number: str, extra: str = "") -> str:
        where = f'run_id = %s AND "number" = {number}'
        return Frequent(f"SELECT {STEPS.columns}{extra} FROM queuety_step WHERE {where}{self._lock_step}")

    def _track_step(self, row: Sequence[Any]) -> StepRun:
        step = self._track(STEPS, STEPS.load(row))
        self._steps[step.id] = step
        return step

    def lock_step(self, run_id: int, number: int) -> StepRun:
        known = self._steps.get(StepId(run_id, number))
        return known or self._track_step(self._db.rows(self._step_query("%s"), [run_id, number])[0])

    def lock_name(self, name: str) -> float:
        sql = f"SELECT stamp FROM queuety_named_lock WHERE name = %s{self._db.dialect.for_update}"
        while True:  # pruning may delete the row while this waits for it
            self._db.insert_rows("queuety_named_lock (name, stamp)", [(name, 0)], self._db.dialect.ignore_duplicate)
            if stamps := self._db.column(sql, [name]):
                return float(stamps[0])

    def stamp_name(self, name: str, time: float) -> None:
        self._db.write("UPDATE queuety_named_lock SET stamp = %s WHERE name = %s", [time, name])

    def expect_runs(self, count: int) -> None:
        if self._db.vendor == "postgresql" and count:
            # A role that may insert rows need not be allowed to use their sequence.
            reserved = self._db.rows(
                f"SELECT nextval(ids), {self._now} FROM CAST(pg_get_serial_sequence('queuety_run', 'id') AS regclass) "
                "ids, generate_series(1, %s) WHERE has_sequence_privilege(ids, 'USAGE')",
                [count],
            )
            self._reserved = sorted(reserved, reverse=True)

    def add_run(self, run: Run) -> None:
        now: float | None
        if self._reserved and run.idempotency is None:
            run.id, now = self._reserved.pop()
            self._new_runs.append(run)
        else:
            run.id, now = self._insert_now(run)
            self._track(RUNS, run)
        run.created_at = run.created_at or now or self.now()
        self._db.insert_rows("queuety_tag (run_id, name, value)", [(run.id, *tag) for tag in (run.tags or {}).items()])

    def _insert_now(self, run: Run) -> tuple[int, float | None]:
        try:
            with self._db.connection.wrap_database_errors:
                return self._db.insert_for_id_and_time(*RUNS.insert(run))
        except IntegrityError as error:
            if run.idempotency is None:
                raise
            raise DuplicateKey from error

    def add_step(self, step: StepRun) -> None:
        self._steps[step.id] = step
        self._new_steps.append(step)

    def lock_unread(self, run_id: int, *, wait: bool) -> bool:
        sql = "SELECT 1 FROM queuety_run WHERE id = %s AND NOT pruned AND status NOT IN ('completed', 'cancelled')"
        return bool(self._db.rows(sql + self._db.dialect.for_update + ("" if wait else self._db.skip_locked), [run_id]))

    def abandon(self, run_id: int, error: str) -> None:
        now, write = self.now(), self._db.write
        write(
            "UPDATE queuety_run SET status = 'cancelled', error = %s, flow = %s, finished_at = %s, report_due = 1, "
            "revision = revision + 1, has_shares = FALSE, "
            "due_at = NULL, route = NULL, stale_at = NULL, problem = NULL, problem_since = NULL WHERE id = %s",
            [error, dump_flow_state(FlowState(ending=RunStatus.CANCELLED)), now, run_id],
        )
        write(
            "UPDATE queuety_step SET status = 'cancelled', finished_at = %s, take_from = NULL, rate_queue = NULL "
            "WHERE run_id = %s AND status = 'open'",
            [now, run_id],
        )
        shares = self.shares_of(run_id)
        for table in ("queuety_range", "queuety_run_event", "queuety_share"):
            write(f"DELETE FROM {table} WHERE run_id = %s", [run_id])
        for share in shares:
            for other in self.shares_in_line(share.key, share.cap)[0]:
                self.send(other.run_id, RunEvent(RunEventKind.EARLIER_TURN, run_id))
        tell = f"INSERT INTO {EVENT} SELECT {{}}, %s, NULL, NULL FROM queuety_run WHERE {{}}".format
        write(
            tell("parent_id, 'finished'", f"id = %s AND parent_id IN (SELECT id FROM queuety_run WHERE {UNFINISHED})"),
            [run_id] * 2,
        )
        write(tell("id, 'abandon'", "parent_id = %s AND status NOT IN ('completed', 'cancelled')"), [run_id] * 2)

    def ranges(self, step: StepRun) -> list[Range]:
        known = self._known_ranges.pop(step.id, None)
        return super().ranges(step) if known is None else known

    def add_range(self, new: Range) -> None:
        self._new_ranges.append(new)

    def offer(self, step: StepRun, route: str, count: int) -> None:
        where = ("state = 'ready' AND \"number\" >= %s AND route = %s", [step.oldest_range, route])
        offered = ("state = 'offered'", ())
        self._db.update_unlocked(
            RANGES.name, (RANGES_OF_STEP, step.id), '"number"', where=where, assignments=offered, limit=count
        )

    def take_offered(self, step: StepRun, holder: Holder, route: str | None, count: int) -> Sequence[Range]:
        return take_offered(self._db, step.id, [holder] * count, route, ("%s", [step.oldest_range]))[0]

    def lock_free_ranges(self, step: StepRun, known: Sequence[Range]) -> set[int]:
        # It waits for a slot that is taking one, so that the lease is there to be seen afterwards.
        free = f"SELECT \"number\" FROM queuety_range WHERE {RANGES_OF_STEP} AND state IN ('ready', 'offered')"
        lock = self._db.dialect.for_delete
        if self._db.vendor != "mysql":
            return set(self._db.column(Frequent(f'{free} AND "number" >= %s{lock}'), [*step.id, step.oldest_range]))
        # MariaDB would wait for any locked range that its search passes, even another run's.
        return {one.number for one in known if self._db.rows(f'{free} AND "number" = %s{lock}', [*step.id, one.number])}

    def lock_range(self, known: Range) -> Range | None:
        lock = self._db.dialect.for_delete + self._db.skip_locked
        where = f'{RANGES_OF_STEP} AND "number" = %s{lock}'
        return next(iter(self._select(RANGES, where, *known.step_id, known.number)), None)

    def shrink_range(self, leased: Range) -> None:
        self._db.write(
            f'UPDATE queuety_range SET listed = %s, "size" = %s WHERE {RANGES_OF_STEP} AND "number" = %s',
            [RANGES.dump("listed", leased.listed), leased.size, *leased.step_id, leased.number],
        )

    def drop_ranges(self, step: StepRun, dropped: Sequence[Range]) -> None:
        sql = f'DELETE FROM queuety_range WHERE {RANGES_OF_STEP} AND "number"'
        # Given several keys, MariaDB may search the whole table, and wait for any range that is locked.
        if len(dropped) == 1 or self._db.vendor == "mysql":
            for one in dropped:
                self._db.write(Frequent(f"{sql} = %s"), [*step.id, one.number])
        else:
            self._db.write(f"{sql} IN ({numbers([one.number for one in dropped])})", step.id)

    def put_intervention(self, run_id: int, intervention: Intervention) -> None:
        dialect, row = self._db.dialect, (run_id, *intervention[:-1], json.dumps(intervention.details))
        replacing = f"{dialect.on_duplicate.format('id')} details = {dialect.incoming.format('details')}"
        self._db.insert_rows('queuety_intervention (run_id, id, "time", action, step, "by", details)', [row], replacing)
