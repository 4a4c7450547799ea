import pytest
from celery import current_app
from django_celery_results.models import TaskResult

from queuety_celery import cancel_workflow, workflow
from queuety_celery.backend import get_backend
from queuety_celery.transport.results import report_outcomes

from ..support.handlers import step


def test_an_entry_that_the_backend_refuses_does_not_hold_up_the_others(db, monkeypatch):
    store_result = current_app.backend.store_result

    def picky(*arguments, request):
        if request.task == "refused":
            raise ValueError("cannot store this one")
        store_result(*arguments, request=request)

    monkeypatch.setattr(current_app.backend, "store_result", picky)
    for name in ("refused", "welcome"):
        cancel_workflow(workflow(name).then(step).dispatch())
    with pytest.raises(ValueError, match="cannot store"):
        report_outcomes(current_app, get_backend().shared_store)
    report_outcomes(current_app, get_backend().shared_store)
    assert list(TaskResult.objects.values_list("task_name", flat=True)) == ["welcome"]
