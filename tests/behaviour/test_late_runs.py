"""`warn_after`: a run that takes too long is marked, and goes on."""

import logging
from datetime import timedelta

import pytest

from django_queuety.models import WorkflowRun
from django_queuety.signals import workflow_late
from django_queuety.testing import drain
from queuety_celery import DefinitionError, pause_workflow, signal_workflow, workflow, workflow_stats, workflow_status

from ..support.admin import listed, text, url
from ..support.command import as_json, queuety
from ..support.invariants import check_invariants

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("a_worker")]

SLOW = workflow("slow").wait_for_signal("go").warn_after(hours=1)


@pytest.fixture
def told():
    def receiver(run_id, name, **_):
        calls.append((run_id, name))

    calls = []
    workflow_late.connect(receiver)
    yield calls
    workflow_late.disconnect(receiver)


def test_it_is_told_once_shows_everywhere_and_goes_on(admin_client, caplog, told):
    run_id = SLOW.dispatch()
    drain(advance=timedelta(minutes=59))
    assert (workflow_status(run_id).is_late, workflow_stats().late, listed(admin_client, needs="any")) == (
        False,
        {},
        [],
    )

    for _ in range(2):
        drain(advance=timedelta(minutes=2))
    assert (workflow_status(run_id).is_late, workflow_stats().late, told) == (True, {"slow": 1}, [(run_id, "slow")])
    assert [record.getMessage() for record in caplog.records if record.levelno == logging.ERROR] == [
        f"Run {run_id} (slow): It is late: it has not finished within 3600 s."
    ]
    assert listed(admin_client, needs="late") == listed(admin_client, needs="any") == [run_id]
    assert "This run is late" in text(admin_client, url("change", run_id))
    assert "waiting (late)" in queuety("list").out and as_json("status", run_id)["is_late"]
    assert as_json("stats")["late"] == {"slow": 1}

    signal_workflow(run_id, "go")
    ended = workflow_status(run_id)
    assert (ended.status, ended.is_late, workflow_stats().late) == ("completed", True, {})
    assert listed(admin_client, needs="any") == []
    check_invariants(strict=True)


def test_a_run_that_ends_in_time_is_never_late(told):
    run_id = SLOW.dispatch()
    signal_workflow(run_id, "go")
    WorkflowRun.objects.update(late_at=1)
    drain(advance=timedelta(hours=2))
    assert (workflow_status(run_id).is_late, told) == (False, [])


def test_it_shows_before_any_worker_has_noticed():
    run_id = SLOW.dispatch()
    WorkflowRun.objects.update(late_at=1)
    assert workflow_status(run_id).is_late


def test_a_paused_run_becomes_late_too(told):
    pause_workflow(run_id := SLOW.dispatch())
    drain(advance=timedelta(hours=2))
    assert told == [(run_id, "slow")]


def test_a_late_child_puts_its_root_on_the_list(admin_client):
    run_id = workflow("parent").then(SLOW).dispatch()
    drain(advance=timedelta(hours=2))
    assert (workflow_status(run_id).is_late, listed(admin_client, needs="late")) == (False, [run_id])


def test_it_needs_a_time():
    with pytest.raises(DefinitionError, match="needs a time above 0"):
        SLOW.warn_after()
