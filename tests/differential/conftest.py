"""Puts a combination of the matrix in force, in this process and in its workers."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
from django.conf import settings
from django.db import connection, connections
from django.test import override_settings

from benchmarks.distant import relayed
from queuety_celery.backend import get_backend
from testproject.environment import service_url, why_unavailable

from . import probe

BACKENDS = {"nobackend": None, "redisbackend": service_url("redis"), "rpc": "rpc://", "djangodb": "django-db"}
PICKLE = {"CELERY_TASK_SERIALIZER": "pickle", "CELERY_RESULT_SERIALIZER": "pickle", "CELERY_ACCEPT_CONTENT": ["pickle"]}


@contextmanager
def _changed(alias, **changes):
    def disconnect():
        get_backend().close_idle(0)
        connections[alias].close()
        if "pool" in connections[alias].settings_dict["OPTIONS"]:
            connections[alias].close_pool()

    disconnect()
    with mock.patch.dict(connections[alias].settings_dict, changes):
        try:
            yield
        finally:
            disconnect()


def _change_databases(combination, stack):
    database = connection.settings_dict
    if combination.latin1:  # which "second" is, so the two change places
        names = database["NAME"], connections["second"].settings_dict["NAME"]
        stack.enter_context(_changed("default", NAME=names[1]))
        stack.enter_context(_changed("second", NAME=names[0]))
    if combination.distant:
        port = database["PORT"] or {"postgresql": 5432, "mysql": 3306}[connection.vendor]
        relay = stack.enter_context(relayed(f"{database['HOST']}:{port}"))
        relay.set_delay(probe.DISTANCE_SECONDS)
        stack.enter_context(_changed("default", HOST="127.0.0.1", PORT=relay.ports[0]))
    if combination.pooled:
        stack.enter_context(_changed("default", OPTIONS={"pool": {"min_size": 1, "max_size": 8}}))


@pytest.fixture
def start_site(combination, make_rig, ledger):
    """start_site(*modules, slots=4, **settings) gives a rig whose one worker has imported those modules.

    With `routed`, the engine's branches and every task named "tests.*" go to `rig.queue("work")`.
    """
    if combination.backend == "redisbackend" and (problem := why_unavailable("redis")):
        pytest.skip(problem)
    django = {
        **({"DATABASE_ROUTERS": ["tests.support.routers.StaleReplica"]} if combination.replica else {}),
        **({"USE_TZ": False, "TIME_ZONE": probe.ZONE} if combination.naive else {}),
    }
    celery = {"CELERY_RESULT_BACKEND": BACKENDS[combination.backend], **(PICKLE if combination.pickle else {})}

    def start(*modules, slots=4, **more):
        rig = make_rig(combination.broker, **django, **celery, **more)
        queue = rig.queue("work" if combination.routed else "default")
        if combination.routed:
            rig.settings["CELERY_TASK_ROUTES"] = {name: {"queue": queue} for name in ("queuety.branch", "tests.*")}
        imports = ",".join([probe.__name__, *modules])
        worker = rig.worker("-Q", queue, "-I", imports, pool=combination.worker_pool, slots=slots)
        stack.callback(worker.kill)  # before its database goes
        assert probe.ask_worker(ledger) == combination
        return rig

    assert combination.database == settings.TEST_DATABASE
    with ExitStack() as stack:
        stack.enter_context(override_settings(**django))
        _change_databases(combination, stack)
        yield start
