"""drain() skips waits in the order in which they would end."""

from datetime import timedelta

import pytest

from django_queuety.testing import drain
from queuety_celery import RetryAfter, workflow, workflow_status

from ..support import handlers
from ..support.ledger import Ledger
from ..support.recovery import failed_attempts

pytestmark = pytest.mark.django_db


def poll(state):
    Ledger().note("poll")
    if not Ledger().entries("end"):
        raise RetryAfter(30)


def poll_or_back_off(state, item, index):
    return poll(state) if item == "poll" else handlers.follow({"fail": 1})


@pytest.mark.parametrize("poller_first", [True, False])
@pytest.mark.parametrize(("backoff", "polls"), [(1, 2), (100, 5)])
def test_a_run_that_polls_lets_the_backoff_of_another_end_in_its_turn(ledger, poller_first, backoff, polls):
    flows = [workflow("polls").then(poll), workflow("backs off").then(handlers.step, backoff=[backoff])]
    runs = [flow.dispatch({"scripts": {"step": {"fail": 1}}}) for flow in flows[:: 1 if poller_first else -1]]
    drain()
    assert len(ledger.entries("poll")) == polls
    assert [workflow_status(run_id).status for run_id in runs] == ["completed"] * 2
    assert failed_attempts(runs[0 if poller_first else 1]) == []


def start_export(state):
    export = workflow("export").then(handlers.step, backoff=[1])
    export.dispatch({"scripts": {"step": {"fail": 1}}})


def test_so_does_a_run_that_polls_one_that_it_has_dispatched(ledger):
    run_id = workflow("polls").then(start_export).then(poll).dispatch()
    drain()
    assert len(ledger.entries("poll")) == 2
    assert workflow_status(run_id).status == "completed"


@pytest.mark.parametrize("same_run", [False, True])
def test_so_do_many_branches_that_poll(ledger, same_run):
    polls = workflow("polls").for_each("items", poll_or_back_off, backoff=[1])
    lists = [["poll"] * 3 + ["back off"]] if same_run else [["poll"] * 3, ["back off"]]
    runs = [polls.dispatch({"items": items}) for items in lists]
    drain()
    assert len(ledger.entries("poll")) == 6
    assert {workflow_status(run_id).status for run_id in runs} == {"completed"}


def test_a_backoff_that_began_in_an_earlier_drain_keeps_its_turn(ledger):
    workflow("backs off").then(handlers.step, backoff=[10]).dispatch({"scripts": {"step": {"fail": 1}}})
    workflow("polls").then(poll).dispatch()
    drain(advance=timedelta(seconds=2))
    assert len(ledger.entries("poll")) == 2


def test_backoffs_and_delays_of_several_runs_end_in_order(ledger):
    def backs_off(seconds):
        return workflow("backs off").then(handlers.step, backoff=seconds).dispatch({"scripts": {"step": {"fail": 2}}})

    def delays(seconds):
        return workflow("delays").delay(seconds=seconds).then(handlers.step).dispatch()

    at_600, at_500, at_300, at_200 = backs_off([300]), delays(500), backs_off([100, 200]), delays(200)
    drain()
    assert [entry.run for entry in ledger.entries("end")] == [at_200, at_300, at_500, at_600]
