"""Runs that release 0.1.0 stored, finished and in flight, after an upgrade. See tests/formats."""

import io
import json
import time
from collections import defaultdict
from datetime import timedelta
from decimal import Decimal
from types import SimpleNamespace

import pytest
from django.core.management import call_command

from django_queuety.models import FailedAttempt, WorkflowRun
from django_queuety.testing import drain
from queuety_celery import (
    IdempotencyConflict,
    InvalidTransition,
    resume_workflow,
    retry_failed,
    retry_workflow,
    signal_workflow,
    workflow_branches,
    workflow_result,
    workflow_status,
)

from ..formats.restore import RELEASE_0_1_0
from ..formats.views import view_of
from ..formats.workflows import BATCH, CASES, IDEMPOTENCY_KEYS, LARGE, UPGRADED, VALUES, dispatch
from ..support.ledger import wait_until

RELEASE, rows_of = RELEASE_0_1_0.fixture, RELEASE_0_1_0.rows_of
IDS = RELEASE["ids"]
SHIP_FAILED = "Step 'ship' failed: ValueError: ship is down"
(BATCH_CLAIM,) = (json.loads(row["held"]) for row in rows_of("queuety_claim") if row["run_id"] == IDS["killed_batch"])


def each(indexes):
    return [f"each[{index}]" for index in indexes]


def outputs(items):
    return [f"{index}:{item}" for index, item in enumerate(items)]


# Every call that is left to make, each exactly once. So no success that the release recorded runs again.
CALLS_LEFT = {
    "failed": each([1, 2]),
    "tolerated": each([1, 3]),
    "linked": each([3]),
    "paused": each([1]),
    "backoff": each([1]),
    "loop": ["2/each[1]", "3/each[0]"],
    "delay": ["after"],
    "signal": ["publish"],
    "early_signal": ["publish"],
    "signal_timeout": ["escalate"],
    "children": ["e/reserve"],
    "cancelling_children": ["a/release", "b/release"],
    "failed_child": ["ship"],
    "tolerated_child": ["broken/label", "broken/ship"],  # retry_failed starts a new child, with the old one's keys
    "half_compensated": ["refund", "release", "alert"],
    "failed_compensation": ["refund", "release", "alert"],
    "parallel": ["all[1]"],
    "rate_limited": each([1, 2]),
    "large": each(range(3, len(LARGE))),
    "killed_retry": each([1, 2]),
    "killed_async": each([1, 2]),
    "killed_batch": each(range(BATCH_CLAIM[0], len(BATCH))),
    "never_picked_up": each([0, 1]),
}


@pytest.fixture
def upgraded(make_rig, ledger):
    """The release's rows, migrated. It gives the Celery `app`, and the `shift` added to each stored time."""
    rig = make_rig("memory://", QUEUETY={"LEASE_SECONDS": 4}, CELERY_RESULT_BACKEND="django-db")
    ledger.open_gate(UPGRADED)
    with RELEASE_0_1_0.upgraded() as shift:
        yield SimpleNamespace(app=rig.app, shift=shift)


def state_of(case):
    return workflow_status(IDS[case]).state


def children_of(case):
    return [branch.child_id for branch in workflow_branches(IDS[case])]


def statuses(run_ids):
    return [workflow_status(run_id).status for run_id in run_ids]


def lost_attempts():
    return set(FailedAttempt.objects.filter(error_type="WorkerLost").values_list("run_id", "index", "number"))


def sweep():
    call_command("queuety", "sweep", stdout=io.StringIO())


def test_runs_read_as_the_release_read_them(upgraded):
    for view in RELEASE["views"]:
        assert view_of(view["id"]) == view
    assert WorkflowRun.objects.count() == len(RELEASE["views"])

    assert state_of("completed")["values"] == state_of("completed")["copied"] == VALUES
    assert state_of("large")["items"] == LARGE
    assert state_of("race")["items_results"]["winner"]["output"] == "1:b"
    failures = state_of("tolerated")["items_results"]["failures"]
    assert [(failure["item"], failure["error_type"], failure["details"]) for failure in failures] == [
        ("broken", "ValueError", None),
        ("declined", "PermanentError", {"owed": Decimal("9.50")}),
    ]

    fields = ("run_id", "visit", "index", "number", "error_type", "error_message", "traceback")
    attempts = [tuple(getattr(attempt, field) for field in fields) for attempt in FailedAttempt.objects.all()]
    assert sorted(attempts) == sorted(tuple(map(row.get, fields)) for row in rows_of("queuety_failed_attempt"))

    wake_times = {row["run_id"]: row["wake_at"] for row in rows_of("queuety_step") if row["wake_at"]}
    for case in ("delay", "signal_timeout"):
        wakes_at = workflow_status(IDS[case]).wakes_at.timestamp()
        assert wakes_at == pytest.approx(wake_times[IDS[case]] + upgraded.shift, abs=0.001)


def test_idempotency_keys_still_name_their_runs(upgraded):
    for case in IDEMPOTENCY_KEYS:
        assert dispatch(case) == IDS[case]
        with pytest.raises(IdempotencyConflict):
            dispatch(case, items=["another"])
    assert retry_failed(IDS["linked"]) == IDS["linked_retry"]
    assert WorkflowRun.objects.count() == len(RELEASE["views"])
    assert dispatch("delay") > max(IDS.values())


def test_every_run_goes_on_to_its_end(upgraded, ledger):
    reap_the_killed_workers_claims()
    assert statuses([IDS["delay"], IDS["signal_timeout"], IDS["deadline"]]) == ["waiting"] * 3
    assert upgraded.app.AsyncResult(workflow_status(IDS["cancelled"]).task_id).state == "REVOKED"

    drain()
    assert statuses([IDS["paused"], IDS["pausing_children"], *children_of("pausing_children")]) == ["paused"] * 4
    assert statuses([IDS["failed"], IDS["failed_compensation"]]) == ["failed"] * 2
    assert not ledger.entries(case="paused")

    linked = steer()
    check_results(linked)
    check_calls(ledger)


def reap_the_killed_workers_claims():
    def is_reaped():
        time.sleep(1.1)  # an expired claim is marked first, and reaped a quarter of a lease later
        sweep()
        return lost_attempts()

    sweep()
    assert wait_until(is_reaped, 30, "the claims to be reaped") == {
        (IDS["killed_retry"], 1, 2),
        (IDS["killed_async"], 1, 1),
        (IDS["killed_async"], 2, 1),
        *((IDS["killed_batch"], index, 1) for index in BATCH_CLAIM),
    }


def steer():
    """Do what each run still needs of an operator, and give the ids of the new linked runs."""
    for case in ("failed", "failed_child", "failed_compensation", "large"):
        retry_workflow(IDS[case])
    with pytest.raises(InvalidTransition, match="compensated"):
        retry_workflow(IDS["half_compensated"])
    linked = {case: retry_failed(IDS[case]) for case in ("tolerated", "tolerated_child")}
    assert resume_workflow(IDS["paused"])
    assert resume_workflow(IDS["pausing_children"])
    (token,) = (view["wait_token"] for view in RELEASE["views"] if view["id"] == IDS["signal"])
    assert signal_workflow(IDS["signal"], "approved", {"by": "Bo"}, token=token)
    drain()
    for child_id in children_of("children")[2:] + children_of("pausing_children"):
        assert signal_workflow(child_id, "go", workflow_status(child_id).state["item"])
    drain()
    drain(advance=timedelta(days=1))
    return linked


def check_results(linked):
    assert not list(WorkflowRun.objects.filter(finished_at=None).values_list("id", "name", "status"))
    roots = {case: workflow_status(run_id).status for case, run_id in IDS.items()}
    assert {case: status for case, status in roots.items() if status != "completed"} == {
        "cancelled": "cancelled",
        "cancelling_children": "cancelled",
        "deadline": "failed",
        "half_compensated": "failed",
        "failed_compensation": "failed",
    }

    whole = ["completed", "failed", "paused", "backoff", "rate_limited", "large", "never_picked_up"]
    for case in [*whole, "killed_retry", "killed_async", "killed_batch"]:
        assert workflow_result(IDS[case])["outputs"] == outputs(CASES[case][1]["items"]), case
    assert state_of("loop")["outputs"] == ["0:a", "1:b", "0:c", "1:broken", "0:e"]

    assert state_of("tolerated")["outputs"] == state_of("linked")["outputs"] == ["0:a", "2:c"]
    assert workflow_result(linked["tolerated"])["outputs"] == ["1:broken", "3:declined"]
    assert state_of("linked_retry")["outputs"] == ["1:mended", "3:busy"]
    assert workflow_result(linked["tolerated_child"])["outputs"] == [{"label": "done", "ship": "done"}]

    assert state_of("delay") == {"before": "done", "after": "done"}
    assert state_of("signal") == {"ask": "done", "approved": {"by": "Bo"}, "publish": "done"}
    assert state_of("early_signal") == {"approved": {"by": "Ada", "note": "early " * 50}, "publish": "done"}
    assert state_of("signal_timeout") == {"escalate": "done"}
    assert "deadline" in workflow_status(IDS["deadline"]).error
    assert state_of("parallel") == {"left": "done", "middle": "done", "right": "done", "last": "right"}

    assert state_of("children")["outputs"] == [{"reserve": "done", "go": item} for item in "abcde"]
    assert state_of("pausing_children")["outputs"] == [{"reserve": "done", "go": item} for item in "ab"]
    assert statuses(children_of("cancelling_children")) == ["cancelled"] * 2
    assert state_of("failed_child") == {"broken": ["ship"], "label": "done", "ship": "done"}

    for case in ("half_compensated", "failed_compensation"):
        done = dict.fromkeys(["reserve", "charge", "pack", "unpacked", "refunded", "released"], "done")
        assert state_of(case) == {"broken": ["ship"], **done, "alerted": SHIP_FAILED}
        assert workflow_status(IDS[case]).error == SHIP_FAILED


def check_calls(ledger):
    entries = {}
    calls = defaultdict(list)
    for entry in ledger.entries("start"):
        entries[entry.case, entry.call] = entry
        calls[entry.case].append(entry.call)
    assert calls.keys() == CALLS_LEFT.keys()
    for case, left in CALLS_LEFT.items():
        assert sorted(calls[case]) == sorted(left), case
    assert calls["half_compensated"] == calls["failed_compensation"] == ["refund", "release", "alert"]

    # Work that the release had started keeps its key, and no other work is given one of those.
    released = {(call["case"], call["call"]): call["key"] for call in RELEASE["calls"]}
    keys = {call: entry.key for call, entry in entries.items()}
    repeated = keys.keys() & released.keys()
    assert {("killed_batch", "each[12]"), ("tolerated_child", "broken/label"), ("loop", "2/each[1]")} <= repeated
    assert {call: keys[call] for call in repeated} == {call: released[call] for call in repeated}
    assert len({*released.values(), *keys.values()}) == len(released | keys)

    # Attempts go on from where they were; only an operator's retry counts afresh, and RetryAfter is free.
    attempts = {"backoff": 2, "paused": 2, "killed_retry": 3, "killed_async": 2, "failed": 1}
    assert {case: entries[case, "each[1]"].attempt for case in attempts} == attempts
    assert entries["linked", "each[3]"].attempt == 1
