"""What slots and background threads change without the run's lock. Each call is safe to repeat."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ..records.branches import Failed, Succeeded, Timings
from ..records.ranges import Holder, Range, RangeKind, RangeState, Report
from ..records.refs import digest
from ..records.runs import RunEventKind, RunOutcome, StepId
from ..records.tickets import Ticket
from .branch_rows import BranchRows
from .range_rows import RANGES_OF_STEP, dump_report, lease_ranges, offered_from, update_ranges
from .run_events import EVENT
from .session import Session, Statement, numbers
from .shared_limits import HAS_NEW_TURN, add_rate_limit

_HEARD_FROM = 10  # within this long, a live worker says again which queues it consumes
_IN_STEP_ROW = '(SELECT {} FROM queuety_step WHERE run_id = %s AND "number" = %s{})'


class Taken(NamedTuple):
    """The ranges that a slot has leased without the run's lock."""

    ranges: Sequence[Range] = ()
    wants_refill: bool = False  # one of them is the step's `refill_at`
    generation: str | None = None  # the step's
    ranges_behind: int = 0  # for a task's message, how many the step has cut since


class UnlockedWrites(BranchRows):
    def __init__(self, session: Session, lease_seconds: float) -> None:
        super().__init__(session)
        self._now = session.now
        self._lease_seconds = lease_seconds

    def end_lease(
        self,
        leased: Range,
        successes: Sequence[Succeeded],
        timings: Timings,
        stored: int,
        rest: Report | None,
        *,
        offer: bool,
    ) -> None:
        """If the lease still stands: mark it reported, write the successes, and with `offer` offer the next range.

        `stored` is the number of its successes that only remain to be counted. `rest` is needed unless that is all.
        """
        step = leased.step_id

        def writes(has_ended: str) -> None:
            self.put_successes(step, leased.task_id, successes, leased.attempt_numbers, timings, has_ended)
            if offer:  # ranges are offered in order, and one for another queue would need a wake-up
                is_next = f"state = 'ready' AND \"number\" > %s AND route = %s AND {has_ended}"
                where = is_next, [leased.number, leased.route]
                update_ranges(self._db, step, where, ("state = 'offered'", ()), limit=1)

        ending = (
            f"UPDATE queuety_range SET state = 'reported', expires_at = {self._now}, succeeded = %s, report = %s "
            f"WHERE {RANGES_OF_STEP} AND \"number\" = %s AND token = %s AND state <> 'reported'"
        )
        self._db.update_then(
            (ending, [stored, rest and dump_report(leased, rest), *step, leased.number, leased.token]), writes
        )

    def take(self, step: StepId, holder: Holder, count: int, route: str | None, generation: str | None) -> Taken:
        """Lease the first offered ranges, if the step allows it and is still of any generation that is given."""
        floor: Statement = _IN_STEP_ROW.format("take_from", ""), step
        if generation:
            floor = _IN_STEP_ROW.format("take_from", " AND group_id = %s"), [*step, generation]
        columns = f"{_IN_STEP_ROW.format('refill_at', '')}, {_IN_STEP_ROW.format('group_id', '')}", [*step, *step]
        where = offered_from(floor, route)
        leased, values = lease_ranges(self._db, step, holder, self._lease_seconds, count, where, columns)
        return Taken(leased, any(own.number == values[0] for own in leased), values[1]) if leased else Taken()

    def take_sent(self, ticket: Ticket, holder: Holder, *, is_last_attempt: bool) -> Taken:
        """Lease the range of a task's message, if it is still wanted and no other delivery has taken it."""
        step = ticket.step_id
        is_wanted = _IN_STEP_ROW.format("1", " AND status = 'open'")
        is_running = "(SELECT 1 FROM queuety_run WHERE id = %s AND status = 'running')"
        # The holder's own token finds a lease whose reply was lost.
        where = (
            f"\"number\" = %s AND (token = %s OR (token = %s AND state = 'sent' AND EXISTS {is_wanted} "
            f"AND EXISTS {is_running}))",
            [ticket.number, holder.token, ticket.token, *step, step.run_id],
        )
        columns = f"{_IN_STEP_ROW.format('group_id', '')}, {_IN_STEP_ROW.format('next_range', '')}", [*step, *step]
        also = "max_attempts = 1, " if is_last_attempt else ""
        leased, values = lease_ranges(self._db, step, holder, self._lease_seconds, 1, where, columns, also)
        for range_ in leased:
            range_.is_message = True
        return Taken(leased, generation=values[0], ranges_behind=values[1] - ticket.number) if leased else Taken()

    def fail_message(self, ticket: Ticket, failed: Failed, process: str | None) -> None:
        """Report for a task that cannot: one that this process had leased, or with None one that has not started."""
        range_ = Range(*ticket.step_id, ticket.number, RangeState.SENT, "", RangeKind.FRESH, ticket.branch, 1)
        which = "state = 'leased' AND holder = %s" if process else "state = 'sent' AND token = %s"
        self._db.write(
            f"UPDATE queuety_range SET state = 'reported', expires_at = {self._now}, report = %s "
            f'WHERE {RANGES_OF_STEP} AND "number" = %s AND {which}',
            [
                dump_report(range_, Report(ticket.number, ticket.token, (failed,))),
                *(*ticket.step_id, ticket.number, process or ticket.token),
            ],
        )

    def postpone_staleness(self, run_ids: Collection[int], seconds: float) -> None:
        later = f"{self._now} + {seconds!r}"
        self._update_runs(f"id IN ({numbers(run_ids)}) AND stale_at < {later}", (f"stale_at = {later}", ()))

    def _update_leases(self, step: StepId, where: Statement, assignments: str) -> None:
        update_ranges(self._db, step, (f"state = 'leased' AND {where[0]}", where[1]), (assignments, ()))

    def renew(self, leased: Collection[Range]) -> None:
        by_step: dict[StepId, list[int]] = defaultdict(list)
        for range_ in leased:
            by_step[range_.step_id].append(range_.number)
        renewed = f"overdue = FALSE, expires_at = {self._now} + {self._lease_seconds}"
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

    def book_starts(self, key: str, interval: float, count: int, lookahead: float) -> float | None:
        """Seconds until the first of `count` evenly spaced starts; None, and no booking, if that is too far off.

        On a server, one statement books them and tells the time, so that no distance can make the answer late.
        """
        db, span = self._db, (count - 1) * interval
        first = f"{db.greatest}({self._now}, last_start + {interval!r}, held_until)"
        read = f'SELECT {first} - {self._now} FROM queuety_rate_limit WHERE "key" = %s'
        if not interval:  # only a `RetryAfter` can stand in its way
            seconds = float(next(iter(db.column(read, [key])), 0))
            return seconds if seconds <= lookahead else None
        while True:
            wait = db.book(
                f"UPDATE queuety_rate_limit SET last_start = {first} + {span!r}",
                f'WHERE "key" = %s AND {first} <= {self._now} + {lookahead!r} AND {db.statement_age} <= {lookahead!r}',
                key,
                wait_before=f"{first} - {self._now}",
                wait_after=f"last_start - {span!r} - {self._now}",
            )
            if wait is not None or db.rows(read, [key]):
                return wait
            add_rate_limit(self._db, key)

    def hold_starts(self, key: str, seconds: float) -> None:
        add_rate_limit(self._db, key)
        until = f"{self._db.greatest}(held_until, {self._now} + {seconds!r})"
        self._db.write(f'UPDATE queuety_rate_limit SET held_until = {until} WHERE "key" = %s', [key])

    def note_worker(self, name: str, queues: Collection[str], seconds: float) -> None:
        """Say that the worker consumes these queues and no others, and may be taken to for that long."""
        worker = digest(name)
        self._db.write("DELETE FROM queuety_consumer WHERE worker = %s", [worker])
        for queue in sorted(queues):
            self._db.write(
                "INSERT INTO queuety_consumer (queue, worker, expires_at, reads_tickets) "
                f"VALUES (%s, %s, {self._now} + %s, TRUE)",
                [digest(queue), worker, seconds],
            )

    def follow_clock_back(self, spare: float) -> None:
        """Bring back the times that are further ahead than anything could have set them, to `spare` seconds over that.

        Those that change only under a run's lock are left to the run, which is told that its turn is now.
        """
        db, now = self._db, float(self._db.column(f"SELECT {self._now}")[0])
        soon = now + spare
        db.write("UPDATE queuety_rate_limit SET last_start = %s WHERE last_start > %s", [soon, soon])
        db.write("UPDATE queuety_consumer SET expires_at = %s WHERE expires_at > %s", [soon + _HEARD_FROM] * 2)
        db.update_unlocked("queuety_named_lock", ("stamp > %s", [soon]), "id", ("TRUE", ()), ("stamp = %s", [soon]))
        latest = f"{soon!r} + CASE WHEN state = 'leased' THEN {self._lease_seconds} ELSE 0 END"
        too_late = f"expires_at > {soon!r} AND expires_at > {latest}"
        for step in db.rows(f"SELECT DISTINCT run_id, step_number FROM queuety_range WHERE {too_late}"):
            update_ranges(db, StepId(*step), (too_late, ()), (f"expires_at = {latest}", ()))
        self._update_runs(f"report_due > {int(soon * 1e6)}", ("report_due = 1", ()))
        self._update_runs(f"due_at > {soon!r} AND problem IS NOT NULL", ("due_at = %s", [now]))
        db.write(
            f"INSERT INTO {EVENT} SELECT id, %s, id, %s, NULL FROM queuety_run r "
            "WHERE (status IN ('running', 'paused') OR (due_at > %s AND status <> 'waiting')) "
            f"AND NOT {HAS_NEW_TURN.format('r.id')}",
            [RunEventKind.EARLIER_TURN.value, now, soon],
        )

    def _update_runs(self, which: str, assignments: Statement) -> int:
        """Returns how many were not locked."""
        changes, update = (f"revision = revision + 1, {assignments[0]}", assignments[1]), self._db.update_unlocked
        return len(update("queuety_run", (which, ()), "id", ("NOT pruned", ()), changes, returning=("id", ())))

    def set_problem(self, run_id: int, problem: str, since: float, due_at: float) -> bool:
        """Sweepers then look at nothing of the run but its timer. False if it is locked."""
        changes = "problem = %s, problem_since = %s, due_at = %s, route = NULL, stale_at = NULL"
        return bool(self._update_runs(f"id = {run_id:d}", (changes, [problem, since, due_at])))

    def mark_results_synced(self, runs: Sequence[RunOutcome]) -> int:
        """Clear each run's `result_sync_due` if it is still as given, and otherwise see that it is set."""
        read = " ".join(f"WHEN {run.id:d} THEN {run.result_sync_due:d}" for run in runs)
        due = f"CASE WHEN report_due = CASE id {read} END THEN NULL ELSE COALESCE(report_due, 1) END"
        return self._update_runs(f"id IN ({numbers([run.id for run in runs])})", (f"report_due = {due}", ()))

    def postpone_result_sync(self, run_id: int, seconds: float) -> None:
        self._update_runs(f"id = {run_id:d}", (f"report_due = ({self._now} + {seconds!r}) * 1e6", ()))
