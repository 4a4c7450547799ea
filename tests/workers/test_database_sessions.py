"""What an attempt does to its database session does not reach the next, and ordinary queries pay nothing for that."""

import io
from contextlib import closing
from unittest import mock

import pytest
from django.conf import settings
from django.db import connection, transaction
from django.db.models import BigIntegerField, Count, F, Func, Value, Window
from django.db.models.functions import MD5, Cast, Coalesce, Now, Random, RowNumber, TruncDay

from queuety_celery import workflow
from testproject.backfill.models import Account

from ..support.recovery import ENDLESS_LEASE, outputs
from ..support.servers import LOOPBACK, PgBouncer, private
from .test_database_pools import POOLING
from .test_schemas import tenant_settings

on_both = pytest.mark.on_databases("postgres", "mariadb")
IS_POSTGRES = settings.TEST_DATABASE == "postgres"
ACCOUNTS = Account._meta.db_table

if IS_POSTGRES:
    ID = "SELECT pg_backend_pid()"
    SET = "SET app.tenant = 'acme'"
    LOOK = """SELECT nullif(current_setting('app.tenant', true), ''), current_setting('lock_timeout'),
        current_setting('idle_in_transaction_session_timeout'), to_regclass('scratch')::text,
        (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid())"""
    OBJECTS = [
        "CREATE FUNCTION enter(int) RETURNS int STABLE RETURN length(set_config('app.tenant', 'acme', false))",
        f"CREATE FUNCTION on_write() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {SET}; RETURN NULL; END $$",
        "CREATE TABLE owners (id int PRIMARY KEY)",
        "CREATE TABLE audited (id int REFERENCES owners ON DELETE CASCADE)",
        "CREATE TRIGGER audit AFTER INSERT OR DELETE ON audited EXECUTE FUNCTION on_write()",
        "CREATE TABLE defaulted (id int DEFAULT enter(1))",
        "CREATE TABLE parted (id int) PARTITION BY LIST (id)",
        "CREATE TABLE part PARTITION OF parted DEFAULT",
        "CREATE TRIGGER audit AFTER INSERT ON part FOR EACH ROW EXECUTE FUNCTION on_write()",
        "CREATE VIEW inner_view AS SELECT pg_try_advisory_lock(7)",
        "CREATE VIEW outer_view AS SELECT * FROM inner_view",
        "CREATE VIEW plain_view AS SELECT abs(id) FROM audited",
        "INSERT INTO owners SELECT generate_series(1, 100)",
    ]
    DROP = ["DROP TABLE owners, audited, defaulted, parted CASCADE", "DROP VIEW inner_view CASCADE"]
    DROP += ["DROP FUNCTION enter, on_write CASCADE"]
    STATEMENTS = [
        "CREATE OR REPLACE TEMP VIEW scratch AS SELECT 1",
        "SELECT 1 INTO pg_temp.scratch",
        "SELECT 1; SET lock_timeout = 4321",
        "UPDATE pg_settings SET setting = '4321' WHERE name = 'lock_timeout'",
        "DELETE FROM owners WHERE id = (SELECT max(id) FROM owners)",
        "INSERT INTO defaulted DEFAULT VALUES",
        "INSERT INTO parted VALUES (1)",
    ]
else:
    ID = "SELECT CONNECTION_ID()"
    SET = "SET @tenant = 'acme'"
    LOOK = "SELECT CAST(@tenant AS CHAR), @@div_precision_increment, IS_USED_LOCK(DATABASE()) <=> CONNECTION_ID()"
    OBJECTS = [
        f"CREATE FUNCTION enter(n int) RETURNS int BEGIN {SET}; RETURN 1; END",
        "CREATE TABLE audited (id int)",
        f"CREATE TRIGGER audit AFTER INSERT ON audited FOR EACH ROW {SET}",
        "CREATE VIEW inner_view AS SELECT enter(1) AS entered",
        "CREATE VIEW outer_view AS SELECT * FROM inner_view",
        "CREATE VIEW plain_view AS SELECT abs(id) FROM audited",
        f"CREATE PROCEDURE enter(n int) {SET}",
    ]
    DROP = ["DROP VIEW inner_view, outer_view, plain_view", "DROP TABLE audited"]
    DROP += ["DROP FUNCTION enter", "DROP PROCEDURE enter"]
    STATEMENTS = [
        "SET LOCAL div_precision_increment = 9",
        "LOCK TABLE audited READ",
        f"CREATE OR REPLACE TEMPORARY TABLE {ACCOUNTS} (id int)",
        "SELECT 'acme' INTO@tenant",
        "/*! SET @tenant = 'acme' */",
    ]
STATEMENTS += [f"SELECT enter(1) FROM {connection.ops.quote_name(ACCOUNTS)}", "SELECT * FROM outer_view"]
STATEMENTS += ["INSERT INTO audited VALUES (1)"]


def run(*statements):
    with connection.cursor() as cursor:
        for sql in statements:
            cursor.execute(sql)
        return list(cursor.fetchone()) if cursor.description else None


@pytest.fixture(autouse=True)
def _objects(transactional_db):
    Account.objects.create()
    run(*OBJECTS)
    connection.close()
    yield
    connection.close()
    run(*DROP)


def lock_in_a_query():
    if IS_POSTGRES:
        lock = Func(Value(7), template="%(function)s(%(expressions)s)::int", function="pg_try_advisory_lock")
    else:
        lock = Func(Func(function="DATABASE"), 0, function="GET_LOCK")
    list(Account.objects.annotate(lock=Cast(lock, BigIntegerField())))


def call_a_procedure():
    with connection.cursor() as cursor:
        cursor.callproc("enter", [1])


def change_and_close():
    run(SET)
    connection.close()


def use_the_orm():
    with transaction.atomic(), transaction.atomic():
        account = Account.objects.select_for_update().get()
        account.save()
    Account.objects.bulk_update([account], ["points"])
    Account.objects.filter(pk=Account.objects.create().pk).delete()
    functions = [Random(), TruncDay(Now()), MD5(Value("a")), Coalesce(F("points"), 0), Window(RowNumber())]
    list(Account.objects.annotate(**{f"f{number}": f for number, f in enumerate(functions)}).iterator())
    Account.objects.aggregate(Count("pk"))


def use_plain_sql():
    run("-- a comment\nSELECT count(*) FROM audited;", "SELECT * FROM plain_view UNION SELECT 1")
    run(f"update {ACCOUNTS} set points = 1")
    if IS_POSTGRES:
        with transaction.atomic():
            run("SET LOCAL lock_timeout = 4321", "SELECT set_config('app.tenant', 'a', true), pg_advisory_xact_lock(1)")


def dispatch():
    workflow("elsewhere").delay(seconds=3600).dispatch()


def look_then_act(state, action, index):
    """Gives its connection, and what it found there."""
    accounts = Account.objects.filter(points__gte=0).count()
    cursor = connection.connection.cursor()  # the driver's, so that looking causes no reset
    cursor.execute(state["look"])
    found = [*cursor.fetchone(), accounts]
    (connection_id,) = run(ID)
    globals()[action]() if action.isidentifier() else run(action)
    return connection_id, found


def outcomes(actions, look=LOOK, **options):
    flow = workflow("sessions").for_each("items", look_then_act, max_attempts=1, **options)
    return outputs(flow.dispatch({"items": actions, "look": look}))


def leaks(actions, **options):
    """Each is repeated, since a task may happen to end after any one item."""
    items = ["SELECT 1"] * 10 + [action for action in actions for _ in range(6)] + ["SELECT 1"]
    found = [found for _, found in outcomes(items, **options)]
    return {action for action, after in zip(items, found[1:], strict=False) if after != found[0]}


@pytest.fixture
def start(make_rig, monkeypatch):
    """Starts a worker with one slot, for which Celery closes no connection, and with these database settings."""

    def start(*arguments, settings=None, **database):
        if "pool" in database.get("OPTIONS", {}):
            monkeypatch.delenv("TEST_DRIVER", raising=False)  # it needs psycopg 3
        databases = {"DATABASES": {"default": connection.settings_dict | database}}
        rig = make_rig(QUEUETY=ENDLESS_LEASE, CELERY_DB_REUSE_MAX=10_000)
        return rig.worker(*arguments, slots=1, **databases | (settings or {}))

    return start


BACKENDS = {"plain": {}, "pooling backend": {"ENGINE": POOLING, "POOL_OPTIONS": {"POOL_SIZE": 1}}}
if IS_POSTGRES:
    BACKENDS["Django's pool"] = {"OPTIONS": {"pool": {"min_size": 1, "max_size": 1}}}
each_backend = pytest.mark.parametrize("database", BACKENDS.values(), ids=BACKENDS)


@on_both
@each_backend
def test_no_way_of_changing_the_session_reaches_the_next_attempt(start, database):
    start(**database)
    actions = [SET, *STATEMENTS, "lock_in_a_query", "change_and_close", "call_a_procedure"]
    assert leaks(actions) == set()
    assert leaks([SET, "INSERT INTO audited VALUES (1)"], atomic=True) == set()


def copy_rows():
    with connection.cursor() as cursor:
        if hasattr(cursor, "copy_expert"):
            cursor.copy_expert("COPY audited FROM STDIN", io.StringIO("1"))
        else:
            with cursor.copy("COPY audited FROM STDIN") as copy:
                copy.write_row([1])


@pytest.mark.parametrize("debug", [False, True])
def test_a_trigger_that_copy_fires_is_noticed(start, debug):
    start(settings={"DEBUG": debug})
    assert leaks(["copy_rows"]) == set()


def test_a_function_behind_an_operator_is_noticed(start):
    run("CREATE OPERATOR !! (RIGHTARG = int, FUNCTION = enter)")
    start()
    assert leaks(["SELECT !! 1"]) == set()


def mark_the_session():
    """Through the driver, so that only a reset takes it away."""
    connection.connection.cursor().execute(SET)


@on_both
@pytest.mark.parametrize("atomic", [False, True])
def test_ordinary_queries_and_our_own_cause_no_reset(start, atomic):
    start("--include", "tests.support.session_setup")
    actions = ["mark_the_session", "use_the_orm", "use_plain_sql", "dispatch", "SELECT 1"]
    assert [found[0] for _, found in outcomes(actions, atomic=atomic)] == [None, *["acme"] * 4]


@on_both
@each_backend
def test_what_the_project_sets_on_connecting_holds_after_a_reset(start, database):
    if IS_POSTGRES:
        # Django's pool cannot open a connection that has `assume_role`.
        role = {} if "OPTIONS" in database else {"assume_role": "pg_read_all_data"}
        options = {**role, "options": "-c lock_timeout=777"}
        look = "SELECT current_setting('app.region'), current_user::text, current_setting('lock_timeout')"
        look += ", current_setting('TimeZone')"
        expected = ["north", role.get("assume_role") or run("SELECT current_user")[0], "777ms", "Asia/Tokyo"]
        change = "SET app.region = 'south'; RESET ROLE; SET lock_timeout = 1; SET TIME ZONE 'UTC'"
        run("GRANT ALL ON ALL TABLES IN SCHEMA public TO pg_read_all_data")
        run("GRANT ALL ON ALL SEQUENCES IN SCHEMA public TO pg_read_all_data")
    else:
        options = {"init_command": "SET div_precision_increment = 7", "isolation_level": "serializable"}
        look = "SELECT CAST(@region AS CHAR), @@div_precision_increment, @@tx_isolation"
        expected = ["north", 7, "SERIALIZABLE"]
        change = "SET @region = 'south', div_precision_increment = 1, tx_isolation = 'READ-COMMITTED'"
    database = database | {"OPTIONS": database.get("OPTIONS", {}) | options, "TIME_ZONE": "Asia/Tokyo"}
    start("--include", "tests.support.session_setup", **database)
    seen = outcomes([change] * 20, look)
    assert [found[:-1] for _, found in seen] == [expected] * 20
    if IS_POSTGRES:
        assert len({connection_id for connection_id, _ in seen}) == 1, "it needs no new connection"


def test_what_a_backend_sets_in_its_own_way_holds_too(start):
    start(ENGINE="tests.support.backends.vault", REAL_NAME=connection.settings_dict["NAME"])
    seen = outcomes(["SET application_name = 'mine'"] * 20, "SHOW application_name")
    assert {found[0] for _, found in seen} == {"vault"}


def switch_tenant():
    connection.set_schema("acme")


@pytest.mark.parametrize("limits_calls", [False, True])
def test_with_django_tenants_each_attempt_starts_in_the_public_schema(start, limits_calls):
    start(settings=tenant_settings() | {"QUEUETY": ENDLESS_LEASE, "TENANT_LIMIT_SET_CALLS": limits_calls})
    assert leaks(["switch_tenant", "SET search_path = acme, public", SET], look="SHOW search_path") == set()
    assert outcomes(["mark_the_session", "use_the_orm", "SELECT 1"])[-1][1][0] == "acme", "its own SET needs no reset"


def test_behind_pgbouncer_no_other_clients_session_is_reset(start):
    with private(PgBouncer) as pooler:
        through = {"HOST": LOOPBACK, "PORT": pooler.port}
        worker = start(**through, DISABLE_SERVER_SIDE_CURSORS=True)
        connection.close()
        with mock.patch.dict(connection.settings_dict, through), closing(connection):
            marked = {run(f"{ID}, set_config('app.tenant', 'acme', false)")[0] for _ in range(20)}
        seen = outcomes(["RESET lock_timeout"] * 30, f"{ID}, current_setting('app.tenant', true)")
        worker.kill()
    assert {found[1] for _, found in seen if found[0] in marked} == {"acme"}
