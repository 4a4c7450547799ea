"""What the log says when an atomic handler's on_commit callback raises."""

import re

from django.db import transaction

from queuety_celery import workflow
from testproject.backfill.models import Account

from ..support.controlled import points
from ..support.recovery import failed_attempts, let_workers_catch_up, outputs


def insert_and_notify(state, item, index):
    def notify():
        raise ConnectionError("the mail server is down")

    Account.objects.create(points=item)
    transaction.on_commit(notify)
    return item


def test_the_log_blames_the_callback_and_reports_no_failed_attempt(rig):
    worker = rig.worker(slots=1)
    run_id = workflow("notifies").for_each("items", insert_and_notify, atomic=True).dispatch({"items": [7]})
    assert outputs(run_id) == points() == [7]
    let_workers_catch_up()
    assert failed_attempts(run_id) == []
    assert "the mail server is down" in worker.log
    complaints = re.findall(r"(?:WARNING|ERROR)/\S+\] (.*\b(?:notifies|insert_and_notify|[Rr]un \d+)\b.*)", worker.log)
    assert complaints and all("on_commit" in line and not re.search(r"[Aa]ttempt \d", line) for line in complaints), (
        complaints
    )
