"""Whatever breaks in OpenTelemetry or Sentry, work goes on and ends as it would have."""

import pytest
import sentry_sdk
from opentelemetry import metrics, trace
from opentelemetry.sdk import metrics as metrics_sdk
from opentelemetry.sdk import trace as trace_sdk
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from queuety_celery import telemetry, workflow, workflow_branches, workflow_status
from queuety_celery.backend import get_backend
from queuety_celery.worker.failures import sentry
from queuety_celery.worker.failures.failure_log import FailureLog

from ..support.runs import Slots, run

pytestmark = pytest.mark.django_db

FAULTS = [
    (trace, "get_tracer_provider"),
    (trace_sdk.TracerProvider, "get_tracer"),
    (trace_sdk.SpanProcessor, "on_start"),
    (trace_sdk.SpanProcessor, "on_end"),
    (trace_sdk.Span, "set_attribute"),
    (TraceContextTextMapPropagator, "inject"),
    (TraceContextTextMapPropagator, "extract"),
    (metrics_sdk.MeterProvider, "get_meter"),
    (metrics_sdk.Meter, "create_histogram"),
    (metrics_sdk.Meter, "create_observable_gauge"),
    (metrics_sdk.Counter, "add"),
    (metrics_sdk.Histogram, "record"),
    (sentry_sdk, "get_client"),
    (sentry_sdk, "isolation_scope"),
    (sentry_sdk.Scope, "set_tag"),
    (sentry_sdk.Client, "capture_event"),
]


class Nowhere(sentry_sdk.Transport):
    def capture_envelope(self, envelope):
        pass


@pytest.fixture(autouse=True)
def _monitored(monkeypatch):
    """Providers and Sentry's default integrations cannot be taken out of a process, so none is installed for good."""
    tracers, meters = trace_sdk.TracerProvider(), metrics_sdk.MeterProvider()
    tracers.add_span_processor(trace_sdk.SpanProcessor())
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: tracers)
    monkeypatch.setattr(metrics, "get_meter_provider", lambda: meters)
    monkeypatch.setattr(metrics, "get_meter", lambda name: meters.get_meter(name))
    for module, library in ((telemetry, "OpenTelemetry"), (sentry, "Sentry")):
        monkeypatch.setattr(module, "_harmless", telemetry.Harmless(library))
    telemetry._instruments.cache_clear()
    with sentry_sdk.isolation_scope() as scope:
        scope.set_client(sentry_sdk.Client(dsn="", transport=Nowhere(), default_integrations=False))
        yield
    telemetry._instruments.cache_clear()


def invert(state, item, index):
    return 1 / item


async def invert_async(state, item, index):
    return 1 / item


def broken(*_, **__):
    raise RuntimeError("private")


@pytest.mark.parametrize(("owner", "name"), FAULTS, ids=[name for _, name in FAULTS])
def test_a_fault_changes_no_outcome_and_is_logged_once(monkeypatch, caplog, owner, name):
    monkeypatch.setattr(owner, name, broken)
    for handler in (invert, invert_async):
        flow = workflow("w").for_each("items", handler, mode="all_settled", max_attempts=1)
        status = run(flow, {"items": [1, 0, 2]})
        endings = [(branch.error_type or branch.output, branch.attempts) for branch in workflow_branches(status.id)]
        assert (status.status, endings) == ("completed", [(1, 1), ("ZeroDivisionError", 1), (0.5, 1)])

    # What a worker's sweeper does.
    slots = Slots(workflow("w").for_each("items", invert, max_attempts=1).dispatch({"items": [1]}))
    slots.lose(slots.claim())
    ((attempts, worker),) = [lost for effects in slots.effects for lost in effects.lost]
    FailureLog().record_lost(attempts, worker)
    telemetry.observe_stats(dict, dict)
    assert workflow_status(slots.run_id).status == "failed"

    warnings = [message for message in caplog.messages if "Could not report to" in message]
    # The newer SDKs catch a span processor's errors themselves.
    assert len(warnings) == 1 or (owner is trace_sdk.SpanProcessor and not warnings)
    assert "private" not in str(warnings)


def test_a_broken_event_processor_changes_no_outcome():
    sentry_sdk.Scope.get_isolation_scope().add_event_processor(broken)
    status = run(workflow("w").for_each("items", invert, max_attempts=1), {"items": [0]})
    assert [branch.error_type for branch in workflow_branches(status.id)] == ["ZeroDivisionError"]


def test_only_a_workflow_with_a_failed_run_has_the_age_of_a_failure():
    for name, item in (("good", 1), ("bad", 0), ("bad", 0)):
        run(workflow(name).for_each("items", invert, max_attempts=1), {"items": [item]})
    ages = get_backend().shared_store.read(lambda reader: reader.failure_ages())
    assert list(ages) == ["bad"] and 0 <= ages["bad"] < 600
