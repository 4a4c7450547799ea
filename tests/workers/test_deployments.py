"""A short pass from end to end through PgBouncer in transaction mode, and on RabbitMQ's quorum queues."""

from unittest import mock

import pytest
from amqp.exceptions import PreconditionFailed
from django.db import connection

from django_queuety.models import WorkflowRun
from django_queuety.pruning import prune
from queuety_celery import chord, retry_workflow, workflow, workflow_result
from queuety_celery.backend import get_backend
from testproject.backfill.models import Account
from testproject.backfill.workflows import grant_bonus

from ..support import celery_tasks as tasks
from ..support.celery_tasks import CELERY_TASKS
from ..support.handlers import scripted, step
from ..support.invariants import check_invariants
from ..support.recovery import PATIENCE, SHORT_LEASE, dispatch_unannounced, fan_out, outputs, wait_for_end
from ..support.servers import LOOPBACK, PgBouncer, private


def use_the_main_features(rig, ledger):
    workers = [rig.worker(*CELERY_TASKS), rig.worker(*CELERY_TASKS, pool="threads", slots=8)]
    Account.objects.bulk_create(Account() for _ in range(1200))
    backfill = grant_bonus.dispatch()
    limited = fan_out(range(50), rate_limit="200/s", max_concurrency=3, concurrency_key="shared")
    race = fan_out([{"sleep": 1}] * 9 + [{}], mode="first_success")
    family = workflow("parent").for_each("items", workflow("child").delay(0.2).then(step)).dispatch({"items": range(9)})
    failing = workflow("failing").for_each("items", scripted, max_attempts=1)
    failing = failing.dispatch({"items": [{}, {"broken_until": "mended"}, {}]})
    chord(tasks.same.s(number) for number in range(20))(tasks.echo.s())

    assert outputs(fan_out(range(2000))) == list(range(2000))
    assert outputs(dispatch_unannounced(range(3))) == [0, 1, 2], "a lost message is replaced"
    assert (outputs(limited), len(outputs(race)), len(outputs(family))) == (list(range(50)), 1, 9)
    assert ledger.wait_for("echo")[0].args == [list(range(20))]
    workflow_result(backfill, PATIENCE)
    assert set(Account.objects.values_list("points", flat=True)) == {1}
    assert wait_for_end(failing).status == "failed"
    ledger.open_gate("mended")
    retry_workflow(failing)
    assert outputs(failing) == [0, 1, 2]

    interrupted = fan_out([{"wait": "restarted"}] * 4)
    ledger.wait_for("start", 1, run=interrupted)
    for worker in workers:
        assert "prepared statement" not in worker.log and "will keep trying" not in worker.log
        worker.kill()
    ledger.open_gate("restarted")
    rig.worker()
    assert outputs(interrupted) == [0, 1, 2, 3]
    check_invariants()
    assert prune(0).runs and not WorkflowRun.objects.filter(pk=backfill).exists()


def test_through_pgbouncer_in_transaction_mode(make_rig, ledger):
    with private(PgBouncer) as pooler:
        connection.close()
        # The second is what Django asks of any project behind such a pooler.
        with mock.patch.dict(
            connection.settings_dict, HOST=LOOPBACK, PORT=pooler.port, DISABLE_SERVER_SIDE_CURSORS=True
        ):
            use_the_main_features(make_rig(QUEUETY=SHORT_LEASE), ledger)
            get_backend().close_idle(0)
            connection.close()


def test_on_quorum_queues(make_rig, ledger):
    rig = make_rig(
        "rabbitmq",
        QUEUETY=SHORT_LEASE,
        CELERY_TASK_DEFAULT_QUEUE_TYPE="quorum",
        CELERY_TASK_DEFAULT_EXCHANGE_TYPE="topic",
        CELERY_BROKER_TRANSPORT_OPTIONS={"confirm_publish": True},
    )
    use_the_main_features(rig, ledger)
    with rig.app.connection_for_write() as broker, pytest.raises(PreconditionFailed, match="quorum"):
        broker.channel().queue_declare(rig.queue(), durable=True, auto_delete=False)  # as a classic one
