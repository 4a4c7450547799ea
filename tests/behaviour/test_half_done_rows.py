"""A row that stops matching after a call that had it raised: nobody knows that its work was finished."""

import asyncio

import pytest

from django_queuety.models import FailedAttempt
from django_queuety.sources import rows
from django_queuety.testing import drain
from queuety_celery import (
    RetryAfter,
    retry_failed,
    retry_workflow,
    skip_branches,
    workflow,
    workflow_branches,
    workflow_status,
)

from ..keyed.models import Numbered
from ..support.big_inputs import SETTLED, counts, items_of
from ..support.invariants import check_invariants
from ..support.ledger import Ledger
from ..support.runs import Slots, run

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("ledger")]

NEW, SENDING, SENT = range(3)


@pytest.fixture(autouse=True)
def _eight_new_rows():
    Numbered.objects.bulk_create(Numbered(id=key) for key in range(1, 9))


def new_rows(state):
    return Numbered.objects.filter(changes=NEW)


def send_all(state, instances):
    keys = [instance.pk for instance in instances]
    Numbered.objects.filter(pk__in=keys).update(changes=SENDING)
    for key in keys:
        if key == 2 and not Ledger().is_open("mended"):
            Numbered.objects.filter(pk__in=state.get("deletes", ())).delete()
            raise RetryAfter(5) if state.get("defers") else ValueError("bad row")
        Numbered.objects.filter(pk=key).update(changes=SENT)


def send(state, instance, index):
    send_all(state, [instance])


async def send_for_ever(state, instance, index):
    await Numbered.objects.filter(pk=instance.pk).aupdate(changes=SENDING)
    await asyncio.Event().wait()


def sending(chunk_size=None, **options):
    return workflow("w").for_each(rows(new_rows), send_all if chunk_size else send, chunk_size=chunk_size, **options)


def errors(run_id):
    return {one.item: (one.error_type, one.error_message) for one in workflow_branches(run_id, status="failed")}


def test_it_fails_the_run_with_the_error_of_that_call():
    ended = run(sending())
    assert (ended.status, ended.progress.skipped) == ("failed", 0)
    assert errors(ended.id) == {2: ("ValueError", "bad row")}
    assert "has stopped matching since" in FailedAttempt.objects.get(number=2).traceback
    check_invariants(strict=True)


@pytest.mark.parametrize("keep_results", [True, False])
def test_every_row_of_a_chunk_that_raised_fails_unless_it_is_gone(keep_results):
    ended = run(sending(4, keep_results=keep_results, **SETTLED), {"deletes": [4]})
    assert counts(ended) == ("completed", 8, 4, 3, 1)
    assert errors(ended.id) == dict.fromkeys([1, 2, 3], ("ValueError", "bad row"))
    assert sorted(FailedAttempt.objects.values_list("index", flat=True)) == [0, 1, 2]
    check_invariants(strict=True)


@pytest.mark.parametrize(("chunk_size", "failed"), [(None, [2]), (4, [1, 2, 3, 4])])
def test_retry_after_is_such_an_error(chunk_size, failed):
    ended = run(sending(chunk_size, **SETTLED), {"defers": True})
    assert {key: error_type for key, (error_type, _) in errors(ended.id).items()} == dict.fromkeys(failed, "RetryAfter")


def test_so_is_a_timeout():
    ended = run(workflow("w").for_each(rows(new_rows), send_for_ever, timeout=0.3, per_slot=8, **SETTLED))
    assert counts(ended) == ("completed", 8, 0, 8, 0)
    assert {error_type for error_type, _ in errors(ended.id).values()} == {"AttemptTimeout"}


def test_it_stays_failed_through_retries_until_it_matches_again(ledger):
    first = run(sending(max_attempts=1, **SETTLED))
    ledger.open_gate("mended")
    second = retry_failed(first.id)
    drain()
    assert errors(second) == {2: ("ValueError", "bad row")}
    Numbered.objects.filter(pk=2).update(changes=NEW)
    third = retry_failed(second)
    drain()
    assert items_of(third, "succeeded") == [2]


def test_an_operator_can_skip_it():
    run_id = run(sending()).id
    retry_workflow(run_id)
    drain()
    assert list(errors(run_id)) == [2]
    skip_branches(run_id)
    retry_workflow(run_id)
    drain()
    assert counts(workflow_status(run_id)) == ("completed", 8, 7, 0, 1)


@pytest.mark.parametrize(("has_raised", "status"), [(True, "failed"), (False, "skipped")])
def test_a_lost_worker_is_no_such_error_and_does_not_hide_one(has_raised, status):
    Numbered.objects.exclude(pk=1).delete()
    run_id = sending(backoff=[0], **SETTLED).dispatch()
    drain(until=lambda: workflow_status(run_id).progress.total)
    slots = Slots(run_id)
    if has_raised:
        slots.fail(slots.claim())
    slots.lose(slots.claim())
    Numbered.objects.update(changes=SENDING)
    drain()
    assert items_of(run_id, status) == [1]


def test_with_atomic_the_call_has_left_nothing_so_it_is_skipped():
    run_id = run(sending(atomic=True)).id
    Numbered.objects.filter(pk=2).update(changes=SENT)
    retry_workflow(run_id)
    drain()
    assert counts(workflow_status(run_id)) == ("completed", 8, 7, 0, 1)
