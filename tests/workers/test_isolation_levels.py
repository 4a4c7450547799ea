"""atomic=True in a project at REPEATABLE READ or SERIALIZABLE. Our own rows never cost an attempt or an item."""

import pytest
from django.conf import settings
from django.contrib.auth.models import Group
from django.db import connection

from queuety_celery import workflow, workflow_result
from testproject.backfill.models import Account

from ..support import handlers
from ..support.controlled import points
from ..support.isolation import isolation_level
from ..support.recovery import (
    ENDLESS_LEASE,
    LEASE,
    PATIENCE,
    SHORT_LEASE,
    check_at_rest,
    check_unharmed,
    failed_attempts,
    outputs,
)

pytestmark = pytest.mark.on_databases("postgres", "mariadb")
# At SERIALIZABLE MariaDB keeps no snapshot: every read locks.
LEVELS = ["repeatable read", "serializable"] if settings.TEST_DATABASE == "postgres" else ["repeatable read"]


@pytest.fixture(autouse=True, params=LEVELS)
def level(request, transactional_db):
    with isolation_level(request.param):
        yield request.param


def read_then_insert(state, script, index):
    Group.objects.exists()  # takes the snapshot, on a table that no branch writes
    handlers.follow(script)
    Account.objects.create(points=index)
    return index


def dispatch(items, handler=read_then_insert, **options):
    flow = workflow("isolated").for_each("items", handler, name="scripted", atomic=True, **{"backoff": [0], **options})
    return flow.dispatch({"items": items})


@pytest.mark.parametrize("mode", ["all", "all_settled"])
def test_independent_inserts_each_take_one_attempt(make_rig, ledger, mode):
    make_rig(QUEUETY=ENDLESS_LEASE).worker(slots=2)
    run_id = dispatch([{"wait": "go"}] * 100, mode=mode)
    ledger.wait_for("start", 2)
    ledger.open_gate("go")
    check_unharmed(run_id, ledger, 100)
    assert points() == list(range(100))
    check_at_rest(ledger)


def test_items_that_fail_once_are_each_inserted_once(make_rig, ledger):
    make_rig(QUEUETY=ENDLESS_LEASE).worker(slots=4)
    run_id = dispatch([{"fail": 1, "sleep": 0.01}] * 100, backoff=[1])
    succeeded = outputs(run_id)
    assert points() == succeeded == list(range(100))
    assert ledger.starts() == dict.fromkeys(range(100), 2)
    assert failed_attempts(run_id) == [(index, 1, "ValueError") for index in range(100)]
    check_at_rest(ledger)


@pytest.mark.parametrize(
    ("options", "winners"),
    [({"mode": "first_success"}, 1), ({"mode": "quorum", "quorum": 3}, 3)],
    ids=["race", "quorum"],
)
def test_exactly_the_winners_commit_though_all_took_their_snapshots_before_the_first_did(
    make_rig, ledger, options, winners
):
    make_rig(QUEUETY=ENDLESS_LEASE).worker(pool="threads", slots=5)
    run_id = dispatch([{"wait": "go"}] * 5, **options)
    ledger.wait_for("start", 5)
    ledger.open_gate("go")
    won = outputs(run_id)
    check_at_rest(ledger)
    assert points() == won and len(won) == winners
    assert ledger.starts() == dict.fromkeys(range(5), 1)
    assert failed_attempts(run_id) == []


def test_a_handler_that_outlasts_several_renewals_of_its_lease_commits(make_rig, ledger):
    make_rig(QUEUETY=SHORT_LEASE).worker(slots=2)
    run_id = dispatch([{"sleep": LEASE + 1}, {}, {}], max_attempts=1)
    check_unharmed(run_id, ledger, 3)
    assert points() == [0, 1, 2]
    check_at_rest(ledger)


def look_twice(state, item, index):
    before = Group.objects.count()
    handlers.follow({"wait": "added"})
    with connection.cursor() as cursor:
        cursor.execute("SHOW transaction_isolation" if connection.vendor == "postgresql" else "SELECT @@tx_isolation")
        return [cursor.fetchone()[0].lower().replace("-", " "), before, Group.objects.count()]


def test_the_handler_keeps_the_isolation_that_the_project_chose(make_rig, ledger, level):
    make_rig(QUEUETY=ENDLESS_LEASE).worker(slots=2)
    run_id = dispatch([1, 2], look_twice)
    ledger.wait_for("start", 2)
    Group.objects.create(name="added meanwhile")
    ledger.open_gate("added")
    assert outputs(run_id) == [[level, 0, 0]] * 2
    assert failed_attempts(run_id) == []


def insert_total(state, for_each):
    Account.objects.create(points=1000 + len(for_each["results"]))


def insert_last(state):
    Group.objects.exists()
    Account.objects.create(points=2000)


def test_an_atomic_reducer_and_step_follow_the_fan_out(make_rig, ledger):
    make_rig(QUEUETY=ENDLESS_LEASE).worker(slots=2)
    flow = workflow("isolated", atomic=True, max_attempts=1)
    flow = flow.for_each("items", read_then_insert, reducer=insert_total).then(insert_last)
    run_id = flow.dispatch({"items": [{"sleep": 0.02}] * 20})
    workflow_result(run_id, PATIENCE)
    assert points() == [*range(20), 1020, 2000]
    assert failed_attempts(run_id) == []
