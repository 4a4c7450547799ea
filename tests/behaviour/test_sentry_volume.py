import pytest
import sentry_sdk
from sentry_sdk.integrations.logging import LoggingIntegration

from queuety_celery import ForEachMode, workflow

from ..support.handlers import scripted
from ..support.runs import run


@pytest.mark.django_db
def test_after_a_hundred_failures_of_one_kind_sentry_gets_a_count(ledger):
    events = []

    class InMemory(sentry_sdk.Transport):
        def capture_envelope(self, envelope):
            events.extend(filter(None, [envelope.get_event()]))

    # The default integrations would patch this process for good. The tests on workers use them.
    logs = LoggingIntegration(event_level=40)
    client = sentry_sdk.Client(dsn="", transport=InMemory(), default_integrations=False, integrations=[logs])
    flow = workflow("w").for_each("items", scripted, mode=ForEachMode.ALL_SETTLED, max_attempts=1)
    with sentry_sdk.isolation_scope() as scope:
        scope.set_client(client)
        run(flow, {"items": [{"fail": 1}] * 130})
    client.close()
    *first, count = events
    assert [event["exception"]["values"][-1]["value"] for event in first] == [f"boom {index}" for index in range(100)]
    assert count["message"].startswith("Workflow w, step scripted: 30 more attempt(s) failed with ValueError")
