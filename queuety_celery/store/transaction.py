"""A run's lock, and the statements on runs, steps and ranges that need it."""

from collections.abc import Iterator, Sequence
from typing import Any

from ..errors import RunNotFound, UnreadableRun
from ..records.ranges import Holder, Range
from ..records.runs import FlowState, Run, RunStatus, StepId, StepRun
from .branch_writes import BranchWrites
from .handoffs import Handoffs
from .history import HistoryWrites
from .range_rows import (
    RANGES_OF_STEP,
    dump_attempts,
    insert_ranges,
    lease_ranges,
    load_range,
    offered_from,
    ranges_query,
    update_ranges,
)
from .run_events import RunEvents
from .session import Frequent, Session, Statement, marks
from .shared_limits import SharedLimits
from .tables import RUNS, STEPS, R, Table, dump_flow_state

_HAS_EVENTS = "EXISTS (SELECT 1 FROM queuety_run_event WHERE run_id = %s)"


class RunBusy(Exception):
    """Another transaction holds the run's lock, and the caller would not wait."""


class Transaction(BranchWrites, Handoffs, HistoryWrites, RunEvents, SharedLimits):
    """Owns the runs, steps and ranges that one transaction has read or made, and saves those that have changed."""

    def __init__(self, session: Session, lease_seconds: float, *, reads_old_snapshot: bool) -> None:
        """`reads_old_snapshot` is true in a user's transaction that may not see what slots have done since it began."""
        super().__init__(session)
        self.reads_old_snapshot = reads_old_snapshot
        self._lease_seconds = lease_seconds
        # A step changes only under its run's lock, so it needs none of its own unless that could show an old version.
        self._lock_step = session.for_update if reads_old_snapshot else ""
        self._latest = session.past_snapshot if reads_old_snapshot else ""
        self._loaded: list[tuple[Table[Any], Any, tuple[Any, ...]]] = []
        self._steps: dict[StepId, StepRun] = {}
        self._new_steps: list[StepRun] = []
        self._new_ranges: list[Range] = []

    def _track(self, table: Table[R], record: R) -> R:
        self._loaded.append((table, record, table.snapshot(record)))
        return record

    def save(self) -> None:
        has_changed = self._new_steps or any(table.snapshot(record) != before for table, record, before in self._loaded)
        for table, record, before in self._loaded if has_changed else ():
            if table is RUNS:
                record.revision += 1
            if update := table.update(record, before):
                self._db.write(*update)
        for step in self._new_steps:
            self._db.write(*STEPS.insert(step))
        insert_ranges(self._db, self._new_ranges)

    def lock(self, run_id: int, *, wait: bool) -> tuple[Run, StepRun, list[Range], float, bool]:
        """The run, its current step run with its ranges, the time, and whether the run has events to read."""
        how = self._db.for_update + ("" if wait else self._db.skip_locked)
        # The later statements see what the lock's last holder committed, and the time after waiting for it.
        current = f"(SELECT step_number FROM queuety_run WHERE id = %s AND NOT pruned{self._lock_step})"
        oldest = f'(SELECT oldest_range FROM queuety_step WHERE run_id = %s AND "number" = {current})'
        runs, steps, ranges = self._db.rows_of_each(
            [
                (Frequent(f"{RUNS.select} WHERE id = %s AND NOT pruned{how}"), [run_id]),
                (self._step_query(current, f", {self._now}, {_HAS_EVENTS}"), [run_id] * 3),
                (ranges_query(current, oldest), [run_id] * 4),
            ]
        )
        if not runs:
            raise RunBusy if steps else RunNotFound(run_id)
        if not steps:
            raise UnreadableRun("Its current step is missing from the database.")
        *_, now, has_events = steps[0]
        run, step = self._track(RUNS, RUNS.load(runs[0])), self._track_step(steps[0])
        return run, step, list(map(load_range, ranges)), now, bool(has_events)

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
        """Hold a lock of this name until the commit. Returns the time that `stamp_name` last gave it."""
        sql = f"SELECT stamp FROM queuety_named_lock WHERE name = %s{self._db.for_update}"
        while True:  # pruning may delete the row while this waits for it
            self._db.insert_rows("queuety_named_lock (name, stamp)", [(name, 0)], self._db.ignore_duplicate)
            if stamps := self._db.column(sql, [name]):
                return float(stamps[0])

    def stamp_name(self, name: str, time: float) -> None:
        self._db.write("UPDATE queuety_named_lock SET stamp = %s WHERE name = %s", [time, name])

    def add_run(self, run: Run) -> None:
        """Sets `run.id`, or raises `DuplicateKey`."""
        run.id = self._db.insert_for_id(*RUNS.insert(run))
        self._track(RUNS, run)
        self._db.insert_rows("queuety_tag (run_id, name, value)", [(run.id, *tag) for tag in (run.tags or {}).items()])

    def add_step(self, step: StepRun) -> None:
        self._steps[step.id] = step
        self._new_steps.append(step)

    def lock_unread(self, run_id: int, *, wait: bool) -> bool:
        """Lock a run without reading it, and say whether it is there to be cancelled."""
        sql = "SELECT 1 FROM queuety_run WHERE id = %s AND NOT pruned AND status NOT IN ('completed', 'cancelled')"
        return bool(self._db.rows(sql + self._db.for_update + ("" if wait else self._db.skip_locked), [run_id]))

    def place_of_unread(self, run_id: int) -> tuple[str, int | None]:
        """The name of its current step, and its parent."""
        ((step, parent_id),) = self._rows("SELECT current_step, parent_id FROM queuety_run WHERE id = %s", [run_id])
        return step, parent_id

    def finish_unread(self, run_id: int, status: RunStatus, flow: FlowState, error: str) -> None:
        """Give a run and its open step this status, whatever they hold, and delete what could move it on."""
        self._db.write(
            f"UPDATE queuety_run SET status = %s, error = %s, flow = %s, finished_at = {self._now}, report_due = 1, "
            "revision = revision + 1, has_shares = FALSE, "
            "due_at = NULL, route = NULL, stale_at = NULL, problem = NULL, problem_since = NULL WHERE id = %s",
            [status.value, error, dump_flow_state(flow), run_id],
        )
        self._db.write(
            f"UPDATE queuety_step SET status = %s, finished_at = {self._now}, take_from = NULL, rate_queue = NULL "
            "WHERE run_id = %s AND status = 'open'",
            [status.value, run_id],
        )
        for table in ("queuety_range", "queuety_handoff", "queuety_run_event", "queuety_share"):
            self._db.write(f"DELETE FROM {table} WHERE run_id = %s", [run_id])

    def add_range(self, new: Range) -> None:
        self._new_ranges.append(new)

    def offer(self, step: StepRun, route: str, count: int) -> None:
        where = "state = 'ready' AND \"number\" >= %s AND route = %s", [step.oldest_range, route]
        update_ranges(self._db, step.id, where, ("state = 'offered'", ()), limit=count)

    def take_offered(self, step: StepRun, holder: Holder, route: str | None, count: int) -> Sequence[Range]:
        where = offered_from(("%s", [step.oldest_range]), route)
        return lease_ranges(self._db, step.id, holder, self._lease_seconds, count, where)[0]

    def lock_free_ranges(self, step: StepRun, known: Sequence[Range]) -> set[int]:
        """Those that are still free. It waits for a slot that is taking one, so that the lease is seen afterwards."""
        is_free = "state IN ('ready', 'offered', 'sent')"
        free = f'SELECT "number" FROM queuety_range WHERE {is_free} AND {{}}{self._db.for_delete}'
        return {number for query in self._naming(free, step, known) for number in self._db.column(*query)}

    def lock_range(self, known: Range) -> Range | None:
        """As it is now; None if it is gone or another transaction holds it."""
        where = f'{RANGES_OF_STEP} AND "number" = %s{self._db.for_delete}{self._db.skip_locked}'
        return next(iter(self._select_ranges(where, *known.step_id, known.number)), None)

    def shrink_range(self, leased: Range) -> None:
        self._db.write(
            f'UPDATE queuety_range SET listed = %s, "size" = %s WHERE {RANGES_OF_STEP} AND "number" = %s',
            [dump_attempts(leased), leased.size, *leased.step_id, leased.number],
        )

    def drop_ranges(self, step: StepRun, dropped: Sequence[Range]) -> None:
        for statement in self._naming("DELETE FROM queuety_range WHERE {}", step, dropped):
            self._db.write(*statement)

    def _naming(self, sql: str, step: StepRun, ranges: Sequence[Range]) -> Iterator[Statement]:
        """The locking statement, as often as it takes to put the condition for all these ranges in it."""
        for keys in self._db.key_groups([range_.number for range_ in ranges]):
            named = sql.format(f'{RANGES_OF_STEP} AND "number" IN ({marks(keys)})')
            yield Frequent(named) if len(keys) == 1 else named, [*step.id, *keys]
