"""What must be true of every run, whatever went wrong on the way. One checker serves all the tests."""

from collections import Counter, defaultdict

from django_queuety.models import Branch, Claim, StepRun, WorkflowRun
from queuety_celery.host import get_host
from queuety_celery.inspection import load_run
from queuety_celery.records import Track
from queuety_celery.values import definition_of


def check_invariants(ledger=None, *, retries=0, finished=True):
    """Call it when the runs are at rest. `retries` is the most times that an operator has retried any one run."""
    if finished:
        stuck = WorkflowRun.objects.filter(status__in=["running", "waiting", "paused"])
        assert not list(stuck.values_list("id", "name", "status", "current_step")), "every run ends"
    _counters_equal_rows()
    _steps_close_once()
    if ledger:
        _starts_are_accounted_for(ledger, retries)


def _counters_equal_rows():
    rows = defaultdict(Counter)
    for run_id, visit, status in Branch.objects.values_list("run_id", "visit", "status"):
        rows[run_id, visit][status] += 1
    claimed = set(Claim.objects.values_list("run_id", "visit"))
    for step in StepRun.objects.all():
        where, counted = f"run {step.run_id}, visit {step.number}", rows[step.run_id, step.number]
        stored = (counted["succeeded"], counted["failed"], counted["pending"])
        assert (step.succeeded, step.failed, step.queued) == stored, f"counters equal rows: {where}"
        if (step.run_id, step.number) not in claimed:
            assert counted.total() + step.end - step.cursor == step.total, f"no branch is lost: {where}"
            assert step.places == counted["running"], f"every place is given back: {where}"
        if step.status == "succeeded" and step.mode != "all_settled":
            needed = {"all": step.total, "first_success": 1, "quorum": step.quorum}[step.mode]
            assert step.succeeded == needed, f"counting stops at the deciding success: {where}"


def _steps_close_once():
    visits = defaultdict(list)
    for step in StepRun.objects.order_by("number"):
        visits[step.run_id].append(step)
    for run in WorkflowRun.objects.all():
        own = visits[run.id]
        assert [step.number for step in own] == list(range(1, run.visits + 1)), f"each step opens once: {run}"
        still_open = [step.number for step in own if step.status == "open"]
        assert still_open in ([], [run.visit]), f"only the current step is open: {run}"
        assert not (run.finished_at and still_open), f"a finished run has no open step: {run}"


def _starts_are_accounted_for(ledger, retries):
    """Hold the database against the handlers' own record."""
    starts = defaultdict(list)
    for entry in ledger.entries("start"):
        starts[entry.run, entry.key].append(entry)
    deferrals = Counter((entry.run, entry.key) for entry in ledger.entries("defer"))
    steps = {(step.run_id, step.key): step for step in StepRun.objects.all()}
    branches = {(row.run_id, row.visit, row.index): row for row in Branch.objects.defer("output")}
    definitions = {}
    for (run_id, key), entries in starts.items():
        step, index = steps[run_id, key.rpartition("-")[0]], entries[0].index or 0
        if run_id not in definitions:
            run = load_run(run_id)
            definitions[run_id] = get_host().shared_store.read(lambda reader, run=run: definition_of(run, reader))
        options = definitions[run_id].node(Track(step.track), step.position).work(index).options
        where = f"run {run_id}, step {step.name}, branch {index}"
        charged = len(entries) - deferrals[run_id, key]
        assert charged <= options.max_attempts * (retries + 1), f"max_attempts holds: {where}"
        row = branches.get((run_id, step.number, index))
        if row and row.status == "succeeded" and not retries:
            # Attempts are numbered as they are claimed, so a start after the recorded success would show here.
            assert max(entry.attempt for entry in entries) == row.attempts, f"no success runs again: {where}"
            assert charged == len({entry.attempt for entry in entries}), f"each attempt starts once: {where}"
