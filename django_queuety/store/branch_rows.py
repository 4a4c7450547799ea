"""The statements that write branches and pages, for whichever transaction or slot has the right to."""

import json
from collections.abc import Collection, Sequence
from itertools import repeat
from typing import Any

from queuety_celery.records import Attempt, BranchRow, BranchStatus, Page, Range, StepId, Succeeded, Timings, in_seconds
from queuety_celery.values.sequences import columns

from .prepared import Frequent
from .session import Session, Statement, numbers

BRANCH = 'queuety_branch (run_id, visit, "index", status, attempts, deferrals, isolated, due_at, task_id'
_ERROR_COLUMNS = ("error_type", "error_message", "details")
_KEPT_COLUMNS = ("task_id", "child_id", "started_at", "call_error")
_TIMES = "started_at, duration"
_KEY = 'run_id, visit, "index"'


def at_indexes(session: Session, step: StepId, indexes: Collection[int]) -> str:
    """The condition for the rows of these branches."""
    of_step = f"run_id = {step.run_id:d} AND visit = {step.number:d}"
    if session.vendor != "postgresql":
        return f'{of_step} AND "index" IN ({numbers(indexes)})'
    # Until it has analysed a new run's rows, PostgreSQL takes them for a few, and would read them all to answer IN.
    one = f'SELECT ctid FROM queuety_branch WHERE {of_step} AND "index" BETWEEN i AND i ORDER BY "index" LIMIT 1'
    return f"ctid = ANY(ARRAY(SELECT ({one}) FROM unnest('{{{numbers(indexes)}}}'::int[]) i))"


def add_pages(session: Session, family: int, pages: Sequence[Page]) -> None:
    sql = 'INSERT INTO queuety_value (run_id, digest, "first", "last", "text") VALUES (%s, %s, %s, %s, %s) '
    for page in pages:
        session.write(sql + session.dialect.ignore_duplicate, [family, *page])


def attempts_of(leased: Sequence[Range], successes: Sequence[Succeeded]) -> list[Attempt] | None:
    """The attempt of each success, or None if they are all first attempts that have no row."""
    if all(one.listed is None for one in leased):
        return None
    by_branch = {attempt.branch: attempt for one in leased for attempt in one.attempts}
    return [by_branch[success.branch] for success in successes]


def _array(values: Sequence[int | None]) -> str:
    return f"{{{json.dumps(values, separators=(',', ':'))[1:-1]}}}"


def _columns(successes: Sequence[Succeeded], timings: Timings) -> list[list[Any]]:
    """Their branches, outputs, starts and durations."""
    branches, outputs = columns(successes, 2)
    return [branches, outputs, *columns(list(map(timings.get, branches, repeat((None, None)))), 2)]


def insert_successes(
    step: StepId,
    task_ids: Sequence[str],
    successes: Sequence[Succeeded],
    attempts: Sequence[Attempt] | None,
    timings: Timings,
    where: str,
) -> Statement:
    """For PostgreSQL: one statement with a few parameters, whatever the number of rows.

    `attempts` are those of the successes, or None if all were first attempts. `where` may use the index `i`.
    `task_ids` has one for each success, or one for all.
    """
    task_id = "%s" if len(task_ids) == 1 else "(string_to_array(%s, chr(10)))[n]"
    values = f"%s, %s, i, 'succeeded', {'a' if attempts else '1'}, 0, FALSE, 0, {task_id}, o"
    values += ", b / 1e9::float8, d / 1e9::float8"
    if len(successes) == 1:
        number = attempts[0].number if attempts else 1
        source = f"(SELECT %s AS i, %s::text AS o, {number} AS a, %s::int8 AS b, %s::int8 AS d) given"
        params: list[object] = [
            successes[0].branch,
            successes[0].output,
            *timings.get(successes[0].branch, (None, None)),
        ]
    else:
        branches, outputs, *times = _columns(successes, timings)
        # No output holds a line break.
        params = [_array(branches), "\n".join(outputs)]
        params += [_array([attempt.number for attempt in attempts or ()]), *map(_array, times)]
        arrays = "%s::int[], string_to_array(%s, chr(10)), %s::int[], %s::int8[], %s::int8[]"
        source = f"unnest({arrays}) WITH ORDINALITY given (i, o, a, b, d, n)"
    sql = f"INSERT INTO {BRANCH}, output, {_TIMES}) SELECT {values} FROM {source} WHERE {where}"
    if attempts:
        replaced = ("status", "attempts", "due_at", "task_id", "output", "started_at", "duration")
        taken = [f"{name} = EXCLUDED.{name}" for name in replaced]
        sql += f" ON CONFLICT ({_KEY}) DO UPDATE SET {', '.join(taken + [f'{name} = NULL' for name in _ERROR_COLUMNS])}"
    return Frequent(sql), [*step, "\n".join(task_ids), *params]


def add_successes(
    session: Session,
    step: StepId,
    task_id: str | None,
    successes: Sequence[Succeeded],
    timings: Timings,
    attempts: Sequence[Attempt] | None = None,
) -> None:
    if not successes:
        return
    if attempts is not None:
        done = BranchStatus.SUCCEEDED
        rows = [
            BranchRow(index=one.branch, status=done, attempts=attempt.number, task_id=task_id, output=one.output)
            for one, attempt in zip(successes, attempts, strict=True)
        ]
        for row in rows:
            row.started_at, row.duration = in_seconds(timings.get(row.index))
        put_branches(session, step, rows)
    elif session.vendor == "postgresql":
        session.write(*insert_successes(step, [task_id or ""], successes, None, timings, "TRUE"))
    else:
        row_sql = "%s, %s, %s, 'succeeded', 1, 0, FALSE, 0, %s, %s, %s / 1e9, %s / 1e9"
        branches, outputs, *times = _columns(successes, timings)
        values = zip(*map(repeat, step), branches, repeat(task_id), outputs, *times, strict=False)
        session.insert_values(f"{BRANCH}, output, {_TIMES})", row_sql, list(values))


def put_branches(session: Session, step: StepId, rows: Sequence[BranchRow]) -> None:
    if not rows:
        return
    new = session.dialect.incoming.format
    keeps_error = f"{new('error_type')} IS NULL AND {new('status')} <> 'succeeded'"
    assignments = [
        *(f"{name} = {new(name)}" for name in ("status", "attempts", "deferrals", "isolated", "due_at", "output")),
        *(f"{name} = {new(name)}" for name in ("chunk_limit", "waits_for")),
        f"duration = CASE WHEN {new('started_at')} IS NULL THEN queuety_branch.duration ELSE {new('duration')} END",
        *(f"{name} = COALESCE({new(name)}, queuety_branch.{name})" for name in _KEPT_COLUMNS),
        *(
            f"{name} = CASE WHEN {keeps_error} THEN queuety_branch.{name} ELSE {new(name)} END"
            for name in _ERROR_COLUMNS
        ),
    ]
    session.insert_rows(
        f"{BRANCH}, chunk_limit, child_id, output, waits_for, {_TIMES}, {', '.join(_ERROR_COLUMNS)}, call_error)",
        [
            (
                *(*step, row.index, row.status.value, row.attempts, row.deferrals, row.isolated, row.due_at),
                *(row.task_id, row.chunk_limit, row.child_id, row.output),
                *(row.waits_for and row.waits_for.value, row.started_at, row.duration),
                *(row.error_type, row.error_message, row.details, row.call_error),
            )
            for row in rows
        ],
        f"{session.dialect.on_duplicate.format(_KEY)} {', '.join(assignments)}",
    )
