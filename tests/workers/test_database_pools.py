"""The connections that only we use, in projects whose backend has a pool."""

from contextlib import closing
from unittest import mock

import pytest
from dj_db_conn_pool.core import pool_container
from django.conf import settings
from django.db import connection, connections
from django.db.utils import load_backend

from django_queuety.store.pool import Pool
from queuety_celery import workflow

from ..support.backends.recycling.base import spare
from ..support.ledger import wait_until
from ..support.recovery import ENDLESS_LEASE, outputs

on_both = pytest.mark.on_databases("postgres", "mariadb")
POOLING = f"dj_db_conn_pool.backends.{'mysql' if settings.TEST_DATABASE == 'mariadb' else 'postgresql'}"
SESSION = {
    "postgresql": "SELECT pg_backend_pid(), current_setting('idle_in_transaction_session_timeout')",
    "mysql": "SELECT CONNECTION_ID(), @@wait_timeout",
}


def describe_session(state=None, item=None, index=None):
    with connection.cursor() as cursor:
        cursor.execute(SESSION[connection.vendor])
        return list(cursor.fetchone())


@pytest.fixture
def use_backend(transactional_db):
    """Changes this thread's default connection."""
    original = connections["default"]

    def use(engine, **more):
        connections["default"] = load_backend(engine).DatabaseWrapper(original.settings_dict | more, "default")

    yield use
    connection.close()
    connections["default"] = original
    pool_container.dispose()
    pool_container.clear()
    while spare:
        spare.pop().close()


def ask_on_our_own(sql):
    pool = Pool()
    try:
        return pool.use(lambda session: session.rows(sql))[0]
    finally:
        pool.close_idle(0)


@on_both
def test_ours_neither_come_from_the_projects_pool_nor_go_back_to_it(use_backend):
    use_backend(POOLING, POOL_OPTIONS={"POOL_SIZE": 1, "MAX_OVERFLOW": 0})
    with closing(connection):
        projects = describe_session()
    assert ask_on_our_own(SESSION[connection.vendor])[0] != projects[0]
    assert describe_session() == projects


@pytest.mark.on_databases("mariadb")
def test_a_session_that_the_server_has_closed_for_being_idle_is_not_used(transactional_db, settings):
    def is_connected(session_id):
        with connection.cursor() as cursor:
            return cursor.execute("SELECT 1 FROM information_schema.processlist WHERE id = %s", [session_id])

    settings.QUEUETY = {"LEASE_SECONDS": 2}
    pool = Pool()
    (first,) = pool.use(lambda session: session.column("SELECT CONNECTION_ID()"))
    assert is_connected(first)
    wait_until(lambda: not is_connected(first))
    assert pool.use(lambda session: session.column("SELECT CONNECTION_ID()")) != [first]
    pool.close_idle(0)


@on_both
def test_a_pool_of_one_connection_is_left_to_the_handlers(make_rig):
    pooled = {"ENGINE": POOLING, "POOL_OPTIONS": {"POOL_SIZE": 1, "MAX_OVERFLOW": 0, "TIMEOUT": 1}}
    with mock.patch.dict(connection.settings_dict, pooled):
        make_rig(QUEUETY=ENDLESS_LEASE).worker(slots=1)
    for atomic in (False, True):
        flow = workflow("pooled").for_each("items", describe_session, atomic=atomic, max_attempts=1)
        sessions = outputs(flow.dispatch({"items": range(20)}))
        assert sessions == [[sessions[0][0], describe_session()[1]]] * 20


def test_what_a_subclass_of_a_pooling_backend_adds_still_applies(use_backend):
    name = connection.settings_dict["NAME"]
    use_backend("tests.support.backends.vault", NAME="unknown", REAL_NAME=name)
    assert ask_on_our_own("SELECT current_database(), current_setting('application_name')") == (name, "vault")
    assert not pool_container


def test_a_pool_that_is_not_recognised_gets_nothing_back(use_backend):
    projects = describe_session()
    use_backend("tests.support.backends.recycling")
    ask_on_our_own("SELECT 1")
    assert describe_session()[1] == projects[1]
