"""Completing a branch from outside, as a webhook does. Each call joins the caller's transaction."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from .backend import packer_for
from .caller_engine import caller_engine
from .definition.overrides import steering_of
from .engine.steering.answers import take_answer
from .engine.transaction import RunTransaction
from .errors import RunNotFound, UsageError
from .records.branches import Answer, Failed, Failure, Stored, Succeeded
from .records.runs import StepRun
from .records.tokens import Address
from .values.packing import Packer
from .worker.failures.exception_reading import MAX_MESSAGE, storable


def complete_branch(token: str, output: Any = None) -> bool:
    """End the branch as if its handler had returned `output`. False if it has already ended or been answered."""

    def pack(txn: RunTransaction, packer: Packer, step: StepRun, index: int) -> Answer:
        packer = replace(packer, state=step.state)
        success = txn.spec_of(step).pack(index, output, packer, steering_of(txn.definition))
        return Succeeded(index, "null") if isinstance(success, Stored) else success

    return _answer(token, pack)


def fail_branch(token: str, message: str, details: Any = None, *, retry: bool = False) -> bool:
    """Fail the branch, or with `retry` only its attempt. False if it has already ended or been answered."""
    if not isinstance(message, str):
        raise UsageError(f"The message must be a str, not a value of type {type(message).__name__}.")

    def pack(txn: RunTransaction, packer: Packer, step: StepRun, index: int) -> Answer:
        text = None if details is None else packer.text(details, "details")
        failure = Failure("CallbackFailed", storable(message, MAX_MESSAGE), details=text, permanent=not retry)
        return Failed(index, failure)

    return _answer(token, pack)


def _answer(token: str, pack: Callable[[RunTransaction, Packer, StepRun, int], Answer]) -> bool:
    run_id, engine = Address.of(token).run_id, caller_engine()
    packer = packer_for(engine.store)
    try:
        return engine.steer(run_id, lambda txn: take_answer(txn, token, partial(pack, txn, packer)))
    except RunNotFound:  # it has been pruned
        return False
