"""Tickets: the header by which a Celery task's message names the range that it is for."""

from typing import NamedTuple, Self

from .runs import StepId

TICKET_HEADER = "queuety_ticket"


class Ticket(NamedTuple):
    """Lets the first delivery of a message lease its range. Once that range is gone, it is worth nothing."""

    run_id: int
    step_number: int
    number: int  # of the range
    branch: int
    token: str

    @property
    def step_id(self) -> StepId:
        return StepId(self.run_id, self.step_number)

    def __str__(self) -> str:
        return ":".join(map(str, self))

    @classmethod
    def parse(cls, text: str) -> Self:
        run_id, step_number, number, branch, token = text.split(":")
        return cls(int(run_id), int(step_number), int(number), int(branch), token)
