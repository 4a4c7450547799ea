"""`manage.py queuety update`, `skip` and `retry-branches`."""

import pytest

from queuety_celery import workflow, workflow_history

from ..support.command import as_json, queuety
from ..support.handlers import echo
from ..support.runs import Slots, statuses

pytestmark = pytest.mark.django_db


@pytest.fixture
def run_id():
    """Branches 0 and 1 have failed, 2 waits for another attempt, and 3 runs."""
    slots = Slots(workflow("w").for_each("items", echo, mode="all_settled").dispatch({"items": range(4)}))
    slots.fail(slots.claim(), permanent=True)
    slots.fail(slots.claim(), permanent=True, error_type="KeyError")
    slots.fail(slots.claim())
    slots.claim()
    return slots.run_id


def test_update_takes_each_option_as_people_type_it(run_id):
    typed = "--queue 7 --max-concurrency 5 --rate-limit None --backoff 1,2.5 --timeout 1.5 --max-failures 9"
    assert "queue='7'" in queuety("update", run_id, *typed.split()).out
    assert queuety("update", run_id, "--step=echo", "--backoff=linear").code == 0
    assert [entry.details for entry in workflow_history(run_id)] == [
        {
            "queue": "7",
            "max_concurrency": 5,
            "rate_limit": None,
            "timeout": 1.5,
            "backoff": [1, 2.5],
            "max_failures": 9,
        },
        {"backoff": "linear"},
    ]
    assert "update echo: backoff='linear'" in queuety("status", run_id).out
    assert as_json("status", run_id)["history"][1]["details"] == {"backoff": "linear"}


def test_skip_and_retry_branches_say_how_many(run_id):
    skipped = queuety("skip", run_id, "--error-type=KeyError", "--reason=gone\x1b[2J")
    assert skipped.out == f"Skipped 1 branch(es) of run {run_id}.\n"
    assert as_json("retry-branches", run_id, "0", "1")["count"] == 1
    assert statuses(run_id) == ["pending", "skipped", "pending", "running"]
    assert "\x1b" not in queuety("status", run_id).out


@pytest.mark.parametrize(
    ("typed", "complaint"),
    [
        ("update", "Name an option"),
        ("update --max-concurrency lots", "max_concurrency must be a whole number, 1 or more, not 'lots'"),
        ("update --timeout nan", "timeout must be a number of seconds"),
        ("update --step nope --queue q", "no step named 'nope'"),
        ("skip 1,2", "A branch's index is a whole number"),
        ("retry-branches 4", "has no branch 4"),
    ],
)
def test_a_mistake_is_one_line_and_changes_nothing(run_id, typed, complaint):
    action, *rest = typed.split()
    result = queuety(action, run_id, *rest)
    assert result.code == 1 and complaint in result.error and workflow_history(run_id) == []


@pytest.mark.parametrize("tags", [["order"], ["a=1", "a=2"]])
def test_a_tag_needs_a_name_and_one_value(tags):
    assert "NAME=VALUE" in queuety("list", *(f"--tag={tag}" for tag in tags)).error
