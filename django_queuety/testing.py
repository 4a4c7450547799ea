"""Helpers for a project's own tests."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Any

from queuety_celery.backend import get_backend
from queuety_celery.errors import UsageError
from queuety_celery.worker.attempt.current import Current, running
from queuety_celery.worker.inline import Inline


def drain(advance: timedelta | None = None, *, until: Callable[[], object] | None = None) -> None:
    """Run all outstanding work in this thread and transaction, on the real engine, with no broker.

    Backoff, rate limits, holds and delays are skipped. Only `advance` reaches a deadline or a timeout: that much
    time passes first, with the work done as it comes due.

    `until` is called before each call of a handler, and ends the drain by returning true. If the work runs out first,
    this raises `AssertionError`.
    """
    if advance is not None and not (isinstance(advance, timedelta) and advance >= timedelta()):
        raise UsageError(f"advance must be a timedelta that is not negative, not {advance!r}.")
    if not (until is None or callable(until)):
        raise UsageError(f"until must be a function that takes no arguments, not {until!r:.80}.")
    inline = Inline(raises_assertions=True, until=until)
    with inline.activated():
        get_backend().act_as_if_committed()
        if advance:
            inline.pass_time(advance.total_seconds())
        inline.work_on_everything(skip_waits=True)
        while get_backend().act_as_if_committed():
            inline.work_on_everything(skip_waits=True)
    if until and not inline.has_stopped:
        raise AssertionError("drain() ran out of work before its condition was met.")


@contextmanager
def fake_current(
    *,
    run_id: int = 1,
    workflow: str = "test",
    run_created_at: datetime | None = None,
    context: Mapping[str, Any] | None = None,
    step: str = "test",
    index: int | None = 0,
    indexes: Sequence[int] | None = None,
    attempt: int = 1,
    key: str = "test-key",
    token: str = "test-token",
    cancelled: bool = False,
    error: str | None = None,
    dry_run: bool = False,
) -> Iterator[Current]:
    """Make `current()` give these values, for calling a handler directly. `indexes` are those of a chunk."""
    fake = Current(
        run_id=run_id,
        workflow=workflow,
        run_created_at=run_created_at or datetime.now(UTC),
        step=step,
        error=error,
        dry_run=dry_run,
        _load_context=lambda: context or {},
        _key_of=lambda branch: key if indexes is None else f"{key}-{branch}",
        _token_of=lambda branch: token if indexes is None else f"{token}-{branch}",
        _is_cancelled=lambda: cancelled,
        index=index if indexes is None else None,
        indexes=[index or 0] if indexes is None else list(indexes),
        attempt=attempt,
    )
    before = running.set(fake)
    try:
        yield fake
    finally:
        running.reset(before)
