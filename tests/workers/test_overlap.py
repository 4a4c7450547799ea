"""overlap="skip" while a run that has ended still has work running below it."""

import pytest

from queuety_celery import ForEachMode, start_workflow, workflow

from ..support import handlers
from ..support.recovery import ENDLESS_LEASE, check_at_rest, wait_for_end

HANGS, FAILS = {"wait": "go"}, {"permanent": None, "wait": "others have begun"}


def follow_item(state):
    handlers.follow(state["item"])


child = workflow("tenant").then(follow_item)
middle = workflow("tenant").for_each("items", child)
FLOWS = {
    "branches": (workflow("overlap of branches").for_each("items", handlers.scripted), FAILS),
    "children": (workflow("overlap of children").for_each("items", child), FAILS),
    "grandchildren": (workflow("overlap of grandchildren").then(middle), FAILS),
    "losers": (
        workflow("overlap of losers").for_each("items", handlers.scripted, mode=ForEachMode.FIRST_SUCCESS),
        {"wait": "others have begun"},
    ),
}
for flow, _ in FLOWS.values():
    flow.register()


@pytest.mark.every_database
@pytest.mark.parametrize("shape", FLOWS)
def test_no_run_starts_while_anything_of_the_last_one_still_works(make_rig, ledger, shape):
    make_rig(QUEUETY=ENDLESS_LEASE).worker(pool="threads", slots=4)
    flow, deciding = FLOWS[shape]

    def start(**more):
        return start_workflow(flow.name, {"items": [HANGS, deciding], **more}, overlap="skip")

    first = start()
    ledger.wait_for("start", 2)
    ledger.open_gate("others have begun")
    wait_for_end(first)
    assert start() is None

    other = start(region="another")
    ledger.open_gate("go")
    wait_for_end(other)
    check_at_rest(None)
    assert start() > other
