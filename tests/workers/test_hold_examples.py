"""`replica_lag` on a real streaming replica, and the examples that hold a step, on real workers."""

from contextlib import contextmanager

import pytest
from django.db import connection, connections
from django.utils import timezone

from django_queuety.health import replica_lag
from queuety_celery import SetupError, retry_branches, workflow_result, workflow_status
from testproject.backfill.gentle import grant_bonus_gently
from testproject.backfill.models import Account
from testproject.environment import database_settings
from testproject.summaries.mock_model import MockModel
from testproject.summaries.models import Budget, Document
from testproject.summaries.workflows import summarise_all

from ..support.holds import attempts_used, wait_until_blocked
from ..support.invariants import check_invariants
from ..support.ledger import wait_until
from ..support.recovery import PATIENCE
from ..support.servers import Postgres, PostgresReplica, private, private_database


def wait_until_it_says(run_id, words):
    wait_until(lambda: words in (workflow_status(run_id).notice or ""), PATIENCE, f"the run to say {words!r}")


@contextmanager
def connected(url):
    connections["other"] = other = type(connections["default"])(
        connection.settings_dict | database_settings(url), "other"
    )
    try:
        yield "other"
    finally:
        other.close()
        del connections["other"]


def fall_behind(primary, replica):
    replica.execute("SELECT pg_wal_replay_pause()")
    primary.execute("CREATE TABLE IF NOT EXISTS scratch (id int); INSERT INTO scratch VALUES (1)")


def test_replica_lag_is_that_of_the_worst_replica_and_raises_if_it_cannot_tell(db):
    with private(Postgres) as primary, connected(primary.url) as alias:
        assert replica_lag(alias) == 0
        with PostgresReplica(primary) as quick, PostgresReplica(primary) as slow:
            wait_until(lambda: len(primary.execute("SELECT 1 FROM pg_stat_replication WHERE replay_lsn > '0/0'")) == 2)
            fall_behind(primary, slow)
            wait_until(lambda: replica_lag(alias) > 2)
            slow.execute("SELECT pg_wal_replay_resume()")
            wait_until(lambda: replica_lag(alias) == 0)
            primary.execute("CREATE ROLE visitor LOGIN")
            connections[alias].cursor().execute("SET ROLE visitor")
            with pytest.raises(SetupError, match="Grant it pg_read_all_stats"):
                replica_lag(alias)
            primary.execute("GRANT pg_read_all_stats TO visitor")
            assert replica_lag(alias) < 60
            connections[alias].close()
            connections[alias].settings_dict["PORT"] = quick.port
            with pytest.raises(SetupError, match="is a replica"):
                replica_lag(alias)


@pytest.mark.on_databases("sqlite", "mariadb")
def test_replica_lag_needs_postgresql(db):
    with pytest.raises(SetupError, match="only on PostgreSQL"):
        replica_lag()


def test_the_gentle_backfill_waits_for_the_night_and_for_its_replica(make_rig):
    with private_database(Postgres, "backfill") as primary, PostgresReplica(primary) as replica:
        rig = make_rig(MAX_REPLICA_LAG=1)
        Account.objects.bulk_create(Account() for _ in range(2000))
        by_day = rig.worker(QUIET_HOURS=[(timezone.localtime().hour + 12) % 24])
        run_id = grant_bonus_gently.dispatch()
        wait_until_it_says(run_id, "It runs only at night.")
        by_day.shut_down()
        fall_behind(primary, replica)
        wait_until(lambda: replica_lag() > 2)
        by_night = rig.worker(QUIET_HOURS=list(range(24)))
        wait_until_it_says(run_id, "s behind.")
        assert not Account.objects.exclude(points=0).exists()
        replica.execute("SELECT pg_wal_replay_resume()")
        workflow_result(run_id, PATIENCE)
        assert set(Account.objects.values_list("points", flat=True)) == {1}
        check_invariants()
        by_night.kill()


def test_summaries_keep_to_the_requests_the_tokens_and_the_budget(rig):
    Document.objects.bulk_create(Document(text="word " * 2000) for _ in range(40))
    budget = Budget.objects.create(allowed_cents=0)
    with MockModel(requests_a_second=10, tokens_a_minute=90_000) as model:
        model.refusals_left = 1
        rig.worker(MODEL_API_URL=model.url)
        run_id = summarise_all.dispatch({"budget_id": budget.pk})
        wait_until_it_says(run_id, "The budget is spent: 0 of 0 cents.")
        assert not model.calls

        Budget.objects.update(allowed_cents=500)
        retry_branches(run_id)
        wait_until(lambda: len(model.calls) >= 33, PATIENCE)
        wait_until_blocked(run_id, "rate_limit")
        assert "cost limit of 90000/m" in workflow_status(run_id).notice
        assert workflow_result(run_id, PATIENCE)["summarise_results"]["succeeded"] == 40
    assert [call.status for call in model.calls] == [429, *[200] * 40]
    assert attempts_used(run_id) == {1} and not Document.objects.filter(summary="").exists()
    assert Budget.objects.get().spent_cents == pytest.approx(40 * 2.7)
