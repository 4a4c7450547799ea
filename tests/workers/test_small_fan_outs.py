"""A few branches with one attempt each: one slot runs them if they are quick, and many if not."""

from queuety_celery import workflow

from ..support.handlers import scripted
from ..support.ledger import wait_until
from ..support.recovery import outputs

# Without sweeps, only the slots themselves can call for others.
NO_SWEEPS = {"LEASE_SECONDS": 3600, "SWEEP_SECONDS": 3600}


def quick_unless_scripted(state, item, index):
    return scripted(state, item, index) if isinstance(item, dict) else item


flow = workflow("small").for_each("items", quick_unless_scripted, max_attempts=1)


def test_quick_ones_take_one_message_and_slow_ones_still_reach_every_slot(make_rig, ledger):
    worker = make_rig(QUEUETY=NO_SWEEPS).worker(pool="threads", slots=4)
    outputs(flow.dispatch({"items": range(8)}))

    def takes_one_message():
        before = worker.log.count("] received")
        assert outputs(flow.dispatch({"items": range(4)})) == [0, 1, 2, 3]
        return worker.log.count("] received") == before + 1

    wait_until(takes_one_message)
    slow = flow.dispatch({"items": [{"wait": "go"}] * 4})
    ledger.wait_for("start", 4)
    ledger.open_gate("go")
    assert outputs(slow) == [0, 1, 2, 3]


def test_slots_that_end_together_close_the_step_without_a_sweep(make_rig, ledger):
    make_rig(QUEUETY=NO_SWEEPS).worker(slots=4)
    for gate in map(str, range(25)):
        run_id = flow.dispatch({"items": [{"wait": gate}] * 4})
        ledger.wait_for("start", 4, run=run_id)
        ledger.open_gate(gate)
        assert outputs(run_id) == [0, 1, 2, 3]
