"""Branches that something outside completes, on real workers."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.contrib.auth.models import Group
from django.db import transaction

from django_queuety.models import Share
from queuety_celery import cancel_workflow, complete_branch, fail_branch, workflow, workflow_result, workflow_status
from testproject.videos.mock_provider import MockProvider
from testproject.videos.workflows import transcode_videos

from ..support.invariants import check_invariants
from ..support.isolation import elsewhere, isolation_level
from ..support.ledger import wait_until
from ..support.pending import submit, submit_async, tokens
from ..support.recovery import PATIENCE, let_workers_catch_up, outputs


def dispatch(items, handler=submit, **options):
    return workflow("w").for_each("items", handler, **options).dispatch({"items": items})


def wait_for_callbacks(run_id):
    wait_until(lambda: getattr(workflow_status(run_id).blocked, "reason", None) == "callback", PATIENCE)


@pytest.mark.on_databases("postgres", "mariadb")
def test_the_example_with_a_provider_that_answers_early_twice_late_and_never(rig, live_server):
    rig.worker(slots=2)
    with MockProvider() as provider:
        videos = ["early", "twice", "late", "never", "broken"]
        state = {"videos": videos, "provider": provider.url, "site": live_server.url, "patience": 6}
        run_id = transcode_videos.dispatch(state)
        wait_until(lambda: provider.submissions["late"] == 2, PATIENCE, "the first timeout")
        provider.answer("late")
        aggregate = workflow_result(run_id, PATIENCE)["videos_results"]
        provider.answer("never")
    assert [entry["output"]["url"] for entry in aggregate["results"]] == ["/early.webm", "/twice.webm", "/late.webm"]
    assert [entry["error_type"] for entry in aggregate["failures"]] == ["AttemptTimeout", "CallbackFailed"]
    counted = {video: sorted(calls) for video, calls in provider.counted.items()}
    assert counted == {"early": [True], "twice": [False, True], "late": [True], "never": [False], "broken": [True]}
    assert provider.submissions == {"early": 1, "twice": 1, "late": 2, "never": 2, "broken": 1}
    check_invariants()


@pytest.mark.every_database
@pytest.mark.parametrize("keep_results", [True, False])
def test_of_answers_that_race_each_other_and_the_handler_one_counts(rig, ledger, keep_results):
    rig.worker(pool="threads", slots=4)
    run_id = dispatch([{"sleep": 0.01 * (index % 4)} for index in range(60)], keep_results=keep_results)
    calls = {}
    with ThreadPoolExecutor(4) as pool:

        def answer_new_tokens():
            for index, token in tokens(ledger).items():
                if index not in calls:
                    calls[index] = [pool.submit(elsewhere, complete_branch, token, name) for name in "ab"]
            return len(calls) == 60

        wait_until(answer_new_tokens, PATIENCE)
    counted = [[name for name, call in zip("ab", calls[index], strict=True) if call.result()] for index in range(60)]
    assert Counter(map(len, counted)) == {1: 60}
    assert outputs(run_id) == [name for (name,) in counted if keep_results]
    assert len(ledger.entries("submit")) == 60
    check_invariants()


@pytest.mark.parametrize(
    "options",
    [{}, {"handler": submit_async, "per_slot": 4}, {"concurrency_key": "provider"}],
    ids=["plain", "async", "shared"],
)
def test_pending_branches_fill_a_cap_and_never_pass_it(rig, ledger, options):
    rig.worker(pool="threads", slots=4)
    runs = [dispatch(range(20), max_concurrency=5, **options) for _ in range(1 + ("concurrency_key" in options))]
    total, answered = 20 * len(runs), set()
    while len(answered) < total:
        entries = ledger.wait_for("submit", min(len(answered) + 5, total))
        if not answered:
            let_workers_catch_up()
        waiting = [entry.token for entry in ledger.entries("submit") if entry.token not in answered]
        assert len(waiting) <= 5, entries
        assert complete_branch(waiting[0])
        answered.add(waiting[0])
    assert [len(outputs(run_id)) for run_id in runs] == [20] * len(runs)
    wait_until(lambda: not Share.objects.exists(), PATIENCE)


def test_a_failed_run_gives_back_its_shared_places_when_its_branches_time_out(rig, ledger):
    rig.worker()
    shared = {"max_concurrency": 2, "concurrency_key": "provider"}
    failed = dispatch([{}, {"timeout": 2}], **shared)
    ledger.wait_for("submit", 2)
    assert fail_branch(tokens(ledger)[0], "no")
    later = dispatch([0, 1], **shared)
    ledger.wait_for("submit", 2, run=later)
    assert workflow_status(failed).progress.running == 0


def test_pending_branches_need_no_slot_and_outlive_their_worker(rig, ledger):
    worker = rig.worker(slots=1)
    run_id = dispatch([{}] * 50 + [{"timeout": 2}], max_attempts=1, mode="all_settled")
    ledger.wait_for("submit", 51)
    wait_for_callbacks(run_id)
    worker.kill()
    assert all(complete_branch(tokens(ledger)[index], index) for index in range(50))
    rig.worker()
    assert outputs(run_id) == list(range(50))
    assert workflow_status(run_id).progress.failed == 1
    check_invariants()


@pytest.mark.on_databases("mariadb")
@pytest.mark.parametrize("keep_results", [True, False])
def test_an_old_snapshot_neither_hides_a_branch_nor_lets_it_count_twice(rig, ledger, keep_results):
    rig.worker(pool="threads", slots=3)
    with isolation_level("repeatable read"), transaction.atomic():
        Group.objects.exists()
        run_id = elsewhere(lambda: dispatch([{}, {}, {"wait": "go"}], keep_results=keep_results))
        ledger.wait_for("submit", 3)
        elsewhere(let_workers_catch_up)
        assert elsewhere(complete_branch, tokens(ledger)[0], "first")
        assert [complete_branch(tokens(ledger)[index], index) for index in (0, 1, 2, 2)] == [False, True, True, False]
    ledger.open_gate("go")
    assert outputs(run_id) == ["first", 1, 2] * keep_results
    check_invariants()


@pytest.mark.on_databases("postgres", "mariadb")
def test_an_answer_that_wins_a_race_from_an_old_snapshot_leaves_no_work_for_a_cancel_to_wait_for(rig, ledger):
    rig.worker(slots=1)
    race = workflow("w").for_each("items", submit, mode="first_success", max_concurrency=1).wait_for_signal("go")
    run_id = race.dispatch({"items": [{}] * 9})
    wait_for_callbacks(run_id)
    with isolation_level("repeatable read"), transaction.atomic():
        assert complete_branch(tokens(ledger)[0], "first")
    wait_until(lambda: workflow_status(run_id).status == "waiting", PATIENCE)
    cancel_workflow(run_id)
    wait_until(lambda: workflow_status(run_id).status == "cancelled", PATIENCE)
    check_invariants()
