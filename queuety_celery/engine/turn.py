"""One locked run, and what is to happen once its transaction has committed."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..backend import get_backend
from ..definition.steps import Call, Node
from ..definition.workflow import Definition
from ..records import AttemptInfo, BranchStatus, Claim, Event, EventKind, Notice, Run, RunStatus, StepStatus, Visit
from ..settings import Settings
from ..store import Transaction
from ..transport.broker import Group

# Letters to more runs than this are left for the sweeper to deliver.
MAX_ADDRESSEES = 200


@dataclass(slots=True)
class Effects:
    """All of these are hints: if they are lost, the sweeper finds the same work in the database."""

    groups: list[Group] = field(default_factory=list)
    revoked: list[str] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    addressees: list[int] = field(default_factory=list)
    alarms: dict[int, float] = field(default_factory=dict)  # seconds until each run is due
    lost: list[tuple[list[AttemptInfo], str]] = field(default_factory=list)  # each with the worker that held them


@dataclass(slots=True, kw_only=True)
class Turn:
    tx: Transaction
    run: Run
    visit: Visit = field(init=False)  # the current one
    definition: Definition
    settings: Settings = field(default_factory=lambda: get_backend().settings)
    effects: Effects
    now: float
    clock: float = field(default_factory=time.monotonic)  # this machine's reading at `now`
    claims: Sequence[Claim] = ()  # those that a slot is reporting on
    paced: bool = True
    # How many branches a slot would take at once, when the caller knows.
    batch_size: Callable[[Call], int] | None = None
    # Spares reading back the row of a one-branch step that this turn has just written.
    sole_output: tuple[int, str] | None = None

    @property
    def node(self) -> Node:
        return self.node_of(self.visit)

    def node_of(self, visit: Visit) -> Node:
        return self.definition.node(visit.track, visit.position)

    def on_new_run(self, run: Run, definition: Definition) -> "Turn":
        """Insert a run in this transaction. Nobody else can see it yet, so it needs no lock."""
        self.tx.add_run(run)
        return Turn(tx=self.tx, run=run, definition=definition, effects=self.effects, now=self.now)

    def visit_number(self, number: int) -> Visit:
        return self.tx.lock_visit(self.run.id, number)

    @property
    def may_start_branches(self) -> bool:
        visit = self.visit
        return self.run.status is RunStatus.RUNNING and visit.status is StepStatus.OPEN and not visit.reviving

    def remember(self, **changes: Any) -> None:
        self.run.journey = replace(self.run.journey, **changes)

    def emit(self, kind: EventKind, error: str | None, step: str | None = None, index: int | None = None) -> None:
        self.effects.events.append(Event(kind, self.run.id, self.run.name, error, step, index))

    def revoke_messages(self) -> None:
        if self.visit.messages:
            self.effects.revoked.append(self.visit.group_id)
        self.visit.messages = ()

    def tell_parent(self) -> None:
        if self.run.parent_id:
            self.tx.send(Notice.FINISHED, self.run.id, self.run.parent_id)
            self.effects.addressees.append(self.run.parent_id)

    def tell_child(self, child: Run, notice: Notice) -> None:
        self.tx.send(notice, self.run.id, child.id)
        self.effects.addressees.append(child.id)

    def tell_children(self, notice: Notice, statuses: Collection[BranchStatus] = (BranchStatus.RUNNING,)) -> None:
        if self.definition.children:
            self.tx.send_to_children(notice, self.visit, statuses)
            self.effects.addressees += self.tx.addressees(self.run.id, MAX_ADDRESSEES)

    def mark_unreported(self) -> None:
        self.run.report_due = int(self.now * 1e6)
