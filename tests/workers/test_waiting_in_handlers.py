"""workflow_result in a handler, where waiting would take the slot that the other run needs."""

import pytest

from queuety_celery import workflow, workflow_result

from ..support import handlers, nested_waits
from ..support.recovery import PATIENCE, outputs, wait_for_end

inner = workflow("inner").then(handlers.step)


def dispatch_and_wait(state, item, index):
    handlers.follow({"wait": "all slots are taken"})
    return workflow_result(inner.dispatch())


def test_handlers_that_wait_in_every_slot_fail_and_free_the_worker(rig, ledger):
    rig.worker(slots=2)
    run_id = workflow("outer").for_each("items", dispatch_and_wait, max_attempts=1).dispatch({"items": [1, 2]})
    ledger.wait_for("start", 2)
    ledger.open_gate("all slots are taken")
    error = wait_for_end(run_id).error
    assert "UsageError" in error and "then(child)" in error
    assert workflow_result(inner.dispatch(), PATIENCE) == {"step": True}


@pytest.mark.parametrize(
    ("handler", "options"),
    [
        (nested_waits.plain, {}),
        (nested_waits.plain, {"atomic": True}),
        (nested_waits.through_asgiref, {}),
        (nested_waits.in_a_thread, {"per_slot": 2}),
    ],
    ids=["plain", "atomic", "sync_to_async", "to_thread"],
)
def test_only_a_run_that_has_not_finished_is_refused(rig, handler, options):
    rig.worker()
    asks = workflow("asks").for_each("items", handler, **options)
    finished = wait_for_end(inner.dispatch()).id
    assert outputs(asks.dispatch({"items": [1], "other": finished})) == [{"step": True}]
    unfinished = workflow("waits").wait_for_signal("never").dispatch()
    for timeout in (None, 3600):
        (output,) = outputs(asks.dispatch({"items": [1], "other": unfinished, "timeout": timeout}))
        assert nested_waits.is_refusal(output), output
