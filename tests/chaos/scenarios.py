"""The kinds of run in the mix. Each makes its own state, plays its operator, and knows its right result."""

from collections import Counter
from itertools import accumulate

from django.db import connection

from django_queuety.models import Branch, WorkflowRun
from queuety_celery import (
    ForEachMode,
    RunStatus,
    cancel_workflow,
    complete_branch,
    pause_workflow,
    resume_workflow,
    retry_failed,
    retry_workflow,
    signal_workflow,
    workflow,
    workflow_branches,
    workflow_result,
    workflow_status,
)

from ..support.handlers import ALWAYS, scripted, step
from ..support.invariants import recorded_successes
from . import handlers

# Enough that faults alone never use them up, so every result can be foretold.
ATTEMPTS = 12
RATE = 40
LOSSES = {"WorkerLost", "WorkerShutdown"}


class Scenario:
    ending = RunStatus.COMPLETED

    def __init__(self, rng, ledger, forking_queue):
        self.rng, self.ledger = rng, ledger
        self.forking_queue = forking_queue  # only prefork workers consume it
        self.gate = f"{rng.getrandbits(64):x}"
        self.actions = Counter()
        self.earlier_successes = {}
        flow, self.state = self.define(workflow(type(self).__name__, max_attempts=ATTEMPTS, backoff=[0.05, 0.3]))
        self.run_id = self.start(flow)

    def define(self, flow):
        """The workflow and its start state."""
        raise NotImplementedError

    def start(self, flow):
        return flow.dispatch({**self.state, "gate": self.gate})

    def is_over(self):
        return self.steer(workflow_status(self.run_id))

    def steer(self, status):
        """Do what the operator would, and say whether the scenario is over."""
        return status.status.finished

    def check(self, noted):
        """`noted` has the ledger's entries by run."""
        raise NotImplementedError

    def act(self, action, *arguments, **options):
        result = action(self.run_id, *arguments, **options)
        self.actions[action.__name__] += 1
        return result

    def several(self, least, most, make):
        return [make() for _ in range(self.rng.randint(least, most))]

    def outputs(self, run_id=None, part="results", field="output"):
        aggregate = workflow_result(run_id or self.run_id)["items_results"]
        return {entry["index"]: entry[field] for entry in aggregate[part]}

    def failures(self):
        return self.outputs(part="failures", field="error_type")

    def indexes(self, wanted=lambda item: True):
        return [index for index, item in enumerate(self.state["items"]) if wanted(item)]

    def check_all_succeeded(self):
        assert list(self.outputs().items()) == [(index, index) for index in self.indexes()]


class Pipeline(Scenario):
    """Batches of quick items, a reducer that loops back, and a parallel step."""

    def define(self, flow):
        flow = flow.then(handlers.plan).for_each("items", handlers.square, reducer=handlers.add_up)
        count, passes, pace = self.rng.randint(0, 400), self.rng.randint(1, 2), self.rng.choice([0, 0.002, 0.005])
        return flow.parallel([handlers.left, handlers.right]), {"count": count, "wanted_passes": passes, "pace": pace}

    def check(self, noted):
        state = workflow_result(self.run_id)
        total = self.state["wanted_passes"] * sum(item * item for item in range(self.state["count"]))
        assert (state["left"], state["total"], state["right"]) == (total - 1, total, total + 1)


class Throttled(Scenario):
    def define(self, flow):
        items = self.several(5, 20, lambda: {"sleep": 0.06, "defer": self.rng.random() < 0.2})
        return flow.for_each("items", handlers.timed, max_concurrency=2, rate_limit=f"{RATE}/s"), {"items": items}

    def check(self, noted):
        spans = self.outputs()
        assert list(spans) == self.indexes()
        changes = sorted(change for began, ended in spans.values() for change in ((began, 1), (ended, -1)))
        assert max(accumulate(change for _, change in changes)) <= 2, "max_concurrency holds"
        # A freeze can delay a start but never hasten one.
        created = workflow_status(self.run_id).created_at.timestamp()
        starts = sorted(entry.time for entry in noted[self.run_id] if entry.event == "start")
        assert all(at - created >= earlier / RATE for earlier, at in enumerate(starts)), "rate_limit holds"


class Race(Scenario):
    def define(self, flow):
        self.needed = self.rng.randint(1, 3)
        items = [{"sleep": self.rng.choice([0.02, 0.2, 1.5])} for _ in range(5)] + [{"fail": ALWAYS}]
        self.rng.shuffle(items)
        rule = {"mode": ForEachMode.QUORUM, "quorum": self.needed} if self.needed > 1 else {"mode": "first_success"}
        return flow.for_each("items", scripted, interrupt=True, **rule).then(step), {"items": items}

    def check(self, noted):
        winners = self.outputs()
        assert len(winners) == self.needed and list(winners) == list(winners.values())
        assert set(winners) <= set(self.indexes(lambda item: "sleep" in item))
        assert workflow_result(self.run_id)["step"]


class TimedOut(Scenario):
    def define(self, flow):
        flow = flow.for_each("items", handlers.hangs_at_first, timeout=0.4, queue=self.forking_queue)
        return flow, {"items": [*self.several(3, 30, lambda: 0), 1, 0]}

    def check(self, noted):
        self.check_all_succeeded()
        assert list(workflow_branches(self.run_id))[-2].attempts > 1


class Poisoned(Scenario):
    def define(self, flow):
        items = self.several(20, 100, dict)
        self.rng.choice(items)["kill"] = ALWAYS
        flow = flow.for_each("items", scripted, mode="all_settled", max_attempts=2, queue=self.forking_queue)
        return flow, {"items": items}

    def check(self, noted):
        failures = self.failures()
        assert set(self.indexes(bool)) <= set(failures) and set(failures.values()) <= LOSSES
        assert sorted([*self.outputs().values(), *failures]) == self.indexes()


class AtMostOnce(Scenario):
    def define(self, flow):
        nap = self.rng.choice([0.003, 0.02])  # the quick ones share ranges
        items = self.several(10, int(0.8 / nap), lambda: {"sleep": nap})
        return flow.for_each("items", scripted, mode="all_settled", max_attempts=1), {"items": items}

    def check(self, noted):
        assert set(self.failures().values()) <= LOSSES
        assert sorted([*self.outputs().values(), *self.failures()]) == self.indexes()


class Atomic(Scenario):
    def define(self, flow):
        scripts = [{"sleep": 0.02}] * 8 + [{"fail": 1}, {"permanent": "no"}]
        items = self.several(10, 50, lambda: self.rng.choice(scripts))
        return flow.for_each("items", handlers.write_row, mode="all_settled", atomic=True), {"items": items}

    def check(self, noted):
        with connection.cursor() as cursor:
            cursor.execute(f"SELECT item FROM {handlers.WRITES_TABLE} WHERE run_id = %s ORDER BY 1", [self.run_id])
            written = [item for (item,) in cursor.fetchall()]
        assert written == list(self.outputs()) == self.indexes(lambda item: "permanent" not in item)


class Async(Scenario):
    def define(self, flow):
        items = self.several(20, 120, lambda: {"sleep": self.rng.uniform(0, 0.3), "fail": self.rng.random() < 0.1})
        return flow.for_each("items", handlers.fetch, per_slot=20), {"items": items}

    def check(self, noted):
        self.check_all_succeeded()


class Declined(Scenario):
    """Tolerates its failures, and then the operator runs those again."""

    rerun_id = None

    def define(self, flow):
        items = [True, *self.several(5, 40, lambda: self.rng.random() < 0.2)]
        return flow.for_each("items", handlers.charge, mode="all_settled"), {"items": items}

    def steer(self, status):
        if status.status is RunStatus.COMPLETED and not self.rerun_id:
            self.ledger.open_gate(self.gate)
            self.rerun_id = self.act(retry_failed)
        return (workflow_status(self.rerun_id) if self.rerun_id else status).status.finished

    def check(self, noted):
        assert list(self.failures()) == self.indexes(bool)
        keys = {entry.index: entry.key for entry in noted[self.run_id]}
        assert self.outputs(self.rerun_id) == {index: keys[index] for index in self.indexes(bool)}
        assert {entry.index for entry in noted[self.rerun_id]} == set(self.indexes(bool))


class Retried(Scenario):
    def define(self, flow):
        items = self.several(10, 80, lambda: False)
        items[self.rng.randrange(len(items))] = True
        return flow.then(step).for_each("items", handlers.charge).on_failure(handlers.hook), {"items": items}

    def steer(self, status):
        if status.status is RunStatus.FAILED and not self.actions:
            family = [self.run_id, *WorkflowRun.objects.filter(root_id=self.run_id).values_list("id", flat=True)]
            self.earlier_successes = recorded_successes(run_id__in=family)
            self.ledger.open_gate(self.gate)
            self.act(retry_workflow)
            return False
        return status.status.finished

    def check(self, noted):
        assert list(self.outputs()) == self.indexes() and self.actions["retry_workflow"] == 1
        errors = [entry.error for entry in noted[self.run_id] if entry.event == "hook"]
        assert errors and all("declined" in error for error in errors)


class Family(Retried):
    """A child run for each item. One fails half way, and the retry of its parent resumes it."""

    def define(self, flow):
        child = workflow("Order", max_attempts=ATTEMPTS, backoff=[0.05]).then(handlers.reserve).then(handlers.ship)
        items = self.several(3, 10, lambda: False)
        items[self.rng.randrange(len(items))] = True
        return flow.for_each("items", child, max_concurrency=3).on_failure(handlers.hook), {"items": items}

    def check(self, noted):
        super().check(noted)
        assert self.outputs() == {index: {"reserved": index, "shipped": index} for index in self.indexes()}
        assert WorkflowRun.objects.filter(parent_id=self.run_id).count() == len(self.indexes())


class Nested(Scenario):
    """A child as a step, with a fan-out and a child of its own."""

    def define(self, flow):
        options = {"max_attempts": ATTEMPTS, "backoff": [0.05]}
        grandchild = workflow("Grandchild", **options).parallel([handlers.left, handlers.right])
        child = workflow("Child", **options).then(handlers.plan)
        child = child.for_each("items", handlers.square, reducer=handlers.add_up).then(grandchild)
        return flow.then(child).then(step), {"count": self.rng.randint(0, 60), "wanted_passes": 1, "pace": 0.005}

    def check(self, noted):
        Pipeline.check(self, noted)
        assert WorkflowRun.objects.filter(root_id=self.run_id).count() == 2


class Approved(Scenario):
    """A delay, a signal that comes and one that does not."""

    def define(self, flow):
        flow = flow.then(step, name="draft").delay(0.5).then(step, name="ask").wait_for_signal("approval")
        flow = flow.wait_for_signal("veto", timeout=0.3, on_timeout="publish")
        return flow.then(step, name="withdraw").then(step, name="publish"), {}

    def steer(self, status):
        if status.waiting_for == "approval":
            assert self.act(signal_workflow, "approval", self.run_id, token=status.wait_token)
        return status.status.finished

    def check(self, noted):
        done = {"draft": True, "ask": True, "approval": self.run_id, "publish": True}
        assert workflow_result(self.run_id) == {"gate": self.gate, **done}
        first = {(entry.step, entry.event): entry.time for entry in reversed(noted[self.run_id])}
        assert first["ask", "start"] - first["draft", "end"] >= 0.5, "a delay is never cut short"


class Answered(Scenario):
    """Pending branches under a cap. Some are answered as soon as they have a token, and some after a timeout."""

    def define(self, flow):
        self.counted = Counter()
        items = self.several(5, 15, lambda: {"sleep": self.rng.choice([0, 0.3]), "is_late": self.rng.random() < 0.2})
        return flow.for_each("items", handlers.submit, max_concurrency=5), {"items": items}

    def steer(self, status):
        for entry in self.ledger.entries("submit", run=self.run_id):
            if entry.attempt > 1 or not self.state["items"][entry.index]["is_late"]:
                self.counted[entry.index] += complete_branch(entry.token, entry.index)
        return status.status.finished

    def check(self, noted):
        self.check_all_succeeded()
        assert max(self.counted.values()) <= 1, "one answer counts"  # or none is known to, if a commit's reply was lost


class Paused(Scenario):
    def define(self, flow):
        items = self.several(30, 60, lambda: {"sleep": 0.04})
        return flow.for_each("items", scripted, max_concurrency=2).wait_for_signal("resumed"), {"items": items}

    def steer(self, status):
        if not self.actions and status.progress.succeeded:
            assert self.act(pause_workflow)
        elif status.status is RunStatus.PAUSED:
            assert self.act(resume_workflow)
        elif self.actions and status.waiting_for:
            self.act(signal_workflow, "resumed")
        return status.status.finished

    def check(self, noted):
        self.check_all_succeeded()
        assert self.actions["resume_workflow"] == 1


class Cancelled(Scenario):
    """Cancelled within or after a fan-out: what was done is undone, newest first, and then the hook runs."""

    ending = RunStatus.CANCELLED
    cause = "cancelled"

    def define(self, flow):
        flow = flow.then(step).compensate_with(handlers.undo_first)
        flow = flow.for_each("items", scripted, max_concurrency=2).compensate_with(handlers.release)
        items = self.several(30, 80, lambda: {"sleep": 0.05})
        return self.stoppable(flow.wait_for_signal("never")), {"items": items}

    def stoppable(self, flow):
        return flow.on_cancel(handlers.hook)

    def steer(self, status):
        if not self.actions and status.progress and status.progress.succeeded:
            assert self.act(cancel_workflow)
        return status.status.finished

    def check(self, noted):
        entries = noted[self.run_id]
        succeeded = Branch.objects.filter(run_id=self.run_id, status="succeeded")
        steps = dict(WorkflowRun.objects.get(id=self.run_id).steps.filter(track="main").values_list("name", "number"))
        done = sorted(succeeded.filter(visit=steps.get("scripted", 0)).values_list("index", flat=True))
        released = [entry.indexes for entry in entries if entry.event == "released"]
        assert all(indexes == done for indexes in released) and (released or not done)
        began = bool(succeeded.filter(visit=steps["step"]))
        expected = ["release"] * bool(released) + ["undo_first"] * began + ["hook"]
        ended = dict.fromkeys(entry.step for entry in entries if entry.event == "end")
        cleanup = [name for name in ended if name not in steps]
        assert len(cleanup) == len(expected) and all(map(str.__contains__, cleanup, expected)), cleanup
        assert all(self.cause in entry.error for entry in entries if entry.event == "hook")


class Late(Cancelled):
    ending = RunStatus.FAILED
    cause = "deadline"

    def stoppable(self, flow):
        return flow.must_complete_within(self.rng.uniform(0.3, 3)).compensate_on_failure().on_failure(handlers.hook)

    def steer(self, status):
        return status.status.finished


MIX = [
    *[Pipeline] * 3,
    *[Race, Atomic] * 2,
    *(Throttled, TimedOut, Poisoned, AtMostOnce, Async, Declined, Retried, Family, Nested),
    *(Approved, Answered, Paused, Cancelled, Late),
]
