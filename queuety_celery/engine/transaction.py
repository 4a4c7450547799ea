"""One locked run, and what is to happen once its transaction has committed."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from ..backend import get_backend
from ..definition.overrides import Overrides, definition_of, merged
from ..definition.steps import StepSpec
from ..definition.workflow import Definition
from ..records.actors import Via, current_actor, history_line
from ..records.branches import AttemptInfo, BranchStatus, Failure
from ..records.ranges import Range, RangeState
from ..records.runs import Notification, NotificationKind, Run, RunEvent, RunEventKind, RunStatus, StepRun, StepStatus
from ..settings import Settings
from ..store import Transaction
from ..transport.messages import WakeUp
from ..transport.publisher import publisher
from ..transport.task_messages import RecordedMessage

# Events for more runs than this are left for the sweeper to deliver.
MAX_RECIPIENTS = 200


@dataclass(slots=True)
class Effects:
    """The messages, notifications and timers that follow a commit.

    All of these are hints: if they are lost, the sweeper finds the same work in the database.
    """

    wake_ups: list[WakeUp] = field(default_factory=list)
    task_messages: list[RecordedMessage] = field(default_factory=list)
    revoked_groups: list[str] = field(default_factory=list)
    notifications: list[Notification] = field(default_factory=list)
    recipients: list[int] = field(default_factory=list)  # runs that should be processed now
    timers: dict[int, float] = field(default_factory=dict)  # seconds until each run is due
    failed_outside: list[tuple[AttemptInfo, Failure]] = field(default_factory=list)  # by an answer or its absence
    lost: list[tuple[list[AttemptInfo], str]] = field(default_factory=list)  # each with the process that held them
    log_lines: list[tuple[int, str]] = field(default_factory=list)  # each with its level

    def publish(self, *, wait: bool) -> None:
        publisher.publish([wake_up.message() for wake_up in self.wake_ups], self.revoked_groups, wait=wait)
        publisher.publish_recorded(self.task_messages, wait=wait)


@dataclass(slots=True)
class RunTransaction:
    """Owns a run, its current step run and what is known of its ranges, for as long as the run's lock is held."""

    db: Transaction
    run: Run
    step: StepRun = field(init=False)  # the current one
    definition: Definition
    effects: Effects
    enforces_limits: bool  # see `Engine`
    now: float
    has_events: bool = False
    # In a user's transaction with an old snapshot, whatever depends on ranges or other runs waits for the commit.
    reads_old_snapshot: bool = False
    settings: Settings = field(default_factory=lambda: get_backend().settings)
    # False in a transaction that may be a user's, and for a run that another's transaction has just made.
    may_lock_keys: bool = False
    look_again_at: float | None = None  # a timer that only this transaction knows of
    # When each range of the current step that this transaction has counted was reported.
    report_times: list[float] = field(default_factory=list)
    known_ranges: dict[int, list[Range]] = field(default_factory=dict)  # by step number
    # By step number, the output that this transaction has written last. For a step of one branch it saves a round trip.
    last_outputs: dict[int, str] = field(default_factory=dict)
    lost_tasks: list[tuple[StepRun, int]] = field(default_factory=list)  # the branches that have failed by that

    @property
    def may_have_children(self) -> bool:
        """A task that is a branch can start one too."""
        return bool(self.definition.children or self.run.flow.hands_off)

    @property
    def spec(self) -> StepSpec:
        return self.spec_of(self.step)

    def spec_of(self, step: StepRun) -> StepSpec:
        return self.definition.spec(step.track, step.position)

    def on_new_run(self, run: Run, definition: Definition) -> "RunTransaction":
        """Insert a run in this transaction. Nobody else can see it yet, so it needs no lock."""
        run.created_at = self.now
        self.db.add_run(run)
        return RunTransaction(self.db, run, definition, self.effects, self.enforces_limits, self.now)

    def step_numbered(self, number: int) -> StepRun:
        return self.db.lock_step(self.run.id, number)

    def ranges(self, step: StepRun) -> list[Range]:
        """By number, as first read. Slots may move them on meanwhile, but only this lock adds or deletes any."""
        if step.number not in self.known_ranges:
            self.known_ranges[step.number] = self.db.ranges(step) if step.oldest_range < step.next_range else []
        return self.known_ranges[step.number]

    def ranges_in(self, *states: RangeState) -> list[Range]:
        """Of the current step."""
        return [range_ for range_ in self.ranges(self.step) if range_.state in states]

    def free_ranges(self) -> list[Range]:
        return self.ranges_in(RangeState.READY, RangeState.OFFERED)

    @property
    def has_due_rows(self) -> bool:
        return self.step.next_due is not None and self.step.next_due <= self.now

    def drop_ranges(self, step: StepRun, dropped: list[Range]) -> None:
        if dropped:
            self.db.drop_ranges(step, dropped)
            numbers = {range_.number for range_ in dropped}
            left = self.known_ranges[step.number] = [kept for kept in self.ranges(step) if kept.number not in numbers]
            step.oldest_range = left[0].number if left else step.next_range

    @property
    def may_start_branches(self) -> bool:
        step = self.step
        return self.run.status is RunStatus.RUNNING and step.status is StepStatus.OPEN and not step.reviving

    def override(self, changes: Overrides) -> None:
        self.run.overrides = merged(self.run.overrides, changes)
        self.definition = definition_of(self.run, self.db)

    def update_flow(self, **changes: Any) -> None:
        self.run.flow = replace(self.run.flow, **changes)

    def note_handoffs(self, step: StepRun) -> None:
        step.hands_off = True
        self.update_flow(hands_off=True)

    def steps_with_timeouts(self) -> list[StepRun]:
        """The current one, and while a hook runs the one that was stopped, if they have pending branches."""
        flow, steps = self.run.flow, [self.step]
        if flow.hands_off and flow.stopped_at and flow.stopped_at != self.step.number:
            steps.append(self.step_numbered(flow.stopped_at))
        return [step for step in steps if step.hands_off and step.wake_at is not None]

    def notify(
        self, kind: NotificationKind, error: str | None = None, step: StepRun | None = None, branch: int | None = None
    ) -> None:
        """Not of a dry run, since what a receiver does would be real."""
        if not self.run.flow.dry_run:
            where = (step.name, step.number, branch) if step else (None, None, None)
            self.effects.notifications.append(Notification(kind, self.run.id, self.run.name, error, *where))

    def log(self, level: int, message: str) -> None:
        """Once the transaction has committed."""
        self.effects.log_lines.append((level, f"Run {self.run.id} ({self.run.name}): {message}"))

    def record(self, action: str, step: str | None = None, /, **details: Any) -> None:
        """Add a line to the run's history. The state, items and outputs must stay out of it."""
        if current_actor().via is Via.PARENT:
            details["parent_id"] = self.run.parent_id
        self.db.put_intervention(self.run.id, history_line(self.now, action, step or self.step.name, details))

    def tell(self, run_id: int, kind: RunEventKind, time: float | None = None) -> None:
        self.db.send(run_id, RunEvent(kind, self.run.id, time))
        self.effects.recipients.append(run_id)

    def tell_parent(self) -> None:
        if self.run.parent_id:
            self.tell(self.run.parent_id, RunEventKind.FINISHED)

    def tell_children(
        self, kind: RunEventKind, statuses: Collection[BranchStatus], overrides: str | None = None
    ) -> None:
        if self.may_have_children:
            self.db.send_to_children(RunEvent(kind, self.run.id, None, overrides), self.step, statuses)
            self.effects.recipients += self.db.recipients(self.run.id, MAX_RECIPIENTS)

    def ask_for_result_sync(self) -> None:
        self.run.result_sync_due = int(self.now * 1e6)
