"""`cost` and `cost_limit`: a limit on the sum of what the calls in a time cost."""

import asyncio
import random
import time
from contextlib import contextmanager, suppress
from decimal import Decimal

import pytest
from asgiref.sync import sync_to_async
from celery import shared_task

from django_queuety.models import RateLimit
from django_queuety.sources import rows
from django_queuety.testing import drain
from queuety_celery import (
    DefinitionError,
    current,
    retry_workflow,
    update_workflow,
    workflow,
    workflow_branches,
    workflow_stats,
    workflow_status,
)
from queuety_celery.backend import get_backend
from queuety_celery.definition.options import Options, Rate
from queuety_celery.engine.supply.costs import Account as CostAccount
from queuety_celery.engine.supply.costs import Payment, Spending
from queuety_celery.errors import AttemptTimeout
from queuety_celery.records.branches import HeldBack
from testproject.backfill.models import Account

from ..support import handlers, holds
from ..support.big_inputs import SETTLED, items_of
from ..support.command import queuety
from ..support.invariants import check_invariants
from ..support.runs import Slots, run

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("ledger", "a_worker")]


def accounts(state):
    return Account.objects.all()


def points(state, account):
    return account.points


def does_nothing(state, item, index):
    pass


def inverse(state, item):
    return item if item is None or isinstance(item, str) else Decimal(1) / item


def hangs(state, item):
    time.sleep(60)


@shared_task
def a_task(item):
    pass


def flow(handler=holds.spend, items="items", **options):
    limits = {"cost": holds.its_value, "cost_limit": "100/m", **SETTLED, **options}
    return workflow("w").for_each(items, handler, "out", **limits)


def errors(run_id):
    return [(one.error_type, one.error_message, one.attempts) for one in workflow_branches(run_id, status="failed")]


def account_of(run_id, **options):
    store = get_backend().inline_store
    return CostAccount(store, store.read(lambda reader: reader.step(run_id, 1)), Options(cost_limit="100/m", **options))


@pytest.mark.parametrize("options", [{}, {"handler": holds.spend_async, "per_slot": 4}, {"atomic": True}])
def test_an_item_that_costs_more_than_the_whole_limit_fails_at_once_and_says_so(ledger, options):
    ended = run(flow(**options), {"items": [100, 101, 0, 60]})
    message = "The item costs 101, which is more than the whole cost_limit of 100/m."
    assert errors(ended.id) == [("LimitExceeded", message, 1)]
    assert sorted(entry.cost for entry in ledger.entries("spent")) == [0, 60, 100]
    check_invariants(strict=True)


def test_a_chunk_costs_the_sum_of_its_items_and_is_cut_short_to_fit_the_limit(ledger):
    ended = run(flow(holds.spend_chunk, chunk_size=4), {"items": [40, 101, 50, 30, 10, 10, 10, 10]})
    assert items_of(ended.id, "failed") == [101]
    assert sorted(entry.cost for entry in ledger.entries("spent")) == [30, 40, 90]
    assert {branch.attempts for branch in workflow_branches(ended.id)} == {1}
    check_invariants(strict=True)


def test_the_function_gets_the_instance_of_a_row():
    made = [Account.objects.create(points=count) for count in (5, 500)]
    ended = run(flow(does_nothing, rows(accounts), cost=points, atomic=True), {})
    assert items_of(ended.id, "failed") == [made[1].pk]


def test_a_cost_that_is_no_number_or_cannot_be_worked_out_fails_only_its_item():
    ended = run(flow(does_nothing, cost=inverse), {"items": [4, 0, None, "secret", -1]})
    assert [(kind, attempts) for kind, _, attempts in errors(ended.id)] == [
        ("DivisionByZero", 3),
        *[("InvalidOutput", 1)] * 3,
    ]
    assert "secret" not in str(errors(ended.id))


def test_steps_with_one_rate_key_share_the_limit_and_others_have_their_own():
    first, second = (flow().dispatch({"items": [1]}) for _ in range(2))
    assert all(isinstance(account_of(run_id).pay(70, 0), Payment) for run_id in (first, second))
    payment = account_of(first, rate_key="model").pay(70, 0)
    assert account_of(second, rate_key="model").pay(70, 0) == payment.ends_at
    account_of(first, rate_key="model").refund(payment)
    assert isinstance(account_of(second, rate_key="model").pay(70, 0), Payment)
    assert RateLimit.objects.filter(held_until__gt=payment.ends_at - 1).count() == 3, "pruning must keep them"


def test_a_call_with_no_room_holds_the_step_at_no_cost_until_the_limit_is_raised():
    slots = Slots(flow().dispatch({"items": [70] * 5}), enforces_limits=True)
    leased = slots.claim(size=5)
    assert leased.size == 1
    slots.report(leased, HeldBack(leased.first, time.time() + 60))
    status = workflow_status(slots.run_id)
    assert (status.blocked.reason, status.progress.retrying, slots.claim()) == ("rate_limit", 0, None)
    assert "its cost limit of 100/m" in status.blocked.message
    assert workflow_stats().held == {"w": {"rate_limit": 1}}
    assert queuety("update", slots.run_id, "--cost-limit", "500/m").code == 0
    assert slots.claim().attempts[0][:3] == (0, 1, 0)


def test_the_limit_can_be_lifted_but_not_given_to_a_step_with_no_cost():
    run_id = flow().dispatch({"items": [500]})
    update_workflow(run_id, cost_limit=None)
    drain()
    assert workflow_status(run_id).progress.succeeded == 1
    with pytest.raises(DefinitionError, match="has no cost function"):
        update_workflow(flow(cost=None, cost_limit=None).dispatch({"items": [1]}), cost_limit="5/s")


@pytest.mark.parametrize("seed", range(10))
def test_no_window_is_ever_over_the_limit_and_no_step_is_kept_out(seed):
    dice, rate, text, paid = random.Random(seed), Rate(10_000, 60), None, []
    costs = {"dear": lambda: 10_000, "cheap": lambda: dice.randint(1, 50), "mixed": lambda: dice.randint(1, 4000)}
    wanted, due = {key: cost() for key, cost in costs.items()}, dict.fromkeys(costs, 1000.0)
    while (now := min(due.values())) < 3000:
        key = min(due, key=due.get)
        spending = Spending(text, rate, now)
        if until := spending.refusal(key, wanted[key]):
            assert until > now
        else:
            spending.add(spending.end_of_payment(0.1), wanted[key])
            paid.append((now + dice.uniform(0, 0.1), wanted[key], key))
            wanted[key] = costs[key]()
        due[key], text = (until or now) + dice.uniform(0.01, 0.3), spending.dumps()
    assert all(sum(cost for at, cost, _ in paid if start <= at <= start + 60) <= 10_000 for start, *_ in paid)
    assert all(sum(key == wanting for *_, key in paid) >= 8 for wanting in costs)


def test_tenths_add_up_to_the_whole_limit():
    spending = Spending(None, Rate(0.3, 1), 0)
    for _ in range(3):
        assert spending.refusal("step", 0.1) is None
        spending.add(spending.end_of_payment(0), 0.1)
    assert spending.refusal("step", 0.1)


def test_as_defaults_they_apply_only_to_a_for_each():
    built = workflow("w", cost=holds.its_value, cost_limit="5/s").then(handlers.step).for_each("items", holds.spend)
    assert "whole cost_limit" in run(built, {"items": [6]}).error


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: flow(cost=None), "cost and cost_limit go together"),
        (lambda: flow(cost_limit=None), "cost and cost_limit go together"),
        (lambda: flow(cost_limit="90000"), 'such as "90000/m"'),
        (lambda: flow(cost=accounts), r"must take \(state, item\)"),
        (lambda: flow(a_task), "is a Celery task, which cannot have a cost"),
        (lambda: workflow("w").then(handlers.step, cost=points, cost_limit="1/s"), r"only to for_each\(\)"),
    ],
)
def test_a_wrong_use_is_refused(build, message):
    with pytest.raises(DefinitionError, match=message):
        build()


def test_a_function_that_a_deploy_has_removed_is_not_missed_once_the_limit_is_lifted(monkeypatch):
    run_id = flow().dispatch({"items": [1]})
    monkeypatch.delattr(holds, "its_value")
    drain()
    assert "cannot import tests.support.holds.its_value" in workflow_status(run_id).error
    update_workflow(run_id, cost_limit=None)
    retry_workflow(run_id)
    drain()
    assert workflow_status(run_id).status == "completed"


def test_the_function_has_the_timeout_of_its_step():
    ended = run(flow(cost=hangs, timeout=0.2, max_attempts=1), {"items": [1]})
    assert [kind for kind, *_ in errors(ended.id)] == ["AttemptTimeout"]


def locked_accounts(state):
    return Account.objects.select_for_update()


@pytest.mark.django_db(transaction=True)
def test_a_queryset_that_locks_its_own_rows_can_have_a_cost():
    Account.objects.create(points=5)
    ended = run(flow(does_nothing, rows(locked_accounts), cost=points, atomic=True), {})
    assert (errors(ended.id), ended.progress.succeeded) == ([], 1)


@contextmanager
def auditing(attempt):
    Account.objects.create(points=attempt.index)
    yield


@pytest.mark.parametrize(("dry_run", "written"), [(True, []), (False, [0, 1])])
def test_around_the_cost_of_an_atomic_handler_nothing_is_written(settings, dry_run, written):
    settings.QUEUETY = {"MIDDLEWARE": [f"{__name__}.auditing"]}
    assert run(flow(does_nothing, atomic=True), {"items": [1, 2]}, dry_run=dry_run).progress.succeeded == 2
    assert sorted(Account.objects.values_list("points", flat=True)) == written


async def restore_the_limit(state, item, index):
    """The second branch is in flight until the slot has reported the first, and taken another in its place."""
    run_id = current().run_id
    if index == 0:
        await sync_to_async(update_workflow)(run_id, cost_limit="100/m")
    while index == 1 and not await sync_to_async(items_of)(run_id, "succeeded"):
        await asyncio.sleep(0.01)


def test_a_limit_that_comes_back_while_async_branches_run_applies_to_the_rest():
    run_id = flow(restore_the_limit, per_slot=2, max_attempts=1).dispatch({"items": [1, 1, 1, 101]})
    update_workflow(run_id, cost_limit=None)
    drain()
    assert [kind for kind, *_ in errors(run_id)] == ["LimitExceeded"]
    assert workflow_status(run_id).progress.succeeded == 3


def set_a_timeout(state, item, index):
    update_workflow(current().run_id, timeout=0.2)


def slow_for_two(state, item):
    with suppress(AttemptTimeout):
        time.sleep(60 if item == 2 else 0)
    return item


def test_the_function_has_a_timeout_that_was_set_in_flight():
    ended = run(flow(set_a_timeout, cost=slow_for_two, max_attempts=1), {"items": [1, 2]})
    assert errors(ended.id) == [("AttemptTimeout", "timed out: the attempt passed its timeout of 0.2 s", 1)]
