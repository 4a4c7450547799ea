"""The tables. Read them freely; change them only through the functions of `queuety_celery`.

Each column mirrors the field of the same name in `queuety_celery.records`, which says what it means.
"""

from typing import Any

from django.db import models

from queuety_celery.records import BranchStatus, RunStatus

from .fields import InstantField, TracebackField
from .managers import PrimaryModel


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


class WorkflowRun(PrimaryModel):
    name = models.CharField("workflow", max_length=200)
    status = models.CharField(max_length=10, choices=[(status.value, status.value) for status in RunStatus])
    task_id = models.CharField(max_length=36)
    key = models.CharField(max_length=64)
    definition = models.CharField(max_length=40)
    path = models.CharField(max_length=100)
    state = models.TextField()
    context = models.TextField()
    journey = models.TextField()
    error = models.TextField(null=True)
    current_step = models.CharField(max_length=200)
    visit = models.IntegerField()
    visits = models.IntegerField()
    transitions = models.IntegerField()
    fan_out_visit = models.IntegerField(null=True)
    fingerprint = models.CharField(max_length=80)
    idempotency = models.CharField(max_length=40, null=True)
    root = _run_key("descendants", null=True, db_index=True)
    parent = _run_key("children", null=True)
    parent_visit = models.IntegerField(null=True)
    parent_index = models.IntegerField(null=True)
    source = _run_key("reruns", null=True)
    created_at = InstantField()
    finished_at = InstantField(null=True)
    deadline = InstantField(null=True)
    due_at = InstantField(null=True, db_index=True)
    route = models.CharField(max_length=204, null=True)
    stale_at = InstantField(null=True)
    report_due = models.BigIntegerField(null=True, db_index=True)
    pruned = models.BooleanField()

    class Meta:
        db_table = "queuety_run"
        default_permissions = ("view", "delete")
        permissions = [
            (f"{action}_workflowrun", f"Can {action} workflow run") for action in ("retry", "cancel", "pause", "signal")
        ]
        constraints = [models.UniqueConstraint(fields=["idempotency"], name="queuety_run_idempotency")]
        indexes = [
            models.Index(fields=["route", "stale_at"], name="queuety_run_stale"),
            # With `pruned`, the admin lists the workflows' names from the index alone.
            models.Index(fields=["name", "status", "pruned"], name="queuety_run_name"),
            models.Index(fields=["parent", "status"], name="queuety_run_children"),
        ]

    def __str__(self) -> str:
        return f"{self.name} #{self.pk}"


class StepRun(PrimaryModel):
    """One visit to a step."""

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
    mode = models.CharField(max_length=20)
    quorum = models.IntegerField(null=True)
    opened = models.BooleanField()
    undo_before = models.IntegerField(null=True)
    total = models.IntegerField()
    cursor = models.IntegerField()
    end = models.IntegerField()
    succeeded = models.IntegerField()
    failed = models.IntegerField()
    queued = models.IntegerField()
    places = models.IntegerField()
    winner = models.IntegerField(null=True)
    next_due = InstantField(null=True)
    wake_at = InstantField(null=True)
    quiet_until = InstantField(null=True)
    missing_since = InstantField(null=True)
    reviving = models.BooleanField()
    messages = models.TextField()
    resends = models.IntegerField()
    started_at = InstantField()
    finished_at = InstantField(null=True)

    class Meta:
        db_table = "queuety_step"
        default_permissions = ()
        constraints = [models.UniqueConstraint(fields=["run", "number"], name="queuety_step_number")]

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
    alone = models.BooleanField()
    due_at = InstantField()  # 0 unless it waits out a backoff
    task_id = models.CharField(max_length=255, null=True)
    child = _run_key("+", null=True)
    output = models.TextField(null=True)
    error_type = models.CharField(max_length=255, null=True)
    error_message = models.TextField(null=True)
    details = models.TextField(null=True)

    class Meta:
        db_table = "queuety_branch"
        verbose_name_plural = "branches"
        default_permissions = ("view",)
        constraints = [models.UniqueConstraint(fields=["run", "visit", "index"], name="queuety_branch_index")]
        indexes = [models.Index(fields=["run", "visit", "status", "due_at", "index"], name="queuety_branch_status")]

    def __str__(self) -> str:
        return f"Branch {self.index} of run #{self.run_id}"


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

    class Meta:
        db_table = "queuety_failed_attempt"
        default_permissions = ()
        indexes = [models.Index(fields=["run", "visit", "index"], name="queuety_attempt_branch")]

    def __str__(self) -> str:
        return f"Attempt {self.number} of branch {self.index}"


class Value(PrimaryModel):
    """A page of an immutable value, or a definition. `run` is the root of the family that shares it."""

    run = _run_key("stored_values")
    digest = models.CharField(max_length=40)
    first = models.IntegerField()
    last = models.IntegerField()
    text = models.TextField()

    class Meta:
        db_table = "queuety_value"
        default_permissions = ()
        constraints = [models.UniqueConstraint(fields=["run", "digest", "last"], name="queuety_value_page")]

    def __str__(self) -> str:
        return self.digest


class Claim(PrimaryModel):
    token = models.CharField(max_length=32)
    run = _run_key("claims", db_index=True)
    visit = models.IntegerField()
    held = models.TextField()
    places = models.IntegerField()
    task_id = models.CharField(max_length=255)
    holder = models.CharField(max_length=255)
    expires_at = InstantField()
    overdue = models.BooleanField()

    class Meta:
        db_table = "queuety_claim"
        default_permissions = ()
        constraints = [models.UniqueConstraint(fields=["token"], name="queuety_claim_token")]

    def __str__(self) -> str:
        return f"Claim of {self.holder}"


class Letter(PrimaryModel):
    run = _run_key("letters", db_index=True)
    sender = _run_key("+", db_index=True)
    notice = models.CharField(max_length=10)

    class Meta:
        db_table = "queuety_letter"
        default_permissions = ()

    def __str__(self) -> str:
        return self.notice


class Budget(PrimaryModel):
    key = models.CharField(max_length=40)
    next_start = InstantField()
    next_turn = InstantField()

    class Meta:
        db_table = "queuety_budget"
        default_permissions = ()
        constraints = [models.UniqueConstraint(fields=["key"], name="queuety_budget_key")]

    def __str__(self) -> str:
        return self.key
