"""Spans and metrics, in a project that has set up OpenTelemetry. This module never imports it first.

Nothing here is given a state, an item, an output or an error's message, and nothing here raises.
"""

import json
import logging
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from types import SimpleNamespace, TracebackType
from typing import Any

from .records.branches import AttemptInfo, Continued, Deferred, Failed, Failure, HandedOff, Outcome, Skipped
from .records.limits import Backlog
from .records.runs import Notification, NotificationKind

logger = logging.getLogger("queuety")

_SCOPE = "queuety_celery"
_DURATION_BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)
_OUTCOMES: dict[type, str] = {
    Failed: "failed",
    Deferred: "deferred",
    Skipped: "skipped",
    HandedOff: "pending",
    Continued: "continued",
}


class Harmless:
    """A `with` block for calls of a monitoring library, whose faults must not stop work. It logs each kind once."""

    def __init__(self, library: str) -> None:
        self._library = library
        self._logged: set[tuple[type[BaseException], str]] = set()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, _: object, trace: TracebackType | None) -> bool:
        if kind is None or not issubclass(kind, Exception):
            return False
        *_, (frame, line) = traceback.walk_tb(trace)
        if (fault := (kind, f"{frame.f_code.co_filename}:{line}")) not in self._logged:
            self._logged.add(fault)
            with suppress(Exception):  # the library may be behind a log handler too
                message = "Could not report to %s: %s at %s. Work goes on, and this is logged only once."
                logger.warning(message, self._library, kind.__name__, fault[1])
        return True


_harmless = Harmless("OpenTelemetry")


def _has_provider(signal: str, getter: str) -> bool:
    """The API's own stand-ins are defined in the API's modules."""
    if hasattr(api := sys.modules.get(f"opentelemetry.{signal}"), getter):
        with _harmless:  # it loads a provider that the environment names
            return not type(getattr(api, getter)()).__module__.startswith(f"opentelemetry.{signal}")
    return False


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
        with _harmless:
            _propagator().inject(headers)
    return json.dumps(headers) if headers else None


def _meter() -> Any:
    return sys.modules["opentelemetry.metrics"].get_meter(_SCOPE)


@cache
def _instruments() -> SimpleNamespace:
    meter = _meter()
    histogram = partial(meter.create_histogram, "queuety.attempt.duration", "s", "How long a call of a handler took.")
    try:
        durations = histogram(explicit_bucket_boundaries_advisory=_DURATION_BUCKETS)
    except TypeError:  # before version 1.30
        durations = histogram()
    attempts = meter.create_counter("queuety.attempts", "{attempt}", "Attempts at branches, by how they ended.")
    runs = meter.create_counter("queuety.runs.finished", "{run}", "Runs that have completed, failed or been cancelled.")
    return SimpleNamespace(attempts=attempts, durations=durations, runs=runs)


class AttemptObserver:
    """Reports the attempts of one step run. Make one only if there is tracing or there are metrics."""

    def __init__(self, workflow: str, step: str, trace: str | None) -> None:
        self._name = f"{workflow}.{step}"
        self._labels = {"workflow": workflow, "step": step}
        self._has_metrics = has_metrics()
        self._tracer: Any = None
        if has_tracing():
            self._api = sys.modules["opentelemetry.trace"]
            with _harmless:
                # With no trace of the dispatcher's it is a root, and not part of whichever message woke the slot.
                self._parent = _propagator().extract(json.loads(trace or "{}"))
                self._tracer = self._api.get_tracer(_SCOPE)

    @contextmanager
    def observing(self, attempt: AttemptInfo, outcomes: Sequence[Outcome]) -> Iterator[None]:
        """`outcomes` must have the call's by the end of the block."""
        began, stack, span = time.monotonic(), ExitStack(), None
        if self._tracer:
            with _harmless:
                span = stack.enter_context(self._span(attempt))
        try:
            yield
        finally:
            if span is not None:
                with _harmless, stack:
                    self._describe(span, outcomes)
        if self._has_metrics and not attempt.is_read:
            with _harmless:
                _instruments().durations.record(time.monotonic() - began, self._labels)
                for outcome, count in _by_outcome(outcomes, attempt).items():
                    _instruments().attempts.add(count, {**self._labels, "outcome": outcome})

    def _span(self, attempt: AttemptInfo) -> Any:
        attributes = {
            "queuety.run_id": attempt.run_id,
            "queuety.workflow": attempt.workflow,
            "queuety.step": attempt.step,
            "queuety.attempt": attempt.number,
            **({"queuety.page": attempt.branch + 1} if attempt.is_read else {"queuety.index": attempt.branch}),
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
        if failed := next((outcome for outcome in outcomes if isinstance(outcome, Failed)), None):
            span.set_attribute("error.type", failed.failure.error_type)
            span.set_status(self._api.StatusCode.ERROR)
        span.set_attribute("queuety.outcome", "failed" if failed else _name_of(outcomes[0]) if outcomes else "skipped")


def _name_of(outcome: Outcome) -> str:
    if type(outcome) is Continued and outcome.failure:  # the task has asked for a retry
        return "failed"
    return _OUTCOMES.get(type(outcome), "succeeded")


def _by_outcome(outcomes: Sequence[Outcome], attempt: AttemptInfo) -> Counter[str]:
    counts = Counter(map(_name_of, outcomes))
    if any(type(outcome) is Failed and outcome.of_chunk for outcome in outcomes):  # which stands for the rest
        counts["failed"] += attempt.chunk_size - len(outcomes)
    return counts


def count_effects(
    notifications: Sequence[Notification],
    lost: Sequence[tuple[Sequence[AttemptInfo], str]],
    failed: Sequence[tuple[AttemptInfo, Failure]],
) -> None:
    """What a transaction has found, once it has committed."""
    if not ((notifications or lost or failed) and has_metrics()):
        return
    with _harmless:
        for change in notifications:
            if change.kind not in (NotificationKind.BRANCH_FAILED, NotificationKind.LATE):
                _instruments().runs.add(1, {"workflow": change.name, "status": change.kind.value})
        for attempts, _ in lost:
            labels = {"workflow": attempts[0].workflow, "step": attempts[0].step, "outcome": "lost"}
            _instruments().attempts.add(len(attempts), labels)
        for attempt, _failure in failed:
            _instruments().attempts.add(1, {"workflow": attempt.workflow, "step": attempt.step, "outcome": "failed"})


def observe_stats(read: Callable[[], Mapping[str, Backlog]], failure_ages: Callable[[], Mapping[str, float]]) -> None:
    """Have each collection read the backlog by queue, and the age of each workflow's last failure. Call this once."""

    def observation(value: float, labels: dict[str, str]) -> Any:
        return sys.modules["opentelemetry.metrics"].Observation(value, labels)

    def branches(_: object) -> Iterable[Any]:
        return [
            observation(getattr(backlog, state), {"queue": queue, "state": state})
            for queue, backlog in read().items()
            for state in ("due", "running", "waiting")
        ]

    def ages(_: object) -> Iterable[Any]:
        return [observation(backlog.oldest_due_seconds or 0, {"queue": queue}) for queue, backlog in read().items()]

    def failures(_: object) -> Iterable[Any]:
        return [observation(seconds, {"workflow": name}) for name, seconds in failure_ages().items()]

    with _harmless:
        gauge = _meter().create_observable_gauge
        gauge("queuety.backlog", [branches], "{branch}", "Unfinished branches on each queue.")
        gauge("queuety.backlog.age", [ages], "s", "How long the oldest due branch has waited.")
        gauge("queuety.last_failure.age", [failures], "s", "How long ago the latest failed run of a workflow ended.")
