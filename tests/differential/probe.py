"""Finds out which combination a worker really has, from how it behaves."""

import os
import time

from celery import shared_task
from django.contrib.auth.models import Group
from django.db import connection
from django.utils import timezone

from ..support.ledger import Ledger
from .matrix import Combination

DISTANCE_SECONDS = 0.03
ZONE = "Asia/Kathmandu"
_DATABASES = {"postgresql": "postgres", "mysql": "mariadb", "sqlite": "sqlite"}
_BROKERS = {"redis": "redis", "amqp": "rabbitmq"}
_BACKENDS = {"Disabled": "nobackend", "Redis": "redisbackend", "RPC": "rpc", "Database": "djangodb"}


def _value(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()[0]


def _round_trip():
    started = time.monotonic()
    _value("SELECT 1")
    return time.monotonic() - started


@shared_task(bind=True, ignore_result=True)
def observe(self, group_id, sender_pid, a_tuple):
    seen = Combination(
        database=_DATABASES[connection.vendor],
        broker=_BROKERS[self.app.connection_for_read().transport.driver_type],
        backend=_BACKENDS[type(self.backend).__name__.removesuffix("Backend")],
        worker_pool="threads" if os.getppid() == sender_pid else "prefork",
        replica=not Group.objects.filter(pk=group_id).exists(),
        pooled=getattr(connection, "pool", None) is not None,
        latin1=connection.vendor == "mysql" and _value("SELECT @@character_set_database") == "latin1",
        distant=all(_round_trip() >= DISTANCE_SECONDS for _ in range(10)),
        routed=self.app.conf.task_default_queue not in self.app.amqp.queues.consume_from,
        pickle=isinstance(a_tuple, tuple),
        naive=timezone.is_naive(timezone.now()) and time.localtime().tm_gmtoff != 0,
    )
    Ledger().append({"event": "observed", "group": group_id, "combination": seen})


def ask_worker(ledger):
    group = Group.objects.create(name=f"probe {time.time()}")
    observe.delay(group.pk, os.getpid(), ())
    return Combination(*ledger.wait_for("observed", group=group.pk)[0].combination)
