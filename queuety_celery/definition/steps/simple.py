"""The kinds whose branches are fixed by the definition."""

from dataclasses import dataclass

from .base import Node


@dataclass(frozen=True, kw_only=True)
class Then(Node):
    kind = "then"


@dataclass(frozen=True, kw_only=True)
class Parallel(Node):
    kind = "parallel"
    fans_out = True


@dataclass(frozen=True, kw_only=True)
class Delay(Node):
    kind = "delay"


@dataclass(frozen=True, kw_only=True)
class WaitForSignal(Node):
    kind = "wait_for_signal"
