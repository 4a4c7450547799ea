"""The kinds of step. Each says what its branches are and what it writes; none touches storage."""

import json
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Final, NamedTuple, TypeAlias
from uuid import uuid4

from ..errors import DefinitionError, InvalidOutput
from ..records.branches import Stored, Succeeded
from ..records.ranges import RangeKind
from ..records.refs import NEXT_STEP, OPTIONS, OVERRIDES_OF, list_length, output_to_writes, writes_to_output
from ..records.runs import StepRun
from ..records.sources import MAX_SOURCE_ITEMS, SourceState
from ..records.values import Aggregate, Items, Refs, SourceItems
from ..settings import Settings
from ..values import codec
from ..values.packing import Packer
from .completion import Rule, Verdict
from .handlers import Handler, Source, function_at
from .options import Options

END: Final = "__end__"


def jump_to(name: str) -> Refs:
    """Inline whatever its length, because it is read under the run's lock."""
    return {NEXT_STEP: codec.encode(name, NEXT_STEP, sys.maxsize)}


def never_hold(state: object) -> None:
    """Stands for a `hold_while` that was lifted just as a slot took its check."""


@dataclass(frozen=True, kw_only=True)
class Call:
    """A branch that runs a handler in a worker's slot."""

    handler: Handler
    options: Options

    @cached_property
    def in_slot(self) -> "Call":
        """What a slot does for it. For a task that is only to record the message, which is safe to repeat."""
        if not self.handler.is_task:
            return self
        attempts = max(self.options.max_attempts, Options.max_attempts)
        options = replace(self.options.only("backoff", "retry_on", "max_batch"), max_attempts=attempts)
        return Call(handler=self.handler, options=options)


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
    items: Items | None = None
    problem: str | None = None
    source: SourceState | None = None


class Steering(NamedTuple):
    """What is needed to check the `_next_step` and `_options` that a handler returns."""

    step_names: Collection[str]
    overrides: Callable[[object], Mapping[str, Any]]  # for its `_options`


def _totals(step: StepRun) -> tuple[int, int | None]:
    """The branches that can succeed or fail, and the number of which `max_failure_percent` is a share."""
    if step.source and step.has_more_pages:
        estimate = step.source.estimate
        return MAX_SOURCE_ITEMS + 1, None if estimate is None else max(estimate, step.total)
    return step.total - step.skipped, step.original_total or step.total


@dataclass(frozen=True, kw_only=True)
class StepSpec:
    """A step as it is defined. By default each `Call`, `Child` or `Wait` is a branch, and their outputs are merged."""

    kind: ClassVar[str]
    fans_out: ClassVar[bool] = False
    # True for the second half of the step before it.
    continues: ClassVar[bool] = False

    name: str
    works: tuple[Work, ...]
    rule: Rule = Rule()  # noqa: RUF009 (it is frozen)
    undo: Call | None = None
    source: Source | None = None
    keep_results: bool = True

    @property
    def has_several_handlers(self) -> bool:
        """Whether its branches differ in handler, and so perhaps in queue and options."""
        return len(self.works) > 1

    @cached_property
    def commits_between_branches(self) -> bool:
        """Whether a slot stores each success of a batch before it starts the next branch, and stops at any failure.

        The rows then show which one branch a crash may have interrupted, so branches with one attempt can be batched.
        """
        if not (self.fans_out and self.keep_results and isinstance(call := self.works[0], Call)):
            return False
        options = call.in_slot.options
        is_batched = not (
            self.has_several_handlers or call.handler.is_async or options.chunk_size or options.max_batch == 1
        )
        return options.max_attempts == 1 and is_batched and not (options.atomic or self.rule.is_race)

    @cached_property
    def sends_tasks(self) -> bool:
        return any(handler.is_task for handler in self.handlers)

    @cached_property
    def is_recorded(self) -> bool:
        """Whether all its branches are messages that were made with the run, so that it needs no slot."""
        return any(handler.is_recorded for handler in self.handlers)

    @property
    def can_leave_rows_half_done(self) -> bool:
        """Whether a call that raises may have changed its rows, so that they stop matching with their work undone."""
        return bool(self.source and self.source.of_rows and not self.call_options(0).atomic)

    @property
    def handlers(self) -> list[Handler]:
        own = [work.handler for work in self.works if isinstance(work, Call)]
        paths = [path for options in self.all_options for path in (options.hold_while, options.cost) if path]
        of_source = filter(None, (self.source.read, self.source.total)) if self.source else ()
        return [*own, *of_source, *map(function_at, dict.fromkeys(paths))]

    @cached_property
    def can_wait_out_outages(self) -> bool:
        is_plain = isinstance(self.works[0], Call) and not self.sends_tasks
        return self.kind == ForEach.kind and is_plain and not self.rule.is_race

    @cached_property
    def outage_timeout(self) -> float:
        return self.call_options(0).outage_timeout if self.can_wait_out_outages else 0

    @cached_property
    def hold_while(self) -> str | None:
        """All its handlers have the same."""
        return next((options.hold_while for options in self.all_options), None)

    def work(self, index: int) -> Work:
        return self.works[index if self.has_several_handlers else 0]

    def call_for(self, kind: RangeKind, first: int) -> Call:
        """What a slot does with a range of this kind that begins at that index."""
        if kind is RangeKind.CHECK:
            return self._check
        return self._read if kind is RangeKind.READ else self.call(first).in_slot

    def call(self, index: int) -> Call:
        call = self.work(index)
        assert isinstance(call, Call)
        return call

    @cached_property
    def _read(self) -> Call:
        """The work of reading a page of the source. It is retried and routed like the branches, but not limited."""
        assert self.source
        timed = () if self.source.of_rows else ("timeout",)
        return Call(handler=self.source.read, options=self.call_options(0).only("max_attempts", "backoff", *timed))

    @cached_property
    def _check(self) -> Call:
        handler = function_at(self.hold_while or f"{__name__}:{never_hold.__name__}")
        return Call(handler=handler, options=self.call_options(0).only("timeout"))

    def call_options(self, index: int) -> Options:
        work = self.work(index)
        assert not isinstance(work, Wait)
        return work.options

    @property
    def all_options(self) -> list[Options]:
        return [work.options for work in self.works if not isinstance(work, Wait)]

    def verdict(self, step: StepRun) -> Verdict:
        total, original_total = _totals(step)
        verdict = self.rule.decide(total, step.succeeded, step.failed, original_total)
        return Verdict.FAILED if verdict is Verdict.UNDECIDED and step.source and step.source.error else verdict

    def spare_failures(self, step: StepRun) -> int:
        """One more than this fails the step."""
        return (step.total if self.rule.runs_all else self.rule.tolerated(*_totals(step))) - step.failed

    def open(self, state: Refs, settings: Settings) -> Opening:
        return Opening(total=len(self.works))

    def arguments(self, state: Mapping[str, Any], item: Any, index: int) -> tuple[Any, ...]:
        return (state,)

    def pack(self, index: int, returned: Any, packer: Packer, steering: Steering) -> Succeeded | Stored:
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
        if jump is not None and not (isinstance(jump, str) and (jump == END or jump in steering.step_names)):
            raise InvalidOutput(
                f"{NEXT_STEP} is {jump!r:.200}, which is not a step of this workflow. "
                f"Use END or one of: {', '.join(steering.step_names)}."
            )
        overrides: Mapping[str, Any] = {}
        if OPTIONS in returned:
            try:
                overrides = steering.overrides({} if returned[OPTIONS] is None else returned[OPTIONS])
            except DefinitionError as error:
                raise InvalidOutput(str(error)) from None
            returned = {key: value for key, value in returned.items() if key != OPTIONS}
        writes, pages = packer.mapping(returned)
        if overrides:
            writes[f"{OVERRIDES_OF}{index}"] = json.dumps(overrides)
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


class Then(StepSpec):
    kind = "then"


class Parallel(StepSpec):
    kind = "parallel"
    fans_out = True


class Delay(StepSpec):
    kind = "delay"


class WaitForSignal(StepSpec):
    kind = "wait_for_signal"


@dataclass(frozen=True, kw_only=True)
class ForEach(StepSpec):
    """One branch for each item of a list in the state, or of a source."""

    kind = "for_each"
    fans_out = True

    items_key: str = ""  # if it has no source
    result_key: str

    def open(self, state: Refs, settings: Settings) -> Opening:
        if self.source:
            return Opening(items=SourceItems(uuid4().hex), source=SourceState())
        items = state.get(self.items_key)
        if items is None:
            return Opening(
                problem=f"its items_key {self.items_key!r} is missing from the state; "
                "pass it to dispatch() or return it from an earlier step"
            )
        total = list_length(items)
        if total is None:
            return Opening(problem=f"state[{self.items_key!r}] is not a list")
        if total > settings.max_items:
            return Opening(
                problem=f"state[{self.items_key!r}] has {total:,} items, "
                f"more than QUEUETY['MAX_ITEMS'], {settings.max_items:,}"
            )
        return Opening(total, items)

    def arguments(self, state: Mapping[str, Any], item: Any, index: int) -> tuple[Any, ...]:
        return state, item, index

    def pack(self, index: int, returned: Any, packer: Packer, steering: Steering) -> Succeeded | Stored:
        return Succeeded(index, packer.text(returned, "output")) if self.keep_results else Stored(index)

    def close(self, step: StepRun, outputs: Callable[[], Iterable[str]], *, settled: bool = True) -> Refs:
        return {self.result_key: Aggregate(step.run_id, step.number, settled, step.key)}

    def interim(self, step: StepRun) -> Refs:
        return self.close(step, list, settled=False) if step.opened else {}

    def left_a_mark(self, step: StepRun) -> bool:
        # A branch that failed or was stopped may have done half its work.
        return step.total > step.uncut


@dataclass(frozen=True, kw_only=True)
class Reduce(StepSpec):
    """The step that follows a `for_each` to call its reducer."""

    kind = "reduce"
    continues = True

    result_key: str

    def arguments(self, state: Mapping[str, Any], item: Any, index: int) -> tuple[Any, ...]:
        return state, state[self.result_key]

    def pack(self, index: int, returned: Any, packer: Packer, steering: Steering) -> Succeeded | Stored:
        if isinstance(returned, Mapping) and self.result_key in returned:
            raise InvalidOutput(
                f"The reducer returned {self.result_key!r}, the result_key that holds the aggregate. "
                "Return its summary under another key."
            )
        return super().pack(index, returned, packer, steering)
