"""A chord's header as a workflow: a for_each whose items are the calls of its members."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from uuid import uuid4

from ..definition.celery_tasks import MEMBER, check_arguments, check_attempts, options_of, stored_call, task_of
from ..definition.completion import ForEachMode, Rule
from ..definition.handlers import Handler
from ..definition.options import MAX_NAME_LENGTH, Options, check_concurrency_key, with_tuples
from ..definition.steps import Call, Child, ForEach, Parallel
from ..definition.workflow import Definition
from ..errors import DefinitionError

_HEADER = "header"
_RESULTS = "results"


class Plan(NamedTuple):
    """The definition and the first state of the run that stands for a canvas."""

    definition: Definition
    state: Mapping[str, Any]


def plan_chord(header: Sequence[Any], first: Sequence[Any], settings: Mapping[str, Any]) -> Plan:
    """`first` goes before each member's own arguments. `settings` are the chord's keywords, already checked."""
    given = with_tuples(settings["options"])
    rule = Rule(mode=settings["mode"], quorum=settings["quorum"], runs_all=settings["mode"] == ForEachMode.ALL)
    alike: dict[tuple[Any, ...], dict[int, dict[str, Any]]] = defaultdict(dict)
    for position, member in enumerate(header):
        task, call = task_of(member), stored_call(member, first)
        check_arguments(task, call["args"], member.kwargs)
        own = options_of(task, member, call["args"])
        check_attempts(task.name, own, given)
        alike[tuple(sorted((own | given).items()))][position] = call
    name = settings["name"] or (f"chord of {header[0].task}" if header else "empty chord")[:MAX_NAME_LENGTH]
    if len(alike) > 1:
        return _side_by_side(name, alike, rule, given)
    options, calls = next(iter(alike.items()), (tuple(given.items()), {}))
    return Plan(_fan_out(name, "", list(calls.values()), Options(**dict(options)), rule), {_HEADER: [*calls.values()]})


def _fan_out(name: str, suffix: str, calls: Sequence[Mapping[str, Any]], options: Options, rule: Rule) -> Definition:
    check_concurrency_key(vars(options), options)
    handler = Handler(
        path=calls[0]["task"] if calls else name, method=MEMBER, is_class=False, is_async=False, is_task=True
    )
    work = Call(handler=handler, options=options)
    step = ForEach(name=_HEADER, works=(work,), rule=rule, items_key=_HEADER + suffix, result_key=_RESULTS + suffix)
    return Definition(name=name, steps=(step,))


def _side_by_side(
    name: str, alike: Mapping[tuple[Any, ...], Mapping[int, dict[str, Any]]], rule: Rule, given: Mapping[str, Any]
) -> Plan:
    """A step has one queue and one set of limits, so members that differ in these go to a child run each."""
    if rule.is_race:
        raise DefinitionError(
            f"In mode {rule.mode}, members cannot differ in queue, priority, acks_late, rate limit or time limits."
        )
    keys = {"max_concurrency": "concurrency_key", "rate_limit": "rate_key"}
    shared: dict[str, Any] = {
        key: given.get(key) or f"chord:{uuid4().hex}" for limit, key in keys.items() if given.get(limit)
    }
    children, state = [], {}
    for number, (options, by_position) in enumerate(alike.items(), 1):
        calls = state[f"{_HEADER}_{number}"] = [call | {"position": at} for at, call in by_position.items()]
        children.append(_fan_out(name, f"_{number}", calls, Options(**dict(options) | shared), rule))
    first = children[0].steps[0].call_options(0)
    starts = Options(queue=first.queue, priority=first.priority)
    works = tuple(Child(number=number, options=starts) for number in range(len(children)))
    step = Parallel(name=_HEADER, works=works, rule=Rule(runs_all=True))
    return Plan(Definition(name=name, steps=(step,), children=tuple(children)), state)


def results_in(state: Mapping[str, Any]) -> list[Any]:
    """Those of the members that have succeeded, in the header's order."""
    entries = [entry for key in state if key.startswith(_RESULTS) for entry in state[key]["results"]]
    return [entry["output"] for entry in sorted(entries, key=lambda entry: entry["item"].get("position", 0))]
