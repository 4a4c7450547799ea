import contextvars
import copy
import heapq
import itertools
import json
import math
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import uuid4

import pytest
from django.contrib.auth.models import User
from django.db import connection
from django.test.utils import CaptureQueriesContext

from django_queuety.models import Value, WorkflowRun
from django_queuety.testing import drain
from queuety_celery import (
    END,
    LimitExceeded,
    UnstorableValue,
    UsageError,
    current,
    retry_workflow,
    workflow,
    workflow_branches,
    workflow_result,
    workflow_status,
)

from ..support.handlers import echo, scripted, step
from ..support.runs import run

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("ledger")]

EVERYTHING = [
    *(None, True, 2**80, -(2**63), math.nan, math.inf, 1.0, 1e20, "nul\0", "日本語 😀 \ud800", "%s %(x)s ' \" \\ \n ;"),
    *(b"\0\xff", {"b": 1, "a": 2, 3: 3, "3": 4, "$:date": 5, "A": 6}, [[], {}]),
    *(datetime(2030, 1, 2, 3, 4, 5, 6), datetime(2030, 1, 2, tzinfo=UTC), date(2030, 1, 2), time(3, 4)),
    *(timedelta(-1, 2, 3), Decimal("0.10"), uuid4()),
]


def copy_input(state):
    return {"copied": state["given"]}


def outputs(**by_step):
    return {"scripts": {name: {"output": output} for name, output in by_step.items()}}


@pytest.mark.parametrize("times", [1, 100], ids=["one page", "several pages"])
def test_every_kind_of_value_comes_back_equal_as_state_item_and_output(times):
    given = EVERYTHING * times
    keyed = {f"key\0{n}": value for n, value in enumerate(EVERYTHING)}
    ended = run(workflow("w").then(copy_input).for_each("copied", echo), {"given": given, **keyed})
    state = workflow_result(ended.id)
    results = state["copied_results"]["results"]
    assert ascii([result["item"] for result in results]) == ascii(given)
    assert ascii([result["output"] for result in results]) == ascii(given)
    assert ascii({key: state[key] for key in keyed}) == ascii(keyed)


def test_outputs_merge_by_top_level_key_and_none_changes_nothing():
    flow = workflow("w").then(step, name="a").then(step, name="b").then(step, name="c")
    scripts = outputs(a={"x": {"deep": 1}, "y": 1}, b={"x": {"other": 2}}, c=None)
    assert run(flow, scripts | {"kept": 0}).state == scripts | {"kept": 0, "x": {"other": 2}, "y": 1}


def test_a_step_that_returns_a_list_fails_at_once_and_says_what_to_return(ledger):
    ended = run(workflow("w").then(step), outputs(step=[1, 2]))
    assert "type list. Return a dict" in ended.error
    assert ledger.starts().total() == 1


def test_a_jump_skips_steps_and_is_not_stored():
    flow = workflow("w").then(step, name="a").then(step, name="b").then(step, name="c").then(step, name="d")
    ended = run(flow, outputs(a={"_next_step": "c"}, c={"_next_step": END, "c": 1}))
    assert (ended.status, list(ended.state)) == ("completed", ["scripts", "c"])


def test_a_jump_works_for_the_longest_name():
    far = "я" * 200
    flow = workflow("w").then(step, name="a").then(step, name="skipped").then(step, name=far)
    assert list(run(flow, outputs(a={"_next_step": far})).state) == ["scripts", far]


def pops(state):
    return {"popped": [*state.get("popped", []), heapq.heappop(state["heap"])]}


def test_a_change_that_gets_past_the_guard_does_not_reach_later_steps():
    assert run(workflow("w").then(pops).then(pops), {"heap": range(200)}).state["popped"] == [0, 0]


@pytest.mark.parametrize("target", ["nowhere", 1, ["a"]])
def test_a_jump_to_an_unknown_step_fails_the_run_and_lists_the_steps(target):
    ended = run(workflow("w").then(step, name="a").then(step, name="b"), outputs(a={"_next_step": target}))
    assert ended.status == "failed"
    assert "not a step of this workflow. Use END or one of: a, b." in ended.error


def shrink(state, for_each):
    rest = state["items"][1:]
    return {"items": rest, "totals": [*state["totals"], for_each["total"]], "_next_step": "again" if rest else None}


def test_jumping_back_starts_a_fresh_fan_out_with_new_keys(ledger):
    ended = run(
        workflow("w").for_each("items", scripted, reducer=shrink, name="again"), {"items": [1, 2, 3], "totals": []}
    )
    assert ended.state["totals"] == [3, 2, 1]
    assert len({entry.key for entry in ledger.entries("start")}) == 6
    assert [branch.item for branch in workflow_branches(ended.id, "again")] == [3]


def mutate_top(state):
    state["x"] = 1


def mutate_deep(state):
    state["rows"][0]["tags"].append(1)


def mutate_aggregate(state):
    state["rows_results"]["results"][0]["output"]["tags"].append(1)


@pytest.mark.parametrize("handler", [mutate_top, mutate_deep, mutate_aggregate])
def test_changing_the_state_raises_and_says_to_return_the_value(handler):
    ended = run(workflow("w").for_each("rows", echo).then(handler), {"rows": [{"tags": []}] * 40})
    assert "return the new value" in ended.error


def uses_plain_tools(state):
    mine = copy.deepcopy(state)
    mine["rows"][0]["n"] = -1
    return {"dumped": json.dumps(state["rows"]), "is_list": isinstance(state["rows"], list), "mine": mine["rows"][0]}


def test_state_values_behave_as_dicts_and_lists():
    rows = [{"n": n} for n in range(100)]
    state = run(workflow("w").then(uses_plain_tools), {"rows": rows}).state
    assert state == {"rows": rows, "dumped": json.dumps(rows), "is_list": True, "mine": {"n": -1}}


leak = contextvars.ContextVar("leak", default="clean")


def dirties_everything(state, item, index):
    seen = (leak.get(), list(item))
    leak.set("dirty")
    item.append("dirty")
    if index == 0 and current().attempt == 1:
        raise ValueError
    return seen


def test_an_attempt_has_its_own_item_and_context_variables():
    ended = run(workflow("w").for_each("items", dirties_everything), {"items": [[]] * 400})
    assert [result["output"] for result in ended.state["items_results"]["results"]] == [["clean", []]] * 400


def user_names(state):
    return {"names": User.objects.order_by("username").values_list("username", flat=True)}


def users(state):
    return {"pages": [{"owner": user} for user in User.objects.all()]}


def test_a_queryset_of_values_is_a_list_and_a_model_instance_is_refused():
    user = User.objects.create(username="ada")
    assert run(workflow("w").then(user_names)).state == {"names": ["ada"]}
    ended = run(workflow("w").then(users, name="plan"))
    assert ended.error.endswith("pages[0].owner is a User: pass its primary key")
    assert next(workflow_branches(ended.id, "plan")).attempts == 1
    with pytest.raises(UnstorableValue, match="user is a User: pass its primary key"):
        workflow("w").then(step).dispatch({"user": user})


@pytest.mark.parametrize(("state", "error"), [([1], UsageError), ({1: "a"}, UnstorableValue)])
def test_the_state_must_be_a_mapping_with_str_keys(state, error):
    with pytest.raises(error, match="must be"):
        workflow("w").then(step).dispatch(state)


def test_a_key_that_nobody_reads_is_never_loaded():
    run_id = workflow("w").then(step).for_each("items", echo).dispatch({"items": [1], "big": "x" * 10_000})
    with CaptureQueriesContext(connection) as queries:
        drain()
        status = workflow_status(run_id)
        assert "big" in status.state
    big_digest = Value.objects.get(text__startswith='"xxx').digest
    assert not [query for query in queries if "FROM queuety_value" in query["sql"] and big_digest in query["sql"]]
    with CaptureQueriesContext(connection) as queries:
        assert len(status.state["big"]) == 10_000
    assert big_digest in queries[0]["sql"]


def test_too_many_items_fail_the_step_and_a_retry_works_once_the_limit_is_raised(settings):
    settings.QUEUETY = {"MAX_ITEMS": 2}
    ended = run(workflow("w").for_each("items", echo), {"items": [1, 2, 3]})
    assert "3 items, more than QUEUETY['MAX_ITEMS']" in ended.error
    settings.QUEUETY = {"MAX_ITEMS": 3}
    retry_workflow(ended.id)
    drain()
    assert workflow_result(ended.id)["items_results"]["succeeded"] == 3


def endless(state):
    return {"numbers": itertools.count()}


def hundred_bytes(state, item, index):
    return "x" * 100


def test_the_size_limit_holds_for_dispatch_and_outputs_but_not_for_aggregates(settings):
    settings.QUEUETY = {"MAX_VALUE_BYTES": 1000}
    with pytest.raises(LimitExceeded, match=r"big is larger than QUEUETY\['MAX_VALUE_BYTES'\]"):
        workflow("w").then(step).dispatch({"big": "x" * 1000})
    assert not WorkflowRun.objects.exists()
    assert "numbers is larger than QUEUETY['MAX_VALUE_BYTES']" in run(workflow("w").then(endless)).error
    ended = run(workflow("w").for_each("items", hundred_bytes), {"items": range(50)})
    assert len(ended.state["items_results"]["results"]) == 50


def quotes(state, item, index):
    return '"' * item


def test_a_value_past_the_databases_own_limit_names_that_limit():
    # Nine million bytes as text, and twice that once escaped: past MariaDB's default of 16 MiB.
    ended = run(workflow("w").for_each("items", quotes), {"items": [4_500_000]})
    if connection.vendor == "mysql":
        assert "max_allowed_packet" in ended.error
    else:
        assert len(ended.state["items_results"]["winner"]["output"]) == 4_500_000


def test_a_long_list_is_not_bound_by_the_databases_packet_size():
    rows = ["x" * 100_000] * 200
    assert run(workflow("w").then(copy_input), {"given": rows}).state["copied"] == rows


def test_an_endless_loop_is_stopped(settings, ledger):
    settings.QUEUETY = {"MAX_TRANSITIONS": 5}
    ended = run(workflow("w").then(step), outputs(step={"_next_step": "step"}))
    assert "QUEUETY['MAX_TRANSITIONS']" in ended.error
    assert ledger.starts().total() == 5
