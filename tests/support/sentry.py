"""The manual's middleware that reports every failed attempt, and the one that it used to give."""

from contextlib import contextmanager

import sentry_sdk

from queuety_celery import RetryAfter


@contextmanager
def report_every_attempt(attempt):
    try:
        yield
    except RetryAfter:
        raise
    except Exception:
        sentry_sdk.capture_exception()
        raise


@contextmanager
def report_to_sentry(attempt):
    with sentry_sdk.isolation_scope() as scope:
        scope.clear_breadcrumbs()
        scope.set_tags({"workflow": attempt.workflow, "step": attempt.step, "run_id": attempt.run_id})
        scope.set_context("branch", {"index": attempt.index, "attempt": attempt.attempt})
        try:
            yield
        except RetryAfter:
            raise
        except Exception:
            sentry_sdk.capture_exception()
            raise
