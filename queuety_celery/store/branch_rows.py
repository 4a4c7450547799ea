"""The statements that write branches and pages, for whichever transaction or slot has the right to."""

from collections.abc import Mapping, Sequence
from itertools import repeat
from operator import itemgetter

from ..records.branches import BranchRow, Succeeded, Timing, Timings
from ..records.ranges import Range
from ..records.runs import StepId
from ..records.values import Page
from .range_rows import RANGES_OF_STEP
from .session import DuplicateKey, Session

BRANCH = 'queuety_branch (run_id, visit, status, deferrals, isolated, due_at, task_id, "index", attempts'
_ERROR_COLUMNS = ("error_type", "error_message", "details")
_KEPT_COLUMNS = ("task_id", "child_id", "started_at", "call_error", "message")
_KEY = 'run_id, visit, "index"'


class BranchRows:
    def __init__(self, session: Session) -> None:
        self._db = session

    def add_pages(self, family: int, pages: Sequence[Page]) -> None:
        sql = 'INSERT INTO queuety_value (run_id, digest, "first", "last", "text") VALUES (%s, %s, %s, %s, %s) '
        for page in pages:
            self._db.write(sql + self._db.ignore_duplicate, [family, *page])

    def put_successes(
        self,
        step: StepId,
        task_id: str | None,
        successes: Sequence[Succeeded],
        attempt_numbers: Mapping[int, int],
        timings: Timings,
        where: str = "TRUE",
    ) -> None:
        """Every success is written by this statement. A branch that is not in `attempt_numbers` has had one attempt."""
        if not successes:
            return
        branches = list(map(itemgetter(0), successes))
        times = list(map(timings.get, branches, repeat((None, None))))
        columns = [
            ("int", branches),
            ("int", list(map(attempt_numbers.get, branches, repeat(1)))),
            ("text", list(map(itemgetter(1), successes))),
            *(("float8", list(map(itemgetter(position), times))) for position in (0, 1)),
        ]
        replaced = ("status", "attempts", "due_at", "task_id", "output", "started_at", "duration")
        assignments = [f"{name} = {self._db.incoming.format(name)}" for name in replaced]
        assignments += [f"{name} = NULL" for name in (*_ERROR_COLUMNS, "message")]
        self._db.insert_columns(
            f"{BRANCH}, output, started_at, duration)",
            ("%s, %s, 'succeeded', 0, FALSE, 0, %s, {}, {}, {}, {} / 1e9, {} / 1e9", [*step, task_id]),
            columns,
            where,
            f"{self._db.on_duplicate.format(_KEY)} {', '.join(assignments)}",
        )

    def put_while_leased(self, leased: Range, family: int, successes: Sequence[Succeeded], timing: Timing) -> bool:
        """Write successes before their report. False if the lease has ended, which it cannot until the commit."""
        # A share lock: at REPEATABLE READ, a stronger one would fail once the heartbeat had renewed the lease.
        stands = f'SELECT 1 FROM queuety_range WHERE {RANGES_OF_STEP} AND "number" = %s AND token = %s'
        step, timings = leased.step_id, {success.branch: timing for success in successes}
        self.add_pages(family, [page for success in successes for page in success.pages])
        return self._db.write_if_found(
            (stands + self._db.for_share, [*step, leased.number, leased.token]),
            lambda where: self.put_successes(step, leased.task_id, successes, leased.attempt_numbers, timings, where),
        )

    def take_winning_place(self, step: StepId, first: int, last: int) -> int | None:
        """The first of these places in a race that nobody has. An insert sees another at any isolation level."""
        for place in range(first, last + 1):
            self._db.count("SAVEPOINT winning_place")
            try:
                sql = "INSERT INTO queuety_winner (run_id, step_number, place) VALUES (%s, %s, %s)"
                self._db.insert_for_id(sql, [*step, place])
                return place
            except DuplicateKey:
                self._db.count("ROLLBACK TO SAVEPOINT winning_place")
        return None

    def put_branches(self, step: StepId, rows: Sequence[BranchRow]) -> None:
        """Not for successes. A row keeps its task, child, times, errors and message until it is given others."""
        if not rows:
            return
        new, kept = self._db.incoming.format, "queuety_branch.{}".format
        replaced = ("status", "attempts", "deferrals", "isolated", "due_at", "chunk_limit", "waits_for")
        assignments = [
            *(f"{name} = {new(name)}" for name in replaced),
            f"duration = CASE WHEN {new('started_at')} IS NULL THEN {kept('duration')} ELSE {new('duration')} END",
            *(f"{name} = COALESCE({new(name)}, {kept(name)})" for name in _KEPT_COLUMNS),
            *(
                f"{name} = CASE WHEN {new('error_type')} IS NULL THEN {kept(name)} ELSE {new(name)} END"
                for name in _ERROR_COLUMNS
            ),
        ]
        self._db.insert_rows(
            f"{BRANCH}, chunk_limit, child_id, waits_for, started_at, duration, "
            "error_type, error_message, details, call_error, message)",
            [
                (
                    *(*step, row.status.value, row.deferrals, row.isolated, row.due_at, row.task_id, row.index),
                    *(row.attempts, row.chunk_limit, row.child_id, row.waits_for and row.waits_for.value),
                    *(row.started_at, row.duration, row.error_type, row.error_message, row.details, row.call_error),
                    row.message,
                )
                for row in rows
            ],
            f"{self._db.on_duplicate.format(_KEY)} {', '.join(assignments)}",
        )
