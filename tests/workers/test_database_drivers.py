"""Where psycopg2 and PyMySQL differ from the drivers that Django prefers. The workers use them in every pass."""

import time

import pytest
from django.conf import settings
from django.db import connection, transaction

from queuety_celery import cancel_workflow, workflow, workflow_result, workflow_status

from ..support import handlers
from ..support.ledger import wait_until
from ..support.recovery import ENDLESS_LEASE, PATIENCE, check_at_rest, check_unharmed, fan_out, let_workers_catch_up
from ..support.servers import MariaDB, private_database

OTHER_DRIVER = {"postgres": "psycopg2", "mariadb": "pymysql"}.get(settings.TEST_DATABASE)


@pytest.fixture(autouse=True)
def _other_driver(monkeypatch):
    monkeypatch.setenv("TEST_DRIVER", OTHER_DRIVER)


def name_driver(state):
    handlers.follow({})
    return {"driver": connection.Database.__name__}


def scalar(sql, *parameters):
    with connection.cursor() as cursor:
        cursor.execute(sql, parameters)
        return cursor.fetchone()[0]


def test_a_worker_on_psycopg2_leaves_no_transaction_open_after_finding_a_run_locked(make_rig):
    make_rig(QUEUETY=ENDLESS_LEASE).worker(slots=1)
    run_id = workflow("timer").then(name_driver).delay(seconds=2).dispatch()
    wait_until(lambda: workflow_status(run_id).status == "waiting", PATIENCE)
    assert workflow_status(run_id).state["driver"] == "psycopg2"
    with transaction.atomic():
        assert cancel_workflow(run_id)
        time.sleep(3)  # the timer comes due, and the sweeper finds the run locked
    older = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND xact_start < %s"
    older += " AND backend_type = 'client backend'"
    for _ in range(3):
        now = scalar("SELECT clock_timestamp()")
        wait_until(lambda now=now: not scalar(older, now), PATIENCE, "the worker to end its transaction")
        time.sleep(0.5)  # a few more sweeps
    with transaction.atomic(), connection.cursor() as cursor:  # as a migration does
        cursor.execute(f"SET LOCAL lock_timeout = '{PATIENCE}s'; LOCK TABLE queuety_run")


@pytest.mark.on_databases("postgres", "mariadb")
def test_missing_tables_say_to_migrate(rig):
    bare = {"postgres": "postgres", "mariadb": "mysql"}[settings.TEST_DATABASE]
    databases = {"default": {**connection.settings_dict, "NAME": bare}}
    for arguments in (["list"], ["status", "1"]):
        command = rig.start("django", "queuety", *arguments, DATABASES=databases)
        assert command.popen.wait(PATIENCE) != 0
        assert "Run `manage.py migrate`" in command.log and "Traceback" not in command.log, command.log


@pytest.mark.on_databases("mariadb")
def test_a_worker_on_pymysql_connects_with_the_ssl_context_in_its_options(make_rig, ledger, monkeypatch):
    with private_database(MariaDB) as server:
        connection.ensure_connection()
        server.execute("ALTER USER site@'127.0.0.1' REQUIRE SSL")  # binds every connection but this one
        monkeypatch.setenv("DJANGO_SETTINGS_MODULE", "tests.support.tls_settings")
        databases = {"default": connection.settings_dict}
        make_rig(QUEUETY=ENDLESS_LEASE).worker(DATABASES=databases)
        assert workflow_result(workflow("tls").then(name_driver).dispatch(), PATIENCE) == {"driver": "pymysql"}
        check_unharmed(fan_out(range(20)), ledger, 20)
        check_at_rest(ledger)


@pytest.mark.on_databases("mariadb")
def test_a_gevent_worker_on_pymysql_keeps_each_connection_in_its_own_thread(make_rig, ledger):
    # PyMySQL uses Python's sockets, and gevent's version of those belongs to the thread that made it.
    worker = make_rig(QUEUETY=ENDLESS_LEASE).worker(pool="gevent", slots=4)
    for _ in range(3):
        check_unharmed(fan_out([{"sleep": 0.05}] * 20), ledger, 20)
        let_workers_catch_up()
    assert "Cannot switch to a different thread" not in worker.log
    check_at_rest(ledger)
