"""A run that is making progress on one slot still gets the others, whatever has become of its wake-ups."""

from itertools import pairwise

import pytest

from queuety_celery import cancel_workflow

from ..support.faults import SABOTAGED, Fault, Switches
from ..support.ledger import wait_until
from ..support.recovery import ENDLESS_LEASE, check_at_rest, check_unharmed, fan_out


def test_a_wake_up_that_finds_the_offers_locked_tries_again(make_rig, ledger):
    make_rig(QUEUETY={"SWEEP_SECONDS": 3600}).worker(*SABOTAGED, slots=3)
    Switches(ledger.directory).turn_on(Fault.OFFERS_LOCKED_AT_FIRST)
    run_id = fan_out([{"wait": "go"}] * 3)
    ledger.wait_for("start", 3)
    ledger.open_gate("go")
    check_unharmed(run_id, ledger, 3)
    assert Switches(ledger.directory).strikes(Fault.OFFERS_LOCKED_AT_FIRST) >= 2


@pytest.mark.parametrize("pool", ["prefork", "threads", "gevent"])
def test_wake_ups_that_are_lost_while_one_slot_goes_on_are_replaced(make_rig, ledger, pool):
    def starts_overlap():
        return ("start", "start") in pairwise(entry.event for entry in ledger.entries())

    make_rig(QUEUETY=ENDLESS_LEASE).worker(*SABOTAGED, pool=pool)
    switches = Switches(ledger.directory)
    switches.turn_on(Fault.DROP_MESSAGES)
    run_id = fan_out([{"sleep": 0.1}] * 200)
    ledger.wait_for("end", 3)
    switches.turn_off(Fault.DROP_MESSAGES)
    assert switches.strikes(Fault.DROP_MESSAGES) and not starts_overlap()
    wait_until(lambda: starts_overlap() or len(ledger.entries("end")) > 100)
    assert starts_overlap()
    cancel_workflow(run_id)
    check_at_rest(ledger)
