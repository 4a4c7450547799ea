"""Steps that can be undone, for tests of children and compensation. They follow the scripts of `handlers`.

A step finds its script under its name, in the child's item if that is a dict and else in state["scripts"].
The compensation of step "a" finds its own under "undo a".
"""

from django.db import transaction
from django.db.models import F

from django_queuety.models import StepRun, WorkflowRun
from queuety_celery import current, workflow, workflow_branches, workflow_status

from .handlers import follow
from .ledger import Ledger, wait_until


def _perform(state, what, **facts):
    item = state.get("item")
    script = (item if isinstance(item, dict) else state.get("scripts", {})).get(what, {})
    follow(script)
    Ledger().note("did", what=what, error=current().error, **facts)
    return script


def act(state):
    step = current().step
    return {step: True, "latest": step, **_perform(state, step).get("output", {})}


def undo(state):
    _perform(state, f"undo {state['latest']}")


def undo_all(state):
    """Compensates a for_each over "items"."""
    aggregate = state["items_results"]
    indexes = [result["index"] for result in aggregate["results"]]
    _perform(state, f"undo {indexes}", settled=aggregate["settled"])


def alert(state):
    _perform(state, "alert")


def tidy(state):
    _perform(state, "tidy")


def saga(*steps, name="saga"):
    """A workflow of compensated steps. One that ends in "?" is a wait for that signal."""
    flow = workflow(name, max_attempts=1)
    for step in steps:
        if step.endswith("?"):
            flow = flow.wait_for_signal(step[:-1])
        else:
            flow = flow.then(act, name=step).compensate_with(undo)
    return flow


def over(child, name="parent", **options):
    return workflow(name, max_attempts=1).for_each("items", child, **options)


def history(run_id=None):
    """What the handlers of one run, or of all, have done, in order."""
    return [entry.what for entry in Ledger().entries("did") if run_id in (None, entry.run)]


def children_of(run_id):
    return [branch.child_id for branch in workflow_branches(run_id)]


def statuses(run_ids):
    return [workflow_status(run_id).status for run_id in run_ids]


def runs_named(name):
    return list(WorkflowRun.objects.filter(name=name).order_by("pk").values_list("pk", flat=True))


@transaction.atomic
def bring_forward(run_id, by):
    """Move a waiting run's timers, and leave it to a sweeper to notice."""
    seconds = by.total_seconds()
    WorkflowRun.objects.filter(pk=run_id).update(due_at=F("due_at") - seconds, deadline=F("deadline") - seconds)
    StepRun.objects.filter(run=run_id, status="open").update(wake_at=F("wake_at") - seconds)


def wait_for_status(run_ids, *wanted):
    wait_until(lambda: set(statuses(run_ids)) <= set(wanted), 120, f"runs to be {' or '.join(wanted)}")
