"""The kinds whose branches are fixed by the definition."""

from dataclasses import dataclass

from .base import StepSpec


@dataclass(frozen=True, kw_only=True)
class Then(StepSpec):
    kind = "then"


@dataclass(frozen=True, kw_only=True)
class Parallel(StepSpec):
    kind = "parallel"
    fans_out = True


@dataclass(frozen=True, kw_only=True)
class Delay(StepSpec):
    kind = "delay"


@dataclass(frozen=True, kw_only=True)
class WaitForSignal(StepSpec):
    kind = "wait_for_signal"
