"""What a person can do to a run as it stands."""

from enum import StrEnum
from functools import partial

from ..engine.flow import transitions
from ..engine.steering.control import replacement_obstacle, retry_obstacle
from ..records.runs import Run, RunStatus
from .lookup import read


class Action(StrEnum):
    RETRY = "retry"
    RETRY_FAILED = "retry_failed"
    RESUME = "resume"
    PAUSE = "pause"
    CANCEL = "cancel"

    @property
    def statuses(self) -> tuple[RunStatus, ...]:
        """Those of the runs that it is for."""
        return _STATUSES[self]

    def obstacle(self, run: Run) -> str | None:
        """What keeps it from a run that has one of its statuses."""
        if self is Action.CANCEL and not transitions.may_go_on(run):
            return "already stopped, or being stopped"
        if self is not Action.RETRY:
            return None
        return retry_obstacle(run) or (read(partial(replacement_obstacle, run)) if run.parent_id else None)


_STATUSES = {
    Action.RETRY: (RunStatus.FAILED,),
    Action.RETRY_FAILED: (RunStatus.COMPLETED,),
    Action.RESUME: (RunStatus.PAUSED,),
    Action.PAUSE: (RunStatus.RUNNING, RunStatus.WAITING),
    Action.CANCEL: (RunStatus.RUNNING, RunStatus.WAITING, RunStatus.PAUSED, RunStatus.FAILED),
}
