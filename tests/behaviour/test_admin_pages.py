import re
from datetime import timedelta

import pytest
from django.db import connection
from django.db.models import F
from django.test.utils import CaptureQueriesContext
from django.urls import reverse
from django_celery_results.models import TaskResult

from django_queuety.admin import branches
from django_queuety.models import Branch, WorkflowRun
from django_queuety.testing import drain
from queuety_celery import cancel_workflow, current, workflow, workflow_branches, workflow_status
from queuety_celery.worker.inline import Inline

from ..support import handlers
from ..support.admin import BROKEN, fan_out, links, listed, staff_client, text, url
from ..support.handlers import ALWAYS

pytestmark = pytest.mark.usefixtures("db", "ledger")
BRANCH_LIST = "admin:django_queuety_branch_changelist"


def loop(state):
    passes = state.get("passes", 0) + 1
    return {"passes": passes} | ({"_next_step": current().step} if passes < state["until"] else {})


def shown_indexes(client, run_id, **query):
    page = client.get(url("step", run_id, 2), query).context["page"]
    return [branch.row.index for branch in page.branches], page.next_start


def test_the_list_shows_how_each_run_is_doing(admin_client):
    run_id = fan_out([0, 1, 2, BROKEN, 4], name="nightly", max_batch=1)
    WorkflowRun.objects.update(created_at=F("finished_at") - 3 * 3600 - 125)
    page = text(admin_client, url("changelist"))
    assert f"nightly #{run_id} failed work ValueError: boom 3" in page
    assert "3 succeeded, 1 failed, 1 pending 3 of 5 1 3 h ago took 3 h 2 min" in page


def test_the_list_filters_and_searches(admin_client):
    old, failed = fan_out([1], name="alpha"), fan_out([BROKEN], name="beta")
    tolerant = fan_out([BROKEN], name="gamma", mode="all_settled")
    WorkflowRun.objects.filter(pk=old).update(created_at=F("created_at") - 7200)
    assert listed(admin_client) == [tolerant, failed, old]
    assert listed(admin_client, status__exact="failed") == [failed]
    assert listed(admin_client, name="alpha") == [old]
    assert listed(admin_client, started="hour") == [tolerant, failed]
    assert listed(admin_client, failures="any") == [tolerant, failed]
    for term in (failed, f"#{failed}", "bet", workflow_status(failed).task_id):
        assert listed(admin_client, q=term) == [failed]
    assert listed(admin_client, q="valueerror boom") == [tolerant, failed]
    assert listed(admin_client, q="9" * 30) == []


def test_a_runs_page_groups_failures_by_type_and_shows_the_first_few(admin_client):
    items = [{"fail": ALWAYS}] * 5 + [{"permanent": {"code": 51}}, 6, 7]
    run_id = fan_out(items, mode="all_settled", max_failures=6, max_failure_percent=90, rate_limit="20/s", timeout=5)
    page = text(admin_client, url("change", run_id))
    assert "all settled, tolerating at most 6 failures and 90% failing" in page
    assert "max_attempts=1 rate_limit=20/s timeout=5" in page
    assert "2 succeeded 6 failed 8 branches in all" in page
    assert page.index("ValueError 5 branches") < page.index("PermanentError 1 branch")
    assert re.findall(r"Branch (\d) \{", page) == ["0", "1", "2", "5"]
    assert "Traceback (most recent call last)" in page
    assert "Details: {'code': 51}" in page


def test_a_race_shows_its_quorum_its_winner_and_its_losers(admin_client):
    run_id = fan_out([BROKEN, "bee", "cat", "dog", "eel"], mode="quorum", quorum=2)
    page = text(admin_client, url("change", run_id))
    assert "quorum of 2" in page
    assert "2 succeeded 1 failed 2 superseded" in page
    assert "Winner: branch 1 'bee'" in page
    assert shown_indexes(admin_client, run_id, status="superseded") == ([3, 4], None)


def test_the_timeline_has_the_steps_taken_and_those_ahead(admin_client):
    run_id = fan_out([BROKEN])
    timeline = admin_client.get(url("change", run_id)).context["timeline"]
    assert [(step.row.name, step.status) for step in timeline.taken] == [("plan", "succeeded"), ("work", "failed")]
    assert all(timedelta() <= step.took < timedelta(minutes=5) for step in timeline.taken)
    assert "publish not started" in text(admin_client, url("change", run_id))


def test_a_long_timeline_is_paged(admin_client):
    run_id = workflow("loop").then(loop).dispatch({"until": 60})
    drain()
    assert "?until=10" in links(admin_client, url("change", run_id))
    earlier = admin_client.get(url("change", run_id), {"until": 10}).context["timeline"]
    assert [step.row.number for step in earlier.taken] == list(range(1, 11))


def test_a_branch_in_backoff_shows_its_error_and_its_next_attempt(admin_client):
    run_id = fan_out([{"fail": 1}], run=False, max_attempts=2, backoff=[7200])
    inline = Inline(raises_assertions=True)
    with inline.activated():
        inline.work_on_everything(skip_waits=False)
    page = text(admin_client, url("change", run_id))
    assert "ValueError 1 branch will be tried again" in page
    assert "Attempt 2 is due in 1 h 5" in page
    cancel_workflow(run_id)
    page = text(admin_client, url("change", run_id))
    assert "had attempts left" in page and "is due" not in page


def test_branches_are_paged_and_filtered_whether_or_not_they_have_rows(admin_client):
    run_id = fan_out([*range(60), BROKEN, *range(61, 130)], max_batch=1)
    assert shown_indexes(admin_client, run_id) == (list(range(50)), 50)
    assert shown_indexes(admin_client, run_id, start=100) == (list(range(100, 130)), None)
    assert shown_indexes(admin_client, run_id, status="pending") == (list(range(61, 111)), 111)
    assert shown_indexes(admin_client, run_id, status="succeeded", start=50) == (list(range(50, 60)), None)
    assert shown_indexes(admin_client, run_id, error="ValueError") == ([60], None)
    assert {"?start=0", "?start=100"} <= set(links(admin_client, url("step", run_id, 2), start=50))
    page = text(admin_client, url("step", run_id, 2), start=59)
    assert re.search(
        r"59 succeeded 59 1 \S+ m?s 59 60 failed {'broken_until': 'fixed'} 1 \S+ m?s ValueError boom", page
    )
    assert "61 pending 61 0" in page


def test_grouping_very_many_failures_is_bounded_and_says_so(admin_client, monkeypatch):
    monkeypatch.setattr(branches, "FAILURES_EXAMINED", 4)
    run_id = fan_out([BROKEN] * 6 + [{"permanent": None}], mode="all_settled")
    page = text(admin_client, url("change", run_id))
    assert "ValueError 4 branches" in page
    assert "only the first 4 failed branches" in page
    assert shown_indexes(admin_client, run_id, error="PermanentError") == ([], 4)
    assert shown_indexes(admin_client, run_id, error="PermanentError", start=4) == ([6], None)


def test_a_branchs_page_has_every_failed_attempt(admin_client):
    run_id = fan_out([{"fail": 2, "output": "at last"}], max_attempts=3)
    page = text(admin_client, url("branch", run_id, 2, 0))
    assert "Output 'at last'" in page
    assert re.findall(r"Attempt (\d) at", page) == ["2", "1"]
    assert page.count("Traceback (most recent call last)") == 2


def test_the_branch_admin_finds_failures_across_runs(admin_client):
    first, second = fan_out([0, BROKEN], name="alpha"), fan_out([BROKEN], name="beta")
    page = text(admin_client, reverse(BRANCH_LIST), status__exact="failed")
    assert f"Branch 0 failed beta #{second} work {BROKEN} 1 ValueError: boom 0 Branch 1 failed alpha #{first}" in page
    assert "beta" not in text(admin_client, reverse(BRANCH_LIST), q=first)
    branch = Branch.objects.get(run=first, status="failed")
    assert "Traceback" in text(admin_client, reverse("admin:django_queuety_branch_change", args=[branch.pk]))


def test_a_run_that_no_worker_has_picked_up_names_its_queue(admin_client):
    run_id = workflow("lonely", queue="reports").then(handlers.step).dispatch()
    assert "It waits on the queue 'reports'" in text(admin_client, url("change", run_id))
    assert "queue 'reports'" in text(admin_client, url("changelist"))
    drain()
    assert "queue 'reports'" not in text(admin_client, url("change", run_id))
    assert "No worker" not in text(admin_client, url("changelist"))


def test_children_stay_out_of_the_list_and_link_both_ways(admin_client):
    child = workflow("child").then(handlers.step)
    parent = workflow("parent").for_each("items", child, name="each").dispatch({"items": [1, 2]})
    drain()
    first, second = (branch.child_id for branch in workflow_branches(parent))
    assert listed(admin_client) == [parent]
    assert listed(admin_client, children="only") == listed(admin_client, q="child") == [second, first]
    assert listed(admin_client, parent=parent, parent_step=1) == [second, first]
    assert f"{url('changelist')}?parent={parent}&parent_step=1" in links(admin_client, url("change", parent))
    assert url("change", second) in links(admin_client, url("step", parent, 1))
    assert {url("change", parent), url("branch", parent, 1, 1)} <= set(links(admin_client, url("change", second)))


def test_waits_compensations_and_hooks_are_on_the_timeline(admin_client):
    flow = workflow("undo").then(handlers.step, name="book").compensate_with(handlers.step).delay(hours=3)
    run_id = flow.on_cancel(handlers.step).dispatch()
    inline = Inline(raises_assertions=True)
    with inline.activated():
        inline.work_on_everything(skip_waits=False)
    assert "Waiting for a delay that ends in 2 h" in text(admin_client, url("change", run_id))
    cancel_workflow(run_id)
    assert "It will end as cancelled" in text(admin_client, url("change", run_id))
    drain()
    taken = admin_client.get(url("change", run_id)).context["timeline"].taken
    assert [(step.outline.kind, step.status) for step in taken] == [
        ("then", "succeeded"),
        ("delay", "cancelled"),
        ("compensation", "succeeded"),
        ("on_cancel hook", "succeeded"),
    ]


def test_a_run_links_to_its_task_result_for_those_who_may_see_it(admin_client):
    run_id = fan_out([1])
    result, _ = TaskResult.objects.get_or_create(task_id=workflow_status(run_id).task_id)
    address = reverse("admin:django_celery_results_taskresult_change", args=[result.pk])
    assert address in links(admin_client, url("change", run_id))
    assert address not in links(staff_client("view_workflowrun"), url("change", run_id))


def test_every_link_works_for_every_kind_of_step(admin_client, settings):
    settings.USE_THOUSAND_SEPARATOR, settings.LANGUAGE_CODE, settings.USE_TZ = True, "de", False
    child = workflow("child", max_attempts=1).then(handlers.step)
    mixed = workflow("mixed").parallel([handlers.step, loop]).then(child).wait_for_signal("go", timeout=60)
    fan_out([], reducer=handlers.summarise)
    fan_out("not a list")
    fan_out([*range(1010), BROKEN], max_attempts=2)
    mixed.dispatch({"until": 1}, context={"note": "x" * 5000})
    mixed.dispatch({"until": 1, "scripts": {"step": BROKEN}})
    drain()
    seen, waiting = set(), [url("changelist")]
    while waiting:
        if (address := waiting.pop()) not in seen:
            seen.add(address)
            response = admin_client.get(address)
            assert response.status_code == 200, address
            if not response.streaming:
                markup = response.content.decode()
                assert not re.search(r"<script(?![^>]* src=)|\sstyle=|(src|href)=\"(https?:)?//", markup), address
                assert not re.search(r"(Branch|branch|#|start=) ?\d\.\d{3}", markup), address
                found = re.findall(rf'href="({url("changelist")}\d[^"]*)"', markup)
                waiting += [link for link in found if not re.search(r"/branches/[1-4]\d/", link)]
    assert len(seen) > 50


def test_addresses_of_nothing_are_not_found(admin_client):
    run_id, huge = fan_out([1]), 10**30
    for address in (
        url("change", run_id + 1),
        url("change", "abc"),
        url("live", huge),
        url("step", run_id, 0),
        url("step", run_id, huge),
        url("branch", run_id, 2, 1),
        url("branch", run_id, 2, huge),
        url("download_branch", run_id, 2, 1),
        url("download_value", run_id, "nothing"),
    ):
        assert admin_client.get(address).status_code == 404, address
    page = text(admin_client, url("step", run_id, 2), status="odd", start=-1, error="\0")
    assert page.count("was ignored") == 3
    for query in ({"parent": "abc"}, {"parent": huge}, {"q": "\0"}, {"p": 99}, {"o": "99"}):
        assert admin_client.get(url("changelist"), query).status_code in (200, 302, 400), query


def test_a_pruned_run_is_nowhere(admin_client):
    run_id = fan_out([BROKEN], name="doomed")
    WorkflowRun.objects.update(pruned=True)
    assert "doomed" not in text(admin_client, url("changelist")) + text(admin_client, reverse(BRANCH_LIST))
    assert admin_client.get(url("change", run_id)).status_code == 404


class ReplicaRouter:
    def db_for_read(self, model, **hints):
        return "second" if model._meta.app_label in ("django_queuety", "django_celery_results") else None


def all_pages(run_id):
    return [
        url("changelist"),
        url("change", run_id),
        url("step", run_id, 2),
        url("step", run_id, 2) + "?error=ValueError",
        url("branch", run_id, 2, 1),
        reverse(BRANCH_LIST),
    ]


def test_no_page_reads_from_a_replica(admin_client, settings):
    run_id = fan_out([0, BROKEN] * 30, mode="all_settled")
    settings.DATABASE_ROUTERS = [ReplicaRouter()]  # this test may not query "second"
    for address in [*all_pages(run_id), url("changelist") + "?failures=any"]:
        assert "flow" in text(admin_client, address)


def test_pages_take_the_same_queries_at_any_size(admin_client):
    def queries(run_id):
        counts = []
        for address in all_pages(run_id):
            admin_client.get(address)  # fills the caches of definitions and content types
            with CaptureQueriesContext(connection) as captured:
                admin_client.get(address)
            counts.append(len(captured))
        return counts

    def run_of(branch_count, key_count):
        state = {f"text{number}": f"{number}" * 300 for number in range(key_count)}
        items = [BROKEN if index % 40 == 1 else f"{index}" * 300 for index in range(branch_count)]
        return fan_out(items, mode="all_settled", state=state, max_attempts=2)

    small = queries(run_of(3, 1))
    for number in range(55):
        fan_out([number], name=f"other{number}", run=False)
    assert queries(run_of(1100, 30)) == small
    assert max(small) <= 25
