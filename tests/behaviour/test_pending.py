"""Branches that return `Pending`, and that something outside completes."""

import re
from datetime import timedelta

import pytest
from django.contrib.auth.models import Group
from django.db import transaction
from django.db.models import F

from django_queuety.models import Handoff, Range, Share, WorkflowRun
from django_queuety.pruning import delete_runs
from django_queuety.sources import rows
from django_queuety.testing import drain, fake_current
from queuety_celery import (
    END,
    AttemptTimeout,
    InvalidOutput,
    Pending,
    UnstorableValue,
    UsageError,
    cancel_workflow,
    complete_branch,
    current,
    fail_branch,
    pause_workflow,
    resume_workflow,
    retry_workflow,
    start_workflow,
    update_workflow,
    workflow,
    workflow_branches,
    workflow_result,
    workflow_status,
)
from queuety_celery.records.branches import HandedOff
from queuety_celery.records.refs import digest
from queuety_celery.records.tokens import Address
from queuety_celery.status.lookup import load_run

from ..support.command import queuety
from ..support.handlers import step
from ..support.invariants import check_invariants
from ..support.ledger import Ledger
from ..support.pending import HOUR, submit, submit_async, submit_chunk, tokens
from ..support.runs import Slots, in_batches, run, statuses

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("ledger")]
PAST_THE_TIMEOUT = timedelta(seconds=HOUR + 5)
overlapping = workflow("pending_overlap").for_each("items", submit).register()


@pytest.fixture(autouse=True)
def _invariants(db):
    yield
    check_invariants(finished=False)


def fan_out(items, handler=submit, **options):
    return run(workflow("w").for_each("items", handler, **options), {"items": items}).id


def outputs(run_id):
    drain()
    return [entry["output"] for entry in workflow_result(run_id, 0)["items_results"]["results"]]


def token_of(run_id, index):
    return Address(run_id, 1, index).token(load_run(run_id).key)


def answers_itself(state, item, index):
    Ledger().note("answers", counted=[complete_branch(current().token, name) for name in ("first", "second")])
    if item == "raise":
        raise ConnectionError("the reply to the submission was lost")
    return Pending(HOUR)


def undo(state):
    Ledger().note("undo", seen=[entry["output"] for entry in state["items_results"]["results"]])


def unsent(state):
    return Group.objects.filter(name__startswith="new")


def marks_as_sending(state, group, index):
    group.name = "sending"
    group.save()
    return Pending(HOUR)


def note_undo(state):
    Ledger().note("undo")


def raises_for_some(state, items):
    if any(item % 16 == 0 for item in items):
        raise ConnectionError
    return [Pending(HOUR)] * len(items)


def at_its_cap(**options):
    flow = workflow("w").for_each("items", submit, max_concurrency=3, **options)
    slots = Slots(flow.dispatch({"items": range(10)}), enforces_limits=True)
    for index in range(3):
        slots.report(slots.claim(), HandedOff(index, HOUR))
    return slots


@pytest.mark.parametrize("options", [{}, {"handler": submit_async}, {"handler": submit_chunk, "chunk_size": 2}])
def test_answers_in_any_order_become_the_outputs(ledger, options):
    run_id = fan_out([0, {"result": "at once"}, 2], **options)
    status = workflow_status(run_id)
    assert statuses(run_id) == ["running", "succeeded", "running"]
    assert (status.status, status.blocked.reason, status.progress.running) == ("running", "callback", 2)
    assert complete_branch(tokens(ledger)[2], {"text": "\N{BIRTHDAY CAKE}"})
    assert complete_branch(tokens(ledger)[0], timedelta(days=1))
    assert outputs(run_id) == [timedelta(days=1), "at once", {"text": "\N{BIRTHDAY CAKE}"}]
    assert not Handoff.objects.exists()


@pytest.mark.parametrize("keep_results", [True, False])
def test_only_the_first_answer_counts(ledger, keep_results):
    run_id = fan_out([0, 1], keep_results=keep_results)
    first, last = tokens(ledger).values()
    assert [complete_branch(first, 1), complete_branch(first, 2), fail_branch(first, "no")] == [True, False, False]
    assert workflow_status(run_id).progress.succeeded == 1
    assert [complete_branch(last, 3), complete_branch(last, 4)] == [True, False]
    assert outputs(run_id) == ([1, 3] if keep_results else [])


@pytest.mark.parametrize("keep_results", [True, False])
@pytest.mark.parametrize("item", ["return", "raise"])
def test_an_answer_counts_before_the_handler_has_ended(ledger, item, keep_results):
    run_id = fan_out([item], answers_itself, keep_results=keep_results)
    assert [entry.counted for entry in ledger.entries("answers")] == [[True, False]]
    assert outputs(run_id) == ["first"] * keep_results


@pytest.mark.parametrize("is_success", [True, False])
def test_an_early_answer_outlives_a_lost_worker(is_success):
    slots = Slots(workflow("w").for_each("items", submit, mode="all_settled").dispatch({"items": [0]}))
    leased, token = slots.claim(), token_of(slots.run_id, 0)
    assert complete_branch(token, "\N{BIRTHDAY CAKE}") if is_success else fail_branch(token, "no", {"code": 7})
    slots.lose(leased)
    (branch,) = workflow_branches(slots.run_id)
    expected = ("succeeded", "\N{BIRTHDAY CAKE}", None) if is_success else ("failed", None, {"code": 7})
    assert (branch.status, branch.output, branch.details) == expected


def test_a_timeout_fails_the_attempt_and_the_next_has_the_same_token(ledger):
    run_id = fan_out([0], max_attempts=2, backoff=[1])
    drain(advance=timedelta(seconds=HOUR - 5))
    assert len(ledger.entries("submit")) == 1
    drain(advance=timedelta(seconds=10))
    first, second = ledger.entries("submit")
    assert (first.token, second.attempt) == (second.token, 2)
    drain(advance=PAST_THE_TIMEOUT)
    (branch,) = workflow_branches(run_id)
    assert (workflow_status(run_id).status, branch.error_type, branch.attempts) == ("failed", "AttemptTimeout", 2)
    assert not complete_branch(first.token)


def test_each_branch_has_its_own_timeout():
    run_id = fan_out([{"timeout": 300}, {"timeout": 100}, {"timeout": 200}], mode="all_settled", max_attempts=1)
    drain(advance=timedelta(seconds=150))
    assert statuses(run_id) == ["running", "failed", "running"]
    drain(advance=timedelta(seconds=100))
    assert statuses(run_id) == ["running", "failed", "failed"]


def test_an_answer_counts_during_the_backoff(ledger):
    run_id = fan_out([0], backoff=[HOUR])
    (token,) = tokens(ledger).values()
    assert [fail_branch(token, "busy", retry=True), fail_branch(token, "busy", retry=True)] == [True, False]
    assert workflow_status(run_id).blocked.reason == "backoff"
    assert complete_branch(token, "after all")
    assert (outputs(run_id), len(ledger.entries("submit"))) == (["after all"], 1)


def test_a_failed_run_still_takes_answers_and_a_retry_repeats_only_the_failure(ledger):
    run_id = fan_out([0, 1, 2])
    given = tokens(ledger)
    assert fail_branch(given[0], "bad\0codec", {"codec": "x"})
    failed = next(workflow_branches(run_id))
    assert (failed.error_type, failed.details, failed.attempts) == ("CallbackFailed", {"codec": "x"}, 1)
    assert workflow_status(run_id).status == "failed"
    assert complete_branch(given[1], 1)
    retry_workflow(run_id)
    drain()
    assert [entry.index for entry in ledger.entries("submit")] == [0, 1, 2, 0]
    assert complete_branch(given[0], 0) and complete_branch(given[2], 2)
    assert outputs(run_id) == [0, 1, 2]


def test_a_start_is_skipped_while_a_failed_run_has_pending_branches(ledger):
    start_workflow("pending_overlap", {"items": [0, 1]}, overlap="skip")
    drain()
    fail_branch(tokens(ledger)[0], "no")
    assert start_workflow("pending_overlap", {"items": [0, 1]}, overlap="skip") is None
    complete_branch(tokens(ledger)[1])
    assert start_workflow("pending_overlap", {"items": [0, 1]}, overlap="skip")


@pytest.mark.parametrize("max_attempts", [1, 3])
def test_a_pending_branch_holds_a_place_even_from_a_batch(ledger, monkeypatch, max_attempts):
    in_batches(monkeypatch, 10)
    run_id = fan_out(range(30), max_concurrency=3, max_attempts=max_attempts)
    answered = set()
    while waiting := set(tokens(ledger).values()) - answered:
        assert len(waiting) == min(3, 30 - len(answered))
        token = min(waiting)
        assert complete_branch(token)
        answered.add(token)
        drain()
    assert len(outputs(run_id)) == 30


def test_the_pending_branches_of_a_chunk_share_a_place(ledger):
    fan_out(range(20), submit_chunk, chunk_size=3, max_concurrency=2)
    for index in range(3):
        assert len(tokens(ledger)) == 6
        complete_branch(tokens(ledger)[index])
        drain()
    assert len(tokens(ledger)) == 9


def test_a_report_that_has_not_been_counted_keeps_its_place():
    slots = Slots(workflow("w").for_each("items", submit, max_concurrency=1).dispatch({"items": range(5)}))
    slots._store_report(slots.claim(), (HandedOff(0, HOUR),), offer=False)
    update_workflow(slots.run_id, backoff=[1])  # it supplies the step, and counts no reports
    assert slots.take() is None
    assert slots.claim() is None


def test_a_race_supersedes_the_branches_that_are_still_pending(ledger):
    run_id = fan_out(range(4), mode="quorum", quorum=2)
    assert [complete_branch(tokens(ledger)[index], index) for index in (3, 1, 0)] == [True, True, False]
    assert (outputs(run_id), statuses(run_id)) == ([1, 3], ["superseded", "succeeded"] * 2)
    check_invariants()


def test_a_cancel_stops_waiting(ledger):
    run_id = fan_out([0, 1])
    cancel_workflow(run_id)
    assert (workflow_status(run_id).status, statuses(run_id)) == ("cancelled", ["pending"] * 2)
    assert not complete_branch(tokens(ledger)[0])
    assert not Handoff.objects.exists() and not Share.objects.exists()


def test_a_compensation_waits_for_answers_and_timeouts(ledger):
    run_id = run(workflow("w").for_each("items", submit).compensate_with(undo), {"items": [0, 1]}).id
    cancel_workflow(run_id)
    assert complete_branch(tokens(ledger)[1], "made")
    drain()
    assert (workflow_status(run_id).blocked.reason, ledger.entries("undo")) == ("callback", [])
    drain(advance=PAST_THE_TIMEOUT)
    assert (workflow_status(run_id).status, ledger.entries("undo")[0].seen) == ("cancelled", ["made"])
    assert len(ledger.entries("submit")) == 2


def test_a_paused_run_takes_answers_and_goes_on_when_it_is_resumed(ledger):
    run_id = fan_out([0])
    pause_workflow(run_id)
    assert complete_branch(tokens(ledger)[0], 1)
    assert workflow_status(run_id).status == "paused"
    resume_workflow(run_id)
    assert outputs(run_id) == [1]


def test_the_answer_for_a_plain_step_is_checked_and_merged_like_its_return_value(ledger):
    run_id = run(workflow("w").then(submit).then(step), {}).id
    (token,) = tokens(ledger).values()
    with pytest.raises(InvalidOutput, match="Return a dict"):
        complete_branch(token, [1])
    with pytest.raises(UnstorableValue):
        complete_branch(token, {"lock": object()})
    assert complete_branch(token, {"text": "x" * 100_000, "_next_step": END})
    assert workflow_result(run_id, 0) == {"text": "x" * 100_000}


def test_a_childs_token_cannot_be_made_from_its_key(ledger):
    run_id = run(workflow("w").for_each("items", workflow("child").then(submit)), {"items": [0]}).id
    (entry,) = ledger.entries("submit")
    assert workflow_status(run_id).blocked.cause == "callback"
    with pytest.raises(UsageError):
        complete_branch(Address(entry.run, 1, 0).token(load_run(entry.run).key))
    assert complete_branch(entry.token, {"done": True})
    assert outputs(run_id) == [{"done": True}]


def test_an_answer_is_rolled_back_with_its_transaction(ledger):
    run_id = fan_out([0])
    with transaction.atomic():
        assert complete_branch(tokens(ledger)[0], "lost")
        transaction.set_rollback(True)
    assert complete_branch(tokens(ledger)[0], "kept")
    assert outputs(run_id) == ["kept"]


def test_a_token_that_is_not_ours_is_refused(ledger):
    run_id = fan_out([0, 1])
    token = tokens(ledger)[0]
    assert re.fullmatch(r"[0-9a-f-]+", token)
    moved = token.replace("-1-0-", "-1-1-")[:-6]
    for wrong in (None, "", "\0", token[:-1], f"{token}\n", token.upper(), moved + digest(moved)[:6]):
        with pytest.raises(UsageError, match="not the token of a branch"):
            complete_branch(wrong)
    assert statuses(run_id) == ["running"] * 2


def test_an_answer_for_a_pruned_run_does_not_count(ledger):
    run_id = fan_out([0, 1])
    cancel_workflow(run_id)
    WorkflowRun.objects.update(finished_at=F("finished_at") - 1e7, report_due=None)
    assert "Deleted 1 run" in queuety("prune", "--older-than", "1").out
    assert not complete_branch(tokens(ledger)[0])


def test_a_row_that_stopped_matching_is_not_skipped_after_a_timeout():
    Group.objects.create(name="new")
    run_id = run(workflow("w").for_each(rows(unsent), marks_as_sending), {}).id
    drain(advance=PAST_THE_TIMEOUT)
    assert [(branch.status, branch.error_type) for branch in workflow_branches(run_id)] == [
        ("failed", "AttemptTimeout")
    ]


def test_an_atomic_handler_cannot_be_pending():
    (branch,) = workflow_branches(fan_out([0], atomic=True))
    assert (branch.error_type, branch.attempts) == ("InvalidOutput", 1)
    assert "atomic handler cannot return Pending" in branch.error_message


@pytest.mark.parametrize("timeout", [None, 0, -1, True, "60", float("nan"), float("inf"), timedelta()])
def test_a_timeout_is_some_time(timeout):
    with pytest.raises(InvalidOutput, match="timeout of Pending"):
        Pending(timeout)


def test_pendings_with_the_same_timeout_are_equal():
    assert len({Pending(5), Pending(5.0), Pending(6)}) == 2


def test_a_chunk_has_no_single_token():
    with fake_current(token="t", indexes=[4, 5]), pytest.raises(UsageError, match="tokens"):
        assert current().tokens == ["t-4", "t-5"]
        _ = current().token


def test_an_answer_frees_a_shared_place_while_no_worker_runs():
    slots = at_its_cap(concurrency_key="provider")
    complete_branch(token_of(slots.run_id, 0))
    slots.engine.process(slots.run_id)
    assert Range.objects.filter(state="offered").exists()
    assert slots.claim().first == 3


def test_pending_branches_go_on_under_a_key_that_is_added_in_flight():
    slots = at_its_cap()
    update_workflow(slots.run_id, max_concurrency=8, concurrency_key="provider")
    assert Range.objects.filter(state="offered").exists()
    assert slots.claim().first == 3
    assert Share.objects.get().held > 3


def test_a_parents_compensation_waits_for_a_childs_pending_branch(ledger):
    flow = workflow("w").for_each("items", workflow("child").then(submit)).compensate_with(note_undo)
    run_id = run(flow, {"items": [0]}).id
    cancel_workflow(run_id)
    drain()
    assert not ledger.entries("undo")
    assert complete_branch(ledger.entries("submit")[0].token)
    drain()
    assert (workflow_status(run_id).status, len(ledger.entries("undo"))) == ("cancelled", 1)


@pytest.mark.parametrize(("retried", "attempts"), [(ConnectionError, 1), (AttemptTimeout, 2)])
def test_retry_on_applies_to_a_timeout(ledger, retried, attempts):
    fan_out([0], retry_on=(retried,), backoff=[1])
    drain(advance=PAST_THE_TIMEOUT)
    assert len(ledger.entries("submit")) == attempts


def test_chunks_that_return_pending_show_that_there_is_no_outage():
    run_id = fan_out(range(400), raises_for_some, chunk_size=8, mode="all_settled")
    assert {branch.attempts for branch in workflow_branches(run_id) if branch.index % 16} == {1}


def test_a_success_follows_an_early_request_for_a_retry():
    slots = Slots(workflow("w").for_each("items", submit).dispatch({"items": [0]}))
    leased, token = slots.claim(), token_of(slots.run_id, 0)
    assert [fail_branch(token, "busy", retry=True), fail_branch(token, "busy", retry=True)] == [True, False]
    assert complete_branch(token, "done")
    slots.report(leased, HandedOff(0, HOUR))
    assert outputs(slots.run_id) == ["done"]


def test_a_repeated_request_for_a_retry_is_not_charged_to_an_attempt_that_never_started():
    slots = Slots(workflow("w").for_each("items", submit, max_attempts=2, backoff=[0]).dispatch({"items": [0]}))
    slots.report(slots.claim(), HandedOff(0, HOUR))
    fail_branch(token_of(slots.run_id, 0), "busy", retry=True)
    second = slots.claim()
    fail_branch(token_of(slots.run_id, 0), "busy", retry=True)
    slots.report(second)
    assert statuses(slots.run_id) == ["pending"]


def test_a_paused_race_takes_no_more_answers_than_it_needs(ledger):
    pause_workflow(fan_out([0, 1], mode="first_success"))
    assert [complete_branch(token) for token in tokens(ledger).values()] == [True, False]


def test_failures_outside_a_slot_are_logged_without_their_tokens(ledger, caplog):
    fan_out([0, 1], mode="all_settled", max_attempts=1)
    fail_branch(tokens(ledger)[0], "bad codec")
    drain(advance=PAST_THE_TIMEOUT)
    assert "branch 0: attempt 1 of 1 failed with CallbackFailed" in caplog.text
    assert "branch 1: attempt 1 of 1 failed with AttemptTimeout" in caplog.text
    assert not any(token in caplog.text for token in tokens(ledger).values())


@pytest.mark.parametrize("has_slow_hook", [False, True])
def test_the_timeouts_of_a_failed_step_still_pass(ledger, has_slow_hook):
    flow = workflow("w").for_each("items", submit, max_attempts=1)
    run_id = run(flow.on_failure(submit) if has_slow_hook else flow, {"items": [0, {"timeout": 60}]}).id
    fail_branch(tokens(ledger)[0], "no")
    drain(advance=timedelta(seconds=100))
    assert statuses(run_id) == ["failed"] * 2


def test_a_failed_run_is_not_deleted_while_it_has_pending_branches(ledger):
    run_id = fan_out([0, 1])
    fail_branch(tokens(ledger)[0], "no")
    assert "wait for an answer" in str(delete_runs([run_id]))
    assert complete_branch(tokens(ledger)[1])


def submits_to_a_provider_that_goes_down(state, item, index):
    ledger = Ledger()
    submitted, refused = ledger.entries("submit"), len(ledger.entries("refused"))
    if len(submitted) >= 30 and refused < 100:
        ledger.note("refused")
        if refused % 4 == 0:  # it still finishes the jobs that it has
            complete_branch(submitted[refused // 4].token)
        raise ConnectionError
    ledger.note("submit", token=current().token)
    return Pending(HOUR)


def test_answers_for_earlier_branches_do_not_hide_an_outage(ledger):
    run_id = fan_out(range(60), submits_to_a_provider_that_goes_down, mode="all_settled", backoff=[0])
    assert len(ledger.entries("refused")) == 100
    assert sorted(statuses(run_id)) == ["running"] * 35 + ["succeeded"] * 25
