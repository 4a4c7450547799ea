"""A private database server whose clock is set back an hour, by libfaketime, while runs are under way."""

import glob
import os
import time

import pytest
from django.conf import settings

from django_queuety.models import Consumer, NamedLock, RunEvent, StepRun, WorkflowRun
from queuety_celery import cancel_workflow, workflow, workflow_result, workflow_status
from queuety_celery.api import sweep
from queuety_celery.backend import get_backend

from ..support import paced, servers
from ..support.controlled import act, most_at_once
from ..support.ledger import wait_until
from ..support.paced import assert_never_above, start_times
from ..support.recovery import SHORT_LEASE, dispatch_unannounced, fan_out, outputs

pytestmark = pytest.mark.on_databases("postgres", "mariadb")

HOUR = 3600
PATIENCE = 60


def database_time():
    return get_backend().shared_store.read(lambda reader: reader.now())


@pytest.fixture
def set_clock_back(transactional_db):
    if not (libraries := glob.glob("/usr/lib/*/faketime/libfaketimeMT.so.1")):
        pytest.skip("a server with a clock of its own needs libfaketime, which is not installed")

    class Server(servers.Postgres if settings.TEST_DATABASE == "postgres" else servers.MariaDB):
        def _prepare(self):
            super()._prepare()
            self.set_offset(0)
            self.environment = {
                **os.environ,
                "LD_PRELOAD": libraries[0],
                "FAKETIME_TIMESTAMP_FILE": str(self.directory / "offset"),
                "FAKETIME_NO_CACHE": "1",
                "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            }

        def set_offset(self, seconds):
            (self.directory / "new").write_text(f"{seconds:+d}\n")
            (self.directory / "new").replace(self.directory / "offset")

    def set_back():
        server.set_offset(-HOUR)
        assert database_time() == pytest.approx(time.time() - HOUR, abs=PATIENCE)

    with servers.private_database(Server) as server:
        yield set_back


def dispatch(items, **options):
    return workflow("paced").for_each("items", act, **options).dispatch({"items": items})


def test_runs_go_on_within_their_limits(set_clock_back, make_rig, ledger):
    make_rig(QUEUETY=SHORT_LEASE).worker(pool="threads", slots=8)
    one_place = {"max_concurrency": 1, "concurrency_key": "tenant", "name": "capped"}
    large = dispatch([{"sleep": 0.05}] * 20_000, **one_place)
    ledger.wait_for("end", run=large)
    quick = dispatch([{}] * 40, rate_limit="10/s")
    queued = [dispatch([{}] * 2, rate_limit="2/s", rate_key="api") for _ in range(4)]
    side_by_side = workflow("paced").parallel([paced.First, paced.Second, paced.Third]).dispatch()
    small = dispatch([{"sleep": 0.6}] * 4, **one_place)
    ledger.wait_for("start", run=side_by_side)

    set_clock_back()
    queued.append(dispatch([{}], rate_limit="2/s", rate_key="api"))
    for run_id in (quick, *queued, side_by_side, small):
        workflow_result(run_id, PATIENCE)
    cancel_workflow(large)
    assert_never_above(start_times(quick), 10)
    assert_never_above(start_times(*queued), 2)
    assert_never_above(start_times(side_by_side), 2)
    assert most_at_once(ledger, step="capped") == 1


def test_a_worker_that_starts_afterwards_finds_what_was_lost_before(set_clock_back, make_rig, ledger):
    rig = make_rig(QUEUETY=SHORT_LEASE)
    worker = rig.worker(pool="threads")
    held = fan_out([{"wait": "go"}])
    hourly = dispatch([{}] * 2, rate_limit="1/h")
    ledger.wait_for("start", 2)
    wait_until(lambda: StepRun.objects.filter(run=hourly, quiet_until__isnull=False).exists())
    worker.kill()
    unannounced = dispatch_unannounced([{}])
    WorkflowRun.objects.filter(pk=hourly).update(report_due=int(database_time() * 1e6))
    NamedLock.objects.create(name="probe", stamp=WorkflowRun.objects.get(pk=unannounced).created_at)

    set_clock_back()
    blocked = workflow_status(hourly).blocked
    assert blocked.reason == "rate_limit"
    assert blocked.until.timestamp() == pytest.approx(database_time() + 2.05 * HOUR, abs=PATIENCE)
    sweep()
    assert WorkflowRun.objects.get(pk=hourly).report_due is None
    for time_ in (NamedLock.objects.get(name="probe").stamp, Consumer.objects.get().expires_at):
        assert time_.timestamp() < database_time() + PATIENCE

    ledger.open_gate("go")
    rig.worker(pool="threads")
    assert [outputs(run_id) for run_id in (held, unannounced)] == [[0], [0]]
    wait_until(lambda: not RunEvent.objects.exists())
    blocked = workflow_status(hourly).blocked
    assert blocked.until.timestamp() == pytest.approx(database_time() + 1.05 * HOUR, abs=PATIENCE)
    assert ledger.starts(run=hourly) == {0: 1}
