"""A deploy that changes a handler from async to plain, or back, under runs that were dispatched before it."""

import sys
from unittest import mock

import pytest

from django_queuety.testing import drain
from queuety_celery import retry_workflow, workflow, workflow_status
from testproject.backfill.models import Account

from ..support.controlled import points
from ..support.recovery import failed_attempts, outputs


def now_plain(state, item, index):
    return Account.objects.create(points=item).points


async def now_async(state, item, index):
    return (await Account.objects.acreate(points=item)).points


class NowPlain:
    def handle_item(self, state, item, index):
        return now_plain(state, item, index)


def earlier_release(name):
    """Gives this process the handler as it was: of the other kind, and failing."""

    def was_plain(state, item, index):
        raise ValueError("before the deploy")

    async def was_async(state, item, index):
        raise ValueError("before the deploy")

    class WasAsync:
        async def handle_item(self, state, item, index):
            raise ValueError("before the deploy")

    handler = {"now_plain": was_async, "now_async": was_plain, "NowPlain": WasAsync}[name]
    handler.__name__ = handler.__qualname__ = name
    return mock.patch.object(sys.modules[__name__], name, handler)


@pytest.mark.parametrize("runner", ["prefork", "threads", "drain"])
@pytest.mark.parametrize(
    ("name", "options"),
    [("now_plain", {}), ("now_plain", {"per_slot": 3}), ("NowPlain", {}), ("now_async", {"timeout": 60})],
    ids=["to plain", "to plain from per_slot", "class to plain", "to async"],
)
def test_runs_in_flight_and_retries_use_the_handler_as_it_is_now(rig, runner, name, options):
    with earlier_release(name) as handler:
        flow = workflow("changed").for_each("items", handler, max_attempts=1, **options)
        failed = flow.dispatch({"items": [0, 1]})
        drain()
        assert "before the deploy" in workflow_status(failed).error
        in_flight = flow.dispatch({"items": [2, 3, 4]})
    retry_workflow(failed)
    if runner == "drain":
        drain()
    else:
        rig.worker(pool=runner)
    assert outputs(failed) + outputs(in_flight) == points() == [0, 1, 2, 3, 4]
    assert failed_attempts(in_flight) == []
