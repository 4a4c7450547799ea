"""Sending canvases to a worker, and turning what became of each into facts that name no id."""

from collections import defaultdict
from copy import deepcopy
from uuid import uuid4

from celery.exceptions import TimeoutError as StillPending
from celery.result import GroupResult

from django_queuety.models import WorkflowRun

from ..support.ledger import wait_until
from ..support.recovery import PATIENCE
from . import canvas_tasks
from .canvas_model import FAILED
from .canvas_shapes import build

HANGS, REFUSED, NOT_KEPT = "hangs", "refused", "not kept"


def send(call, library, canvas):
    """Its result, or the error with which it was refused. The canvas's name is also that of its tenant."""
    before = canvas_tasks.tenant.set(canvas)
    try:
        return build(call["shape"], library, canvas).apply_async(**deepcopy(call["options"]))
    except Exception as error:
        return error
    finally:
        canvas_tasks.tenant.reset(before)


def wait_for_rest(ledger, slots):
    """Until nothing is due, and no task has run between two moments at which the worker had nothing else."""

    def ended_by_next_meeting():
        meeting = uuid4().hex
        for _ in range(slots):
            canvas_tasks.meet.delay(meeting)
        ledger.wait_for("met", slots, PATIENCE, meeting=meeting)
        ended = len(ledger.entries("ended"))
        ledger.open_gate(meeting)
        return ended

    def is_nothing_due():
        if WorkflowRun.objects.using("default").filter(finished_at=None).exists():
            return False
        delayed, ended = ({entry.message for entry in ledger.entries(event)} for event in ("delayed", "ended"))
        return delayed <= ended

    counts = [None, 0]
    while counts[-1] != counts[-2] or not is_nothing_due():
        wait_until(is_nothing_due, PATIENCE, "the runs to end")
        counts.append(ended_by_next_meeting())


def _leaves(result):
    if not isinstance(result, GroupResult):
        return [result]
    return [leaf for inner in result.results for leaf in _leaves(inner)]


def _outcome(result, has_backend):
    """The labels in its value or what became of it, and that more exactly."""
    if isinstance(result, Exception):
        return REFUSED, repr(result)
    if not has_backend:
        return NOT_KEPT, None
    try:
        for leaf in () if result.ready() else _leaves(result):  # Celery waits for a nested group with no timeout
            leaf.get(timeout=5 if leaf.ready() else 0.3, interval=0.01)
        value = result.get(timeout=5, interval=0.01)
    except StillPending:
        return HANGS, None
    except Exception as error:
        return FAILED, type(error).__name__
    return canvas_tasks.plain(value), repr(value)


def _kept(result):
    """What the backend has for it. Whether a task that was never reached is pending or failed is left open."""
    if isinstance(result, GroupResult):
        return list(map(_kept, result.results))
    return repr(result.result) if result.successful() else None


def _ancestors(result):
    while result := getattr(result, "parent", None):
        yield result


class Observed:
    """Owns what one canvas has done, once the worker is at rest."""

    def __init__(self, result, entries, backend):
        self.backend, has_backend = backend, backend != "nobackend"
        self.result, self.exact_result = _outcome(result, has_backend)
        self.earlier_results = list(map(_kept, _ancestors(result))) if has_backend else None
        self.requests = [entry for entry in entries if entry.event == "call"]
        self.calls = sorted(((call.label, call.retries, call.args) for call in self.requests), key=repr)
        self.errbacks = sorted((entry.label, entry.error) for entry in entries if entry.event == "errback")
        self.tenants = {entry.tenant for entry in entries}

    def seen_by_tasks(self):
        """By what it is, the task's label and its retries. An id is given as the tasks that have it."""
        owners, members = defaultdict(set), defaultdict(set)
        for call in self.requests:
            owners[call.id].add(call.label)
            members[call.group].add(call.label)
        in_groups = {call.id for call in self.requests if call.group}
        first = {call.id for call in self.requests if not call.parent_id}

        def parent(call):
            """Any member may be the last to end, and so be the body's parent. Ours may be the relay of a nested one."""
            is_member = call.parent_id in in_groups or call.parent_id not in owners
            return call.parent_id and ("a member" if is_member else sorted(owners[call.parent_id]))

        return {
            (what, call.label, call.retries): value
            for call in self.requests
            for what, value in {
                "arguments": call.exactly,
                "headers": {name: value for name, value in call.headers.items() if name != "tenant"},
                "stamps": call.stamps,
                "time limits": call.timelimit,
                "expiry": call.expires,
                "id": sorted(owners[call.id]),
                "group": call.group and sorted(members[call.group]),
                "group_index": call.group_index,
                "root": "itself" if call.root_id == call.id else "a first task" if call.root_id in first else "another",
                "parent": parent(call),
            }.items()
        }
