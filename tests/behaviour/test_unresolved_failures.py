"""What became of failed branches, and which runs need a person, as the status, the command and the admin tell it."""

import copy
import pickle

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.urls import reverse

from django_queuety.exports import failures_csv
from django_queuety.testing import drain
from queuety_celery import (
    BranchStatus,
    InvalidTransition,
    PermanentError,
    Retried,
    cancel_workflow,
    find_workflows,
    pause_workflow,
    retry_failed,
    retry_workflow,
    skip_branches,
    update_workflow,
    workflow,
    workflow_branches,
    workflow_status,
)
from queuety_celery.backend import get_backend
from queuety_celery.caller_engine import caller_engine
from queuety_celery.engine.steering import control

from ..support import handlers
from ..support.admin import BROKEN, download, fan_out, links, listed, staff_client, text, url
from ..support.agreement import check_agreement, csv_rows
from ..support.command import queuety
from ..support.runs import Slots

pytestmark = pytest.mark.usefixtures("db", "ledger")
BRANCH_LIST = reverse("admin:django_queuety_branch_changelist")
LATER = {"broken_until": "later"}


@pytest.fixture(autouse=True)
def _all_agree_afterwards(db, ledger, admin_client):
    yield
    assert check_agreement(admin_client, of_each_state=1)


def to_do(run_id):
    return [(int(row["run"]), int(row["branch"])) for row in csv_rows(failures_csv([run_id]))]


def retried(run_id):
    return [branch.retried for branch in workflow_branches(run_id, status="failed")]


def rerun(run_id, ledger, gate="fixed"):
    ledger.open_gate(gate)
    linked = retry_failed(run_id)
    drain()
    return linked


def children_of(run_id):
    return [branch.child_id for branch in workflow_branches(run_id)]


def a_worker_consumes(*queues):
    get_backend().inline_store.write_unlocked(lambda db: db.note_worker("test", queues, 3600))


def undo(state):
    return None


def refuse(state):
    if "refuses" in state:
        raise PermanentError("no")


@pytest.mark.parametrize("keep_results", [True, False])
def test_failures_that_a_linked_run_has_done_say_so_everywhere(admin_client, ledger, keep_results):
    run_id = fan_out([1, *[BROKEN] * 7], mode="all_settled", keep_results=keep_results)
    linked = rerun(run_id, ledger)
    assert retried(run_id) == [Retried(linked, BranchStatus.SUCCEEDED)] * 7
    assert workflow_status(run_id).unresolved_failures == 0 and to_do(run_id) == []
    assert csv_rows(admin_client.get(url("download_failures", run_id, 2))) == []
    assert download(admin_client, url("download_branch", run_id, 2, 1))["retried"]["run_id"] == linked
    for page in (text(admin_client, BRANCH_LIST), text(admin_client, url("step", run_id, 2))):
        assert page.count(f"retried in #{linked}, succeeded") == 7 and "boom" not in page
    assert f"retried in #{linked}, succeeded" in text(admin_client, url("branch", run_id, 2, 1))
    page = text(admin_client, url("change", run_id))
    assert "7 failed (7 since resolved)" in page and "boom" not in page
    lines = queuety("status", str(run_id)).out
    assert f"branch 1: retried in #{linked}, succeeded" in lines and "boom" not in lines


def test_an_item_that_fails_again_is_left_to_do_once(admin_client, ledger):
    run_id = fan_out([BROKEN, LATER], mode="all_settled")
    second = rerun(run_id, ledger)
    assert retried(run_id) == [Retried(second, BranchStatus.SUCCEEDED), Retried(second, BranchStatus.FAILED)]
    assert to_do(run_id) == [(second, 1)] and workflow_status(run_id).unresolved_failures == 1
    page = text(admin_client, url("change", run_id))
    assert "boom 1" in page and "boom 0" not in page
    third = rerun(second, ledger, "later")
    assert retried(run_id)[1] == Retried(third, BranchStatus.SUCCEEDED) and to_do(run_id) == []


def test_a_step_offers_its_failures_as_a_file_only_while_it_has_some_left(admin_client, ledger):
    run_id = fan_out([BROKEN], mode="all_settled")
    assert url("download_failures", run_id, 2) in links(admin_client, url("step", run_id, 2))
    rerun(run_id, ledger)
    assert url("download_failures", run_id, 2) not in links(admin_client, url("step", run_id, 2))


def test_a_page_reads_the_linked_runs_once(admin_client, ledger):
    rerun(run_id := fan_out([BROKEN, LATER], mode="all_settled"), ledger)
    for address in (url("change", run_id), url("step", run_id, 2)):
        with CaptureQueriesContext(connection) as queries:
            text(admin_client, address)
        assert sum("source_id IS NOT NULL AND root_id IN" in query["sql"] for query in queries) == 1


def test_an_item_is_left_to_do_while_its_retry_has_not_ended(ledger):
    run_id = fan_out([BROKEN], mode="all_settled")
    pause_workflow(linked := retry_failed(run_id))
    assert [row["retried"] for row in csv_rows(failures_csv([run_id]))] == [f"retried in #{linked}, pending"]
    assert workflow_status(run_id).needs is None
    cancel_workflow(linked)
    drain()
    assert retried(run_id) == [None] and workflow_status(run_id).needs == "tolerated"


def test_what_a_cancelled_linked_run_did_stays_done(ledger):
    flow = workflow("w", max_attempts=1).for_each("items", handlers.scripted, mode="all_settled")
    run_id = flow.then(handlers.step).dispatch({"items": [BROKEN]})
    drain()
    ledger.open_gate("fixed")
    slots = Slots(retry_failed(run_id))
    slots.succeed(slots.claim())
    cancel_workflow(slots.run_id)
    drain()
    status = workflow_status(run_id)
    assert (status.needs, status.unresolved_failures, status.actions) == (None, 0, [])


def test_what_a_linked_run_did_and_undid_is_left_to_do_until_the_next_does_it(ledger):
    flow = workflow("w", max_attempts=1).for_each("items", handlers.scripted, mode="all_settled").compensate_with(undo)
    run_id = flow.then(handlers.step).dispatch({"items": [BROKEN]})
    drain()
    ledger.open_gate("fixed")
    slots = Slots(retry_failed(run_id))
    slots.succeed(slots.claim())
    cancel_workflow(slots.run_id)
    drain()
    assert retried(run_id) == [None] and to_do(run_id) == [(run_id, 0)]
    linked = rerun(run_id, ledger)
    assert retried(run_id) == [Retried(linked, BranchStatus.SUCCEEDED)] and to_do(run_id) == []


def family(items, **options):
    inner = workflow("inner", max_attempts=1).for_each("work", handlers.scripted, mode="all_settled")
    middle = workflow("middle").then(inner)
    run_id = workflow("top").for_each("items", middle, **options).dispatch({"items": [1, 2], "work": items})
    drain()
    return run_id


def test_a_run_counts_the_failures_that_its_descendants_tolerated_and_leads_to_them(admin_client, ledger):
    run_id = family([BROKEN, 1, BROKEN])
    status = workflow_status(run_id)
    assert (status.status, status.needs, status.unresolved_failures, status.failures_below) == (
        "completed",
        "tolerated",
        4,
        4,
    )
    assert [workflow_status(child).failures_below for child in children_of(run_id)] == [2, 2]
    assert listed(admin_client, needs="any") == [run_id]
    assert f"{url('failures')}?run={run_id}" in links(admin_client, url("change", run_id))
    assert text(admin_client, url("failures"), run=run_id).count("ValueError") == 4
    assert queuety("status", str(run_id)).out.count("ValueError") == 4
    first, second = sorted({failing for failing, _ in to_do(run_id)})
    rerun(first, ledger)
    assert (workflow_status(run_id).failures_below, workflow_status(run_id).needs) == (2, "tolerated")
    rerun(second, ledger)
    assert workflow_status(run_id).failures_below == 0 and listed(admin_client, needs="any") == []


def test_a_failure_below_that_fails_again_is_still_counted_once(ledger):
    run_id = family([LATER])
    linked = rerun(to_do(run_id)[0][0], ledger)
    assert workflow_status(run_id).failures_below == 2 and (linked, 0) in to_do(run_id)


def test_a_failed_child_is_one_failure_whatever_failed_below_it_and_none_once_it_is_replaced(admin_client, ledger):
    inner = workflow("inner", max_attempts=1).for_each("work", handlers.scripted, mode="all_settled")
    middle = workflow("middle", max_attempts=1).then(inner).then(handlers.step)
    state = {"items": [1], "work": [BROKEN, BROKEN], "scripts": {"step": BROKEN}}
    run_id = workflow("top").for_each("items", middle, mode="all_settled").dispatch(state)
    drain()
    (child,) = children_of(run_id)
    assert to_do(run_id) == [(run_id, 0)] and len(csv_rows(admin_client.get(url("download_all_failures")))) == 1
    assert (workflow_status(run_id).unresolved_failures, workflow_status(child).unresolved_failures) == (1, 3)
    rerun(run_id, ledger)
    assert {run.unresolved_failures for run in find_workflows()} == {0}
    assert csv_rows(admin_client.get(url("download_all_failures"))) == []
    assert listed(admin_client, needs="tolerated", children="show") == []


def two_failed_children():
    child = workflow("child", max_attempts=1).then(follow_the_item)
    run_id = workflow("w").for_each("items", child, mode="all_settled").dispatch({"items": [BROKEN, LATER]})
    drain()
    return run_id


def follow_the_item(state):
    handlers.follow(state["item"])


@pytest.mark.parametrize("then", [pause_workflow, cancel_workflow, workflow_status])
def test_a_child_that_has_recovered_is_resolved_once_however_far_a_linked_run_gets(ledger, then):
    run_id = two_failed_children()
    ledger.open_gate("fixed")
    retry_workflow(children_of(run_id)[0])
    drain()
    then(retry_failed(run_id))
    assert workflow_status(run_id).unresolved_failures == 1
    drain()
    assert workflow_status(run_id).unresolved_failures == 1 and [index for _, index in to_do(run_id)] == [1]


def test_a_child_that_recovers_after_its_replacement_has_failed_resolves_both(ledger):
    run_id = two_failed_children()
    linked = rerun(run_id, ledger)
    ledger.open_gate("later")
    caller_engine().steer(child := children_of(run_id)[1], control.retry)  # as 0.2.0 allowed
    drain()
    assert retried(linked) == [Retried(child, BranchStatus.SUCCEEDED)] and to_do(run_id) == []
    assert (workflow_status(linked).unresolved_failures, workflow_status(linked).needs) == (0, None)


def test_a_linked_run_whose_child_waits_on_a_dead_queue_is_stuck(admin_client):
    child = workflow("child", max_attempts=1).then(handlers.step, queue="reports")
    run_id = (
        workflow("w").for_each("items", child, mode="all_settled").dispatch({"items": [1], "scripts": {"step": BROKEN}})
    )
    drain()
    a_worker_consumes("celery")
    Slots(linked := retry_failed(run_id)).claim()
    assert workflow_status(linked).blocked.needs_person and workflow_status(linked).needs == "stuck"
    assert listed(admin_client, needs="stuck") == [linked] and workflow_status(run_id).needs is None


def banners(client, run_id):
    lines = queuety("status", str(run_id)).out
    return (
        workflow_status(run_id).current_error,
        text(client, url("change", run_id)),
        text(client, url("changelist")),
        lines,
    )


@pytest.mark.parametrize(
    ("mend", "said"),
    [
        (lambda run_id: update_workflow(run_id, max_failures=5), "it now tolerates its 2 failures"),
        (lambda run_id: skip_branches(run_id, [0]), "1 branch has been skipped, and it now tolerates its 1 failure"),
        (skip_branches, "2 branches have been skipped"),
    ],
)
def test_an_error_that_no_longer_holds_says_what_to_press(admin_client, mend, said):
    run_id = fan_out([BROKEN, BROKEN], mode="all_settled", max_failures=1)
    stored = workflow_status(run_id).error
    assert workflow_status(run_id).current_error == stored
    mend(run_id)
    for banner in banners(admin_client, run_id):
        assert said in banner and "Retry the run to go on." in banner and "more than" not in banner
    assert workflow_status(run_id).error == stored


def test_a_parents_error_does_not_name_a_child_that_has_completed(admin_client, ledger):
    child = workflow("child", max_attempts=1).then(handlers.step)
    flow = workflow("w").for_each("items", child, mode="all_settled", max_failures=0)
    run_id = flow.dispatch({"items": [1, 2], "scripts": {"step": BROKEN}})
    drain()
    ledger.open_gate("fixed")
    first, second = children_of(run_id)
    retry_workflow(first)
    drain()
    for banner in banners(admin_client, run_id):
        assert f"Run {second} failed" in banner and f"Run {first} failed" not in banner
    question = admin_client.post(url("skip", run_id, 1), {"error_type": "WorkflowFailed"}, follow=True)
    assert question.context["count"] == 1
    retry_workflow(second)
    drain()
    for banner in banners(admin_client, run_id):
        assert "2 failed children have completed. Retry the run" in banner and f"Run {second} failed" not in banner


@pytest.mark.parametrize("keep_results", [True, False])
def test_a_child_whose_work_a_linked_run_has_taken_over_cannot_be_retried(admin_client, ledger, keep_results):
    child = workflow("child").then(workflow("grandchild", max_attempts=1).then(handlers.step))
    flow = workflow("w").for_each("items", child, mode="all_settled", keep_results=keep_results)
    run_id = flow.dispatch({"items": [1], "scripts": {"step": BROKEN}})
    drain()
    old = [status.id for status in find_workflows(status="failed")]
    cancel_workflow(retry_failed(run_id))
    drain()
    assert ["retry" in workflow_status(each).actions for each in old] == [True, True]
    linked = rerun(run_id, ledger)
    for each in old:
        with pytest.raises(InvalidTransition, match=f"Run {linked} has taken over"):
            retry_workflow(each)
        assert f"Run {linked} has taken over" in text(admin_client, url("change", each))
        assert "retry" not in workflow_status(each).actions
        admin_client.post(url("retry", each), {"seen": 2**40})
    drain()
    assert len(ledger.entries("end")) == 1


def test_a_wait_that_timed_out_before_a_retry_is_no_failure_afterwards():
    run_id = workflow("w").wait_for_signal("go", timeout=0.001).dispatch()
    drain()
    assert workflow_status(run_id).unresolved_failures == 1
    retry_workflow(run_id)
    assert workflow_status(run_id).unresolved_failures == 0


def test_a_branchs_attempts_are_the_same_everywhere_after_a_retry(admin_client, ledger):
    run_id = fan_out([BROKEN])
    ledger.open_gate("fixed")
    retry_workflow(run_id)
    drain()
    (branch,) = workflow_branches(run_id)
    assert (branch.attempts, branch.total_attempts) == (1, 2)
    assert "Attempts 2" in text(admin_client, url("branch", run_id, 2, 0))
    assert download(admin_client, url("download_branch", run_id, 2, 0))["attempts"] == 2
    assert "work {'broken_until': 'fixed'} 2" in text(admin_client, BRANCH_LIST)


def test_a_quorum_that_has_failed_names_no_winner(admin_client):
    run_id = fan_out([1, BROKEN], mode="quorum", quorum=2)
    assert workflow_status(run_id).progress.succeeded == 1 and "Winner" not in text(admin_client, url("change", run_id))


def test_a_secret_tag_is_masked(admin_client):
    run_id = workflow("w").then(handlers.step).dispatch(tags={"api_key": "hunter2", "order": 7})
    lines = queuety("status", str(run_id)).out
    for page in (text(admin_client, url("change", run_id)), text(admin_client, url("changelist")), lines):
        assert "order=7" in page and "api_key=***" in page and "hunter2" not in page


def test_a_status_can_be_cached():
    status = workflow_status(family([BROKEN]))
    assert status.needs == "tolerated"
    for kept in (pickle.loads(pickle.dumps(status)), copy.deepcopy(status)):
        assert kept == status and kept.unresolved_failures == 2


@pytest.mark.parametrize(
    "permissions",
    [
        ["view_branch"],
        ["view_workflowrun"],
        ["view_workflowrun", "delete_workflowrun"],
        ["view_workflowrun", "retry_workflowrun", "update_workflowrun", "skip_workflowrun"],
        ["start_workflowrun", "view_branch"],
    ],
    ids="+".join,
)
def test_no_page_shows_a_link_that_the_user_may_not_follow(ledger, permissions):
    rerun(fan_out([BROKEN, "x" * 5000], mode="all_settled"), ledger)
    workflow("parent").then(workflow("child").then(refuse)).dispatch({"refuses": True})
    drain()
    client, seen, left = staff_client(*permissions), set(), {reverse("admin:index")}
    while left:
        seen.add(address := left.pop())
        response = client.get(address)
        assert response.status_code in (200, 302), address
        if response.status_code == 200 and not response.streaming:
            found = (link.partition("?")[0] for link in links(client, address))
            left |= {link for link in found if link.startswith("/admin/django_queuety/")} - seen
    assert len(seen) > 8
