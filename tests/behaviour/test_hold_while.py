"""`hold_while`: a function of the project's that keeps a step from starting branches."""

from contextlib import contextmanager
from datetime import timedelta

import pytest
from celery import shared_task

from django_queuety.models import FailedAttempt, Range, Share, StepRun
from django_queuety.testing import drain
from queuety_celery import (
    DefinitionError,
    RetryAfter,
    cancel_workflow,
    chord,
    current,
    paged,
    retry_branches,
    update_workflow,
    workflow,
    workflow_history,
    workflow_stats,
    workflow_status,
)
from queuety_celery.backend import get_backend
from queuety_celery.records.branches import Checked

from ..support import handlers, holds
from ..support.admin import field, press, text, url
from ..support.command import queuety
from ..support.holds import attempts_used, reason, served, unless_open
from ..support.invariants import check_invariants
from ..support.ledger import Ledger
from ..support.runs import Slots, run

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("ledger", "a_worker")]

ANSWERS = {"an error": KeyError("lag"), "RetryAfter": RetryAfter(5), "True": True, "False": False, "nothing": ""}


def answers(state):
    if isinstance(answer := ANSWERS[state["answer"]], Exception):
        raise answer.with_traceback(None)
    return answer


def always(state):
    return "Never."


def for_three_checks(state):
    Ledger().note("check")
    return "Not yet." if len(Ledger().entries("check")) <= 3 else None


async def asynchronous(state):
    pass


@contextmanager
def noting(attempt):
    Ledger().note("middleware")
    yield


@shared_task
def a_task(item):
    Ledger().append({"event": "served", "items": [item]})


class HeldOtherwise:
    def config(self):
        return {"hold_while": always}

    def handle(self, state):
        assert current()


def flow(handler=holds.call, items="items", hold_while=unless_open, **options):
    return workflow("w").for_each(items, handler, "out", hold_while=hold_while, **options)


def age_the_answer(seconds):
    step = StepRun.objects.get()
    StepRun.objects.update(checked_at=step.checked_at - timedelta(seconds=seconds))


@pytest.mark.parametrize(
    ("built", "expected"),
    [
        (flow(), range(5)),
        (flow(holds.call_async, per_slot=3), range(5)),
        (flow(holds.call_for_chunk, chunk_size=2, atomic=True), range(5)),
        (flow(items=paged(holds.read_from_the_service)), range(5)),
        (flow(a_task), range(5)),
        (flow(max_concurrency=1, rate_limit="1/h", max_attempts=1), range(5)),
        (workflow("w").then(holds.call_once, hold_while=unless_open), [0]),
        (workflow("w").parallel([holds.call_once] * 2, hold_while=unless_open), [0, 0]),
        (workflow("parent").then(flow()), range(5)),
    ],
    ids=["plain", "async", "chunks", "a source", "a task", "limited", "then", "parallel", "a child"],
)
def test_nothing_starts_until_it_lets_go_and_waiting_costs_nothing(ledger, built, expected):
    held = run(built, {"items": range(5), "count": 5})
    assert (held.status, held.blocked.cause, ledger.entries("served")) == ("running", "held", [])
    assert held.notice.endswith("is held: The <b>gate</b> is shut.") and not held.blocked.needs_person
    assert not Range.objects.exists()
    ledger.open_gate("open")
    drain()
    assert (workflow_status(held.id).status, served(ledger)) == ("completed", list(expected))
    assert not FailedAttempt.objects.exists()
    check_invariants(strict=True)


def test_under_drain_it_is_asked_again_at_once_inside_the_middleware(ledger, settings):
    settings.QUEUETY = {"MIDDLEWARE": [f"{__name__}.noting"]}
    ended = run(flow(hold_while=for_three_checks), {"items": range(2)})
    assert (ended.status, attempts_used(ended.id)) == ("completed", {1})
    events = [(entry.event, entry.index) for entry in ledger.entries()]
    assert events[:8] == [("middleware", None), ("check", None)] * 4


def test_it_is_asked_once_for_the_whole_step_and_running_branches_finish():
    slots = Slots(flow().dispatch({"items": range(100)}))
    check = slots.claim()
    assert check.is_check and slots.claim() is None
    slots.report(check, Checked(0, None))
    running = [slots.claim(), slots.claim()]
    assert not any(leased.is_check for leased in running)

    age_the_answer(4.6)
    check, beside_it = slots.claim(), slots.claim()
    assert check.is_check and beside_it.has_branches
    slots.report(check, Checked(0, "Wait."))
    assert slots.take() is None and slots.claim() is None
    for leased in (*running, beside_it):
        slots.leave(leased, *slots.successes(leased))
    assert slots.take() is None and slots.claim() is None
    assert (workflow_status(slots.run_id).progress.succeeded, reason(slots.run_id)) == (3, "held")
    check_invariants(finished=False)


def test_no_branch_starts_on_an_old_answer_while_the_check_hangs_and_a_lost_check_holds():
    slots = Slots(flow().dispatch({"items": range(100)}))
    slots.report(slots.claim(), Checked(0, None))
    age_the_answer(4.6)
    check = slots.claim()
    age_the_answer(1.3)
    assert slots.claim() is None and slots.take() is None
    slots.lose(check)
    assert "failed with WorkerLost" in workflow_status(slots.run_id).blocked.message
    retry_branches(slots.run_id)
    slots.report(slots.claim(), Checked(0, None))
    assert slots.claim().has_branches


@pytest.mark.parametrize(
    ("answer", "shown"),
    [
        ("an error", "Its hold_while failed with KeyError: 'lag'"),
        ("RetryAfter", "Its hold_while failed with RetryAfter"),
        ("True", "It returned a bool. Return a sentence"),
        ("False", None),
        ("nothing", None),
    ],
)
def test_if_it_raises_the_step_is_held_and_shows_the_error(answer, shown, caplog):
    status = run(flow(hold_while=answers), {"items": [1], "answer": answer})
    assert status.status == ("running" if shown else "completed")
    assert shown is None or (status.blocked.reason == "held" and shown in status.blocked.message)
    assert ("its hold_while failed with KeyError" in caplog.text) == (answer == "an error")


def test_it_shows_everywhere_as_text(admin_client):
    run_id = run(flow(), {"items": [1]}).id
    assert "The &lt;b&gt;gate&lt;/b&gt; is shut." in admin_client.get(url("change", run_id)).text
    assert "Run now" in text(admin_client, url("change", run_id))
    assert "held: Step 'call' is held: The <b>gate</b> is shut." in queuety("status", run_id).out
    stats = workflow_stats()
    assert (stats.held, stats.queues["celery"][:3]) == ({"w": {"held": 1}}, (0, 0, 1))


@pytest.mark.parametrize("how", ["python", "command", "admin"])
def test_it_can_be_lifted(admin_client, how):
    run_id = run(flow(), {"items": [1]}).id
    if how == "python":
        update_workflow(run_id, hold_while=None)
    elif how == "command":
        assert "must be a module-level function" in queuety("update", run_id, "--hold-while", "os:getcwd").error
        assert queuety("update", run_id, "--hold-while", "none").code == 0
    else:
        shown = {"initial-hold_while": field(admin_client, url("limits", run_id), "hold_while")}
        press(admin_client, url("limits", run_id), hold_while="", **shown)
    drain()
    assert workflow_status(run_id).status == "completed"


def test_it_can_be_set_on_a_run_in_flight(ledger):
    run_id = flow(hold_while=None).dispatch({"items": range(9)})
    drain(until=lambda: len(served(ledger)) == 3)
    update_workflow(run_id, hold_while=always)
    drain()
    assert (served(ledger), reason(run_id)) == ([0, 1, 2], "held")
    assert workflow_history(run_id)[0].details == {"hold_while": f"{__name__}:always"}


def test_a_check_that_was_taken_just_before_it_was_lifted_holds_nothing():
    slots = Slots(flow().dispatch({"items": range(3)}))
    check = slots.claim()
    update_workflow(slots.run_id, hold_while=None)
    slots.report(check, Checked(0, "Wait."))
    assert reason(slots.run_id) is None and slots.claim().has_branches


def test_as_a_default_it_holds_no_hook_or_compensation(ledger):
    built = workflow("w", hold_while=unless_open).then(handlers.step, hold_while=None).compensate_with(holds.call_once)
    run_id = run(built.for_each("items", holds.call).on_cancel(holds.call_once), {"items": [7]}).id
    cancel_workflow(run_id)
    drain()
    assert (workflow_status(run_id).status, served(ledger)) == ("cancelled", [0, 0])


def test_a_held_step_keeps_no_place_under_a_shared_cap():
    slots = Slots(flow(max_concurrency=1, concurrency_key="k").dispatch({"items": range(9)}), enforces_limits=True)
    slots.report(slots.claim(), Checked(0, "Wait."))
    assert not Share.objects.exists()
    assert get_backend().shared_store.read(lambda reader: reader.run(slots.run_id)).due_at


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: flow(hold_while=lambda state: None), "A lambda cannot be imported"),
        (lambda: flow(hold_while=asynchronous), "must be a plain def"),
        (lambda: flow(hold_while=holds.call), r"must take \(state\)"),
        (lambda: flow(hold_while="app.checks.is_night"), "must be a module-level function"),
        (lambda: chord([a_task.s(1)], hold_while=unless_open), r"does not apply to chord\(\)"),
        (lambda: flow(flow()), "hold_while does not apply to the child workflow"),
        (
            lambda: workflow("w", hold_while=unless_open).parallel([HeldOtherwise, handlers.step]),
            "differ in hold_while",
        ),
    ],
)
def test_a_wrong_one_is_refused(build, message):
    with pytest.raises(DefinitionError, match=message):
        build()


def test_a_check_does_not_hide_a_handler_that_is_missing():
    slots = Slots(flow().dispatch({"items": range(3)}))
    StepRun.objects.update(missing_since=1)
    slots.report(slots.claim(), Checked(0, None))
    assert reason(slots.run_id) == "missing_handler"


def test_a_sentence_is_renewed_also_while_the_only_branch_waits_for_its_backoff():
    slots = Slots(flow(backoff=[3600]).dispatch({"items": [1, 2]}))
    slots.report(slots.claim(), Checked(0, None))
    first = slots.claim()
    age_the_answer(5)
    check, second = slots.claim(), slots.claim()
    for leased in (first, second):
        slots.fail(leased)
    slots.report(check, Checked(0, "Wait."))
    retry_branches(slots.run_id, [])
    slots.report(slots.claim(), Checked(0, None))
    assert reason(slots.run_id) == "backoff"


def test_a_check_does_not_use_up_the_turn_at_a_shared_cap():
    slots = Slots(flow(max_concurrency=1, concurrency_key="k").dispatch({"items": range(9)}), enforces_limits=True)
    check = slots.claim()
    assert Share.objects.get().turn_began_at is None
    slots.report(check, Checked(0, None))
    assert slots.claim() and Share.objects.get().turn_began_at


def test_when_time_is_advanced_it_ends_no_backoff_early_and_is_not_asked_without_end(ledger):
    fails_once = flow(handlers.scripted, hold_while=for_three_checks, backoff=[7200]).warn_after(minutes=10)
    late = fails_once.must_complete_within(hours=1).dispatch({"items": [{"fail": 1}]})
    drain(advance=timedelta(minutes=90))
    assert "deadline" in workflow_status(late).error
    held = flow().dispatch({"items": [1]})
    drain(advance=timedelta(days=3))
    assert len(ledger.entries("check", run=held)) < 40


def test_a_check_that_is_on_offer_when_the_step_ends_does_not_keep_a_later_cancel_waiting():
    slots = Slots(flow().wait_for_signal("go").dispatch({"items": [1, 2]}))
    slots.report(slots.claim(), Checked(0, None))
    first = slots.claim()
    age_the_answer(5)
    check, second = slots.claim(), slots.claim()
    slots.report(check, Checked(0, "Wait."))
    age_the_answer(5)
    for leased in (first, second):
        slots.succeed(leased)
    cancel_workflow(slots.run_id)
    drain()
    assert workflow_status(slots.run_id).status == "cancelled"
    check_invariants(strict=True)
