"""Runs that release 0.2.0 stored, as they read after an upgrade. The test of the same name in workers finishes them."""

import pytest

from django_queuety.models import FailedAttempt, WorkflowRun
from queuety_celery import find_workflows, workflow, workflow_status

from ..formats.restore import RELEASE_0_2_0
from ..formats.views import view_since_0_2_0
from ..formats.workflows import step

RELEASE = RELEASE_0_2_0.fixture
IDS = RELEASE["ids"]


def test_runs_read_as_the_release_read_them(make_rig):
    make_rig("memory://")
    with RELEASE_0_2_0.upgraded() as shift:
        for view in RELEASE["views"]:
            assert view_since_0_2_0(view["id"]) == view
        assert WorkflowRun.objects.count() == len(RELEASE["views"])

        for tags in ({"customer": "Łódź ☃"}, {"order": 17, "day": "2024-02-29"}):
            assert [run.id for run in find_workflows(tags=tags)] == [IDS["tagged"]]

        fields = ("run_id", "index", "number", "error_type", "error_message")
        stored = [tuple(map(row.get, fields)) for row in RELEASE_0_2_0.rows_of("queuety_failed_attempt")]
        assert sorted(FailedAttempt.objects.values_list(*fields)) == sorted(stored)
        traceback = FailedAttempt.objects.get(run=IDS["read_failed"]).traceback
        assert "in read_page" in traceback
        assert traceback.rstrip().endswith("ValueError: the listing is down")

        due_at = {row["id"]: row["due_at"] for row in RELEASE_0_2_0.rows_of("queuety_run")}
        for case in ("read_backoff", "task_retry"):
            until = workflow_status(IDS[case]).blocked.until.timestamp()
            assert until == pytest.approx(due_at[IDS[case]] + shift, abs=0.001), case

        assert workflow("later").then(step).dispatch() > max(view["id"] for view in RELEASE["views"])
