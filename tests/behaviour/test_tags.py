from datetime import date
from uuid import UUID

import pytest

from django_queuety.models import Tag
from django_queuety.pruning import delete_runs
from django_queuety.testing import drain
from queuety_celery import (
    UsageError,
    cancel_workflow,
    find_workflows,
    retry_failed,
    start_workflow,
    tasks,
    workflow,
    workflow_status,
)

from ..support.command import as_json, queuety
from ..support.handlers import scripted, step

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("ledger")]
tagged = workflow("tagged").then(step).register()


def found(*arguments, **keywords):
    return [status.id for status in find_workflows(*arguments, **keywords)]


def test_every_way_to_start_takes_tags_and_values_are_compared_as_text():
    runs = [
        tagged.dispatch(tags={"order": 1234}),
        start_workflow("tagged", tags={"order": "1234"}),
        tasks.start("tagged", tags={"order": 1234}),
        as_json("start", "tagged", "--tag", "order=1234")["id"],
    ]
    tagged.dispatch(tags={"order": 12345, "invoice": 1234})
    assert found(tags={"order": 1234}) == found(tags={"order": "1234"}) == runs[::-1]
    assert [run["id"] for run in as_json("list", "--tag=order=1234")] == runs[::-1]
    assert "order=1234" in queuety("status", runs[0]).out


def test_a_status_has_its_tags_as_text_and_its_context():
    tags = {"day": date(2030, 1, 31), "id": UUID(int=1), "note": "a=b 100% 'é' 🙂"}
    status = workflow_status(tagged.dispatch(tags=tags, context={"tenant": 7}))
    assert status.tags == {name: str(value) for name, value in tags.items()} and status.context == {"tenant": 7}
    assert found(tags=tags) == [status.id]


def test_name_status_and_tags_must_all_match_exactly():
    wanted = tagged.dispatch(tags={"a": "x", "b": "y"})
    cancel_workflow(cancelled := tagged.dispatch(tags={"a": "x", "b": "y"}))
    for tags in ({"a": "x"}, {"a": "X", "b": "y"}, {"a": "x ", "b": "y"}, {"a": "y", "b": "x"}):
        tagged.dispatch(tags=tags)
    workflow("Tagged").then(step).dispatch(tags={"a": "x", "b": "y"})
    assert found("tagged", "running", {"a": "x", "b": "y"}) == [wanted]
    assert found("tagged", ["running", "cancelled"], {"b": "y", "a": "x"}) == [cancelled, wanted]
    assert found("no\0such") == found(status=[]) == []


def test_the_search_goes_on_past_one_read(monkeypatch):
    monkeypatch.setattr("queuety_celery.status.runs._RUNS_PER_READ", 2)
    runs = [tagged.dispatch(tags={"batch": 1}) for _ in range(5)]
    assert found() == found(tags={"batch": 1}) == runs[::-1]


def test_a_linked_run_has_the_tags_too_and_they_are_deleted_with_the_runs():
    flow = workflow("w").for_each("items", scripted, mode="all_settled")
    run_id = flow.dispatch({"items": [{"permanent": 1}]}, tags={"order": 1})
    drain()
    assert found(tags={"order": 1}) == [run_id]
    assert [retry_failed(run_id), run_id] == found(tags={"order": 1})
    drain()
    delete_runs([run_id])
    assert not Tag.objects.exists()


@pytest.mark.parametrize(
    "tags",
    [["order"], {"": 1}, {1: 1}, {"a=b": 1}, {"a": None}, {"a": [1]}, {"a": ""}, {"a": "x" * 201}, {"a": "\0"}],
    ids=lambda tags: ascii(tags)[:20],
)
def test_a_wrong_tag_is_refused(tags):
    for call in (tagged.dispatch, find_workflows):
        with pytest.raises(UsageError, match="tag"):
            call(tags=tags)
    assert found() == []


def test_a_wrong_status_is_refused():
    with pytest.raises(UsageError, match="one of running"):
        find_workflows(status="stuck")
