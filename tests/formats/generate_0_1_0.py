"""Makes release_0_1_0.json with a real worker. It works only on the released commit, and needs Redis.

    mkdir ../released && git archive e1a273a | tar -x -C ../released
    cp -r tests/formats ../released/tests/
    (cd ../released && python -m tests.formats.generate_0_1_0) > tests/formats/release_0_1_0.json

Run it again only to add a case. A later version that cannot open the file needs a migration, not a new file.
"""

import signal
import time

from django.db import transaction

import queuety_celery as queuety

from ..support.ledger import wait_until
from .recording import dump, record, rows_of
from .workflows import BATCH, CASES, MENDED, dispatch


def wait_until_at_rest(claims=0):
    """Until no run has a message on its way, a letter or an imminent timer."""

    def is_at_rest():
        with transaction.atomic():  # on SQLite this keeps the worker from writing between the queries
            runs = rows_of("WorkflowRun")
            busy = runs.exclude(route=None) | runs.filter(due_at__lt=time.time() + 600)
            return not busy.exists() and not rows_of("Letter").exists() and rows_of("Claim").count() == claims

    wait_until(is_at_rest, what="the runs to come to rest")


def child_of(run_id, index):
    return list(queuety.workflow_branches(run_id))[index].child_id


def work_until_killed(rig, ledger):
    """Take each case as far as it gets while a worker lives, and give the ids of their runs."""
    # With threads the whole worker is one process, so no parent is left to report the loss.
    worker = rig.worker(pool="threads", slots=6)
    ids = {}
    for case in CASES:
        if not case.startswith(("killed_", "never_")):
            ids[case] = dispatch(case)
            wait_until_at_rest()
    ledger.open_gate(MENDED)
    ids["linked_retry"] = queuety.retry_failed(ids["linked"])
    queuety.pause_workflow(ids["paused"])
    queuety.signal_workflow(ids["early_signal"], "approved", {"by": "Ada", "note": "early " * 50})
    queuety.signal_workflow(child_of(ids["children"], 0), "go", "a")
    wait_until_at_rest()

    ids["killed_retry"] = dispatch("killed_retry")
    ledger.wait_for("start", case="killed_retry", attempt=2)
    ids["killed_async"] = dispatch("killed_async")
    ledger.wait_for("start", 3, case="killed_async")
    wait_until(lambda: queuety.workflow_status(ids["killed_async"]).progress.succeeded)
    ids["killed_batch"] = dispatch("killed_batch")
    assert worker.popen.wait(60) == -signal.SIGKILL
    held = [branch.index for branch in queuety.workflow_branches(ids["killed_batch"], status="running")]
    assert held[0] < BATCH.index("kills") < held[-1], "The worker did not die in the middle of a batch. Try again."
    return ids


def make(rig, ledger):
    from .views import view_of  # it imports models

    ids = work_until_killed(rig, ledger)
    ids["never_picked_up"] = dispatch("never_picked_up")
    queuety.cancel_workflow(ids["cancelled"])
    # Letters are delivered after the commit, so these are the rows that a caller leaves if it dies just then.
    with transaction.atomic():
        queuety.signal_workflow(child_of(ids["children"], 1), "go", "b")
        queuety.pause_workflow(ids["pausing_children"])
        queuety.cancel_workflow(ids["cancelling_children"])
        assert set(rows_of("Letter").values_list("notice", flat=True)) == {"finished", "pause", "cancel"}
        return dump(ids, view_of, ledger)


if __name__ == "__main__":
    record(make, "sqlite")
