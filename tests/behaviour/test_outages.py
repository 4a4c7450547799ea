"""A for_each whose calls all fail waits for the service, and keeps its items' attempts."""

import json
import logging
from datetime import timedelta

import pytest
from celery import shared_task
from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.db import DataError, IntegrityError, OperationalError

from django_queuety.models import FailedAttempt, Share, StepRun
from django_queuety.testing import drain
from queuety_celery import (
    DefinitionError,
    Pending,
    PermanentError,
    cancel_workflow,
    paged,
    pause_workflow,
    resume_workflow,
    retry_branches,
    retry_workflow,
    update_workflow,
    workflow,
    workflow_stats,
    workflow_status,
)
from queuety_celery.backend import get_backend
from queuety_celery.engine.steering.fast_forward import skip_waiting
from queuety_celery.records.branches import Failed, Failure

from ..support import holds
from ..support.admin import listed, press, text, url
from ..support.big_inputs import SETTLED, counts, items_of
from ..support.command import queuety
from ..support.holds import attempts_used, outage_seconds, reason, served
from ..support.invariants import check_invariants
from ..support.runs import Slots, in_batches, run

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("ledger", "a_worker")]

DOWN = {"down_from": 0}
ERRORS = {
    "PermanentError": PermanentError("no"),
    "ValueError": ValueError(),
    "JSONDecodeError": json.JSONDecodeError("", "", 0),
    "TypeError": TypeError(),
    "KeyError": KeyError(),
    "AttributeError": AttributeError(),
    "NameError": NameError(),
    "ZeroDivisionError": ZeroDivisionError(),
    "IntegrityError": IntegrityError(),
    "DataError": DataError(),
    "ValidationError": ValidationError("no"),
    "DoesNotExist": User.DoesNotExist(),
    "a mixed group": ExceptionGroup("", [KeyError(), TimeoutError()]),
    "OperationalError": OperationalError(),
    "RuntimeError": RuntimeError(),
    "a group": ExceptionGroup("", [ConnectionError(), TimeoutError()]),
}
SIGNS_OF_AN_OUTAGE = ("OperationalError", "RuntimeError", "a group")


def raises(state, item, index):
    raise ERRORS[state["error"]].with_traceback(None)


def returns_errors(state, items):
    try:
        return holds.call_for_chunk(state, items)
    except ConnectionError as error:
        return [error] * len(items)


def reads_two_pages(state, cursor):
    if cursor == 2:
        raise ConnectionError
    return range(30), (cursor or 0) + 1


def submits_most(state, item, index):
    if item % 4 == 0:
        raise RuntimeError("a bad item")
    return Pending(timeout=3600)


@shared_task(autoretry_for=[ConnectionError], max_retries=0)
def refused_task(item):
    raise ConnectionError


def flow(handler=holds.call, items="items", **options):
    return workflow("w").for_each(items, handler, "out", **{"backoff": [1, 2], **SETTLED, **options})


def held_run(count=100, built=None, **options):
    run_id = (built or flow(**options)).dispatch({"items": range(count), **DOWN})
    drain(until=lambda: reason(run_id) == "outage")
    return run_id


def was_held(caplog):
    return "is held for an outage" in caplog.text


def streak(run_id):
    return get_backend().shared_store.read(lambda reader: reader.step(run_id, 1)).streak


SHAPES = {"items": {"handler": holds.call}, "chunks": {"handler": holds.call_for_chunk, "chunk_size": 2}}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("max_attempts", [2, 3, 30])
def test_retries_that_keep_the_only_slot_busy_do_not_hide_an_outage(ledger, shape, max_attempts):
    built = workflow("w").for_each("items", **SHAPES[shape], backoff=[0], max_attempts=max_attempts, max_concurrency=1)
    run_id = built.dispatch({"items": range(100), **DOWN})
    drain(until=lambda: reason(run_id) == "outage")
    assert reason(run_id) == "outage"
    ledger.open_gate("up")
    drain()
    assert workflow_status(run_id).status == "completed"


def refused_once_and_then_broken(state, item, index):
    raise KeyError if index else ConnectionError


def test_a_mistake_in_the_handler_fails_the_run_early_while_an_outage_is_in_doubt():
    built = workflow("w").for_each("items", refused_once_and_then_broken, backoff=[0], max_batch=1)
    run_id = built.dispatch({"items": range(1000)})
    drain()
    assert "KeyError" in workflow_status(run_id).error and FailedAttempt.objects.count() < 50


def test_a_bad_item_has_its_last_attempt_once_another_has_succeeded(ledger):
    built = workflow("w").for_each("items", holds.call, backoff=[0], max_attempts=2, max_batch=1)
    run_id = built.dispatch({"items": range(1000), "bad": [0, 1]})
    drain()
    assert workflow_status(run_id).status == "failed" and len(ledger.entries("served")) < 20


def refuse(slots, leased):
    failure = Failure("ConnectionError", "refused")
    slots.report(leased, *(Failed(attempt.branch, failure, may_be_outage=True) for attempt in leased.attempts))


@pytest.mark.parametrize("down_from", [0, 7])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mode": "all"},
        {"keep_results": False},
        {"atomic": True},
        {"handler": holds.call_async, "per_slot": 8},
        {"handler": holds.call_for_chunk, "chunk_size": 10},
        {"handler": returns_errors, "chunk_size": 10},
        {"items": paged(holds.read_from_the_service)},
        {"items": paged(holds.read_hundreds), "handler": holds.call_for_chunk, "chunk_size": 30},
    ],
    ids=["plain", "all", "unkept", "atomic", "async", "chunks", "chunks that return", "a source", "a source in chunks"],
)
def test_no_item_fails_or_loses_an_attempt_however_long_the_outage_would_have_outlasted_them(
    ledger, options, down_from
):
    state = {"items": range(300), "count": 300, "down_from": down_from + ("items" in options), "down_for": 60}
    ended = run(flow(**options), state)
    assert counts(ended) == ("completed", 300, 300, 0, 0)
    assert served(ledger) == list(range(300))
    assert attempts_used(ended.id) <= {1}
    assert len(ledger.entries("refused")) == 60
    check_invariants(strict=True)


def test_a_batch_of_quick_items_stops_calling_too(ledger, monkeypatch):
    in_batches(monkeypatch, 1000)
    held_run(2000)
    assert len(ledger.entries("refused")) == 20


def test_it_takes_twenty_calls_and_then_probes_one_item_at_a_time_ever_more_slowly():
    slots = Slots(flow().dispatch({"items": range(1000)}))
    for _ in range(20):
        assert outage_seconds(slots.run_id) is None
        refuse(slots, slots.claim())
    progress = workflow_status(slots.run_id).progress
    assert (progress.retrying, progress.failed, reason(slots.run_id)) == (0, 0, "outage")
    intervals, probed = [], []
    for _ in range(8):
        assert slots.claim() is None and slots.take() is None
        intervals.append(streak(slots.run_id).interval)
        slots.engine.steer(slots.run_id, skip_waiting)
        probe = slots.claim(size=50)
        assert (probe.size, probe.attempts[0].number, slots.claim()) == (1, 1, None)
        probed.append(probe.first)
        refuse(slots, probe)
    assert intervals == [1, 2, 4, 8, 16, 30, 30, 30]
    assert len(set(probed)) == 8 and max(probed) - min(probed) > 900
    check_invariants(finished=False)


def test_a_failure_that_was_counted_just_before_the_last_success_is_given_back_too():
    slots = Slots(flow(backoff=[3600]).dispatch({"items": range(100)}))
    slow = slots.claim()
    refuse(slots, slots.claim())
    slots.succeed(slow)
    for _ in range(20):
        refuse(slots, slots.claim())
    assert StepRun.objects.values_list("queued", "retrying").get() == (21, 0)


def test_items_that_had_just_run_out_of_attempts_get_them_back(ledger):
    ended = run(flow(), {"items": range(7), "down_for": 25, **DOWN})
    assert (counts(ended), attempts_used(ended.id)) == (("completed", 7, 7, 0, 0), {1})
    check_invariants(strict=True)


def test_four_items_are_no_outage_however_often_they_fail(caplog):
    ended = run(flow(max_attempts=10), {"items": range(4), **DOWN})
    assert (ended.progress.failed, was_held(caplog)) == (4, False)


@pytest.mark.parametrize("error", ERRORS)
def test_errors_of_the_item_or_the_code_are_no_sign_of_an_outage(caplog, error):
    ended = run(flow(raises, max_attempts=1, outage_timeout=1), {"items": range(22), "error": error})
    assert (ended.progress.failed, was_held(caplog)) == (22, error in SIGNS_OF_AN_OUTAGE)


@pytest.mark.parametrize(
    ("error", "retry_on", "counts_as_sign"),
    [("KeyError", KeyError, True), ("KeyError", Exception, False), ("RuntimeError", KeyError, False)],
)
def test_a_class_that_retry_on_names_is_one(caplog, error, retry_on, counts_as_sign):
    run(flow(raises, retry_on=retry_on, outage_timeout=1), {"items": range(22), "error": error})
    assert was_held(caplog) == counts_as_sign


def test_lost_workers_are_none():
    slots = Slots(flow().dispatch({"items": range(30)}))
    for _ in range(30):
        slots.lose(slots.claim())
    assert outage_seconds(slots.run_id) is None


@pytest.mark.parametrize(
    "options",
    [{"outage_timeout": 0}, {"mode": "first_success"}, {"mode": "quorum", "quorum": 1}, {"handler": refused_task}],
    ids=["turned off", "first success", "quorum", "a task"],
)
def test_some_steps_are_never_held(caplog, options):
    ended = run(flow(**options), {"items": range(25), **DOWN})
    assert (ended.progress.failed, was_held(caplog)) == (25, False)


def test_the_retries_at_the_end_of_a_run_cause_no_hold_even_if_an_operator_gives_them_new_attempts(caplog):
    slots = Slots(flow(max_attempts=2, backoff=[3600]).dispatch({"items": range(61)}))
    for leased in iter(slots.claim, None):
        if leased.first == 60:
            break
        slots.succeed(leased) if leased.first % 2 else refuse(slots, leased)
    for _ in range(2):
        assert retry_branches(slots.run_id) == 30
        for leased in iter(slots.claim, None):
            refuse(slots, leased)
        assert outage_seconds(slots.run_id) is None
    assert FailedAttempt.objects.count() == 90


@pytest.mark.parametrize(
    "options",
    [{}, {"items": paged(holds.read_hundreds)}, {"handler": holds.call_for_chunk, "chunk_size": 100}],
    ids=["a list", "a source", "chunks"],
)
def test_a_long_stretch_of_bad_items_holds_up_the_rest_briefly_and_ends_as_failures(ledger, monkeypatch, options):
    in_batches(monkeypatch, 200)
    waits, skip = [], skip_waiting

    def noting_holds(txn):
        if txn.step.outage_seconds is not None:
            waits.append(txn.step.streak.interval)
        return skip(txn)

    monkeypatch.setattr("queuety_celery.worker.inline.skip_waiting", noting_holds)
    stop = 400 if "chunk_size" in options else 5100
    state = {"items": range(stop + 400), "count": stop + 400, "bad": [100, stop]}
    ended = run(flow(backoff=[600], **options), state)
    assert 0 < sum(waits) <= 30
    assert items_of(ended.id, "failed") == list(range(100, stop))
    assert served(ledger) == [*range(100), *range(stop, stop + 400)]
    check_invariants(strict=True)


def held_with_all_its_items_cut():
    """Also gives the range of a call that began before the outage, and is still running."""
    slots = Slots(flow(backoff=[0]).dispatch({"items": range(400)}))
    first, *middle, slow = iter(lambda: slots.claim(size=100), None)
    slots.report(first, *(Failed(index, Failure("ConnectionError", "no"), may_be_outage=True) for index in range(20)))
    for leased in middle:
        slots.report(leased)
    assert outage_seconds(slots.run_id) == 0
    return slots, slow


def refuse_all(slots):
    for leased in iter(lambda: slots.claim(size=100), None):
        refuse(slots, leased)


@pytest.mark.parametrize("success", ["from before the outage", "of one probe"])
def test_if_the_service_is_still_down_after_one_success_the_step_is_held_again(success):
    slots, slow = held_with_all_its_items_cut()
    if success == "of one probe":
        slots.report(slow)
        retry_branches(slots.run_id)
        slow = slots.claim()
    slots.succeed(slow)
    assert outage_seconds(slots.run_id) is None
    refuse_all(slots)
    assert (outage_seconds(slots.run_id), workflow_status(slots.run_id).progress.failed) == (0, 0)


@pytest.mark.parametrize("is_good_first", [True, False])
def test_bad_items_that_are_left_when_the_good_ones_have_ended_cause_no_second_hold(is_good_first):
    slots, slow = held_with_all_its_items_cut()
    slots.report(slow)
    retry_branches(slots.run_id)
    slots.succeed(slots.claim())
    given_back, good = slots.claim(size=100), slots.claim(size=100)
    for leased in (good, given_back) if is_good_first else (given_back, good):
        slots.succeed(leased) if leased is good else refuse(slots, leased)
    refuse_all(slots)
    assert counts(workflow_status(slots.run_id)) == ("completed", 400, good.size + 1, 399 - good.size, 0)


def test_with_one_attempt_the_failed_calls_stay_failed_and_the_others_are_spared(ledger):
    ended = run(flow(max_attempts=1), {"items": range(100), "down_for": 23, **DOWN})
    assert counts(ended) == ("completed", 100, 77, 23, 0)
    refused = [entry.items[0] for entry in ledger.entries("refused")]
    assert sorted(refused + served(ledger)) == list(range(100))


def test_after_five_minutes_it_needs_a_person_and_after_its_timeout_failures_count(admin_client, caplog):
    run_id = held_run(30, outage_timeout=400)
    blocked = workflow_status(run_id).blocked
    assert "ServiceDown: connection refused" in blocked.message and not blocked.needs_person
    assert workflow_stats().held == {"w": {"outage": 1}}
    assert workflow_stats().queues["celery"].due == 0
    assert listed(admin_client, needs="any") == []

    drain(until=lambda: outage_seconds(run_id) >= 300)
    assert workflow_status(run_id).blocked.needs_person and listed(admin_client, needs="stuck") == [run_id]
    assert "lasted over five minutes" in text(admin_client, url("change", run_id))
    assert "outage: Step 'call' waits out an outage" in queuety("status", run_id).out
    assert "w outage 1" in " ".join(queuety("stats").out.split())
    drain(until=lambda: outage_seconds(run_id) is None)
    errors = [record.getMessage() for record in caplog.records if record.levelno == logging.ERROR]
    assert [line for line in errors if "outage" in line] == [
        f"Run {run_id} (w): Step 'call' has been held by an outage for five minutes."
    ]

    drain()
    assert (counts(workflow_status(run_id)), attempts_used(run_id)) == (("completed", 30, 0, 30, 0), {3})


def test_the_timeout_can_be_lowered_and_raised_again():
    run_id = held_run(200)
    update_workflow(run_id, outage_timeout=0)
    drain(until=lambda: workflow_status(run_id).progress.retrying >= 30)
    assert reason(run_id) != "outage"
    assert queuety("update", run_id, "--outage-timeout", "7200").code == 0
    drain(until=lambda: reason(run_id) == "outage")
    with pytest.raises(DefinitionError, match="outage_timeout does not apply to step 'call', which is a race"):
        update_workflow(flow(mode="first_success").dispatch({"items": [1]}), outage_timeout=5)


@pytest.mark.parametrize("how", ["python", "admin"])
def test_run_now_probes_at_once(admin_client, how):
    slots = Slots(held_run())
    assert slots.claim() is None
    if how == "python":
        retry_branches(slots.run_id)
    else:
        assert url("look_again", slots.run_id, 1) in admin_client.get(url("change", slots.run_id)).text
        press(admin_client, url("look_again", slots.run_id, 1))
    slots.succeed(slots.claim())
    assert outage_seconds(slots.run_id) is None and slots.claim() and slots.claim()


def test_a_held_step_keeps_no_place_under_a_shared_cap():
    capped = flow(max_concurrency=2, concurrency_key="shared")
    first, second = (Slots(capped.dispatch({"items": range(50)}), enforces_limits=True) for _ in range(2))
    second.engine.steer(second.run_id, lambda txn: None)
    while outage_seconds(first.run_id) is None:
        refuse(first, first.claim())
    assert not Share.objects.filter(run=first.run_id).exists()
    assert second.claim() and second.claim()


def test_a_pause_stops_the_probes_and_does_not_count_towards_the_timeout(ledger):
    run_id = held_run()
    pause_workflow(run_id)
    drain(advance=timedelta(hours=2))
    assert (len(ledger.entries("refused")), outage_seconds(run_id), reason(run_id)) == (20, 0, "paused")
    resume_workflow(run_id)
    ledger.open_gate("up")
    drain()
    assert counts(workflow_status(run_id)) == ("completed", 100, 100, 0, 0)


def test_a_cancel_does_not_wait_for_the_outage():
    run_id = held_run()
    cancel_workflow(run_id)
    assert (workflow_status(run_id).status, workflow_stats().held) == ("cancelled", {})
    check_invariants(strict=True)


def test_a_deadline_still_fails_the_run_and_a_retry_begins_afresh(ledger):
    run_id = held_run(built=flow(backoff=[60]).must_complete_within(minutes=2))
    drain(advance=timedelta(minutes=3))
    assert "deadline" in workflow_status(run_id).error
    assert {entry.attempt for entry in ledger.entries("refused")} == {1}
    ledger.open_gate("up")
    retry_workflow(run_id)
    assert outage_seconds(run_id) is None
    drain()
    assert served(ledger) == list(range(100))


def test_a_parent_says_that_its_child_is_in_an_outage(ledger):
    run_id = held_run(built=workflow("parent").then(flow()))
    assert workflow_status(run_id).blocked.reason == "children"
    ledger.open_gate("up")
    drain()
    assert workflow_status(run_id).status == "completed"


@pytest.mark.parametrize("mode", ["all_settled", "all"])
def test_an_operator_who_goes_on_while_the_service_is_still_down_gets_another_hold(ledger, mode):
    run_id = flow(mode=mode, outage_timeout=5, backoff=[60]).dispatch({"items": range(60), "down_from": 10})
    if mode == "all":
        drain()
        retry_workflow(run_id)
    else:
        drain(until=lambda: workflow_status(run_id).progress.retrying == 50)
    update_workflow(run_id, outage_timeout=3600)
    drain(until=lambda: reason(run_id) == "outage")
    ledger.open_gate("up")
    drain()
    assert counts(workflow_status(run_id)) == ("completed", 60, 60, 0, 0)


def test_a_branch_that_is_handed_off_is_a_call_that_has_worked(caplog):
    run(flow(submits_most), {"items": range(100)})
    assert not was_held(caplog)


def test_a_probe_that_fails_for_its_own_item_is_followed_by_another_at_once():
    slots = Slots(held_run())
    retry_branches(slots.run_id)
    for _ in range(3):
        slots.fail(slots.claim(), permanent=True)
    assert (outage_seconds(slots.run_id), workflow_status(slots.run_id).progress.failed) == (0, 3)


def test_an_outage_times_out_also_when_only_the_read_of_its_source_is_left():
    ended = run(flow(items=paged(reads_two_pages), max_attempts=1), DOWN)
    assert "page 3 of its source could not be read" in ended.error
