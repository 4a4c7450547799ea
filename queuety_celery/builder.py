"""`workflow(name).then(...).for_each(...)`: checks each part as it is added."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, Unpack
from uuid import UUID

from celery import signature
from celery.canvas import Signature

from . import api
from .definition import registry
from .definition.celery_tasks import (
    HIDDEN_ARGUMENTS,
    RUN_TASK,
    check_attempts,
    check_task_options,
    describe_task,
    is_task,
)
from .definition.completion import ForEachMode, Rule, checked_rule
from .definition.handlers import ChunkHandlerLike, ForEachHandlerLike, ForEachReducerLike, Source, StepLike, describe
from .definition.options import (
    CHILD_OPTIONS,
    COST_OPTIONS,
    MAX_NAME_LENGTH,
    MAX_SECONDS,
    REDUCER_OPTIONS,
    Options,
    StepOptions,
    check_chunk_size,
    check_concurrency_key,
    check_for_child,
    checked,
    is_name,
    is_seconds,
)
from .definition.steps import END, Call, Child, Delay, ForEach, Parallel, Reduce, StepSpec, Then, Wait, WaitForSignal
from .definition.workflow import Definition
from .errors import DefinitionError
from .records.refs import NEXT_STEP, OPTIONS

MAX_NESTING = 8


def workflow(name: str, **options: Unpack[StepOptions]) -> "Workflow":
    """An empty workflow. `options` are the defaults for its steps."""
    return Workflow(Definition(name=_name(name, "A workflow's name")), checked(options, f"workflow({name!r})"))


@dataclass(frozen=True)
class Workflow:
    """An immutable value: each method returns a new workflow."""

    _definition: Definition
    _defaults: Mapping[str, Any] = field(hash=False)

    @property
    def name(self) -> str:
        return self._definition.name

    def __repr__(self) -> str:
        return f"<Workflow {self.name}: {', '.join(self._definition.positions)}>"

    def then(
        self, handler: "StepLike | Workflow", name: str | None = None, **options: Unpack[StepOptions]
    ) -> "Workflow":
        extended, work, default_name = self._work(handler, "handle", checked(options, "then()"))
        return extended._add(Then(name=self._free_name(name, default_name), works=(work,)))

    def parallel(
        self, handlers: Iterable[StepLike], name: str | None = None, **options: Unpack[StepOptions]
    ) -> "Workflow":
        given = checked(options, "parallel()")
        if not isinstance(handlers, Iterable) or isinstance(handlers, str | set | Mapping):
            raise DefinitionError("parallel() takes a list of handlers: parallel([First, Second]).")
        calls = tuple(self._call(handler, "handle", given) for handler in handlers)
        if not calls:
            raise DefinitionError("parallel() needs at least one handler.")
        # The cap is on the fan-out, so one handler's binds them all.
        cap = min((call.options.max_concurrency for call in calls if call.options.max_concurrency), default=None)
        shared: dict[str, Any] = {"max_concurrency": cap}
        for option in ("concurrency_key", "hold_while"):
            shared[option], *others = {getattr(call.options, option) for call in calls} - {None} or {None}
            if others:
                raise DefinitionError(f"The handlers of parallel() are one step, so they cannot differ in {option}.")
        calls = tuple(replace(call, options=replace(call.options, **shared)) for call in calls)
        name = self._free_name(name, "+".join(call.handler.name for call in calls))
        return self._add(Parallel(name=name, works=calls))

    def for_each(
        self,
        items_key: str | Source,
        handler: "ForEachHandlerLike | ChunkHandlerLike | Workflow" = None,  # type: ignore[assignment]
        result_key: str | None = None,
        *,
        mode: ForEachMode | str = ForEachMode.ALL,
        quorum: int | None = None,
        max_failures: int | None = None,
        max_failure_percent: float | None = None,
        reducer: ForEachReducerLike | None = None,
        chunk_size: int | None = None,
        keep_results: bool = True,
        name: str | None = None,
        **options: Unpack[StepOptions],
    ) -> "Workflow":
        # `handler` has a default only so that handler_class= gets this check's advice, not a TypeError.
        given = checked(options, "for_each()", "handler", "result_key", *Workflow.for_each.__kwdefaults__ or ())
        source = items_key if isinstance(items_key, Source) else None
        items_key = "" if source else _state_key(items_key, "items_key, the state key that holds the list,")
        rule = checked_rule(mode, quorum, max_failures, max_failure_percent, keep_results)
        extended, work, default_name = self._work(
            handler, "handle_item" if chunk_size is None else "handle_items", given
        )
        if isinstance(work, Call) and not (source and source.of_rows):
            work.handler.item_rebuilder()  # so that a type which cannot be rebuilt is refused here
        if source and source.of_csv and not (isinstance(work, Call) and not work.handler.is_task):
            raise DefinitionError(
                "csv_rows() needs a function or a class as its handler, and not a task or a workflow."
            )
        if chunk_size is not None:
            work = _in_chunks(work, chunk_size, rule, given)
        name = self._free_name(name, default_name)
        result_key = _state_key(f"{items_key or name}_results" if result_key is None else result_key, "result_key")
        extended = extended._add(
            ForEach(
                name=name,
                works=(work,),
                rule=rule,
                items_key=items_key,
                source=source,
                result_key=result_key,
                keep_results=keep_results,
            )
        )
        if reducer is None:
            return extended
        shared = {key: value for key, value in given.items() if key in REDUCER_OPTIONS}
        return extended._add(Reduce(name=name, works=(self._call(reducer, "reduce", shared),), result_key=result_key))

    def delay(
        self, seconds: float = 0, minutes: float = 0, hours: float = 0, days: float = 0, name: str | None = None
    ) -> "Workflow":
        wait = Wait(seconds=_duration("delay()", seconds, minutes, hours, days))
        return self._add(Delay(name=self._free_name(name, "delay"), works=(wait,)))

    def wait_for_signal(
        self,
        signal: str,
        result_key: str | None = None,
        *,
        timeout: float | timedelta | None = None,
        on_timeout: str | None = None,
        name: str | None = None,
    ) -> "Workflow":
        if on_timeout is not None and timeout is None:
            raise DefinitionError("on_timeout needs a timeout, in seconds.")
        wait = Wait(
            signal=_name(signal, "A signal's name"),
            result_key=_state_key(signal if result_key is None else result_key, "result_key"),
            seconds=None if timeout is None else _duration("timeout", timeout),
            on_timeout=None if on_timeout is None else _name(on_timeout, "on_timeout, the name of a step,"),
        )
        return self._add(WaitForSignal(name=self._free_name(name, signal), works=(wait,)))

    def compensate_with(self, handler: StepLike, **options: Unpack[StepOptions]) -> "Workflow":
        steps = self._definition.steps
        if not steps:
            raise DefinitionError("compensate_with() undoes the step before it, so add that step first.")
        if steps[-1].undo:
            raise DefinitionError(f"Step {steps[-1].name!r} already has a compensation. Combine them in one handler.")
        undo = self._cleanup(handler, options, "compensate_with()")
        last = steps[-1].name
        return self._with(steps=tuple(replace(step, undo=undo) if step.name == last else step for step in steps))

    def compensate_on_failure(self) -> "Workflow":
        return self._with(compensate_on_failure=True)

    def must_complete_within(
        self, seconds: float = 0, minutes: float = 0, hours: float = 0, days: float = 0
    ) -> "Workflow":
        return self._with(deadline_seconds=_time_limit("must_complete_within()", seconds, minutes, hours, days))

    def warn_after(self, seconds: float = 0, minutes: float = 0, hours: float = 0, days: float = 0) -> "Workflow":
        """Mark a run that is unfinished by then as late, and let it go on."""
        return self._with(warning_seconds=_time_limit("warn_after()", seconds, minutes, hours, days))

    def on_failure(self, handler: StepLike, **options: Unpack[StepOptions]) -> "Workflow":
        return self._with(on_failure=(*self._definition.on_failure, self._hook(handler, options, "on_failure()")))

    def on_cancel(self, handler: StepLike, **options: Unpack[StepOptions]) -> "Workflow":
        return self._with(on_cancel=(*self._definition.on_cancel, self._hook(handler, options, "on_cancel()")))

    def register(self, form: type[Any] | None = None) -> "Workflow":
        """Let beat and the command line start it by name. With a Django form for its start state, the admin can too."""
        if form is not None and not (isinstance(form, type) and hasattr(form, "base_fields")):
            raise DefinitionError(f"form is a Django form's class, not {form!r:.80}.")
        registry.register(self._complete(), form)
        return self

    def dispatch(
        self,
        state: Mapping[str, Any] | None = None,
        *,
        idempotency_key: str | int | UUID | None = None,
        context: Mapping[str, Any] | None = None,
        tags: Mapping[str, object] | None = None,
        pause_after: int | None = None,
        dry_run: bool = False,
    ) -> int:
        """Start a run, as part of the caller's transaction, and return its id."""
        return api.dispatch_definition(
            self._complete(), state, idempotency_key, context, tags, pause_after=pause_after, dry_run=dry_run
        )

    def s(self, state: Mapping[str, Any] | None = None) -> "Signature[Any]":
        """A Celery signature that runs this workflow in its place. A mapping from the task before joins `state`."""
        if self._complete() not in registry.registered().get(self.name, ()):
            raise DefinitionError(f"A worker finds {self.name!r} by its name. Call .register() on it before .s().")
        keywords = {"workflow": self.name, "state": dict(api.mapping(state, "state"))}
        return signature(RUN_TASK, kwargs=keywords, options=dict(HIDDEN_ARGUMENTS))

    def si(self, state: Mapping[str, Any] | None = None) -> "Signature[Any]":
        """As `s`, but it ignores the result of the task before it."""
        return self.s(state).set(immutable=True)

    def _complete(self) -> Definition:
        """The definition, after the checks that need all of its steps."""
        definition = self._definition
        if not definition.steps:
            raise DefinitionError(
                f"Workflow {self.name!r} has no steps. Each method returns a new workflow: keep what then() returns."
            )
        for wait in definition.waits:
            if wait.on_timeout not in (None, END) and wait.on_timeout not in definition.positions:
                raise DefinitionError(
                    f"on_timeout={wait.on_timeout!r} is not a step of {self.name!r}. "
                    f"Use END or one of: {', '.join(definition.positions)}."
                )
        return definition

    def _with(self, **changes: Any) -> "Workflow":
        return replace(self, _definition=replace(self._definition, **changes))

    def _free_name(self, name: str | None, default: str) -> str:
        taken = self._definition.positions
        if name is None:
            stem = name = default[: MAX_NAME_LENGTH - 10]
            number = 1
            while name in taken:
                number += 1
                name = f"{stem}_{number}"
        elif _name(name, "A step's name") in taken or name == END:
            raise DefinitionError(f"The step name {name!r} is taken in workflow {self.name!r}. Pass another name=.")
        return name

    def _add(self, spec: StepSpec) -> "Workflow":
        return self._with(steps=(*self._definition.steps, spec))

    def _hook(self, handler: StepLike, given: Mapping[str, Any], where: str) -> StepSpec:
        call = self._cleanup(handler, given, where)
        return Then(name=call.handler.name, works=(call,))

    def _cleanup(self, handler: StepLike, given: Mapping[str, Any], where: str) -> Call:
        """The workflow's `hold_while` must not keep a run from ending."""
        unheld = replace(self, _defaults={**self._defaults, "hold_while": None})
        return unheld._call(handler, "handle", checked(given, where))

    def _work(self, target: Any, method: str, given: dict[str, Any]) -> tuple["Workflow", Call | Child, str]:
        if not isinstance(target, Workflow):
            call = self._call(target, method, given)
            return self, call, call.handler.name
        check_for_child(given, target.name)
        child = target._complete()
        if child.depth >= MAX_NESTING:
            raise DefinitionError(f"Workflows nest at most {MAX_NESTING} deep. Flatten {child.name!r}.")
        merged = {key: value for key, value in {**self._defaults, **given}.items() if key in CHILD_OPTIONS}
        children = self._definition.children
        work = Child(number=len(children), options=Options(**merged))
        return self._with(children=(*children, child)), work, child.name

    def _call(self, target: Any, method: str, given: dict[str, Any]) -> Call:
        if isinstance(target, Workflow):
            raise DefinitionError(f"Workflow {target.name!r} can be a child only in then() or for_each().")
        handler, config = describe_task(target, method) if is_task(target) else describe(target, method)
        own = config | given
        merged = Options(**{**self._defaults, **own})
        if method not in ("handle_item", "handle_items"):
            if any(map(own.get, COST_OPTIONS)):
                raise DefinitionError("cost and cost_limit weigh items, so they apply only to for_each().")
            merged = replace(merged, cost=None, cost_limit=None)
        if bool(merged.cost) != bool(merged.cost_limit):
            raise DefinitionError(
                "cost and cost_limit go together: a function of (state, item), "
                'and a limit on its sum such as "90000/m".'
            )
        if handler.is_task:
            check_attempts(handler.path, config, given)
            check_task_options(handler.path, vars(merged))
        if handler.is_async and merged.atomic:
            raise DefinitionError(
                f"{handler.name} is async, so it cannot be atomic: Django has no async transactions. "
                "Make it a plain def, or set atomic=False."
            )
        if not handler.is_async and own.get("per_slot", 1) > 1:
            raise DefinitionError(f"per_slot needs an `async def` handler, and {handler.name} is not one.")
        check_concurrency_key(own, merged)
        return Call(handler=handler, options=merged)


def _name(value: object, what: str) -> str:
    if not is_name(value):
        raise DefinitionError(
            f"{what} must be a str of 1 to {MAX_NAME_LENGTH} printable characters, not {value!r:.80}."
        )
    return str(value)


def _state_key(value: object, what: str) -> str:
    if value in (NEXT_STEP, OPTIONS):
        raise DefinitionError(f"{what} cannot be {value}, with which a step's output steers its run.")
    return _name(value, what)


def _duration(what: str, seconds: float | timedelta, minutes: float = 0, hours: float = 0, days: float = 0) -> float:
    parts = (seconds.total_seconds() if isinstance(seconds, timedelta) else seconds, minutes, hours, days)
    if all(map(is_seconds, parts)):
        total = sum(part * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=True))
        if total <= MAX_SECONDS:
            return total
    raise DefinitionError(f"{what} takes numbers, 0 or more, that add up to no more than 100 years.")


def _time_limit(what: str, *parts: float) -> float:
    if not (limit := _duration(what, *parts)):
        raise DefinitionError(f"{what} needs a time above 0, such as hours=2.")
    return limit


def _in_chunks(work: Call | Child, size: int, rule: Rule, given: Mapping[str, Any]) -> Call:
    check_chunk_size(size)
    if not isinstance(work, Call):
        raise DefinitionError("chunk_size does not apply to a child workflow, which is one run for each item.")
    if given.get("max_batch"):
        raise DefinitionError("max_batch does not apply with chunk_size: a slot takes one chunk at a time.")
    if rule.is_race and work.options.atomic:
        raise DefinitionError(
            f"Mode {rule.mode} with atomic=True keeps only the winners' writes, and a chunk's writes cannot be told "
            "apart. Leave out chunk_size or atomic."
        )
    return replace(work, options=replace(work.options, chunk_size=size))
