"""Runs that release 0.2.0 left in flight, finished by a real worker after an upgrade. See tests/formats."""

from collections import defaultdict

import pytest

from django_queuety.models import FailedAttempt, WorkflowRun
from queuety_celery import (
    resume_workflow,
    retry_branches,
    retry_failed,
    retry_workflow,
    signal_workflow,
    workflow_branches,
    workflow_result,
    workflow_status,
)
from testproject.backfill.models import Account

from ..formats.handlers_0_2_0 import TASKS
from ..formats.restore import RELEASE_0_2_0
from ..formats.workflows import BATCH, UPGRADED
from ..support.ledger import wait_until
from ..support.recovery import PATIENCE, check_at_rest, wait_for_end

RELEASE = RELEASE_0_2_0.fixture
IDS = RELEASE["ids"]
(HELD_BATCH,) = (
    range(row["first"], row["first"] + row["size"])
    for row in RELEASE_0_2_0.rows_of("queuety_range")
    if (row["run_id"], row["state"]) == (IDS["killed_batch"], "leased")
)
# Short, since a lease that has run out is given a quarter of this as grace.
SETTINGS = {"LEASE_SECONDS": 10, "SWEEP_SECONDS": 0.2}


def each(indexes):
    return [f"each[{index}]" for index in indexes]


def accounts(keys):
    return [f"account {key}" for key in keys]


def outputs(items, without=()):
    return [f"{index}:{item}" for index, item in enumerate(items) if index not in without]


# Every call that is left to make, each exactly once. So no success that the release recorded runs again.
CALLS_LEFT_UNAIDED = {
    "killed_read": ["read[2]", "read[3]", *each(range(2, 7))],
    "killed_rows": accounts([3, *range(5, 15)]),  # 4 was deleted after its key had been read
    "killed_backfill": accounts(range(25, 45)),
    "killed_split": each([6, 7]),
    "killed_share": each([1, 2]),
    "waiting_share": each([0, 1]),
    "killed_late_task": ["hangs", "c"],
    "killed_chord": ["hangs", "c", "body"],
    "reported": each([1, 4, 5]),
    "killed_batch": each(range(HELD_BATCH.start, len(BATCH))),
    "never_picked_up": each([0, 1]),
}
CALLS_LEFT = {
    **CALLS_LEFT_UNAIDED,
    "tagged": each([1]),
    "read_backoff": ["read[2]", "read[3]", *each(range(4, 7))],
    "read_failed": ["read[2]", "read[3]", *each(range(2, 7))],
    "paused_split": each(range(8)),
    "updated": each(range(3)),
    "updated_children": ["a/ship", "b/ship"],
    "skipped": each([2, 4]),
    "task_retry": ["busy"],
    "task_step": ["send"],
    "killed_task": ["hangs", "c"],
    "failed_chord": ["broken", "body"],
    "failed_mixed_chord": ["broken", "body"],
    "chain": ["after"],
}


@pytest.fixture
def upgraded(make_rig, ledger):
    rig = make_rig(QUEUETY=SETTINGS, CELERY_RESULT_BACKEND="django-db")
    ledger.open_gate(UPGRADED)
    with RELEASE_0_2_0.upgraded():
        Account.objects.bulk_create(Account(pk=pk, points=points) for pk, points in RELEASE["accounts"])
        yield rig
        for process in rig.processes:  # or their locks could hold up the dropping of the tables
            process.kill()


@pytest.mark.every_database
def test_every_run_goes_on_to_its_end(upgraded, ledger):
    upgraded.worker(*TASKS)
    check_what_needs_no_operator(ledger)
    linked = steer()
    check_results(linked)
    check_canvases(upgraded.app)
    check_at_rest(None)
    check_calls(ledger)


def result_of(case):
    return workflow_result(IDS[case], PATIENCE)


def check_what_needs_no_operator(ledger):
    for case in CALLS_LEFT_UNAIDED:
        assert wait_for_end(IDS[case]).status == "completed", case

    # A task without acks_late never starts twice by itself.
    assert wait_for_end(IDS["killed_task"]).status == "failed"
    (lost,) = workflow_branches(IDS["killed_task"], status="failed")
    assert (lost.index, lost.error_type) == (1, "WorkerLost")
    assert not ledger.entries(case="killed_task", call="hangs")
    assert {entry.case for entry in ledger.entries()} - {"killed_task"} == CALLS_LEFT_UNAIDED.keys()

    failures = FailedAttempt.objects.filter(run__in=[IDS["reported"], IDS["killed_batch"]])
    assert set(failures.values_list("run_id", "index", "number", "error_type")) == {
        (IDS["reported"], 1, 1, "ValueError"),
        (IDS["reported"], 2, 1, "PermanentError"),
        (IDS["reported"], 4, 1, "WorkerLost"),
        *((IDS["killed_batch"], index, 1, "WorkerLost") for index in HELD_BATCH),
    }


def steer():
    """Do what each run still needs of an operator, and give the id of the new linked run."""
    for case in ("read_failed", "skipped", "killed_task", "failed_chord", "failed_mixed_chord"):
        retry_workflow(IDS[case])
    for case in ("paused_split", "updated"):
        assert resume_workflow(IDS[case])
    retry_branches(IDS["read_backoff"])
    assert retry_branches(IDS["task_retry"]) == 1
    assert signal_workflow(IDS["task_step"], "go", "now")
    assert signal_workflow(IDS["chain"], "approved", {"by": "Bo"})
    for branch in list(workflow_branches(IDS["updated_children"])):
        assert signal_workflow(branch.child_id, "go", branch.item)
    return retry_failed(IDS["tagged"])


def check_results(linked):
    statuses = {case: wait_for_end(run_id).status for case, run_id in IDS.items()}
    assert statuses == dict.fromkeys(IDS, "completed") | {"cancelled": "cancelled"}
    assert workflow_result(linked, PATIENCE)["outputs"] == ["1:declined"]
    assert workflow_status(linked).tags == workflow_status(IDS["tagged"]).tags

    for case in ("read_backoff", "read_failed", "killed_read"):
        assert result_of(case)["outputs"] == outputs("abcdefg"), case
    for case in ("updated", "killed_share", "waiting_share", "killed_batch", "never_picked_up"):
        assert result_of(case)["outputs"] == outputs(result_of(case)["items"]), case
    left_out = {"paused_split": [1], "killed_split": [1], "skipped": [1, 3], "reported": [2]}
    for case, indexes in left_out.items():
        assert result_of(case)["outputs"] == outputs(result_of(case)["items"], without=indexes), case
    assert result_of("updated_children")["outputs"] == [{"go": item, "ship": "done"} for item in "ab"]

    assert dict(Account.objects.values_list("pk", "points")) == {pk: 1 for pk, _ in RELEASE["accounts"]}
    counts = {"killed_rows": (14, 13, 1), "killed_backfill": (24, 24, 0), "skipped": (5, 3, 2)}
    for case, expected in counts.items():
        progress = workflow_status(IDS[case]).progress
        assert (progress.total, progress.succeeded, progress.skipped) == expected, case

    assert result_of("task_retry")["outputs"] == ["A", "BUSY"]
    assert result_of("killed_task")["outputs"] == result_of("killed_late_task")["outputs"] == ["A", "HANGS", "C"]
    assert result_of("task_step")["send"] == {"to": "Ada", "go": "now"}
    assert WorkflowRun.objects.count() == len(RELEASE["views"]) + 1


def check_canvases(app):
    """What follows a run gets its result, and stores its own under the id that the release gave the caller."""
    values = {
        "failed_chord": ["A", "BROKEN", "C"],
        "failed_mixed_chord": ["A", "B", "BROKEN"],
        "killed_chord": ["A", "HANGS", "C"],
        "chain": {"order": 17, "approved": {"by": "Bo"}},
    }
    for case, task_id in RELEASE["results"].items():
        wait_until(lambda: app.AsyncResult(task_id).successful(), PATIENCE, f"the last task of {case}")  # noqa: B023
    assert {case: app.AsyncResult(task_id).result for case, task_id in RELEASE["results"].items()} == values


def check_calls(ledger):
    entries = {}
    calls = defaultdict(list)
    for entry in ledger.entries("start"):
        entries[entry.case, entry.call] = entry
        calls[entry.case].append(entry.call)
    assert {case: sorted(made) for case, made in calls.items()} == {
        case: sorted(left) for case, left in CALLS_LEFT.items()
    }

    # Work that the release had started keeps its key or task id, and no other work is given one of those.
    released = {(call["case"], call["call"]): call["key"] for call in RELEASE["calls"]}
    keys = {call: entry.key for call, entry in entries.items()}
    repeated = keys.keys() & released.keys()
    assert {("killed_split", "each[6]"), ("killed_backfill", "account 25"), ("killed_chord", "hangs")} <= repeated
    assert {call: keys[call] for call in repeated} == {call: released[call] for call in repeated}
    assert len({*released.values(), *keys.values()}) == len(released | keys)

    # Splits, attempts and a task's own retries go on from where they were.
    assert {entry.chunk for entry in ledger.entries(case="paused_split")} == {4}
    assert {entry.chunk for entry in ledger.entries(case="killed_split")} == {1}
    attempts = {
        ("read_backoff", "read[2]"): 2,
        ("killed_read", "read[2]"): 2,
        ("read_failed", "read[2]"): 1,
        ("reported", "each[1]"): 2,
        ("paused_split", "each[6]"): 1,
    }
    assert {call: entries[call].attempt for call in attempts} == attempts
    assert entries["task_retry", "busy"].retries == 1
