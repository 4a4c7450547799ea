"""Makes release_0_2_0.json with a real worker. It works only on the released commit, and needs PostgreSQL and Redis.

    mkdir ../released && git archive 0cb3d39 | tar -x -C ../released
    cp -r tests/formats ../released/tests/
    (cd ../released && python -m tests.formats.generate_0_2_0) > tests/formats/release_0_2_0.json

Run it again only to add a case. A later version that cannot open the file needs a migration, not a new file.
"""

import signal
from contextlib import closing, contextmanager
from datetime import date
from uuid import UUID

from celery import chain
from celery.signals import worker_init
from django.apps import apps
from django.db import connections, transaction

import queuety_celery as queuety
from django_queuety import sources
from queuety_celery import chord, paged, workflow

from ..support.ledger import wait_until
from .handlers_0_2_0 import (
    LOCKED,
    accounts,
    convert,
    convert_late,
    credit,
    credit_chunk,
    errback,
    estimate,
    held_branch,
    read_page,
    receive,
    split,
)
from .recording import dump, record, rows_of
from .workflows import BATCH, HOUR, ONE_BY_ONE, TOLERANT, branch, collect, step

# No worker consumes it, so a run that names it ends only if its update has been kept.
WRONG_QUEUE = "mistyped"


def _fan_out(name, handler=held_branch, over="items", **options):
    return workflow(name).for_each(over, handler, reducer=collect, name="each", **options)


_pages = paged(read_page, total=estimate)
_shared = _fan_out("shared", concurrency_key="tenant ☃", **ONE_BY_ONE, backoff=[0])
_parcel = workflow("parcel").wait_for_signal("go").then(step, name="ship", queue=WRONG_QUEUE)
_approval = workflow("formats.approval").wait_for_signal("approved").register()
_AT_ONCE = {"max_concurrency": 1, "backoff": [0]}
_EIGHT = ["a", "refused", "c", "d", "e", "f", "broken", "h"]
TAGS = {"tagged": {"customer": "Łódź ☃", "order": 17, "day": date(2024, 2, 29), "batch": UUID(int=5)}}


def cases():
    """The workflow and start state of each. A task's signature loads the settings, so this cannot be a constant."""
    return {
        "tagged": (_fan_out("tagged", **TOLERANT), {"items": ["a", "declined"]}),
        "read_backoff": (_fan_out("read_backoff", over=_pages, backoff=[HOUR], **ONE_BY_ONE), {"read": "fails"}),
        "read_failed": (_fan_out("read_failed", over=_pages, max_attempts=1, **ONE_BY_ONE), {"read": "fails"}),
        "paused_split": (_fan_out("paused_split", split, chunk_size=8, **TOLERANT), {"items": _EIGHT, "pauses_at": 8}),
        "updated": (_fan_out("updated", queue=WRONG_QUEUE, rate_limit="1/h"), {"items": ["a", "b", "c"]}),
        "updated_children": (_fan_out("updated_children", _parcel), {"items": ["a", "b"]}),
        "skipped": (_fan_out("skipped", **ONE_BY_ONE), {"items": ["a", "declined", "c", "d", "e"]}),
        "task_retry": (_fan_out("task_retry", convert.s(case="task_retry")), {"items": ["a", "busy"]}),
        "task_step": (
            workflow("task_step").wait_for_signal("go").then(receive.s(case="task_step", call="send"), name="send"),
            {"to": "Ada"},
        ),
        "killed_read": (_fan_out("killed_read", over=_pages, **_AT_ONCE), {"read": "hangs"}),
        "killed_rows": (
            workflow("killed_rows").for_each(sources.rows(accounts), credit, name="each", max_batch=1, **_AT_ONCE),
            {"between": [1, 20], "hangs_at": 3},
        ),
        "killed_backfill": (
            workflow("killed_backfill").for_each(
                sources.rows(accounts),
                credit_chunk,
                name="each",
                chunk_size=2,
                atomic=True,
                keep_results=False,
                **_AT_ONCE,
            ),
            {"between": [21, 60], "hangs_at": 26},
        ),
        "killed_split": (
            _fan_out("killed_split", split, chunk_size=8, **TOLERANT, **_AT_ONCE),
            {"items": _EIGHT, "hangs_at": 2},
        ),
        "killed_share": (_shared, {"items": ["a", "hangs", "c"]}),
        "waiting_share": (_shared, {"items": ["a", "b"]}),
        "killed_task": (
            _fan_out("killed_task", convert.s(case="killed_task"), max_concurrency=1),
            {"items": ["a", "hangs", "c"]},
        ),
        "killed_late_task": (
            _fan_out("killed_late_task", convert_late.s(case="killed_late_task"), max_batch=1, **_AT_ONCE),
            {"items": ["a", "hangs", "c"]},
        ),
        "cancelled": (_fan_out("cancelled", **ONE_BY_ONE), {"items": ["a", "hangs", "c"]}),
        "reported": (
            _fan_out("reported", **TOLERANT, **ONE_BY_ONE, backoff=[0]),
            {"items": ["gated", "broken", "declined", "d", "hangs", "f"]},
        ),
        "killed_batch": (_fan_out("killed_batch", branch, max_batch=8, **_AT_ONCE), {"items": BATCH}),
        "never_picked_up": (_fan_out("never_picked_up"), {"items": ["a", "b"]}),
    }


def dispatch(case):
    flow, state = cases()[case]
    return flow.dispatch(state, context={"case": case}, tags=TAGS.get(case))


def send_chord(case, members, **options):
    """`members` are pairs of a task and its item."""
    body = receive.s(case=case, call="body").on_error(errback.s(case=case))
    return chord([task.s(item, case=case) for task, item in members], name=case, **options)(body)


def send_chain(case):
    before = receive.s({"order": 17}, case=case, call="before")
    return chain(before, _approval.s(), receive.s(case=case, call="after")).delay()


# The call in which each of these hangs until the worker is killed.
HANGING = {
    "killed_read": {"call": "read[2]"},
    "killed_rows": {"call": "account 3"},
    "killed_backfill": {"call": "account 26"},
    "killed_split": {"call": "each[6]", "chunk": 2},
    "killed_share": {"call": "each[1]"},
    "killed_task": {"call": "hangs"},
    "killed_late_task": {"call": "hangs"},
    "cancelled": {"call": "each[1]"},
}


@worker_init.connect
def read_few_keys_at_a_time(**_):
    """What is stored has the same form, and a source can be in mid-read without tens of thousands of rows."""
    sources._KEYS_PER_PAGE = 4


def wait_for(run_id, status):
    wait_until(lambda: queuety.workflow_status(run_id).status == status, what=f"run {run_id} to be {status}")


def wait_for_backoff(run_id):
    def is_backing_off():
        blocked = queuety.workflow_status(run_id).blocked
        return blocked and blocked.until and not rows_of("Range", run=run_id).exists()

    wait_until(is_backing_off, what=f"run {run_id} to back off")


@contextmanager
def locked(run_id):
    """As while an operator's transaction is steering it. Slots then leave their reports for later."""
    with closing(connections.create_connection("default")) as other, other.cursor() as cursor:
        cursor.execute("BEGIN")
        cursor.execute("SELECT id FROM queuety_run WHERE id = %s FOR UPDATE", [run_id])
        yield


def bring_to_rest(ids, results):
    """The cases that hold no slot."""
    statuses = {
        "tagged": "completed",
        "read_failed": "failed",
        "paused_split": "paused",
        "skipped": "failed",
        "task_step": "waiting",
    }
    for case, status in statuses.items():
        ids[case] = dispatch(case)
        wait_for(ids[case], status)
    assert queuety.skip_branches(ids["skipped"], [1, 3], reason="closed ☃") == 2
    for case in ("read_backoff", "task_retry"):
        ids[case] = dispatch(case)
        wait_for_backoff(ids[case])

    ids["updated"] = dispatch("updated")
    queuety.pause_workflow(ids["updated"])
    queuety.update_workflow(ids["updated"], queue=None, rate_limit=None, max_concurrency=2)
    ids["updated_children"] = dispatch("updated_children")
    wait_until(lambda: rows_of("WorkflowRun", parent=ids["updated_children"], status="waiting").count() == 2)

    chords = {
        "failed_chord": [(convert, "a"), (convert, "broken"), (convert, "c")],
        "failed_mixed_chord": [(convert, "a"), (convert_late, "b"), (convert, "broken")],  # a child for each kind
    }
    for case, members in chords.items():
        result = send_chord(case, members)
        ids[case], results[case] = result.run_id, result.id
        wait_for(ids[case], "failed")
    results["chain"] = send_chain("chain").id
    ids["chain"] = wait_until(rows_of("WorkflowRun", name="formats.approval", status="waiting").first).pk


def work_until_killed(worker, ledger, ids, results):
    for case, call in HANGING.items():
        ids[case] = dispatch(case)
        ledger.wait_for("start", case=case, **call)
    queuety.cancel_workflow(ids["cancelled"])
    ids["waiting_share"] = dispatch("waiting_share")
    wait_until(rows_of("Share", run=ids["waiting_share"]).exists)
    members = [(convert_late, item) for item in ("a", "hangs", "c")]
    result = send_chord("killed_chord", members, max_concurrency=1, max_batch=1, backoff=[0])
    ids["killed_chord"], results["killed_chord"] = result.run_id, result.id
    ledger.wait_for("start", case="killed_chord", call="hangs")

    ids["reported"] = dispatch("reported")
    ledger.wait_for("start", case="reported")
    with locked(ids["reported"]):
        ledger.open_gate(LOCKED)
        ledger.wait_for("start", case="reported", call="each[4]")
        ids["killed_batch"] = dispatch("killed_batch")
        assert worker.popen.wait(60) == -signal.SIGKILL
    reported = rows_of("Range", run=ids["reported"], state="reported")
    assert (reported.count(), reported.exclude(report=None).count()) == (4, 2)
    held = rows_of("Range", run=ids["killed_batch"], state="leased").get()
    assert held.first < BATCH.index("kills") < held.first + held.size - 1, "It did not die in mid-batch. Try again."


def make(rig, ledger):
    from .views import view_since_0_2_0  # it imports models

    table = apps.get_model("backfill", "Account").objects
    table.bulk_create(table.model(pk=pk) for pk in [*range(1, 15), *range(21, 45)])
    # With threads the whole worker is one process, so no parent is left to report the loss.
    worker = rig.worker("--include", __spec__.name, pool="threads", slots=14)
    ids, results = {}, {}
    bring_to_rest(ids, results)
    work_until_killed(worker, ledger, ids, results)
    ids["never_picked_up"] = dispatch("never_picked_up")
    table.filter(pk=4).delete()  # its key has been read
    # Events are delivered after the commit, so these are the rows that a caller leaves if it dies just then.
    with transaction.atomic():
        queuety.update_workflow(ids["updated_children"], "parcel.ship", queue=None)
        assert rows_of("RunEvent").exclude(overrides=None).count() == 2
        return {
            **dump(ids, view_since_0_2_0, ledger),
            "results": results,
            "accounts": list(table.order_by("pk").values_list("pk", "points")),
        }


if __name__ == "__main__":
    record(make, "postgres", CELERY_RESULT_BACKEND="django-db")
