"""The runs of the mix that are made of Celery's own tasks and canvases. The workers include this module.

The broker may lose a task that has been handed to it, so what must hold for the task after a run is that it was sent.
"""

import time
from collections import Counter
from contextlib import suppress

from celery import chain, current_app, shared_task, signals
from kombu.exceptions import OperationalError

from django_queuety.models import WorkflowRun
from queuety_celery import RunStatus, chord, retry_workflow, workflow

from ..support.handlers import follow, scripted
from ..support.ledger import Ledger
from .scenarios import ATTEMPTS, Scenario

_RESEND_SECONDS = 3


@shared_task(name="chaos.late", bind=True, acks_late=True, max_retries=ATTEMPTS)
def late(task, item):
    if item["retries"] > task.request.retries:
        Ledger().note("start")
        Ledger().note("defer")
        raise task.retry(countdown=0.1)
    follow(item)
    return item["number"]


def _be_a_member(value, gate, part):
    Ledger().note("member", gate=gate, part=part, value=value)
    time.sleep(0.01)
    return value


early_member = shared_task(name="chaos.early_member")(_be_a_member)
late_member = shared_task(name="chaos.late_member", acks_late=True)(_be_a_member)


@shared_task(name="chaos.prepare")
def prepare(items):
    return {"items": items}


@shared_task(name="chaos.finish")
def finish(result):
    pass


@signals.after_task_publish.connect(sender="chaos.finish")
def note_what_was_sent(body, **_):
    Ledger().note("sent", arguments=body[0])


def count_outputs(state, for_each):
    follow({})
    return {"outputs": [result["output"] for result in for_each["results"]]}


chained = workflow("Chained", max_attempts=ATTEMPTS, backoff=[0.05])
chained = chained.for_each("items", scripted, reducer=count_outputs).register()


class Tasks(Scenario):
    """A task with acks_late as the handler. Some calls ask for a retry."""

    def define(self, flow):
        return flow.for_each("items", late), {"items": self.numbered_items()}

    def numbered_items(self):
        scripts = self.several(1, 40, lambda: {"sleep": 0.01, "retries": int(self.rng.random() < 0.1)})
        return [script | {"number": number} for number, script in enumerate(scripts)]

    def check(self, noted):
        self.check_all_succeeded()

    def check_sent(self, noted, expected):
        entries = noted[self.run_id]
        sent = [entry for entry in entries if entry.event == "sent"]
        assert sent and all(entry.arguments == [expected] for entry in sent)
        ended = {entry.index for entry in entries if entry.event == "end" and entry.time < sent[0].time}
        assert ended >= set(self.indexes()), "it is sent only when all have ended"


class Chord(Tasks):
    """Members are tasks, chains and chords. A crash fails one without acks_late, and the operator then retries."""

    def start(self, flow):
        self.task = self.rng.choice([early_member, late_member])
        members, self.results = zip(*map(self.member, self.indexes()), strict=True)
        return chord(members, max_concurrency=self.rng.choice([None, 3]))(self.task.s(self.gate, "body")).run_id

    def member(self, index):
        """With its result."""
        first, then = self.task.s(index, self.gate, f"{index}"), self.task.s(self.gate, f"after {index}")
        shapes = [(first, index), (first | then, index), (chord([first], then), [index])]
        return self.rng.choices(shapes, [8, 2, 1])[0]

    def steer(self, status):
        if status.status is RunStatus.FAILED:
            assert "worker lost" in status.error, status.error
            self.act(retry_workflow)
            return False
        return status.status.finished

    def check(self, noted):
        entries = self.ledger.entries("member", gate=self.gate)
        bodies = [entry for entry in entries if entry.part == "body"]
        assert bodies and all(body.value == list(self.results) for body in bodies)
        assert entries[-len(bodies) :] == bodies, "the body starts only when all have ended"
        if self.task is early_member:
            starts = Counter(entry.part for entry in entries)
            assert max(starts.values()) <= 1 + self.actions["retry_workflow"], "only a retry starts a task again"


class Chained(Tasks):
    """A workflow between two tasks. The chain is sent again until its run exists, each time as the same call."""

    def start(self, flow):
        self.resend_at = 0

    def runs(self):
        return WorkflowRun.objects.filter(name="Chained", state__contains=self.gate).values_list("id", flat=True)

    def is_over(self):
        self.run_id = self.run_id or self.runs().first()
        if not self.run_id and time.monotonic() > self.resend_at:
            self.resend_at = time.monotonic() + _RESEND_SECONDS
            middle = chained.s({"gate": self.gate}).set(task_id=self.gate, headers={"queuety_call": self.gate})
            with (
                suppress(OperationalError, OSError),
                current_app.connection_for_write(transport_options={"max_retries": 0}) as broker,
            ):
                chain(prepare.s(self.state["items"]), middle, finish.s()).apply_async(connection=broker, retry=False)
        return bool(self.run_id) and super().is_over()

    def check(self, noted):
        assert list(self.runs()) == [self.run_id]
        self.check_sent(noted, {"gate": self.gate, "items": self.state["items"], "outputs": self.indexes()})


MIX = [Tasks, *[Chord, Chained] * 2]
