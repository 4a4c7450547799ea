from contextlib import contextmanager

import pytest
from django.contrib.auth.models import Group

from django_queuety.testing import drain
from queuety_celery import (
    PermanentError,
    current,
    retry_workflow,
    workflow,
    workflow_branches,
    workflow_result,
    workflow_status,
)

from ..support import tenants

pytestmark = pytest.mark.django_db
seen = []


@pytest.fixture
def use(settings):
    seen.clear()

    def install(*names):
        settings.QUEUETY = {"MIDDLEWARE": [name if "." in name else f"{__name__}.{name}" for name in names]}

    return install


@contextmanager
def outer(attempt):
    seen.append(f"enter {attempt.step} {attempt.index} {attempt.attempt}")
    try:
        yield
    except Exception as error:
        seen.append(f"saw {type(error).__name__}")
        raise
    seen.append("leave")


class Inner:
    def __init__(self, attempt):
        assert attempt is current()

    def __enter__(self):
        seen.append("inner")

    def __exit__(self, *_):
        seen.append("/inner")


@contextmanager
def swallowing(attempt):
    try:
        yield
    except ValueError:
        seen.append("swallowed")


@contextmanager
def translating(attempt):
    try:
        yield
    except ValueError as error:
        raise PermanentError("hopeless") from error


@contextmanager
def failing_afterwards(attempt):
    yield
    raise KeyError("no such tenant")


def second_time_lucky(state, item, index):
    seen.append("handler")
    if current().attempt == 1:
        raise ValueError("not yet")


def nothing(state, for_each=None):
    pass


def unstorable(state):
    return {"value": object()}


def add_group(state):
    Group.objects.create(name="half done")


lucky = workflow("lucky").for_each("items", second_time_lucky)


def run(flow, **options):
    run_id = flow.dispatch({"items": [0]}, **options)
    drain()
    return run_id


def test_middleware_nests_in_order_around_each_attempt(use):
    use("outer", "Inner")
    run(lucky)
    assert seen == [
        *("enter second_time_lucky 0 1", "inner", "handler", "/inner", "saw ValueError"),
        *("enter second_time_lucky 0 2", "inner", "handler", "/inner", "leave"),
    ]


def test_middleware_wraps_every_kind_of_handler(use):
    use("outer")
    child = workflow("child").then(nothing, name="in_child")
    flow = workflow("kinds").then(nothing, name="plain").compensate_with(add_group).then(child)
    flow = flow.for_each("items", tenants.lazy_groups_async, reducer=nothing, name="fan").then(unstorable)
    run(flow.compensate_on_failure().on_failure(nothing))
    entered = [entry.split()[1] for entry in seen if entry.startswith("enter")]
    assert entered == ["plain", "in_child", "fan", "fan", "unstorable", "add_group", "nothing"]
    assert seen.count("saw UnstorableValue") == 1


@pytest.mark.django_db(databases=["default", "second"])
@pytest.mark.parametrize("handler", [tenants.lazy_groups, tenants.lazy_groups_async])
def test_a_lazy_queryset_is_read_as_the_runs_tenant(settings, handler):
    for name, value in tenants.SETTINGS.items():
        setattr(settings, name, value)
    tenants.create_groups()
    flow = workflow("groups").for_each("items", handler)
    for alias in ("second", "default"):
        (branch,) = workflow_branches(run(flow, context={"tenant": alias}))
        assert branch.output == {"groups": [f"staff of {alias}"]}


def test_swallowing_an_error_does_not_make_the_attempt_succeed(use):
    use("swallowing")
    (branch,) = workflow_branches(run(lucky))
    assert (branch.attempts, seen) == (2, ["handler", "swallowed", "handler"])


def test_middleware_can_raise_another_error(use):
    use("translating")
    (branch,) = workflow_branches(run(lucky))
    assert (branch.status, branch.attempts, branch.error_message) == ("failed", 1, "hopeless")


def test_an_error_in_middleware_fails_the_attempt_and_undoes_an_atomic_handler(use):
    use("failing_afterwards")
    assert "no such tenant" in workflow_status(run(workflow("undone").then(add_group, atomic=True))).error
    assert not Group.objects.exists()


def test_no_handler_runs_without_its_middleware(use):
    use("missing")
    run_id = run(lucky)
    assert f"cannot import {__name__}.missing" in workflow_status(run_id).error
    assert seen == []
    use("outer")
    retry_workflow(run_id)
    drain()
    assert workflow_result(run_id)["items_results"]["succeeded"] == 1
