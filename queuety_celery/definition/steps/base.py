"""What every kind of step has in common."""

import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Final, NamedTuple, TypeAlias

from ...errors import InvalidOutput
from ...records import Ref, Refs, StepRun, Succeeded
from ...settings import Settings
from ...values import codec
from ...values.packing import Packer
from ...values.refs import NEXT_STEP, output_to_writes, writes_to_output
from ..completion import Rule, Verdict
from ..handlers import Handler
from ..options import Options

END: Final = "__end__"


def jump_to(name: str) -> Refs:
    """Inline whatever its length, because it is read under the run's lock."""
    return {NEXT_STEP: codec.encode(name, NEXT_STEP, sys.maxsize)}


@dataclass(frozen=True, kw_only=True)
class Call:
    """A branch that runs a handler in a worker's slot."""

    handler: Handler
    options: Options


@dataclass(frozen=True, kw_only=True)
class Child:
    """A branch that is a run of the definition's child number `number`."""

    number: int
    options: Options


@dataclass(frozen=True, kw_only=True)
class Wait:
    """A branch that ends when its signal comes or its time is up, and holds no slot meanwhile."""

    seconds: float | None
    signal: str | None = None
    result_key: str = ""
    on_timeout: str | None = None


Work: TypeAlias = Call | Child | Wait


class Opening(NamedTuple):
    """How a step run begins: with `total` branches, or with the `problem` that stops it."""

    total: int = 0
    items: Ref | None = None
    problem: str | None = None


@dataclass(frozen=True, kw_only=True)
class StepSpec:
    """A step as it is defined. By default it has one branch for each work, and merges what they return."""

    kind: ClassVar[str]
    fans_out: ClassVar[bool] = False
    # True for the second half of the step before it.
    continues: ClassVar[bool] = False

    name: str
    works: tuple[Work, ...]
    rule: Rule = Rule()  # noqa: RUF009 (it is frozen)
    undo: Call | None = None

    @property
    def mixed(self) -> bool:
        """Whether its branches differ in handler, and so perhaps in queue and options."""
        return len(self.works) > 1

    def work(self, index: int) -> Work:
        return self.works[index if self.mixed else 0]

    def call_options(self, index: int) -> Options:
        work = self.work(index)
        assert not isinstance(work, Wait)
        return work.options

    def verdict(self, step: StepRun) -> Verdict:
        return self.rule.decide(step.total, step.succeeded, step.failed, step.original_total)

    def spare_failures(self, step: StepRun) -> int:
        """One more than this fails the step."""
        return self.rule.tolerated(step.total, step.original_total) - step.failed

    def open(self, state: Refs, settings: Settings) -> Opening:
        return Opening(total=len(self.works))

    def arguments(self, state: Mapping[str, Any], item: Any, index: int) -> tuple[Any, ...]:
        return (state,)

    def pack(self, index: int, returned: Any, packer: Packer, step_names: Collection[str]) -> Succeeded:
        """Check and encode what a handler returned. This happens before any lock is taken."""
        if returned is None:
            returned = {}
        if not isinstance(returned, Mapping):
            kind = "list" if isinstance(returned, list) else type(returned).__name__
            raise InvalidOutput(
                f"The handler returned a value of type {kind}. "
                'Return a dict to merge into the state, such as {"result": value}, or None.'
            )
        jump = returned.get(NEXT_STEP)
        if jump is not None and not (isinstance(jump, str) and (jump == END or jump in step_names)):
            raise InvalidOutput(
                f"{NEXT_STEP} is {jump!r:.200}, which is not a step of this workflow. "
                f"Use END or one of: {', '.join(step_names)}."
            )
        writes, pages = packer.mapping(returned)
        if jump is not None:
            writes |= jump_to(jump)
        return Succeeded(index, packer.fitting(writes_to_output(writes), "The output"), tuple(pages))

    def close(self, step: StepRun, outputs: Callable[[], Iterable[str]], *, settled: bool = True) -> Refs:
        """What the step run writes to the state. `outputs` gives its successes so far, by index."""
        writes: Refs = {}
        for output in outputs():
            writes |= output_to_writes(output)
        return writes

    def interim(self, step: StepRun) -> Refs:
        """What the state shows of a step run that was stopped."""
        return {}

    def left_a_mark(self, step: StepRun) -> bool:
        """Whether a stopped step run did anything that its compensation should take back."""
        return step.succeeded > 0
