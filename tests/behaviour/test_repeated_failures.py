import json
import logging
import re
import traceback
from collections import Counter

import pytest
from django.core import serializers
from django.db import connection

from django_queuety.models import FailedAttempt, WorkflowRun
from queuety_celery import ForEachMode, PermanentError, workflow

from ..support.runs import run

pytestmark = pytest.mark.django_db
raised = []


def connect(host):
    raise ConnectionError(f"{host} refused")


def dead_dependency(state, item, index):
    try:
        connect(f"host-{item}")
    except ConnectionError as error:
        raise RuntimeError(f"no price for {item}") from error


def dead_dependency_of_a_child(state):
    dead_dependency(state, state["item"], 0)


def declined(state, item, index):
    raise PermanentError(f"declined {item}")


def elaborate(state, item, index):
    errors = []
    for attempt in (
        lambda: connect(f"two\nlines {item} 😀"),
        lambda: json.loads("{"),
        lambda: compile("1 +", "f", "eval"),
    ):
        try:
            attempt()
        except Exception as error:
            error.add_note(f"note {item}")
            errors.append(error)
    try:
        raise ExceptionGroup(f"all of {item}", [errors[0], ExceptionGroup("inner", errors[1:])])
    except Exception:
        raised.append(KeyError(item))
        raise raised[-1]  # noqa: B904


def saying(state, item, index):
    raise ValueError(item)


def settled(handler, items, **options):
    options = {"max_attempts": 1, "outage_timeout": 0, **options}
    flow = workflow("w").for_each("items", handler, mode=ForEachMode.ALL_SETTLED, **options)
    return run(flow, {"items": list(items)})


def stored_texts():
    with connection.cursor() as cursor:
        for table in connection.introspection.table_names():
            if table.startswith("queuety_"):
                cursor.execute(f"SELECT * FROM {table}")
                yield from ((table, value) for row in cursor.fetchall() for value in row if isinstance(value, str))


def test_a_repeated_traceback_is_stored_once_and_each_attempt_keeps_its_messages():
    settled(dead_dependency, range(300), max_attempts=2)
    texts = list(stored_texts())
    assert sum("in dead_dependency" in text for _, text in texts) == 1
    assert sum(len(text) for table, text in texts if table == "queuety_failed_attempt") < 600 * 200
    rows = FailedAttempt.objects.values_list("index", "error_message", "traceback")
    assert len(rows) == 600
    for index, message, text in rows:
        assert message == f"no price for {index}"
        assert f"\nConnectionError: host-{index} refused\n\nThe above exception was the direct cause" in text
        assert text.endswith(f"\nRuntimeError: no price for {index}\n")


def test_child_runs_share_a_traceback():
    child = workflow("child", max_attempts=1).then(dead_dependency_of_a_child)
    run(workflow("w").for_each("items", child, mode=ForEachMode.ALL_SETTLED), {"items": list(range(5))})
    assert sum("in dead_dependency" in text for _, text in stored_texts()) == 1
    attempts = FailedAttempt.objects.filter(error_type="RuntimeError").order_by("error_message")
    assert [re.findall(r"in connect\n.*host-(\d) refused", one.traceback, re.S) for one in attempts] == [
        [str(item)] for item in range(5)
    ]


def test_a_traceback_reads_as_python_prints_it():
    raised.clear()
    settled(elaborate, range(2))
    stored = list(FailedAttempt.objects.order_by("index").values_list("traceback", flat=True))
    assert stored == ["".join(traceback.format_exception(error)) for error in raised]
    assert len(stored) == 2


@pytest.mark.parametrize("message", ["", "e", "\x1f: 0", "a\x1eb\x1dc", "\x1d", "100% \\1 '", "x" * 3000])
def test_no_message_disturbs_its_traceback(message):
    settled(saying, [message])
    attempt = FailedAttempt.objects.get()
    shown = re.sub("[\x1d-\x1f]", lambda mark: f"\\x{ord(mark[0]):x}", message)
    assert attempt.error_message == message
    assert attempt.traceback.endswith(f"raise ValueError(item)\nValueError{': ' * bool(message)}{shown}\n")


def test_the_traceback_is_an_ordinary_field():
    run_id = settled(dead_dependency, range(3)).id
    attempts = FailedAttempt.objects.order_by("index")
    text = attempts[1].traceback
    assert attempts.defer("traceback")[1].traceback == attempts.only("traceback")[1].traceback == text
    assert attempts.filter(traceback__contains="in connect").count() == 3
    assert attempts.get(traceback__contains="RuntimeError: no price for 1").index == 1
    assert WorkflowRun.objects.get(failed_attempts__traceback__contains="host-2").pk == run_id
    assert WorkflowRun.objects.filter(pk__in=attempts.filter(traceback__contains="host-2").values("run")).count() == 1
    for copy in serializers.deserialize("json", serializers.serialize("json", attempts)):
        copy.save()  # whole, as the first release stored it
    assert sum("in dead_dependency" in text for table, text in stored_texts() if "attempt" in table) == 3
    assert attempts.all()[1].traceback == text
    assert attempts.filter(traceback__contains="host-2").delete()[0] == 1


def test_the_log_has_the_first_few_of_each_kind_and_then_a_count(caplog):
    for _ in range(2):  # each drain() starts afresh
        caplog.clear()
        run_id = settled(dead_dependency, range(100), max_attempts=2).id
        in_full = Counter(record.levelname for record in caplog.records if record.exc_info)
        assert in_full == {"WARNING": 5, "ERROR": 5}
        counts = [(record.levelname, record.getMessage()) for record in caplog.records if not record.exc_info]
        assert [level for level, _ in counts] == ["WARNING", "ERROR"]
        for _, message in counts:
            start = r"Workflow w, step dead_dependency: 95 more attempt\(s\) failed with RuntimeError"
            assert re.fullmatch(rf"{start}, most recently branch \d+ of run {run_id}\.", message)


def mostly_dead(state, item, index):
    if index == 30:
        raise RuntimeError("of the same type, from another place")
    dead_dependency(state, item, index)


def test_a_new_kind_of_failure_is_logged_in_the_midst_of_a_flood(caplog):
    settled(mostly_dead, range(40))
    assert "RuntimeError: of the same type, from another place" in caplog.text
    assert caplog.text.count("RuntimeError: no price") == 5


@pytest.mark.parametrize(
    ("options", "levels"), [({}, ["WARNING"] * 3), ({"max_failures": 2}, ["WARNING", "WARNING", "ERROR"])]
)
def test_a_permanent_error_is_logged_as_an_error_only_if_it_is_not_tolerated(caplog, options, levels):
    settled(declined, range(3), **options)
    assert [record.levelname for record in caplog.records] == levels


def test_a_broken_log_filter_costs_no_outcome(monkeypatch):
    monkeypatch.setattr(logging.getLogger("queuety"), "filters", [lambda record: record.tenant])
    assert settled(dead_dependency, range(8)).state["items_results"]["failed"] == 8
