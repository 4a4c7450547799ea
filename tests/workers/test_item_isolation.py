"""What one item does to its process reaches the next no more than it would if each were a Celery task."""

import asyncio
import decimal
import socket
import threading
from collections import defaultdict
from itertools import pairwise, product

import pytest
from asgiref.sync import sync_to_async
from celery import current_task
from django.conf import settings
from django.contrib.auth.models import Group
from django.db import connection

from queuety_celery import workflow, workflow_result

from ..support.recovery import ENDLESS_LEASE
from ..support.sync_browser import SyncBrowser

BACKSTOP = 60
with_sessions = (lambda test: test) if settings.TEST_DATABASE == "sqlite" else pytest.mark.every_database
each_pool = pytest.mark.parametrize("pool", ["prefork", "threads", "gevent"])
async_pools = pytest.mark.parametrize("pool", ["prefork", "threads"])

# For each database: a statement that changes the session, and a query that shows the change.
SESSION_CHANGES = {
    "postgresql": [
        ("SET search_path TO tenant, public", "SHOW search_path"),
        ("SELECT set_config('app.tenant', 'acme', false)", "SELECT nullif(current_setting('app.tenant', true), '')"),
        ("/* a comment */ set session statement_timeout = 54321", "SHOW statement_timeout"),
    ],
    "mysql": [
        ("SET @tenant = 'acme'", "SELECT CAST(@tenant AS CHAR)"),
        ("SET SESSION div_precision_increment = 9", "SELECT @@div_precision_increment"),
    ],
}


def outputs_of(handler, items, **options):
    flow = workflow("isolated").for_each("items", handler, max_attempts=2, backoff=[0], **options)
    run_id = flow.dispatch({"items": items})
    return [result["output"] for result in workflow_result(run_id, BACKSTOP)["items_results"]["results"]]


def scalar(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()[0]


def look_then_change_the_session(state, item, index):
    """Gives what it found, and for an item that names a change, what it made of that."""
    changes = SESSION_CHANGES[connection.vendor]
    found = [scalar(query) for _, query in changes]
    if item is None:
        return [found, None]
    with connection.cursor() as cursor:
        cursor.execute(changes[item][0])
    return [found, [scalar(query) for _, query in changes]]


def name_the_connection(state, item, index):
    Group.objects.filter(name="nobody").update(name="somebody")  # it has the word SET, and sets nothing
    query = "SELECT pg_backend_pid()" if connection.vendor == "postgresql" else "SELECT CONNECTION_ID()"
    return [current_task.request.id, scalar(query)]


def count_statements(state, item, index):
    """Gives its connection, and the server's count of what that has sent, pings included."""
    if (
        connection.vendor == "postgresql"
    ):  # outside a transaction each statement is a virtual one, and those are numbered
        own = scalar("SELECT pid || '/' || virtualtransaction FROM pg_locks WHERE pid = pg_backend_pid()").split("/")
        return [own[0], int(own[-1])]
    with connection.cursor() as cursor:
        cursor.execute("SHOW SESSION STATUS WHERE Variable_name IN ('Questions', 'Com_admin_commands')")
        return [connection.connection.thread_id(), sum(int(count) for _, count in cursor.fetchall())]


async def look_then_change_the_session_async(state, item, index):
    return await sync_to_async(look_then_change_the_session)(state, item, index)


def divide_then_lower_the_precision(state, item, index):
    third = str(decimal.Decimal(1) / 3)
    if item:
        decimal.getcontext().prec = 3
    return third


async def divide_then_lower_the_precision_async(state, item, index):
    return divide_then_lower_the_precision(state, item, index)


def read_the_query_log(state, item, index):
    Group.objects.create(name=str(index))
    return [query["sql"][:100] for query in connection.queries]  # cut, since a statement may quote an earlier output


class EchoClient:
    """Like an HTTP client's pool, it connects on first use and keeps streams that belong to that event loop."""

    def __init__(self):
        self._lock = asyncio.Lock()
        self._ends = None

    async def echo(self, number):
        async with self._lock:
            if self._ends is None:
                self._ends = [await asyncio.open_connection(sock=end) for end in socket.socketpair()]
            (_, writer), (reader, _) = self._ends
            writer.write(b"%d\n" % number)
            return int(await reader.readline())


client = EchoClient()
_thread = threading.local()


async def use_the_client(state, item, index):
    return await client.echo(item)


def browse(state, item, index):
    if not hasattr(_thread, "browser"):
        _thread.browser = SyncBrowser()
    return _thread.browser.visit(item)


def create_group(state, item, index):
    return Group.objects.create(name=item).name


async def count_groups(state, item, index):
    return await Group.objects.acount()


def run_a_loop(state, item, index):
    return asyncio.run(asyncio.sleep(0, item))


@with_sessions
@pytest.mark.parametrize(
    ("pool", "kind"), [*product(["prefork", "threads", "gevent"], ["plain", "atomic"]), ("prefork", "async")]
)
def test_an_items_session_settings_do_not_reach_the_next(make_rig, pool, kind):
    make_rig(QUEUETY=ENDLESS_LEASE).worker(pool=pool, slots=1)
    changes = range(len(SESSION_CHANGES[connection.vendor]))
    # Each several times, since a task may happen to end after any one item.
    items = [item for change in [*changes] * 3 for item in (*[None] * 10, change)] + [None]
    handler = look_then_change_the_session_async if kind == "async" else look_then_change_the_session
    outputs = outputs_of(handler, items, atomic=kind == "atomic")
    fresh = outputs[0][0]
    assert fresh not in [changed for _, changed in outputs], "an item sees its own change"
    assert [index for index, (found, _) in enumerate(outputs) if found != fresh] == []


@with_sessions
@each_pool
def test_items_that_set_nothing_keep_their_connection(make_rig, pool):
    make_rig(QUEUETY=ENDLESS_LEASE).worker(pool=pool, slots=1)
    used = defaultdict(list)
    for task_id, connection_id in outputs_of(name_the_connection, range(200)):
        used[task_id].append(connection_id)
    assert max(map(len, used.values())) > 1, "some task ran several items"
    assert {len(set(connection_ids)) for connection_ids in used.values()} == {1}


@with_sessions
def test_nothing_is_sent_between_items_that_set_nothing(make_rig):
    make_rig(QUEUETY=ENDLESS_LEASE).worker(slots=1)
    counts = outputs_of(count_statements, range(200))
    gaps = [after - before for (first, before), (second, after) in pairwise(counts) if first == second]
    # Not each one, since PostgreSQL also numbers its own work in a session.
    assert len(gaps) > 100 and gaps.count(1) > 0.9 * len(gaps)


@pytest.mark.parametrize(
    ("pool", "handler"),
    [
        *((pool, divide_then_lower_the_precision) for pool in ("prefork", "threads", "gevent")),
        ("prefork", divide_then_lower_the_precision_async),
    ],
)
def test_an_items_decimal_precision_does_not_reach_the_next(make_rig, pool, handler):
    make_rig(QUEUETY=ENDLESS_LEASE).worker("--include", "tests.support.decimal_user", pool=pool, slots=1)
    assert set(outputs_of(handler, [index % 20 == 10 for index in range(100)])) == {"0." + "3" * 28}


@async_pools
def test_an_async_client_that_is_made_once_serves_every_run_of_its_process(make_rig, pool):
    make_rig(QUEUETY=ENDLESS_LEASE).worker(pool=pool, slots=1 if pool == "prefork" else 4)
    for per_slot in (1, 5, 1):
        assert outputs_of(use_the_client, range(20), per_slot=per_slot) == list(range(20))


@async_pools
def test_a_handler_that_leaves_a_loop_running_breaks_neither_other_runs_nor_itself(make_rig, pool):
    make_rig(QUEUETY=ENDLESS_LEASE).worker(pool=pool, slots=1)
    assert outputs_of(browse, range(20)) == [f"page {page}" for page in range(20)]
    assert outputs_of(create_group, ["a", "b"]) == ["a", "b"]
    assert outputs_of(create_group, ["c"], atomic=True) == ["c"]
    assert outputs_of(count_groups, [0]) == [3]
    assert outputs_of(run_a_loop, [7]) == [7]
    assert outputs_of(browse, [20, 21]) == ["page 20", "page 21"]


@pytest.mark.every_database
def test_with_debug_on_an_atomic_handlers_query_log_has_none_of_our_sql(make_rig):
    make_rig(QUEUETY=ENDLESS_LEASE).worker(slots=1, DEBUG=True)
    logs = outputs_of(read_the_query_log, range(10), atomic=True)
    assert all("auth_group" in log[-1] for log in logs), "the handler's own queries are still logged"
    assert [sql for log in logs for sql in log if "queuety_" in sql] == []


def look_then_set_a_pragma(state, item, index):
    found = connection.cursor().connection.execute("PRAGMA cache_size").fetchone()[0]
    connection.cursor().executescript(item) if index % 2 else connection.cursor().execute(item)
    return found


@pytest.mark.on_databases("sqlite")
def test_an_items_pragma_does_not_reach_the_next(rig):
    rig.worker(slots=1)
    assert 77 not in outputs_of(look_then_set_a_pragma, ["PRAGMA cache_size = 77"] * 40)


def look_then_call_a_function(state, item, index):
    is_postgres = connection.vendor == "postgresql"
    found = scalar("SELECT nullif(current_setting('app.tenant', true), '')" if is_postgres else "SELECT @tenant")
    assert scalar(item) == 1
    return found


@with_sessions
def test_a_session_change_inside_a_database_function_does_not_reach_the_next_item(rig):
    body = "BEGIN SET @tenant = 'acme'; RETURN 1; END"
    if connection.vendor == "postgresql":
        body = "LANGUAGE sql AS $$ SET app.tenant = 'acme'; SELECT 1 $$"
    with connection.cursor() as cursor:
        cursor.execute(f"CREATE OR REPLACE FUNCTION enter_tenant() RETURNS int {body}")
    rig.worker(slots=1)
    calls = ["SELECT enter_tenant()", "select max(ENTER_TENANT()) from (select 1) one"] * 20
    assert outputs_of(look_then_call_a_function, calls) == [None] * 40
