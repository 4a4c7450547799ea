"""overlap="skip" together with an idempotency key: the key is asked first."""

import pytest

from django_queuety.testing import drain
from queuety_celery import IdempotencyConflict, signal_workflow, start_workflow, workflow

from ..support.sagas import runs_named

pytestmark = pytest.mark.django_db

workflow("overlap_with_keys").wait_for_signal("go").register()


def start(key, **options):
    return start_workflow("overlap_with_keys", {"day": 1}, idempotency_key=key, overlap="skip", **options)


def test_a_repeated_key_gives_its_run_and_another_key_is_skipped():
    run_id = start("first")
    assert (start("first"), start("second")) == (run_id, None)
    assert runs_named("overlap_with_keys") == [run_id]


def test_the_key_of_a_finished_run_gives_that_run_while_another_is_unfinished():
    finished = start("first")
    signal_workflow(finished, "go")
    drain()
    unfinished = start("second")
    assert (start("first"), start("second")) == (finished, unfinished)


def test_a_repeated_key_with_another_context_is_a_conflict_and_not_a_skip():
    start("first", context={"tenant": "acme"})
    with pytest.raises(IdempotencyConflict):
        start("first", context={"tenant": "globex"})
