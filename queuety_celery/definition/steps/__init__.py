"""The kinds of step. Each says what its branches are and what it writes; none touches storage."""

from ...values.refs import NEXT_STEP
from .base import END, Call, Child, Opening, StepSpec, Wait, Work, jump_to
from .for_each import ForEach, Reduce
from .simple import Delay, Parallel, Then, WaitForSignal

__all__ = [
    "END",
    "NEXT_STEP",
    "Call",
    "Child",
    "Delay",
    "ForEach",
    "Opening",
    "Parallel",
    "Reduce",
    "StepSpec",
    "Then",
    "Wait",
    "WaitForSignal",
    "Work",
    "jump_to",
]
