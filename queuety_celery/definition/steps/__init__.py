"""The kinds of step. Each says what its branches are and what it writes; none touches storage."""

from ...records.refs import NEXT_STEP, OPTIONS
from .base import END, Call, Child, Opening, Steering, StepSpec, Wait, Work, jump_to
from .for_each import ForEach, Reduce
from .simple import Delay, Parallel, Then, WaitForSignal

__all__ = [
    "END",
    "NEXT_STEP",
    "OPTIONS",
    "Call",
    "Child",
    "Delay",
    "ForEach",
    "Opening",
    "Parallel",
    "Reduce",
    "Steering",
    "StepSpec",
    "Then",
    "Wait",
    "WaitForSignal",
    "Work",
    "jump_to",
]
