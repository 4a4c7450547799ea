"""The workers' own connections to PostgreSQL prepare their common statements."""

import pytest

from django_queuety.databases import prepared
from django_queuety.store.pool import Pool
from queuety_celery.errors import StatementFailed
from queuety_celery.store import RunBusy
from queuety_celery.store.session import Frequent

pytestmark = [pytest.mark.on_databases("postgres"), pytest.mark.django_db(transaction=True)]
DIVIDE = Frequent("SELECT %s / %s")
LOOK_UP = Frequent("SELECT * FROM growing WHERE id = %s")


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr(prepared, "_PLAN_SECONDS", 3600)
    yield (own := Pool())
    own.close_idle(0)


def held(pool):
    return pool.use(lambda session: session.column("SELECT statement FROM pg_prepared_statements"))


def divide(pool, *numbers):
    return pool.use(lambda session: session.column(DIVIDE, numbers)[0])


def test_a_statement_is_prepared_when_it_repeats_and_keeps_its_parameters_types(pool):
    assert (divide(pool, 7, 2), held(pool)) == (3, [])
    assert [divide(pool, 9, 2), divide(pool, 2**40, 2), divide(pool, 7.0, 2), divide(pool, 9.0, 2)] == [
        4,
        2**39,
        3.5,
        4.5,
    ]
    assert len(held(pool)) == 2


def test_each_of_several_queries_gets_its_own_rows_while_they_are_being_prepared(pool):
    queries = [(DIVIDE, [6, 2]), (Frequent("SELECT %s + 1"), [6])]
    for _ in range(3):
        assert pool.use(lambda session: session.rows_of_each(queries)) == [[(3,)], [(7,)]]


def test_an_error_before_a_statement_was_prepared_leaves_it_usable(pool):
    def fail_first(session):
        session.write("SELECT 1 / 0")
        session.column(DIVIDE, [4, 2])

    assert divide(pool, 4, 2) == 2
    with pytest.raises(StatementFailed, match="division"):
        pool.use(fail_first)
    assert [divide(pool, 4, 2) for _ in range(3)] == [2, 2, 2]


def test_a_transaction_that_is_given_up_keeps_what_has_been_prepared(pool):
    def give_up(session):
        session.column(DIVIDE, [4, 2])
        raise RunBusy

    assert divide(pool, 4, 2) == 2
    with pytest.raises(RunBusy):
        pool.use(give_up)
    assert len(held(pool)) == 1


def test_a_statement_that_was_never_sent_to_be_prepared_stays_usable(pool):
    def give_up(session):
        session.write(DIVIDE, [4, 2])
        raise RunBusy

    assert divide(pool, 4, 2) == 2
    with pytest.raises(RunBusy):
        pool.use(give_up)
    assert [divide(pool, 4, 2) for _ in range(3)] == [2, 2, 2]


def test_a_plan_for_a_small_table_does_not_outlast_its_time(pool, monkeypatch):
    def plan_after(*statements):
        def work(session):
            for sql in statements:
                session.write(sql)
            session.rows(LOOK_UP, [1])
            session.rows(LOOK_UP, [1])  # it is prepared at its second use
            return session.column("EXPLAIN EXECUTE q0(1)")[0]

        return pool.use(work)

    create = "CREATE TEMP TABLE growing (id int8 PRIMARY KEY)"
    assert plan_after(create, "INSERT INTO growing VALUES (1)", "ANALYZE growing").startswith("Seq Scan")
    assert plan_after("INSERT INTO growing SELECT generate_series(2, 10000)").startswith("Seq Scan")
    monkeypatch.setattr(prepared, "_PLAN_SECONDS", -1)
    monkeypatch.setattr(prepared, "_PLAN_USES", 0)
    assert plan_after().startswith("Index")
