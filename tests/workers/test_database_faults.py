"""Databases that restart or go away, commits that seem to fail, and handlers that mistreat their connection."""

import contextlib
import time
from unittest import mock

import pytest
from celery import chain
from django.conf import settings
from django.contrib.auth.models import Group
from django.db import connection

from django_queuety.models import Branch, WorkflowRun
from queuety_celery import cancel_workflow, chord, workflow
from queuety_celery.backend import get_backend
from queuety_celery.engine.steering import control
from queuety_celery.errors import DatabaseUnavailable
from testproject.environment import service_url

from ..support import celery_tasks, rough_handlers
from ..support.canvas_tasks import CANVAS_TASKS, sent_at_the_gate
from ..support.faults import SABOTAGED, Fault, Switches
from ..support.ledger import wait_until
from ..support.recovery import (
    ENDLESS_LEASE,
    LEASE,
    SHORT_LEASE,
    check_at_rest,
    check_unharmed,
    failed_attempts,
    fan_out,
    got,
    outputs,
)
from ..support.runs import leases
from ..support.servers import LOOPBACK, Postgres, Redis, Relay, private, private_database


@pytest.fixture
def own_postgres(transactional_db):
    with private_database(Postgres) as server:
        yield server


def restart(database, away=0):
    database.stop()
    time.sleep(away)
    database.start()
    connection.close()


def test_crashes_of_the_database_cost_no_attempts(own_postgres, make_rig, ledger):
    make_rig(QUEUETY=ENDLESS_LEASE).worker(slots=3)
    gates = range(100, 500, 100)
    items = [{"sleep": 0.005, "wait": str(index // 100)} for index in range(500)]
    run_id = fan_out(items)
    for passed in gates:
        ledger.open_gate(str(passed // 100 - 1))
        ledger.wait_for("end", passed - 70)
        restart(own_postgres)
    ledger.open_gate("4")
    check_unharmed(run_id, ledger, 500)
    check_at_rest(ledger)


@pytest.mark.parametrize("outage", ["before its call", "during its call", "inside a member"])
def test_a_chord_that_a_worker_starts_waits_for_the_database(own_postgres, make_rig, ledger, outage):
    make_rig(CELERY_RESULT_BACKEND=service_url("redis"), QUEUETY=ENDLESS_LEASE).worker(*CANVAS_TASKS)
    first, event = (celery_tasks.gated, "gated") if outage == "before its call" else (celery_tasks.same, "sending")
    canvas, is_nested = chain(first.s(1), chord([sent_at_the_gate.s()], celery_tasks.same.s())), "member" in outage
    result = chord([canvas])(celery_tasks.same.s()) if is_nested else canvas.delay()
    ledger.wait_for(event)
    own_postgres.stop()
    ledger.open_gate("go")
    restart(own_postgres, away=2)
    assert got(result) == ([[1]] if is_nested else [1])
    assert len(ledger.entries("sending")) == 1


def test_an_outage_in_a_cancel_does_not_make_a_run_that_was_put_off_seem_unreadable(own_postgres):
    run_id = fan_out(range(3))
    WorkflowRun.objects.update(problem="An older worker cannot read it.")
    cancel = control.cancel

    def cancel_after_a_crash(txn):
        own_postgres.stop()
        own_postgres.start()
        return cancel(txn) and txn.db.steps(run_id)

    with mock.patch.object(control, "cancel", cancel_after_a_crash), pytest.raises(DatabaseUnavailable):
        cancel_workflow(run_id)
    connection.close()
    assert cancel_workflow(run_id) and WorkflowRun.objects.get().error is None


@pytest.mark.every_database
def test_an_outage_longer_than_the_lease_costs_no_attempts(make_rig, ledger):
    rig = make_rig(QUEUETY=SHORT_LEASE)
    with contextlib.ExitStack() as stack:
        if connection.vendor == "sqlite":
            databases = {"default": {**connection.settings_dict, "OPTIONS": {"timeout": 0.1}}}
            stop, start = (lambda sql=sql: connection.cursor().execute(sql) for sql in ("BEGIN IMMEDIATE", "ROLLBACK"))
        else:
            relay = stack.enter_context(Relay(service_url(settings.TEST_DATABASE)))
            databases = {"default": {**connection.settings_dict, "HOST": LOOPBACK, "PORT": relay.port}}
            stop, start = relay.stop, relay.start
        # The idle one is always ready to take the other's branches, and to reach the database first.
        rig.worker("-Q", rig.queue("idle"), slots=1, wait=False, DATABASES=databases, QUEUETY={"SWEEP_SECONDS": 0.02})
        rig.worker(DATABASES=databases)
        run_id = fan_out([{"wait": "during"}, {"wait": "after"}, {}])
        ledger.wait_for("start", 2)
        stop()
        ledger.open_gate("during")
        time.sleep(2 * LEASE)
        assert max(leases().values_list("expires_at", flat=True)).timestamp() < time.time()
        start()
        ledger.wait_for("end", index=2)
        time.sleep(LEASE)
        ledger.open_gate("after")
        check_unharmed(run_id, ledger, 3)
        check_at_rest(ledger)


@pytest.mark.timeout(100)  # psycopg's own limit is 130 s
def test_the_heartbeat_does_not_wait_out_its_lease_on_a_server_that_never_answers(transactional_db):
    with Relay(service_url("postgres")) as relay:
        relay.fall_silent()
        with (
            mock.patch.dict(connection.settings_dict, HOST=LOOPBACK, PORT=relay.port),
            pytest.raises(DatabaseUnavailable),
        ):
            get_backend().background_store.read(lambda reader: reader.now())
    assert relay.turned_away


@pytest.mark.every_database
def test_a_commit_whose_acknowledgement_is_lost_counts_once_and_costs_nothing(make_rig, ledger):
    switches = Switches(ledger.directory)
    switches.turn_on(Fault.LOSE_ACKNOWLEDGEMENTS)
    make_rig(QUEUETY=ENDLESS_LEASE).worker(*SABOTAGED)
    for run_id in [fan_out(range(40), max_attempts=1), fan_out(range(40))]:
        check_unharmed(run_id, ledger, 40)
    flaky = fan_out([{"fail": 2}] * 5, backoff=[0])
    assert outputs(flaky) == list(range(5))
    assert failed_attempts(flaky) == [(index, number, "ValueError") for index in range(5) for number in (1, 2)]
    assert switches.strikes(Fault.LOSE_ACKNOWLEDGEMENTS) >= 20
    check_at_rest(ledger)


@pytest.mark.every_database
@pytest.mark.parametrize("pool", ["prefork", "threads", "gevent"])
def test_a_handler_that_mistreats_its_connection_hurts_neither_its_result_nor_the_next_branch(make_rig, ledger, pool):
    make_rig(QUEUETY=ENDLESS_LEASE).worker(pool=pool, slots=1)
    items = [item for misdeed in rough_handlers.MISDEEDS for item in (None, misdeed, None)] * 2
    flow = workflow("rough", max_attempts=1)
    flow = flow.for_each("items", rough_handlers.write_then_misbehave, name="scripted")
    check_unharmed(flow.dispatch({"items": items}), ledger, len(items))
    assert set(Group.objects.values_list("name", flat=True)) == set(map(str, range(len(items))))
    check_at_rest(ledger)


def test_a_two_hour_backoff_survives_a_restart_of_everything(own_postgres, make_rig, ledger):
    with private(Redis) as broker:
        rig = make_rig(broker.url, QUEUETY=ENDLESS_LEASE)
        worker = rig.worker(slots=1)
        run_id = fan_out([{"fail": 1}], backoff=[7200])
        wait_until(lambda: Branch.objects.filter(status="pending").exists())
        inspector = rig.app.control.inspect(timeout=30, limit=1)
        assert list(inspector.scheduled().values()) == list(inspector.reserved().values()) == [[]]
        assert rig.queue_length() == 0

        worker.kill()
        broker.stop()
        restart(own_postgres)
        broker.start()

        worker = rig.worker(*SABOTAGED, slots=1, DATABASE_CLOCK_AHEAD=6900)
        assert outputs(fan_out([{"fail": 1}], backoff=[1])) == [0]  # so timers do fire
        assert ledger.starts(run=run_id) == {0: 1}
        worker.shut_down()
        rig.worker(*SABOTAGED, slots=1, DATABASE_CLOCK_AHEAD=7200)
        assert outputs(run_id) == [0]
        assert failed_attempts(run_id) == [(0, 1, "ValueError")]
        check_at_rest(ledger)
