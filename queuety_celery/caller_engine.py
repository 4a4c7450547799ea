"""Builds the engine for a call of the public API, on the caller's own database connection."""

from collections import deque
from contextlib import suppress

from .backend import get_backend
from .engine.engine import Engine
from .engine.transaction import MAX_RECIPIENTS, Effects
from .errors import DatabaseUnavailable
from .records.actors import Via, acting
from .transport.broker import celery_app
from .worker import inline
from .worker.failures.failure_log import FailureLog


def caller_engine() -> Engine:
    return Engine(get_backend().shared_store, _deliver)


@acting(Via.PYTHON)  # what handlers and receivers go on to do is not the caller's doing
def _deliver(effects: Effects) -> None:
    """To the inline loop that is already running, a new eager one, or the broker."""
    if active := inline.active.get():
        active.collect(effects)
    elif celery_app().conf.task_always_eager:
        eager = inline.Inline(raises_assertions=False)
        with eager.activated():
            eager.collect(effects)
            eager.work()
    else:
        _deliver_to_workers(effects)


def _deliver_to_workers(effects: Effects) -> None:
    recipients: deque[int] = deque()

    def deliver(effects: Effects) -> None:
        effects.publish(wait=True)
        FailureLog().record_effects(effects)
        get_backend().notify(*effects.notifications)
        recipients.extend(effects.recipients)

    deliver(effects)
    # Spare them the wait for a sweeper, within reason.
    engine = Engine(get_backend().shared_store, deliver)
    with suppress(DatabaseUnavailable):
        for _ in range(MAX_RECIPIENTS):
            if not recipients:
                break
            engine.process(recipients.popleft())
