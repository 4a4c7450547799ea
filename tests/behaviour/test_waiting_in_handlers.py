"""Under drain(), workflow_result in a handler does what it does on a worker, so that a project's tests show it."""

import pytest

from queuety_celery import workflow

from ..support import nested_waits
from ..support.runs import run

pytestmark = pytest.mark.django_db


@pytest.mark.parametrize("handler", [nested_waits.plain, nested_waits.through_asgiref])
def test_only_a_run_that_has_not_finished_is_refused(handler):
    def answer_about(flow):
        state = {"items": [1], "other": run(flow, {"done": True}).id}
        return run(workflow("asks").for_each("items", handler), state).state["items_results"]["winner"]["output"]

    assert answer_about(workflow("ends").delay(seconds=1)) == {"done": True}
    refusal = answer_about(workflow("waits").wait_for_signal("never"))
    assert nested_waits.is_refusal(refusal), refusal
