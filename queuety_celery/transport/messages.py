"""Our Celery messages. They carry ids only, and none is trusted to arrive."""

import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..definition.celery_tasks import BRANCH_TASK
from ..records.runs import Notification

PROBE_TASK = "queuety.probe"
BACKLOG_TASK = "queuety.backlog"
NOTIFY_TASK = "queuety.notify"


class TaskMessage(NamedTuple):
    """One of our tasks, to be sent wherever the branch tasks of `route` go."""

    name: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    route: str
    group_id: str | None = None


class WakeUp(NamedTuple):
    """Asks for a slot to work on a run. It names no branch, so any of a group will do for any other."""

    run_id: int
    route: str
    generation: str | None  # its step run's, and the message's Celery group id
    step_number: int | None  # given if the slot can take a range of that step run without the run's lock

    def message(self) -> TaskMessage:
        keywords = {"step": self.step_number, "sent_at": round(time.time(), 2)}
        return TaskMessage(BRANCH_TASK, (self.run_id, self.route), keywords, self.route, self.generation)


def probe(route: str, cutoff: float) -> TaskMessage:
    return TaskMessage(PROBE_TASK, (route, cutoff), {}, route)


def backlog(route: str) -> TaskMessage:
    return TaskMessage(BACKLOG_TASK, (route,), {}, route)


def notify(notifications: list[Notification], route: str) -> TaskMessage:
    """The errors stay behind, since they may quote an item."""
    ids = [(change.kind.value, change.run_id, change.step_number, change.branch) for change in notifications]
    return TaskMessage(NOTIFY_TASK, (ids,), {}, route)
