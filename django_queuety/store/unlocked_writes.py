"""The statements that take no run's lock. `queuety_celery.store.UnlockedWrites` describes them."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import chain, groupby
from typing import Any

from queuety_celery.backend import get_backend
from queuety_celery.records import (
    Attempt,
    Holder,
    Range,
    RangeState,
    Report,
    RunEventKind,
    RunOutcome,
    StepId,
    Stored,
    Succeeded,
    Timing,
    Timings,
)
from queuety_celery.store import Taken
from queuety_celery.values.refs import digest

from . import branch_rows
from .prepared import Frequent
from .run_events import EVENT
from .session import Session, Statement, at_address, marks, numbers
from .shared_limits import HAS_NEW_TURN
from .tables import RANGES, dump_report, load_attempts

_LONGEST_PUT_OFF = 60
_HEARD_FROM = 10  # within this long, a live worker says again which queues it consumes
# How long the current statement has run, which is how long it has waited for a lock. On SQLite, BEGIN does the waiting.
_STATEMENT_AGE = {
    "postgresql": "date_part('epoch', clock_timestamp() - statement_timestamp())",
    "mysql": "(GREATEST(TIMESTAMPDIFF(MICROSECOND, NOW(6), SYSDATE(6)), 0) / 1e6)",
}
_HOLDER = "token = %s, task_id = %s, holder = %s"
RANGES_OF_STEP = "run_id = %s AND step_number = %s"
_IN_STEP_ROW = '(SELECT {} FROM queuety_step WHERE run_id = %s AND "number" = %s{})'


def _step_column(step: StepId, column: str) -> Statement:
    return _IN_STEP_ROW.format(column, ""), step


def take_offered(
    session: Session,
    step: StepId,
    holders: Sequence[Holder],
    route: str | None,
    floor: Statement,
    extra: Statement = ("0", ()),
) -> tuple[list[Range], Sequence[Any]]:
    """Lease the first offered ranges from number `floor`. If there are any, also gives the columns of `extra`."""
    where, params = f"state = 'offered' AND \"number\" >= {floor[0]}", list(floor[1])
    if route is not None:
        where, params = f"{where} AND route = %s", [*params, route]
    now = session.dialect.now
    leasing = f"state = 'leased', leased_at = {now}, expires_at = {now} + {get_backend().settings.lease_seconds}"
    returning, is_shared = f'"number", route, "first", "size", listed, {extra[0]}', len(set(holders)) > 1
    if is_shared and session.vendor == "postgresql":
        first = f'{RANGES_OF_STEP} AND {where} ORDER BY "number" LIMIT {len(holders)} FOR NO KEY UPDATE SKIP LOCKED'
        own = "(string_to_array(%s, chr(10)))[array_position((SELECT a FROM picked), ctid)]"
        rows = session.rows(
            f"WITH picked AS (SELECT ARRAY(SELECT ctid FROM queuety_range WHERE {first}) a) "
            f"UPDATE queuety_range SET {leasing}, token = {own}, task_id = {own}, holder = {own} "
            f"WHERE ctid = ANY((SELECT a FROM picked)::tid[]) RETURNING {returning}",
            [*step, *params, *map("\n".join, zip(*holders, strict=True)), *extra[1]],
        )
    else:
        rows = session.update_unlocked(
            *(RANGES.name, (RANGES_OF_STEP, step), '"number"'),
            where=(where, params),
            assignments=(f"{leasing}, {_HOLDER}", holders[0]),
            limit=len(holders),
            returning=(returning, extra[1]),
        )
        for (number, *_), holder in zip(rows[1:] if is_shared else (), holders[1:], strict=False):
            sql = f'UPDATE queuety_range SET {_HOLDER} WHERE {RANGES_OF_STEP} AND "number" = %s'
            session.write(sql, [*holder, *step, number])
    leased = [
        Range(*step, number, RangeState.LEASED, route, first, size, listed and load_attempts(listed), *holder)
        for (number, route, first, size, listed, *_), holder in zip(sorted(rows), holders, strict=False)
    ]
    return leased, rows[0][5:] if rows else ()


def store_while_leased(
    session: Session,
    leased: Range,
    family: int,
    successes: Sequence[Succeeded],
    attempts: Sequence[Attempt] | None,
    timing: Timing,
) -> bool:
    """False if the lease has ended. Otherwise it cannot end until the transaction does."""
    step, timings = leased.step_id, {success.branch: timing for success in successes}
    # A share lock: at REPEATABLE READ, a stronger one would fail once the heartbeat had renewed the lease.
    held = f'{RANGES_OF_STEP} AND "number" = %s AND token = %s'
    stands = f"SELECT 1 FROM queuety_range WHERE {held}{session.dialect.for_share}"
    own = [*step, leased.number, leased.token]
    branch_rows.add_pages(session, family, [page for success in successes for page in success.pages])
    if session.vendor == "postgresql":
        sql, params = branch_rows.insert_successes(
            step, [leased.task_id or ""], successes, attempts, timings, f"EXISTS ({stands})"
        )
        return session.count(sql, [*params, *own]) > 0
    if getattr(session.connection, "mysql_is_mariadb", False) and session.connection.mysql_version >= (11, 6):  # type: ignore[attr-defined]
        stands = f"SET STATEMENT innodb_snapshot_isolation = OFF FOR {stands}"
    if not session.rows(stands, own):
        return False
    branch_rows.add_successes(session, step, leased.task_id, successes, timings, attempts)
    return True


class _Reported:
    """One range's report, split into the successes that get their rows now and what is left to be counted."""

    def __init__(self, leased: Range, report: Report, *, store: bool) -> None:
        self.leased = leased
        self.timings = report.timings
        self.all_successes = [outcome for outcome in report.outcomes if type(outcome) is Succeeded]
        # An interim report may have counted some of a stalled lease's, which only the run's lock can tell.
        self.successes = self.all_successes if store and not report.stalled else []
        self.succeeded, self.text = leased.size, None
        if len(self.successes) < leased.size:
            if self.successes:
                left = (Stored(one.branch) if type(one) is Succeeded else one for one in report.outcomes)
                report = replace(report, outcomes=tuple(left))
            if not leased.is_all_stored(report):
                self.succeeded = 0 if report.stalled else sum(type(one) is Stored for one in report.outcomes)
                self.text = dump_report(report)


def _timings(parts: Sequence[_Reported]) -> Timings:
    return parts[0].timings if len(parts) == 1 else dict(chain.from_iterable(part.timings.items() for part in parts))


class SqlUnlockedWrites:
    def __init__(self, session: Session) -> None:
        self._db = session
        self._now = session.dialect.now

    def report(
        self,
        step: StepId,
        family: int,
        reported: Sequence[tuple[Range, Report]],
        *,
        store: bool,
        offer: bool,
        leaving: bool,
    ) -> str | None:
        parts = [_Reported(leased, report, store=store) for leased, report in reported]
        pages = [page for part in parts for success in part.all_successes for page in success.pages]
        branch_rows.add_pages(self._db, family, pages)
        finish = self._finish_at_once if self._db.vendor == "postgresql" else self._finish_in_steps
        group = _step_column(step, "group_id") if leaving else None
        together = [parts] if all(part.leased.size == 1 for part in parts) else [[part] for part in parts]
        group_ids = [finish(step, some, offer=offer, group=group) for some in together]
        return next(filter(None, group_ids), None)

    def _ending(self, parts: Sequence[_Reported]) -> tuple[Statement, Statement]:
        """The assignments that end these leases, and the condition that they still stand."""
        assignments, params = f"state = 'reported', expires_at = {self._now}, succeeded = \"size\"", []
        if partial := [part for part in parts if part.text]:
            counts = " ".join(f"WHEN {part.leased.number} THEN {part.succeeded}" for part in partial)
            texts = " ".join(f"WHEN {part.leased.number} THEN %s" for part in partial)
            assignments = assignments.removesuffix('"size"')
            assignments += f'CASE "number" {counts} ELSE "size" END, report = CASE "number" {texts} END'
            params = [part.text for part in partial]
        tokens = list({part.leased.token for part in parts})
        listed = [part.leased.number for part in parts]
        held = f"\"number\" IN ({marks(listed)}) AND token IN ({marks(tokens)}) AND state <> 'reported'"
        return (assignments, params), (f"{RANGES_OF_STEP} AND {held}", [*parts[0].leased.step_id, *listed, *tokens])

    @staticmethod
    def _next_ready(parts: Sequence[_Reported]) -> Statement:
        # Ranges are offered in order, so none before these can be ready. One for another queue needs a wake-up.
        after = min(part.leased.number for part in parts)
        return "state = 'ready' AND \"number\" > %s AND route = %s", [after, parts[0].leased.route]

    def _finish_at_once(
        self, step: StepId, parts: Sequence[_Reported], *, offer: bool, group: Statement | None
    ) -> str | None:
        assignments, where = self._ending(parts)
        sql = f'WITH ended AS (UPDATE queuety_range SET {assignments[0]} WHERE {where[0]} RETURNING "first")'
        params = [*assignments[1], *where[1]]
        if successes := [success for part in parts for success in part.successes]:
            # Several ranges are reported together only if each is one branch.
            stands = "EXISTS (SELECT FROM ended)" if len(parts) == 1 else 'i = ANY(ARRAY(SELECT "first" FROM ended))'
            task_ids = [part.leased.task_id or "" for part in parts if part.successes]
            attempts = branch_rows.attempts_of([part.leased for part in parts], successes)
            insert, more = branch_rows.insert_successes(step, task_ids, successes, attempts, _timings(parts), stands)
            sql, params = f"{sql}, stored AS ({insert})", [*params, *more]
        as_sent = Frequent if len(parts) == 1 else str
        if not offer:
            self._db.write(as_sent(f"{sql} SELECT"), params)
            return None
        is_next, after = self._next_ready(parts)
        params += [*step, *after]
        count = "1" if len(parts) == 1 else "(SELECT count(*) FROM ended)"
        ready = (
            f"FROM queuety_range WHERE {RANGES_OF_STEP} AND {is_next} AND EXISTS (SELECT FROM ended) "
            f'ORDER BY "number" LIMIT {count} FOR NO KEY UPDATE SKIP LOCKED'
        )
        sql += f" UPDATE queuety_range SET state = 'offered' WHERE {at_address(ready, is_one=len(parts) == 1)}"
        if group:
            return next(iter(self._db.column(f"{sql} RETURNING {group[0]}", [*params, *group[1]])), None)
        self._db.write(as_sent(sql), params)
        return None

    def _finish_in_steps(
        self, step: StepId, parts: Sequence[_Reported], *, offer: bool, group: Statement | None
    ) -> str | None:
        # One at a time: given several keys, MariaDB may search all the step's ranges, and wait for any that is locked.
        parts = [part for part in parts if self._end(part)]
        if not parts:
            return None
        for task_id, alike in groupby(parts, lambda part: part.leased.task_id):
            successes = [success for part in alike for success in part.successes]
            attempts = branch_rows.attempts_of([part.leased for part in parts], successes)
            branch_rows.add_successes(self._db, step, task_id, successes, _timings(parts), attempts)
        if not offer:
            return None
        offered = self._db.update_unlocked(
            *(RANGES.name, (RANGES_OF_STEP, step), '"number"'),
            where=self._next_ready(parts),
            assignments=("state = 'offered'", ()),
            limit=len(parts),
            returning=(f'"number", {group[0]}', group[1]) if group else ('"number", NULL', ()),
        )
        return offered[0][1] if offered else None

    def _end(self, part: _Reported) -> bool:
        assignments, where = self._ending([part])
        sql = f"UPDATE queuety_range SET {assignments[0]} WHERE {where[0]}"
        return self._db.count(sql, [*assignments[1], *where[1]]) > 0

    def store_success(self, leased: Range, family: int, success: Succeeded, timing: Timing) -> bool:
        # Given its attempt, it replaces the row of an earlier try whose commit was not heard of.
        attempts = branch_rows.attempts_of([leased], [success]) or [Attempt(success.branch)]
        return store_while_leased(self._db, leased, family, [success], attempts, timing)

    def take(self, step: StepId, holders: Sequence[Holder], route: str | None, group_id: str | None) -> Taken:
        floor = _step_column(step, "take_from")
        if group_id:
            floor = _IN_STEP_ROW.format("take_from", " AND group_id = %s"), [*step, group_id]
        columns = f"{_IN_STEP_ROW.format('refill_at', '')}, {_IN_STEP_ROW.format('group_id', '')}", [*step, *step]
        leased, values = take_offered(self._db, step, holders, route, floor, columns)
        if not leased:
            return Taken()
        return Taken(leased, any(one.number == values[0] for one in leased), values[1])

    def _update_leases(self, step: StepId, where: Statement, assignments: str) -> None:
        condition = (f"state = 'leased' AND {where[0]}", where[1])
        self._db.update_unlocked(
            RANGES.name, (RANGES_OF_STEP, step), '"number"', where=condition, assignments=(assignments, ())
        )

    def renew(self, leased: Collection[Range]) -> None:
        by_step: dict[StepId, list[int]] = defaultdict(list)
        for one in leased:
            by_step[one.step_id].append(one.number)
        renewed = f"overdue = FALSE, expires_at = {self._now} + {get_backend().settings.lease_seconds}"
        for step, own in by_step.items():
            self._update_leases(step, (f'"number" IN ({numbers(own)})', ()), renewed)

    def mark_overdue(self, step: StepId, grace: float) -> None:
        expired = f"NOT overdue AND expires_at <= {self._now}"
        self._update_leases(step, (expired, ()), f"overdue = TRUE, expires_at = {self._now} + {grace}")

    def mark_lost(self, task_id: str, process: str) -> None:
        held: Statement = ("task_id = %s AND holder = %s", [task_id, process])
        sql = f"SELECT DISTINCT run_id, step_number FROM queuety_range WHERE expires_at >= 0 AND {held[0]}"
        for step in self._db.rows(sql, held[1]):
            self._update_leases(StepId(*step), held, f"overdue = TRUE, expires_at = {self._now}")

    def _add_rate_limit(self, key: str) -> None:
        self._db.insert_rows(
            'queuety_rate_limit ("key", last_start, held_until)', [(key, 0, 0)], self._db.dialect.ignore_duplicate
        )

    def book_starts(self, key: str, interval: float, count: int, lookahead: float) -> float | None:
        db, age = self._db, _STATEMENT_AGE.get(self._db.vendor, "0")
        first = f"{db.dialect.greatest}({self._now}, last_start + {interval!r}, held_until)"
        read = f'SELECT {first} - {self._now} FROM queuety_rate_limit WHERE "key" = %s'
        if not interval:  # only a `RetryAfter` can stand in its way
            wait = float(next(iter(db.column(read, [key])), 0))
            return wait if wait <= lookahead else None
        span = (count - 1) * interval
        book = f"UPDATE queuety_rate_limit SET last_start = {first} + {span!r}"
        in_reach = f'WHERE "key" = %s AND {first} <= {self._now} + {lookahead!r} AND {age} <= {lookahead!r}'
        booked = f"last_start - {span!r} - {self._now}"
        while True:
            if db.preamble:
                # Or every slot would wait for this row until the last one's booking was on disk.
                db.write("SET LOCAL synchronous_commit = off")
                waits = db.column(f"{book} {in_reach} RETURNING {booked}", [key])
            elif db.vendor == "mysql":
                # It has no RETURNING, but its reply can carry one positive number. Its `now` is the statement's start.
                carried = f"LAST_INSERT_ID(ROUND(({first} - {self._now} - {age} + 1) * 1e6))"
                number, _ = db.insert_for_id_and_time(f"{book} + 0 * {carried} {in_reach}", [key])
                waits = [number / 1e6 - 1] if number else []
            elif db.count(f"{book} {in_reach}", [key]):
                waits = db.column(f'SELECT {booked} FROM queuety_rate_limit WHERE "key" = %s', [key])
            else:
                waits = []
            if waits:
                return float(waits[0])
            if db.rows(read, [key]):
                return None
            self._add_rate_limit(key)

    def hold_starts(self, key: str, seconds: float) -> None:
        self._add_rate_limit(key)
        until = f"{self._db.dialect.greatest}(held_until, {self._now} + {seconds!r})"
        self._db.write(f'UPDATE queuety_rate_limit SET held_until = {until} WHERE "key" = %s', [key])

    def note_worker(self, name: str, queues: Collection[str], seconds: float) -> None:
        worker = digest(name)
        self._db.write("DELETE FROM queuety_consumer WHERE worker = %s", [worker])
        for queue in sorted(queues):
            self._db.write(
                f"INSERT INTO queuety_consumer (queue, worker, expires_at) VALUES (%s, %s, {self._now} + %s)",
                [digest(queue), worker, seconds],
            )

    def follow_clock_back(self, spare: float) -> None:
        db, now = self._db, float(self._db.column(f"SELECT {self._now}")[0])
        soon = now + spare
        db.write("UPDATE queuety_rate_limit SET last_start = %s WHERE last_start > %s", [soon, soon])
        db.write("UPDATE queuety_consumer SET expires_at = %s WHERE expires_at > %s", [soon + _HEARD_FROM] * 2)
        db.update_unlocked(
            "queuety_named_lock", ("stamp > %s", [soon]), "id", where=("TRUE", ()), assignments=("stamp = %s", [soon])
        )
        latest = f"{soon!r} + CASE WHEN state = 'leased' THEN {get_backend().settings.lease_seconds} ELSE 0 END"
        too_late = f"expires_at > {soon!r} AND expires_at > {latest}"
        for step in db.rows(f"SELECT DISTINCT run_id, step_number FROM queuety_range WHERE {too_late}"):
            assignments = f"expires_at = {latest}", ()
            db.update_unlocked(
                RANGES.name, (RANGES_OF_STEP, step), '"number"', where=(too_late, ()), assignments=assignments
            )
        self._update_runs(f"report_due > {int(soon * 1e6)}", ("report_due = 1", ()))
        self._update_runs(f"due_at > {soon!r} AND problem IS NOT NULL", ("due_at = %s", [now]))
        db.write(
            f"INSERT INTO {EVENT} SELECT id, %s, id, %s, NULL FROM queuety_run r "
            "WHERE (status IN ('running', 'paused') OR (due_at > %s AND status <> 'waiting')) "
            f"AND NOT {HAS_NEW_TURN.format('r.id')}",
            [RunEventKind.EARLIER_TURN.value, now, soon],
        )

    def _update_runs(self, which: str, assignments: Statement) -> int:
        scope, assignments = (which, ()), (f"revision = revision + 1, {assignments[0]}", assignments[1])
        return len(
            self._db.update_unlocked(
                "queuety_run", scope, "id", where=("NOT pruned", ()), assignments=assignments, returning=("id", ())
            )
        )

    def put_off(self, run_id: int, problem: str) -> bool:
        sql = f"SELECT problem, problem_since, {self._now} FROM queuety_run WHERE id = %s"
        for known, since, now in self._db.rows(sql, [run_id]):
            since = since or float(now)
            due_at = float(now) + min(max((float(now) - since) / 4, 1), _LONGEST_PUT_OFF)
            changes = "problem = %s, problem_since = %s, due_at = %s, route = NULL, stale_at = NULL"
            return bool(self._update_runs(f"id = {run_id:d}", (changes, [problem, since, due_at])) and known != problem)
        return False

    def mark_reported(self, runs: Sequence[RunOutcome]) -> int:
        read = " ".join(f"WHEN {run.id:d} THEN {run.report_due:d}" for run in runs)
        due = f"CASE WHEN report_due = CASE id {read} END THEN NULL ELSE COALESCE(report_due, 1) END"
        return self._update_runs(f"id IN ({numbers([run.id for run in runs])})", (f"report_due = {due}", ()))

    def postpone_report(self, run: RunOutcome) -> None:
        self._update_runs(f"id = {run.id:d}", (f"report_due = ({self._now} + 5) * 1e6", ()))
