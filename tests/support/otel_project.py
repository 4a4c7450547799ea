"""A project that uses OpenTelemetry. A worker that imports this writes its spans to a file, and serves its metrics."""

import os
from pathlib import Path

from celery.signals import worker_process_init
from django.conf import settings
from opentelemetry import metrics, trace
from opentelemetry.context import Context
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
from prometheus_client import start_http_server

from queuety_celery import PermanentError, RetryAfter, current, workflow

from .ledger import DIRECTORY_VARIABLE


@worker_process_init.connect
def set_up(**_):
    spans = Path(os.environ[DIRECTORY_VARIABLE], "spans.jsonl").open("a")  # noqa: SIM115
    provider = TracerProvider()
    exporter = ConsoleSpanExporter(out=spans, formatter=lambda span: span.to_json(indent=None) + "\n")
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    metrics.set_meter_provider(MeterProvider([PrometheusMetricReader()]))
    start_http_server(settings.METRICS_PORT, "127.0.0.1")


def charge(state, item, index):
    with trace.get_tracer(__name__).start_as_current_span("call the bank"):
        pass
    if item == "secret flaky" and current().attempt == 1:
        raise ConnectionError(item)
    if item == "secret bad":
        raise PermanentError(item, details=item)
    if item == "secret later":
        raise RetryAfter(3600)
    return "secret output"


async def notify(state):
    with trace.get_tracer(__name__).start_as_current_span("send the mail"):
        return {"sent": "secret output"}


billing = workflow("billing", backoff=[0]).for_each("items", charge, mode="all_settled")
billing = billing.then(workflow("mail").then(notify))


def dispatch_in_a_span(state):
    """A view would. This runs in the worker only because a provider cannot be taken out of the tests' process."""
    with trace.get_tracer(__name__).start_as_current_span("checkout", context=Context()):
        return {"run": billing.dispatch({"items": state["items"]}, context={"token": "secret context"})}
