"""The tables. Read them freely; change them only through the functions of `queuety_celery`.

`queuety_celery.records` says what each column means. `queuety_celery.store.tables` lists the few with other names.
"""

from typing import Any, Self

from django.db import models

from queuety_celery.records import runs
from queuety_celery.records.branches import BranchStatus
from queuety_celery.records.runs import RunStatus
from queuety_celery.records.sources import read_index

from .fields import InstantField, TracebackField
from .managers import PrimaryModel, PrimaryQuerySet


def _run_key(related_name: str, *, null: bool = False, db_index: bool = False) -> Any:
    # No constraint: checking one would cost more than the insert, and pruning deletes in chunks.
    return models.ForeignKey(
        "WorkflowRun",
        on_delete=models.DO_NOTHING,
        db_constraint=False,
        db_index=db_index,
        null=null,
        related_name=related_name,
    )


class _WithoutPermissions:
    default_permissions = ()


class WorkflowRun(PrimaryModel):
    """One execution of a workflow."""

    name = models.CharField("workflow", max_length=200)
    status = models.CharField(max_length=10, choices=[(status.value, status.value) for status in RunStatus])
    task_id = models.CharField(max_length=36)
    key = models.CharField(max_length=64)
    definition = models.CharField(max_length=40)
    path = models.CharField(max_length=100)
    state = models.TextField()
    context = models.TextField()
    flow = models.TextField()
    overrides = models.TextField(null=True)
    tags = models.TextField(null=True)
    trace = models.TextField(null=True)
    error = models.TextField(null=True)
    current_step = models.CharField(max_length=200)
    step_number = models.IntegerField()
    step_count = models.IntegerField()
    transitions = models.IntegerField()
    fan_out_number = models.IntegerField(null=True)
    fingerprint = models.CharField(max_length=80)
    idempotency = models.CharField(max_length=40, null=True)
    root = _run_key("descendants", null=True, db_index=True)
    parent = _run_key("children", null=True)
    parent_step = models.IntegerField(null=True)
    parent_index = models.IntegerField(null=True)
    source = _run_key("reruns", null=True, db_index=True)
    created_at = InstantField()
    finished_at = InstantField(null=True)
    retried_at = InstantField(null=True)
    deadline = InstantField(null=True)
    late_at = InstantField(null=True)
    is_late = models.BooleanField(db_default=False)
    due_at = InstantField(null=True, db_index=True)
    route = models.CharField(max_length=204, null=True)
    stale_at = InstantField(null=True)
    report_due = models.BigIntegerField(null=True, db_index=True)
    problem = models.TextField(null=True)
    problem_since = InstantField(null=True)
    has_shares = models.BooleanField(db_default=False)
    pruned = models.BooleanField()
    revision = models.BigIntegerField(db_default=0)

    class Meta:
        db_table = "queuety_run"
        default_permissions = ("view", "delete")
        permissions = [
            (f"{action}_workflowrun", f"Can {action} workflow run")
            for action in ("retry", "cancel", "pause", "signal", "update", "skip", "start")
        ]
        constraints = [models.UniqueConstraint(fields=["idempotency"], name="queuety_run_idempotency")]
        indexes = [
            models.Index(fields=["route", "stale_at"], name="queuety_run_stale"),
            # With `pruned`, the admin lists the workflows' names, and counts runs, from an index alone.
            models.Index(fields=["name", "status", "pruned"], name="queuety_run_name"),
            models.Index(fields=["parent", "status", "pruned", "name"], name="queuety_run_parent"),
            models.Index(fields=["status", "id"], name="queuety_run_status"),
        ]

    def __str__(self) -> str:
        return f"{self.name} #{self.pk}"


class StepRun(PrimaryModel):
    """One pass through a step."""

    run = _run_key("steps")
    number = models.IntegerField()
    track = models.CharField(max_length=10)
    position = models.IntegerField()
    name = models.CharField(max_length=200)
    kind = models.CharField(max_length=20)
    key = models.CharField(max_length=32)
    status = models.CharField(max_length=10)
    state = models.TextField()
    writes = models.TextField(null=True)
    items = models.TextField(null=True)
    source = models.TextField(null=True)
    keeps_results = models.BooleanField(db_default=True)
    mode = models.CharField(max_length=20)
    quorum = models.IntegerField(null=True)
    opened = models.BooleanField()
    undo_before = models.IntegerField(null=True)
    total = models.IntegerField()
    original_total = models.IntegerField(null=True)
    cursor = models.IntegerField()
    end = models.IntegerField()
    succeeded = models.IntegerField()
    failed = models.IntegerField()
    skipped = models.IntegerField(db_default=0)
    skipped_ahead = models.TextField(null=True)
    failed_calls = models.IntegerField(db_default=0)
    failed_probes = models.IntegerField(db_default=0)  # only 0.2.0 uses it
    streak = models.TextField(null=True)
    outage_seconds = models.FloatField(null=True)
    checked_at = InstantField(null=True)
    hold_message = models.TextField(null=True)
    queued = models.IntegerField()
    retrying = models.IntegerField(db_default=0)
    in_flight = models.IntegerField()
    last_error = models.TextField(null=True)
    deciding_error = models.TextField(null=True)
    winner = models.IntegerField(null=True)
    next_due = InstantField(null=True)
    wake_at = InstantField(null=True)
    quiet_until = InstantField(null=True)
    hold_reason = models.CharField(max_length=20, null=True)
    rate_queue = models.CharField(max_length=40, null=True)
    missing_since = InstantField(null=True)
    reviving = models.BooleanField()
    hands_off = models.BooleanField(db_default=False)
    range_size = models.IntegerField(null=True)
    oldest_range = models.BigIntegerField()
    next_range = models.BigIntegerField()
    take_from = models.BigIntegerField(null=True)
    refill_at = models.BigIntegerField(null=True)
    group_id = models.CharField(max_length=32)
    resends = models.IntegerField()
    route = models.CharField(max_length=204, null=True)
    is_limited = models.BooleanField(db_default=False)
    in_chunks = models.BooleanField(db_default=False)
    due_since = InstantField(null=True)
    checkpoints = models.TextField(null=True)
    progressed_at = InstantField(null=True)
    started_at = InstantField()
    finished_at = InstantField(null=True)
    seconds_failed = models.FloatField(db_default=0)

    class Meta(_WithoutPermissions):
        db_table = "queuety_step"
        constraints = [models.UniqueConstraint(fields=["run", "number"], name="queuety_step_number")]
        indexes = [
            models.Index(fields=["rate_queue", "quiet_until"], name="queuety_step_rate_queue"),
            models.Index(fields=["failed", "mode", "run"], name="queuety_step_failed"),
        ]

    def __str__(self) -> str:
        return self.name


class Branch(PrimaryModel):
    """Written when a branch's first attempt ends. `workflow_branches` also lists those that have no row yet."""

    run = _run_key("branches")
    visit = models.IntegerField()
    index = models.IntegerField()
    status = models.CharField(max_length=10, choices=[(status.value, status.value) for status in BranchStatus])
    attempts = models.IntegerField()
    deferrals = models.IntegerField()
    isolated = models.BooleanField()
    chunk_limit = models.IntegerField(null=True)
    due_at = InstantField()  # 0 unless it is pending
    waits_for = models.CharField(max_length=20, null=True)
    started_at = InstantField(null=True)
    duration = models.FloatField(null=True)  # in seconds
    task_id = models.CharField(max_length=255, null=True)
    child = _run_key("+", null=True)
    output = models.TextField(null=True)
    error_type = models.CharField(max_length=255, null=True)
    error_message = models.TextField(null=True)
    details = models.TextField(null=True)
    call_error = models.TextField(null=True)
    message = models.TextField(null=True)
    skip_id = models.CharField(max_length=32, null=True)  # the `Intervention` that skipped it

    class Meta:
        db_table = "queuety_branch"
        verbose_name_plural = "branches"
        default_permissions = ("view",)
        constraints = [models.UniqueConstraint(fields=["run", "visit", "index"], name="queuety_branch_index")]
        indexes = [models.Index(fields=["run", "visit", "status", "due_at", "index"], name="queuety_branch_status")]

    def __str__(self) -> str:
        return f"Branch {self.index} of run #{self.run_id}"


class FailedAttemptQuerySet(PrimaryQuerySet["FailedAttempt"]):
    def of_step(self, step: runs.StepRun) -> Self:
        return self.filter(run_id=step.run_id, visit=step.number)

    def of_reads(self, step: runs.StepRun) -> Self:
        """The attempts to read a page of its source, newest first."""
        return self.of_step(step).filter(index__lt=0).order_by("index", "-id")

    def of_next_read(self, step: runs.StepRun) -> "FailedAttempt | None":
        """The latest attempt to read the page at which its source stands."""
        if not (step.source and (step.source.error or step.source.attempts)):
            return None
        latest = self.of_reads(step).first()
        return latest if latest and latest.page == step.source.pages + 1 else None


class FailedAttempt(PrimaryModel):
    run = _run_key("failed_attempts")
    visit = models.IntegerField()
    index = models.IntegerField()
    number = models.IntegerField()
    task_id = models.CharField(max_length=255, null=True)
    error_type = models.CharField(max_length=255)
    error_message = models.TextField()
    traceback = TracebackField()
    failed_at = InstantField()

    objects = FailedAttemptQuerySet.as_manager()  # type: ignore[misc]

    class Meta(_WithoutPermissions):
        db_table = "queuety_failed_attempt"
        indexes = [models.Index(fields=["run", "visit", "index"], name="queuety_attempt_branch")]

    def __str__(self) -> str:
        return f"Attempt {self.number} of branch {self.index}"

    @property
    def page(self) -> int | None:
        """The page of a source that it tried to read, counted from 1. None for an attempt at a branch."""
        return read_index(self.index) + 1 if self.index < 0 else None


class ErrorText(PrimaryModel):
    """One of the different errors that a run's attempts have had, for searching."""

    run = _run_key("+")
    digest = models.CharField(max_length=40)
    text = models.CharField(max_length=500)

    class Meta(_WithoutPermissions):
        db_table = "queuety_error_text"
        constraints = [models.UniqueConstraint(fields=["run", "digest"], name="queuety_error_text_digest")]


class Value(PrimaryModel):
    """A page of an immutable value, or a definition. `run` is the root of the family that shares it."""

    run = _run_key("stored_values")
    digest = models.CharField(max_length=40)
    first = models.IntegerField()
    last = models.IntegerField()
    text = models.TextField()

    class Meta(_WithoutPermissions):
        db_table = "queuety_value"
        constraints = [models.UniqueConstraint(fields=["run", "digest", "last"], name="queuety_value_page")]


class Range(PrimaryModel):
    """Branches that wait for a slot, are leased to one, or have been reported and wait to be counted."""

    pk = models.CompositePrimaryKey("run", "step_number", "number")
    run = _run_key("ranges")
    step_number = models.IntegerField()
    number = models.BigIntegerField()
    state = models.CharField(max_length=10)
    route = models.CharField(max_length=204)
    first = models.IntegerField()
    size = models.IntegerField()
    listed = models.TextField(null=True)
    token = models.CharField(max_length=32, null=True)
    task_id = models.CharField(max_length=255, null=True)
    holder = models.CharField(max_length=255, null=True)
    leased_at = InstantField(null=True)
    expires_at = InstantField(null=True)
    overdue = models.BooleanField()
    succeeded = models.IntegerField()
    report = models.TextField(null=True)
    max_attempts = models.IntegerField(null=True)
    is_message = models.BooleanField(db_default=False)

    class Meta(_WithoutPermissions):
        db_table = "queuety_range"
        indexes = [
            # With the state first, no planner takes it for a search by key.
            models.Index(fields=["state", "run", "step_number", "number"], name="queuety_range_state"),
            models.Index(fields=["expires_at"], name="queuety_range_expiry"),
        ]


class Winner(PrimaryModel):
    """A place in a race with `atomic=True`, taken in the transaction of the handler that wins it."""

    run = _run_key("+")
    step_number = models.IntegerField()
    place = models.IntegerField()

    class Meta(_WithoutPermissions):
        db_table = "queuety_winner"
        constraints = [models.UniqueConstraint(fields=["run", "step_number", "place"], name="queuety_winner_place")]


class RunEvent(PrimaryModel):
    """Something that `sender` has told `run`, which has yet to read it."""

    run = _run_key("events", db_index=True)
    sender = _run_key("+", db_index=True)
    kind = models.CharField(max_length=10)
    time = InstantField(null=True)
    overrides = models.TextField(null=True)

    class Meta(_WithoutPermissions):
        db_table = "queuety_run_event"


class RateLimit(PrimaryModel):
    """What one `rate_key`, or one step run's `rate_limit`, has allowed so far."""

    key = models.CharField(max_length=40)
    last_start = InstantField()
    held_until = InstantField()
    spending = models.TextField(null=True)  # a `cost_limit` has a row of its own, which is needed up to `held_until`

    class Meta(_WithoutPermissions):
        db_table = "queuety_rate_limit"
        constraints = [models.UniqueConstraint(fields=["key"], name="queuety_rate_limit_key")]


class Handoff(PrimaryModel):
    """The timeout of a branch that waits for an answer, or an answer that has come while a slot had the branch."""

    pk = models.CompositePrimaryKey("run", "step_number", "index")
    run = _run_key("+")
    step_number = models.IntegerField()
    index = models.IntegerField()
    expires_at = InstantField(null=True)
    output = models.TextField(null=True)
    failure = models.TextField(null=True)

    class Meta(_WithoutPermissions):
        db_table = "queuety_handoff"
        indexes = [models.Index(fields=["run", "step_number", "expires_at"], name="queuety_handoff_timeout")]


class Share(PrimaryModel):
    """A step run's part of the places under a `concurrency_key`."""

    pk = models.CompositePrimaryKey("run", "step_number")
    run = _run_key("+")
    step_number = models.IntegerField()
    key = models.CharField(max_length=40)
    cap = models.IntegerField()
    held = models.IntegerField()
    wanted = models.IntegerField()
    queued_at = InstantField()
    turn_began_at = InstantField(null=True)

    class Meta(_WithoutPermissions):
        db_table = "queuety_share"
        indexes = [
            models.Index(fields=["key", "queued_at", "run"], name="queuety_share_line"),
            models.Index(fields=["key", "held"], name="queuety_share_held"),
        ]


class Tag(PrimaryModel):
    """Repeats one of a run's `tags`, so that an index can find the run by it."""

    run = _run_key("tag_rows", db_index=True)
    name = models.CharField(max_length=200)
    value = models.CharField(max_length=200)

    class Meta(_WithoutPermissions):
        db_table = "queuety_tag"
        indexes = [models.Index(fields=["value", "name", "run"], name="queuety_tag_value")]


class Intervention(PrimaryModel):
    """A line of a run's history."""

    id = models.CharField(max_length=32, primary_key=True)
    run = _run_key("interventions", db_index=True)
    time = InstantField()
    action = models.CharField(max_length=20)
    step = models.TextField()
    by = models.TextField()  # a user only if `via` is the admin or null
    details = models.TextField()
    via = models.CharField(max_length=10, null=True)

    class Meta(_WithoutPermissions):
        db_table = "queuety_intervention"


class Consumer(PrimaryModel):
    """A worker has lately said that it consumes a queue. Both are named by digest."""

    pk = models.CompositePrimaryKey("queue", "worker")
    queue = models.CharField(max_length=40)
    worker = models.CharField(max_length=40)
    expires_at = InstantField()
    reads_tickets = models.BooleanField(db_default=False)  # a worker of 0.2.0 does not

    class Meta(_WithoutPermissions):
        db_table = "queuety_consumer"


class NamedLock(PrimaryModel):
    """A row to lock for something that has no row of its own, with the time at which it was last done."""

    name = models.CharField(max_length=40)
    stamp = InstantField()

    class Meta(_WithoutPermissions):
        db_table = "queuety_named_lock"
        constraints = [models.UniqueConstraint(fields=["name"], name="queuety_named_lock_name")]
