"""Databases that answer, but refuse: a read-only server is waited out, and a statement that cannot succeed is not."""

import time

import pytest
from django.conf import settings
from django.db import connection

from queuety_celery import workflow, workflow_branches, workflow_result

from ..support import handlers
from ..support.controlled import act, points
from ..support.recovery import (
    ENDLESS_LEASE,
    PATIENCE,
    check_at_rest,
    check_unharmed,
    fan_out,
    outputs,
    wait_for_end,
)
from ..support.servers import MariaDB, Postgres, private_database

# Except for read_only, a session keeps the value that it began with, as one that reached a standby stays there.
SWITCHES = {
    "postgres": {"default_transaction_read_only": "ALTER DATABASE postgres SET default_transaction_read_only = {}"},
    "mariadb": {"read_only": "SET GLOBAL read_only = {}", "tx_read_only": "SET GLOBAL tx_read_only = {}"},
}.get(settings.TEST_DATABASE, {"none": ""})


@pytest.fixture(params=SWITCHES)
def read_only_spell(request, transactional_db, ledger):
    """Calling it drops every connection, opens the gate "read-only", and refuses writes for three seconds."""
    with private_database(Postgres if settings.TEST_DATABASE == "postgres" else MariaDB, "backfill") as server:

        def spell():
            connection.close()
            server.execute(SWITCHES[request.param].format("ON"))
            server.drop_connections()
            ledger.open_gate("read-only")
            time.sleep(3)
            server.execute(SWITCHES[request.param].format("OFF"))

        yield spell


@pytest.mark.on_databases("postgres", "mariadb")
@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_spell_on_a_read_only_server_costs_nothing_and_needs_no_restart(read_only_spell, make_rig, ledger, pool):
    make_rig(QUEUETY=ENDLESS_LEASE).worker(pool=pool)
    in_flight = fan_out([{"wait": "read-only"}] * 10)
    ledger.wait_for("start", 2)
    timer = workflow("timer").delay(seconds=1).then(handlers.step).dispatch()
    read_only_spell()
    check_unharmed(in_flight, ledger, 10)
    workflow_result(timer, PATIENCE)
    check_unharmed(fan_out(range(10)), ledger, 10)
    check_at_rest(ledger)


@pytest.mark.on_databases("postgres", "mariadb")
def test_atomic_branches_write_once_across_a_spell_on_a_read_only_server(read_only_spell, make_rig, ledger):
    make_rig(QUEUETY=ENDLESS_LEASE).worker()
    flow = workflow("writes").for_each("items", act, atomic=True, max_attempts=20, backoff=[1])
    run_id = flow.dispatch({"items": [{"write": number, "wait": "read-only"} for number in range(10)]})
    ledger.wait_for("start", 2)
    read_only_spell()
    assert outputs(run_id) == points() == list(range(10))


# It goes on "due to statement timeout", but can say "due to user request" if several statements were sent together.
TIMED_OUT = "canceling statement"


def give_text(state, megabytes, index):
    handlers.follow({})
    # PostgreSQL compresses such text, slowly: about a second for 40 MB.
    return " ".join(map(str, range(10**6, 10**6 + megabytes * 125_000)))


@pytest.fixture
def impatient_worker(make_rig):
    databases = {"default": {**connection.settings_dict, "OPTIONS": {"options": "-c statement_timeout=100"}}}
    return make_rig(QUEUETY=ENDLESS_LEASE).worker(slots=1, DATABASES=databases)


@pytest.mark.usefixtures("impatient_worker")
@pytest.mark.parametrize("atomic", [False, True])
def test_an_output_that_can_never_be_stored_in_time_fails_its_run_in_the_words_of_the_database(ledger, atomic):
    flow = workflow("large").for_each("items", give_text, atomic=atomic, max_attempts=1)
    ended = wait_for_end(flow.dispatch({"items": [40]}))
    assert ended.status == "failed" and TIMED_OUT in ended.error
    (branch,) = workflow_branches(ended.id)
    assert branch.status == "failed" and TIMED_OUT in branch.error_message
    assert outputs(fan_out(range(3))) == [0, 1, 2]
    check_at_rest(ledger)


@pytest.mark.usefixtures("impatient_worker")
def test_its_neighbours_in_a_batch_keep_their_results(ledger):
    flow = workflow("large").for_each("items", give_text, mode="all_settled", max_attempts=2, backoff=[0])
    run_id = flow.dispatch({"items": [0] * 50 + [40] + [0] * 10})
    (failure,) = workflow_result(run_id, PATIENCE)["items_results"]["failures"]
    assert failure["index"] == 50 and TIMED_OUT in failure["error_message"]
    assert {count for index, count in ledger.starts().items() if index != 50} == {1}
    check_at_rest(ledger)
