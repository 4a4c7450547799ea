"""Handlers that work in a PostgreSQL schema of their own, by search_path or through django-tenants."""

import asyncio

import pytest
from django.conf import settings
from django.db import connection
from django_tenants.utils import schema_context

from queuety_celery import current, find_workflows, workflow, workflow_result
from testproject.backfill.models import Account

from ..support.ledger import Ledger
from ..support.recovery import ENDLESS_LEASE, PATIENCE, failed_attempts, outputs, wait_for_end

TENANTS = ("acme", "globex")


@pytest.fixture(autouse=True)
def _schemas(transactional_db):
    """Each tenant has a table of accounts, and so has the public schema."""
    table = Account._meta.db_table
    with connection.cursor() as cursor:
        for name in TENANTS:
            cursor.execute(f"CREATE SCHEMA {name}; CREATE TABLE {name}.{table} (LIKE {table} INCLUDING ALL)")
    yield
    with connection.cursor() as cursor:
        cursor.execute(f"DROP SCHEMA {', '.join(TENANTS)} CASCADE")


def points_by_schema():
    found = {}
    with connection.cursor() as cursor:
        for name in ("public", *TENANTS):
            cursor.execute(f"SELECT points FROM {name}.{Account._meta.db_table} ORDER BY points")
            found[name] = [points for (points,) in cursor.fetchall()]
    return found


def insert_under_search_path(state, schema, index):
    with connection.cursor() as cursor:
        cursor.execute(f"SET LOCAL search_path = {schema}")
    Account.objects.create(points=index)
    return state["large"][index]  # loaded from our tables only now


def test_an_atomic_handler_may_set_a_search_path_that_lacks_our_tables(make_rig):
    make_rig(QUEUETY=ENDLESS_LEASE).worker()
    flow = workflow("schemas").for_each("items", insert_under_search_path, atomic=True, max_attempts=1)
    run_id = flow.dispatch({"items": TENANTS * 2, "large": range(10_000)})
    assert outputs(run_id) == [0, 1, 2, 3]
    assert points_by_schema() == {"public": [], "acme": [0, 2], "globex": [1, 3]}


def in_tenant_schema(attempt):
    return schema_context(attempt.context["tenant"])


def tenant_settings(*tenant_apps):
    shared = ["django_tenants", "tests.support.tenant_site", *settings.INSTALLED_APPS]
    return {
        "DATABASES": {"default": {**connection.settings_dict, "ENGINE": "django_tenants.postgresql_backend"}},
        "DATABASE_ROUTERS": ["django_tenants.routers.TenantSyncRouter"],
        "INSTALLED_APPS": shared,
        "SHARED_APPS": shared,
        "TENANT_APPS": ["testproject.backfill", *tenant_apps],
        "TENANT_MODEL": "tenant_site.Customer",
        "TENANT_DOMAIN_MODEL": "tenant_site.Domain",
        "QUEUETY": {**ENDLESS_LEASE, "MIDDLEWARE": [f"{__name__}.in_tenant_schema"]},
    }


def insert(state, points, index):
    Account.objects.create(points=points)
    return Account.objects.filter(points=points).values_list("points", flat=True)  # read when it is stored


async def insert_async(state, points, index):
    await asyncio.sleep(0.01 * (index % 4))  # so that neighbours enter and leave the middleware meanwhile
    await Account.objects.acreate(points=points)
    return Account.objects.filter(points=points).values_list("points", flat=True)


@pytest.mark.parametrize("pool", ["prefork", "threads"])
@pytest.mark.parametrize(
    ("handler", "options"),
    [(insert, {}), (insert, {"atomic": True}), (insert_async, {}), (insert_async, {"per_slot": 5})],
    ids=["plain", "atomic", "async", "per_slot"],
)
def test_schema_context_as_middleware_sends_every_query_to_the_tenant(rig, pool, handler, options):
    rig.worker(pool=pool, **tenant_settings())
    flow = workflow("tenants").for_each("items", handler, max_attempts=1, **options)
    items = {"acme": list(range(20)), "globex": list(range(100, 120))}
    runs = {name: flow.dispatch({"items": items[name]}, context={"tenant": name}) for name in TENANTS}
    read_back = {name: outputs(run_id) for name, run_id in runs.items()}
    assert points_by_schema() == {"public": [], **items}
    assert read_back == {name: [[points] for points in items[name]] for name in TENANTS}


async def insert_when_told(state):
    ledger, tenant = Ledger(), current().context["tenant"]
    ledger.note("start")
    while not ledger.is_open(tenant):
        await asyncio.sleep(0.01)
    await Account.objects.acreate(points=TENANTS.index(tenant))


def test_async_handlers_of_two_tenants_in_one_process_keep_their_own_schemas(rig, ledger):
    rig.worker(pool="threads", **tenant_settings())
    runs = {name: workflow("tenants").then(insert_when_told).dispatch(context={"tenant": name}) for name in TENANTS}
    ledger.wait_for("start", 2)
    for name, run_id in runs.items():
        ledger.open_gate(name)
        workflow_result(run_id, PATIENCE)
        assert failed_attempts(run_id) == []
    assert points_by_schema() == {"public": [], "acme": [0], "globex": [1]}


def test_the_system_check_finds_our_app_among_the_tenant_apps(rig):
    check = rig.start("django", "check", **tenant_settings("django_queuety"))
    assert check.popen.wait(PATIENCE) != 0
    assert "queuety.E005" in check.log


def test_tasks_stay_in_their_tenants_schema_under_tenant_schemas_celery(rig, request):
    request.addfinalizer(lambda: connection.cursor().execute("DROP TABLE IF EXISTS tenant_site_customer"))
    site = "tests.support.tenant_site.celery"
    caller = rig.start("django", "shell", "-c", f"from {site} import dispatch; dispatch()", **tenant_settings())
    assert caller.popen.wait(PATIENCE) == 0, caller.log
    worker = rig.start("celery", "-A", site, "worker", "-c", "2", "-l", "INFO", "--without-mingle", **tenant_settings())
    assert {wait_for_end(run.id).status for run in find_workflows()} == {"completed"}
    assert points_by_schema() == {"public": [], "acme": [1, 2, 3, 4, 5], "globex": [6]}
    assert "ERROR" not in worker.log
