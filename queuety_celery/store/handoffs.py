"""The statements on handoffs, under their run's lock.

A handoff is what links a branch to the outside. It has a timeout if the branch waits for an answer, and otherwise an
answer that waits for the branch's slot.
"""

import json
from collections.abc import Collection, Mapping
from dataclasses import astuple

from ..records.branches import Answer, BranchStatus, Failed, Failure, Succeeded
from ..records.runs import StepRun
from .reader import OF_STEP, Reader
from .session import of_step
from .tables import to_json

_TABLE = "queuety_handoff"


class Handoffs(Reader):
    def add_timeouts(self, step: StepRun, timeouts: Mapping[int, float]) -> None:
        rows = [(*step.id, *timeout) for timeout in timeouts.items()]
        self._db.insert_rows('queuety_handoff (run_id, step_number, "index", expires_at)', rows)

    def first_timeouts(self, step: StepRun, limit: int) -> dict[int, float]:
        """By branch, earliest first."""
        where = f"{of_step(step.id, _TABLE)} AND expires_at >= 0 ORDER BY expires_at LIMIT %s"
        return dict(self._rows(f'SELECT "index", expires_at FROM queuety_handoff WHERE {where}', [limit]))

    def hasten_timeouts(self, step: StepRun, seconds: float) -> None:
        where = of_step(step.id, _TABLE)
        self._db.write(f"UPDATE queuety_handoff SET expires_at = expires_at - %s WHERE {where}", [seconds])

    def add_answer(self, step: StepRun, answer: Answer) -> None:
        parts = (None, to_json(astuple(answer.failure))) if isinstance(answer, Failed) else (answer.output, None)
        into = 'queuety_handoff (run_id, step_number, "index", output, failure)'
        self._db.insert_rows(into, [(*step.id, answer.branch, *parts)])

    def answers(self, step: StepRun, indexes: Collection[int]) -> dict[int, Answer]:
        where = f"{self._db.at_indexes(step.id, indexes, _TABLE)} AND expires_at IS NULL"
        sql = f'SELECT "index", output, failure FROM queuety_handoff WHERE {where}'
        return {
            index: Failed(index, Failure(*json.loads(failure))) if failure else Succeeded(index, output)
            for index, output, failure in (self._rows(sql) if indexes else ())
        }

    def delete_handoffs(self, step: StepRun, indexes: Collection[int]) -> None:
        if indexes:
            where = self._db.at_indexes(step.id, indexes, _TABLE)
            self._db.write(f"DELETE FROM queuety_handoff WHERE {where}")

    def call_off(self, step: StepRun, status: BranchStatus) -> None:
        """Delete all the step's handoffs, and give the branches that were waiting this status."""
        self._db.write(f"DELETE FROM queuety_handoff WHERE {of_step(step.id, _TABLE)}")
        sql = f"UPDATE queuety_branch SET status = '{status}' WHERE {OF_STEP} AND status = 'running'"
        self._db.write(sql, step.id)
