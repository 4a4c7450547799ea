"""Random canvases as plain data, and the signatures that they stand for with either `chord` and `group`."""

import operator
import random
from datetime import UTC, datetime
from decimal import Decimal
from functools import reduce
from itertools import count
from uuid import UUID

import celery

import queuety_celery

# In a mixed canvas, some chords and groups are still Celery's, as in a project that has changed a few imports.
CELERY, OURS, MIXED = "celery", "ours", "mixed"
DEPTH = 3
_OPTIONS = [{"countdown": 0.05}, {"expires": 3600}, {"soft_time_limit": 500}]
# What a serializer may change, or a database refuse.
ODD_VALUES = {
    "text": "\0 \U0001f600 \\u0000 '%s",
    "numbers": [2**70, -0.0, 1e300, float("inf"), True, None],
    "keys": {1: (), "b": {}, "a": [], "": 0},
    "typed": [Decimal("1.10"), UUID(int=7), b"\xff"],
    "times": [datetime(2030, 1, 2, 3, 4, 5, 6), datetime(2030, 1, 2, tzinfo=UTC)],
}


class _Generator:
    """Owns the random numbers and the labels of one canvas."""

    def __init__(self, seed):
        self._random = random.Random(seed)
        self._labels = (f"t{number}" for number in count())
        self._failure_rate = self._random.choice([0, 0, 0.1, 0.25])

    def _sometimes(self, rate, **found):
        return found if self._random.random() < rate else {}

    def _decorations(self):
        label = next(self._labels)
        return {
            "label": label,
            **self._sometimes(0.1, headers=True),
            **self._sometimes(0.1, stamp=True),
            **self._sometimes(0.1, options=self._random.choice(_OPTIONS)),
            **self._sometimes(0.1, link=True),
            **self._sometimes(0.25, errback=self._random.choice(["at once", "by message"])),
        }

    def _task(self, depth):
        shape = {"kind": "task", **self._decorations()}
        shape |= self._sometimes(0.15, immutable=True) | self._sometimes(0.12, retries=self._random.randint(1, 2))
        shape |= self._sometimes(0.1, odd=self._random.choice(list(ODD_VALUES)))
        if depth and self._random.random() < 0.2:
            return shape | {"replacement": self._any(depth - 1)}
        return shape | self._sometimes(self._failure_rate, fails=True)

    def _members(self, depth):
        return [self._any(depth - 1) for _ in range(self._random.choice([0, 1, 1, 2, 2, 2, 2, 3, 3, 3]))]

    def _of_kind(self, kind, depth):
        if kind == "task":
            return self._task(depth)
        shape = {"kind": kind, **self._decorations()}
        shape |= self._sometimes(0.4, theirs=True)
        if kind == "chunks":
            return shape | {"count": self._random.randint(1, 4)}
        if kind == "chain":
            parts = [self._any(depth - 1) for _ in range(self._random.randint(2, 3))]
            return shape | {"parts": parts, "made_by": self._random.choice(["|", "chain", "chain with app"])}
        shape["members"] = self._members(depth)
        if kind == "chord":
            shape |= {"body": self._any(depth - 1)} | self._sometimes(0.15, one_at_a_time=True)
        return shape

    def _any(self, depth):
        weights = {"task": 12, "chain": 3, "group": 2, "chord": 2, "chunks": 0.5} if depth else {"task": 1}
        return self._of_kind(self._random.choices(list(weights), list(weights.values()))[0], depth)

    def call(self):
        shape = self._of_kind(self._random.choice(["chord", "chord", "group", "chain"]), DEPTH)
        options = self._sometimes(0.2, headers={"from_the_call": 1}) | self._sometimes(0.1, time_limit=600)
        options |= self._sometimes(0.15, **self._random.choice(_OPTIONS))
        arguments = self._sometimes(0.3, args=["given"]) | self._sometimes(0.1, kwargs={"extra": 1})
        return {"shape": shape, "options": options | arguments}


def random_call(seed):
    """A shape, and the options of its `apply_async`."""
    return _Generator(seed).call()


def _unnested(members):
    """A documented difference: Celery would reverse the members of a nested group."""
    for member in members:
        inner = list(_unnested(member.tasks)) if member.subtask_type == "group" else []
        yield from inner if len(inner) > 1 else [member]


def build(shape, library, canvas):
    """`canvas` is a name by which its tasks' entries in the ledger are found."""
    of = celery if library == CELERY or (library == MIXED and "theirs" in shape) else queuety_celery
    label = shape["label"]

    def task(name, label, **more):
        return celery.signature(f"tests.canvas.{name}", kwargs={"canvas": canvas, "label": label, **more})

    def built(shapes):
        return [build(inner, library, canvas) for inner in shapes]

    def members():
        found = built(shape["members"])
        return list(_unnested(found)) if of is celery else found

    match shape:
        case {"kind": "task"}:
            script = {name: shape[name] for name in ("retries", "fails", "replacement", "odd") if name in shape}
            signature = task("step", label, library=library, script=script).set(immutable=shape.get("immutable"))
        case {"kind": "chunks"}:
            items = [(canvas, f"{label}.{number}") for number in range(shape["count"])]
            chunks = celery.current_app.tasks["tests.canvas.item"].chunks(items, 2).group().tasks
            route = (celery.current_app.conf.task_routes or {}).get("tests.*", {})  # Celery forgets a chunk's
            signature = of.group([chunk.set(**route) for chunk in chunks])
        case {"kind": "chain", "made_by": "|"}:
            signature = reduce(operator.or_, built(shape["parts"]))
        case {"kind": "chain", "made_by": "chain with app"}:  # which leaves the parts as they are until it is sent
            signature = celery.chain(built(shape["parts"]), app=celery.current_app)
        case {"kind": "chain"}:
            signature = celery.chain(built(shape["parts"]))
        case {"kind": "group"}:
            signature = of.group(members())
        case {"kind": "chord"}:
            cap = {"max_concurrency": 1} if "one_at_a_time" in shape and of is not celery else {}
            signature = of.chord(members(), *built([shape["body"]]), **cap)

    if "headers" in shape:
        signature.set(headers={f"from_{label}": "é"})
    signature.set(**shape.get("options", {}))
    # Celery gives a group's link to its first member alone, and raises if it has none.
    if "link" in shape and shape["kind"] == "task":
        signature.link(task("step", f"link of {label}", library=library, script={}))
    if "errback" in shape:
        signature.link_error(task("errback" if shape["errback"] == "at once" else "errback_by_id", label))
    if "stamp" in shape:
        signature.stamp(**{f"stamp_{label}": label})
    return signature


def described(shape):
    """In one line, for a failure's message."""
    shown_apart = ("kind", "label", "parts", "members", "body", "replacement")
    notes = [name if value is True else f"{name}={value}" for name, value in shape.items() if name not in shown_apart]
    inner = ", ".join(map(described, shape.get("parts") or shape.get("members") or ()))
    inner += f" -> {described(shape['body'])}" if "body" in shape else ""
    name = shape["label"] if shape["kind"] == "task" else f"{shape['kind']}:{shape['label']}({inner})"
    replacement = f"=>{described(shape['replacement'])}" if "replacement" in shape else ""
    return f"{name}{'{' + ','.join(notes) + '}' if notes else ''}{replacement}"
