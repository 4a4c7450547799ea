"""Spans and metrics, in a project that has set up OpenTelemetry. This module never imports it first.

Nothing here is given a state, an item, an output or an error's message.
"""

import json
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, NamedTuple

from .records import (
    AttemptInfo,
    Backlog,
    ChunkFailed,
    Deferred,
    Failed,
    Notification,
    NotificationKind,
    Outcome,
    Skipped,
)

_SCOPE = "queuety_celery"
_DURATION_BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)
_OUTCOMES: dict[type, str] = {Failed: "failed", ChunkFailed: "failed", Deferred: "deferred", Skipped: "skipped"}


def _has_provider(signal: str, getter: str) -> bool:
    """The API's own stand-ins are defined in the API's modules."""
    api = sys.modules.get(f"opentelemetry.{signal}")
    return hasattr(api, getter) and not type(getattr(api, getter)()).__module__.startswith(f"opentelemetry.{signal}")


def has_tracing() -> bool:
    return _has_provider("trace", "get_tracer_provider")


def has_metrics() -> bool:
    return _has_provider("metrics", "get_meter_provider")


def _propagator() -> Any:
    # Not the project's own, which would also store baggage.
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return TraceContextTextMapPropagator()


def current_trace() -> str | None:
    """The caller's span, for a run to keep."""
    headers: dict[str, str] = {}
    if has_tracing():
        _propagator().inject(headers)
    return json.dumps(headers) if headers else None


class _Instruments(NamedTuple):
    attempts: Any
    durations: Any
    runs: Any


def _meter() -> Any:
    return sys.modules["opentelemetry.metrics"].get_meter(_SCOPE)


@cache
def _instruments() -> _Instruments:
    meter = _meter()
    return _Instruments(
        meter.create_counter("queuety.attempts", "{attempt}", "Attempts at branches, by how they ended."),
        meter.create_histogram(
            "queuety.attempt.duration",
            "s",
            "How long a call of a handler took.",
            explicit_bucket_boundaries_advisory=_DURATION_BUCKETS,
        ),
        meter.create_counter("queuety.runs.finished", "{run}", "Runs that have completed, failed or been cancelled."),
    )


class AttemptObserver:
    """Reports the attempts of one step run. Make one only if there is tracing or there are metrics."""

    def __init__(self, workflow: str, step: str, trace: str | None) -> None:
        self._name = f"{workflow}.{step}"
        self._labels = {"workflow": workflow, "step": step}
        self._instruments = _instruments() if has_metrics() else None
        self._api: Any = sys.modules["opentelemetry.trace"] if has_tracing() else None
        if self._api:
            self._tracer = self._api.get_tracer(_SCOPE)
            # With no trace of the dispatcher's it is a root, and not part of whichever message woke the slot.
            self._parent = _propagator().extract(json.loads(trace or "{}"))

    @contextmanager
    def observing(self, attempt: AttemptInfo, outcomes: Sequence[Outcome]) -> Iterator[None]:
        """`outcomes` must have the call's by the end of the block."""
        began = time.monotonic()
        with ExitStack() as stack:
            span = stack.enter_context(self._span(attempt)) if self._api else None
            yield
            if span is not None:
                self._describe(span, outcomes)
        if self._instruments and attempt.index >= 0:
            self._instruments.durations.record(time.monotonic() - began, self._labels)
            for outcome, count in _by_outcome(outcomes, attempt).items():
                self._instruments.attempts.add(count, {**self._labels, "outcome": outcome})

    def _span(self, attempt: AttemptInfo) -> Any:
        attributes = {
            "queuety.run_id": attempt.run_id,
            "queuety.workflow": attempt.workflow,
            "queuety.step": attempt.step,
            "queuety.attempt": attempt.number,
            **({"queuety.index": attempt.index} if attempt.index >= 0 else {"queuety.page": -attempt.index}),
            **({"queuety.chunk_size": attempt.chunk_size} if attempt.chunk_size > 1 else {}),
        }
        return self._tracer.start_as_current_span(
            self._name,
            self._parent,
            self._api.SpanKind.CONSUMER,
            attributes,
            record_exception=False,
            set_status_on_exception=False,
        )

    def _describe(self, span: Any, outcomes: Sequence[Outcome]) -> None:
        if failed := next((one for one in outcomes if isinstance(one, Failed | ChunkFailed)), None):
            span.set_attribute("error.type", failed.failure.error_type)
            span.set_status(self._api.StatusCode.ERROR)
        span.set_attribute("queuety.outcome", "failed" if failed else _name_of(outcomes[0]) if outcomes else "skipped")


def _name_of(outcome: Outcome) -> str:
    return _OUTCOMES.get(type(outcome), "succeeded")


def _by_outcome(outcomes: Sequence[Outcome], attempt: AttemptInfo) -> Counter[str]:
    counts = Counter(map(_name_of, outcomes))
    if any(type(one) is ChunkFailed for one in outcomes):  # which stands for the rest
        counts["failed"] += attempt.chunk_size - len(outcomes)
    return counts


def count_effects(notifications: Sequence[Notification], lost: Sequence[tuple[Sequence[AttemptInfo], str]]) -> None:
    """What a transaction has found, once it has committed."""
    if not ((notifications or lost) and has_metrics()):
        return
    for one in notifications:
        if one.kind is not NotificationKind.BRANCH_FAILED:
            _instruments().runs.add(1, {"workflow": one.name, "status": one.kind.value})
    for attempts, _ in lost:
        labels = {"workflow": attempts[0].workflow, "step": attempts[0].step, "outcome": "lost"}
        _instruments().attempts.add(len(attempts), labels)


def observe_backlog(read: Callable[[], Mapping[str, Backlog]]) -> None:
    """Have each collection call `read`, which gives the backlog by queue. Call this once."""
    observation = sys.modules["opentelemetry.metrics"].Observation

    def branches(_: object) -> Iterable[Any]:
        return [
            observation(getattr(backlog, state), {"queue": queue, "state": state})
            for queue, backlog in read().items()
            for state in ("due", "running", "waiting")
        ]

    def ages(_: object) -> Iterable[Any]:
        return [observation(backlog.oldest_due_seconds or 0, {"queue": queue}) for queue, backlog in read().items()]

    meter = _meter()
    meter.create_observable_gauge("queuety.backlog", [branches], "{branch}", "Unfinished branches on each queue.")
    meter.create_observable_gauge("queuety.backlog.age", [ages], "s", "How long the oldest due branch has waited.")
