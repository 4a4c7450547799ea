import pickle
import sys
import time
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

from django_queuety.models import FailedAttempt
from queuety_celery import ForEachMode, PermanentError, RetryAfter, UsageError, workflow, workflow_branches
from queuety_celery.worker.failures.error_outcomes import outcome_of

from ..support import odd_errors
from ..support.ledger import Ledger
from ..support.runs import run

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("ledger")]
PASSING = f"{odd_errors.__name__}.passing"
seen = []


def branches_of(handler, items, **options):
    flow = workflow("odd").for_each("items", handler, mode=ForEachMode.ALL_SETTLED, max_attempts=2, **options)
    return list(workflow_branches(run(flow, {"items": items}).id))


@pytest.mark.parametrize("middleware", [[], [PASSING, PASSING]], ids=["bare", "middleware"])
@pytest.mark.parametrize(
    ("handler", "options"),
    [
        (odd_errors.raising, {}),
        (odd_errors.raising, {"timeout": 60}),
        (odd_errors.raising, {"atomic": True}),
        (odd_errors.raising_async, {}),
        (odd_errors.raising_async, {"timeout": 60, "per_slot": 5}),
        (odd_errors.raising_behind_a_decorator, {}),
    ],
)
def test_an_odd_exception_is_recorded_and_logged_as_itself(settings, caplog, middleware, handler, options):
    settings.QUEUETY = {"MIDDLEWARE": middleware}
    branches = branches_of(handler, odd_errors.ITEMS, **options)
    assert [(branch.error_type, branch.attempts) for branch in branches] == odd_errors.EXPECTED
    for attempt in FailedAttempt.objects.all():
        assert "in raising" in attempt.traceback and attempt.error_type in attempt.traceback
        assert f"failed with {attempt.error_type}." in caplog.text
    assert "odd_errors.Getattr: odd" in caplog.text
    assert "FrozenInstanceError" not in caplog.text


@contextmanager
def watching(attempt):
    try:
        yield
    except Exception as error:
        seen.append(type(error))
        raise


@contextmanager
def giving_up(attempt):
    try:
        yield
    except odd_errors.Frozen:
        raise odd_errors.FrozenPermanent("hopeless")  # noqa: B904


class Peeking:
    def __init__(self, attempt):
        pass

    def __enter__(self):
        pass

    def __exit__(self, kind, error, traceback):
        seen.append((kind, sys.exc_info()[1] is error))


def forgetting_to_return(attempt):
    pass


def test_each_middleware_sees_a_frozen_error_and_can_replace_it(settings):
    seen.clear()
    names = ["watching", "Peeking", "giving_up", "watching", "watching"]
    settings.QUEUETY = {"MIDDLEWARE": [f"{__name__}.{name}" for name in names]}
    (branch,) = branches_of(odd_errors.raising, ["frozen"])
    assert (branch.error_type, branch.attempts) == ("FrozenPermanent", 1)
    frozen, replaced = odd_errors.Frozen, odd_errors.FrozenPermanent
    assert seen == [frozen, frozen, (replaced, True), replaced]


def test_a_middleware_that_gives_no_context_manager_is_explained_and_those_before_it_are_left(settings):
    seen.clear()
    settings.QUEUETY = {"MIDDLEWARE": [f"{__name__}.watching", f"{__name__}.forgetting_to_return"]}
    (branch,) = branches_of(odd_errors.raising, [None])
    assert branch.error_message == "A middleware must return a context manager, not NoneType."
    assert seen == [TypeError, TypeError]


def put_off_once(state, item, index):
    ledger = Ledger()
    ledger.note("start")
    if ledger.starts()[index] > 1:
        return
    if item == "frozen":
        raise odd_errors.FrozenRetryAfter(5)
    raise ExceptionGroup("both", [RetryAfter(1), RetryAfter(2)]) if item == "group" else RetryAfter(item)


def test_every_form_of_retry_after_is_free(ledger):
    branches = branches_of(put_off_once, ["frozen", "group", "Wed, 21 Oct 2015 07:28:00 GMT"], timeout=60)
    assert [(branch.status, branch.attempts) for branch in branches] == [("succeeded", 1)] * 3
    assert ledger.starts() == {0: 2, 1: 2, 2: 2}


def declined_in_a_group(state, item, index):
    raise ExceptionGroup("tasks", [PermanentError("no", details={"code": 7}), *[ValueError("other")] * item])


def test_a_group_is_permanent_only_if_all_its_members_are():
    branches = branches_of(declined_in_a_group, [0, 1])
    assert [(branch.attempts, branch.details) for branch in branches] == [(1, {"code": 7}), (2, None)]


@pytest.mark.parametrize(
    "written",
    [
        lambda moment: format_datetime(moment, usegmt=True),
        lambda moment: format_datetime(moment, usegmt=True).encode(),
        lambda moment: moment.strftime("%A, %d-%b-%y %H:%M:%S GMT"),
        lambda moment: moment.ctime(),
    ],
)
def test_retry_after_takes_each_form_of_http_date(settings, written):
    settings.TIME_ZONE = "Asia/Tokyo"
    now = datetime.now(UTC)
    assert RetryAfter(written(now + timedelta(hours=2))).seconds == pytest.approx(7200, abs=600)
    assert RetryAfter(written(now - timedelta(hours=2))).seconds == 0


@pytest.mark.parametrize("written", [int, float, str])
def test_retry_after_takes_a_unix_time(written):
    assert RetryAfter(written(time.time() + 7200)).seconds == pytest.approx(7200, abs=600)
    assert RetryAfter(written(time.time() - 7200)).seconds == 0


@pytest.mark.parametrize("header", [None, "", b"", "soon", "nan", "-1", "1" * 400, "Wed, 21 Oct 9015 07:28:00 GMT"])
def test_without_a_usable_time_retry_after_doubles_from_a_second_to_a_minute(header):
    error = pickle.loads(pickle.dumps(RetryAfter(header)))
    assert [outcome_of(error, 0, deferrals).seconds for deferrals in range(8)] == [1, 2, 4, 8, 16, 32, 60, 60]


@pytest.mark.parametrize("value", [-1, 10**400, 10**8, [5]])
def test_retry_after_explains_anything_else(value):
    with pytest.raises(UsageError, match="RetryAfter needs a number of seconds"):
        RetryAfter(value)
