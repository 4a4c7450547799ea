"""The statements made under a run's lock. `queuety_celery.store.Transaction` describes them."""

from collections.abc import Collection, Sequence
from itertools import chain
from typing import Any

from django.db import IntegrityError

from queuety_celery.records import (
    BranchRow,
    BranchStatus,
    Budget,
    Claim,
    FailedAttempt,
    Letter,
    Notice,
    Page,
    Run,
    Succeeded,
    Visit,
)
from queuety_celery.store import DuplicateKey, Locked
from queuety_celery.values import tracebacks

from .reader import OF_VISIT, UNFINISHED, SqlReader
from .session import Session, Statement, marks
from .tables import BRANCHES, BUDGETS, CLAIMS, RUNS, VISITS, R, Table

_BRANCH = 'queuety_branch (run_id, visit, "index", status, attempts, deferrals, alone, due_at, task_id'
_ERROR_COLUMNS = ("error_type", "error_message", "details")


def _numbers(values: Collection[int]) -> str:
    return ", ".join([f"{value:d}" for value in values])


class SqlTransaction(SqlReader):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._for_update = session.dialect.for_update
        self._loaded: list[tuple[Table[Any], Any, tuple[Any, ...]]] = []
        self._visits: dict[tuple[int, int], Visit] = {}
        self._new_visits: list[Visit] = []
        self._budgets: dict[str, Budget] = {}

    def _track(self, table: Table[R], record: R) -> R:
        self._loaded.append((table, record, table.snapshot(record)))
        return record

    def save(self) -> None:
        for table, record, before in self._loaded:
            if update := table.update(record, before):
                self._db.write(*update)
        for visit in self._new_visits:
            self._db.write(*VISITS.insert(visit))

    def lock(self, run_id: int, tokens: Sequence[str] = (), *, wait: bool = True) -> Locked | None:
        lock_run = f"{RUNS.select} WHERE id = %s AND NOT pruned{self._for_update}"
        can_skip = self._db.connection.features.has_select_for_update_skip_locked
        if not wait and can_skip and not self._db.rows(f"{lock_run} SKIP LOCKED", [run_id]):
            return None
        # Later statements see what the lock's last holder committed, and the time after waiting for it.
        current = f"(SELECT visit FROM queuety_run WHERE id = %s{self._for_update})"
        queries: list[Statement] = [(lock_run, [run_id]), (self._visit_query(current), [run_id, run_id])]
        if tokens:
            queries.append(self._claims_query(tokens))
        runs, visits, *claims = self._db.rows_of_each(queries)
        if not runs:
            return None
        run = self._track(RUNS, RUNS.load(runs[0]))
        return Locked(run, self._track_visit(visits[0]), visits[0][-1], [*map(CLAIMS.load, chain(*claims))])

    def _visit_query(self, number: str) -> str:
        where = f'run_id = %s AND "number" = {number}'
        return f"SELECT {VISITS.columns}, {self._now} FROM queuety_step WHERE {where}{self._for_update}"

    def _claims_query(self, tokens: Sequence[str]) -> Statement:
        return f"{CLAIMS.select} WHERE token IN ({marks(tokens)}){self._for_update}", tokens

    def _track_visit(self, row: Sequence[Any]) -> Visit:
        visit = self._track(VISITS, VISITS.load(row))
        self._visits[visit.run_id, visit.number] = visit
        return visit

    def lock_visit(self, run_id: int, number: int) -> Visit:
        known = self._visits.get((run_id, number))
        return known or self._track_visit(self._db.rows(self._visit_query("%s"), [run_id, number])[0])

    def lock_claim(self, token: str) -> Claim | None:
        return next(map(CLAIMS.load, self._db.rows(*self._claims_query([token]))), None)

    def lock_budget(self, key: str) -> Budget:
        while key not in self._budgets:
            if found := self._select(BUDGETS, f'"key" = %s{self._for_update}', key):
                self._budgets[key] = self._track(BUDGETS, found[0])
            else:
                self._db.write(*BUDGETS.insert(Budget(key), self._db.dialect.ignore_duplicate))
        return self._budgets[key]

    def add_run(self, run: Run) -> None:
        try:
            with self._db.connection.wrap_database_errors:
                run.id = self._db.insert_for_id(*RUNS.insert(run))
        except IntegrityError as error:
            if run.idempotency is None:
                raise
            raise DuplicateKey from error
        self._track(RUNS, run)

    def add_visit(self, visit: Visit) -> None:
        self._visits[visit.run_id, visit.number] = visit
        self._new_visits.append(visit)

    def add_pages(self, family: int, pages: Sequence[Page]) -> None:
        sql = 'INSERT INTO queuety_value (run_id, digest, "first", "last", "text") VALUES (%s, %s, %s, %s, %s) '
        for page in pages:
            self._db.write(sql + self._db.dialect.ignore_duplicate, [family, *page])

    def add_claim(self, claim: Claim) -> None:
        self._db.write(*CLAIMS.insert(claim))

    def shrink_claim(self, claim: Claim) -> None:
        sql = "UPDATE queuety_claim SET held = %s, places = %s WHERE token = %s"
        self._db.write(sql, [CLAIMS.dump("held", claim.held), claim.places, claim.token])

    def drop_claim(self, claim: Claim) -> None:
        self._db.write("DELETE FROM queuety_claim WHERE token = %s", [claim.token])

    def next_due(self, visit: Visit) -> float | None:
        sql = f"SELECT due_at FROM queuety_branch WHERE {OF_VISIT} AND status = 'pending' ORDER BY due_at LIMIT 1"
        return next(iter(self._db.column(sql, [visit.run_id, visit.number])), None)

    def add_successes(self, visit: Visit, task_id: str, successes: Sequence[Succeeded]) -> None:
        run_id, number = visit.run_id, visit.number
        if self._db.vendor != "postgresql" or len(successes) == 1:
            rows = [(run_id, number, one.branch, "succeeded", 1, 0, False, 0, task_id, one.output) for one in successes]
            self._db.insert_rows(f"{_BRANCH}, output)", rows)
            return
        # Two parameters, whatever the number of rows. No output holds a line break.
        self._db.write(
            f"INSERT INTO {_BRANCH}, output) SELECT %s, %s, i, 'succeeded', 1, 0, FALSE, 0, %s, o "
            "FROM unnest(%s::int[], string_to_array(%s, chr(10))) AS given (i, o)",
            [
                run_id,
                number,
                task_id,
                f"{{{_numbers([one.branch for one in successes])}}}",
                "\n".join([one.output for one in successes]),
            ],
        )

    def put_branches(self, visit: Visit, rows: Sequence[BranchRow]) -> None:
        if not rows:
            return
        dialect = self._db.dialect
        new = dialect.incoming.format
        keeps_error = f"{new('error_type')} IS NULL AND {new('status')} <> 'succeeded'"
        assignments = [
            *(f"{name} = {new(name)}" for name in ("status", "attempts", "deferrals", "alone", "due_at", "output")),
            *(f"{name} = COALESCE({new(name)}, queuety_branch.{name})" for name in ("task_id", "child_id")),
            *(
                f"{name} = CASE WHEN {keeps_error} THEN queuety_branch.{name} ELSE {new(name)} END"
                for name in _ERROR_COLUMNS
            ),
        ]
        self._db.insert_rows(
            f"{_BRANCH}, child_id, output, {', '.join(_ERROR_COLUMNS)})",
            [
                (
                    *(visit.run_id, visit.number, row.index, row.status.value, row.attempts, row.deferrals, row.alone),
                    *(
                        row.due_at,
                        row.task_id,
                        row.child_id,
                        row.output,
                        row.error_type,
                        row.error_message,
                        row.details,
                    ),
                )
                for row in rows
            ],
            dialect.on_duplicate.format('run_id, visit, "index"') + " " + ", ".join(assignments),
        )

    def add_failed_attempts(self, family: int, visit: Visit, attempts: Sequence[FailedAttempt], now: float) -> None:
        templates = {attempt.failure.traceback for attempt in attempts}
        pages = {template: tracebacks.template_page(template) for template in templates if template}
        self.add_pages(family, sorted(pages.values()))  # in one order, since sibling runs insert the same ones
        rows = []
        for index, number, task_id, why in attempts:
            traceback = tracebacks.row_text(why, pages[why.traceback]) if why.traceback else ""
            rows.append(
                (visit.run_id, visit.number, index, number, task_id, why.error_type, why.message, traceback, now)
            )
        self._db.insert_rows(
            'queuety_failed_attempt (run_id, visit, "index", "number", task_id, error_type, error_message, '
            "traceback, failed_at)",
            rows,
        )

    def _update_queued(self, visit: Visit, assignments: str) -> None:
        sql = f"UPDATE queuety_branch SET {assignments} WHERE {OF_VISIT} AND status = 'pending'"
        self._db.write(sql, [visit.run_id, visit.number])

    def supersede_queued(self, visit: Visit) -> None:
        self._update_queued(visit, "status = 'superseded', due_at = 0")

    def hasten_queued(self, visit: Visit) -> None:
        self._update_queued(visit, "due_at = 0")

    def revive(self, visit: Visit, status: BranchStatus, limit: int) -> int:
        ids = self._db.column(
            f"SELECT id FROM queuety_branch WHERE {OF_VISIT} AND status = %s AND attempts > 0 LIMIT %s"
            + self._for_update,
            [visit.run_id, visit.number, status.value, limit],
        )
        if ids:
            self._db.write(
                "UPDATE queuety_branch SET status = 'pending', attempts = 0, deferrals = 0, due_at = 0 "
                f"WHERE id IN ({_numbers(ids)})"
            )
        return len(ids)

    def copy_failures(self, source: Visit, target: Visit) -> None:
        self._db.write(
            f"INSERT INTO {_BRANCH}, child_id) SELECT %s, %s, \"index\", 'pending', 0, 0, alone, 0, NULL, child_id "
            f"FROM queuety_branch WHERE {OF_VISIT} AND status = 'failed'",
            [target.run_id, target.number, source.run_id, source.number],
        )

    def branches_at(self, visit: Visit, indexes: Collection[int]) -> list[BranchRow]:
        if not indexes:
            return []
        where = f'{OF_VISIT} AND "index" IN ({_numbers(indexes)}){self._for_update}'
        return self._select(BRANCHES, where, visit.run_id, visit.number)

    def letters(self, run_id: int, limit: int) -> list[Letter]:
        sql = "SELECT id, notice, sender_id FROM queuety_letter WHERE run_id = %s ORDER BY id LIMIT %s"
        letters = [Letter(id_, Notice(notice), sender) for id_, notice, sender in self._db.rows(sql, [run_id, limit])]
        if letters:
            self._db.write(f"DELETE FROM queuety_letter WHERE id IN ({_numbers([letter.id for letter in letters])})")
        return letters

    def send(self, notice: Notice, sender_id: int, run_id: int) -> None:
        self._db.insert_rows("queuety_letter (notice, sender_id, run_id)", [(notice.value, sender_id, run_id)])

    def send_to_children(self, notice: Notice, visit: Visit, statuses: Collection[BranchStatus]) -> None:
        listed = [status.value for status in statuses]
        # A run that retries failures also points at the children of the run that it came from.
        self._db.write(
            "INSERT INTO queuety_letter (notice, sender_id, run_id) SELECT %s, b.run_id, b.child_id "
            "FROM queuety_branch b JOIN queuety_run child ON child.id = b.child_id AND child.parent_id = b.run_id "
            f"WHERE b.run_id = %s AND b.visit = %s AND b.status IN ({marks(listed)})",
            [notice.value, visit.run_id, visit.number, *listed],
        )

    def addressees(self, sender_id: int, limit: int) -> list[int]:
        return self._db.column("SELECT run_id FROM queuety_letter WHERE sender_id = %s LIMIT %s", [sender_id, limit])

    def settled_children(self, run_ids: Collection[int]) -> list[Run]:
        return self._select(
            RUNS,
            f"id IN ({_numbers(run_ids)}) AND NOT {UNFINISHED} "
            "AND NOT EXISTS (SELECT 1 FROM queuety_letter l WHERE l.run_id = queuety_run.id "
            "AND l.notice <> 'finished') ORDER BY finished_at",
        )

    def failed_children(self, run_id: int, after: int, limit: int) -> list[Run]:
        where = "parent_id = %s AND status = 'failed' AND id > %s ORDER BY id LIMIT %s"
        return self._select(RUNS, where, run_id, after, limit)

    def has_work_under_way(self, run_id: int) -> bool:
        (busy,) = self._db.column(
            "SELECT EXISTS (SELECT 1 FROM queuety_claim WHERE run_id = %s) "
            f"OR EXISTS (SELECT 1 FROM queuety_run WHERE parent_id = %s AND {UNFINISHED}) "
            "OR EXISTS (SELECT 1 FROM queuety_letter WHERE sender_id = %s AND notice <> 'finished')",
            [run_id] * 3,
        )
        return bool(busy)
