"""`chord` and `group`, in place of Celery's. Celery's own code freezes, stamps and links them, and we send them."""

import difflib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from functools import wraps
from typing import Any
from uuid import uuid4

import celery
from celery.backends.base import Backend, DisabledBackend
from celery.backends.rpc import RPCBackend
from celery.canvas import Signature
from celery.result import EagerResult, allow_join_result
from celery.states import SUCCESS

from ..definition.celery_tasks import parts_of
from ..definition.completion import ForEachMode, checked_rule
from ..definition.options import COST_OPTIONS, MAX_NAME_LENGTH, StepOptions, checked, is_name
from ..definition.tags import checked_tags
from ..errors import DefinitionError, UsageError
from .fan_out import FanOut, Start, start_run
from .group_results import group_result, raise_only_what_counts, sent_group_result

# A chord keeps its settings under this key of its kwargs. A group keeps them in the options of its first member, since
# Celery keeps only the members when it makes a chord of a group in a chain.
SETTINGS = "queuety"
_OWN_KEYWORDS = ("mode", "quorum", "name", "tags", *StepOptions.__annotations__)
_header_delay: ContextVar[dict[str, Any] | None] = ContextVar("queuety_header_delay", default=None)
# Celery rebuilds every chord and group with the class that is registered for it. Ours pass on those that are not ours.
_EARLIER_TYPES: dict[str, Any] = dict(Signature.TYPES)
_CeleryChord: Any = celery.chord
_CeleryGroup: Any = celery.group


def _settings(keywords: dict[str, Any], where: str) -> dict[str, Any]:
    """Take ours out of the keywords, and check them. The rest are Celery's options."""
    own = {key: keywords.pop(key) for key in _OWN_KEYWORDS if key in keywords}
    mistyped = {
        key: None for key in keywords.keys() - {"time_limit"} if difflib.get_close_matches(key, _OWN_KEYWORDS, 1, 0.8)
    }
    mode, quorum = own.pop("mode", ForEachMode.ALL), own.pop("quorum", None)
    name, tags = own.pop("name", None), own.pop("tags", None)
    given = checked(mistyped | own, where, "mode", "quorum", "name", "tags")
    if "per_slot" in given:
        raise DefinitionError(f"per_slot needs an `async def` handler, and the members of {where} are tasks.")
    if refused := [key for key in ("hold_while", "outage_timeout", *COST_OPTIONS) if given.get(key)]:
        raise DefinitionError(f"{refused[0]} does not apply to {where}. Use a workflow with a for_each step.")
    if not (name is None or is_name(name)):
        raise DefinitionError(f"{where}: name must be a str of 1 to {MAX_NAME_LENGTH} printable characters.")
    rule = checked_rule(mode, quorum)
    return {"mode": rule.mode, "quorum": quorum, "name": name, "tags": checked_tags(tags), "options": given}


_PLAIN = _settings({}, "")


def _signatures(members: Iterable[Any], app: Any) -> list[Any]:
    found = [member.s() if isinstance(member, celery.Task) else member for member in members]
    for member in found:
        if not isinstance(member, dict):
            raise DefinitionError(f"A member is a task or a signature such as task.s(1), not {type(member).__name__}.")
    return [member if isinstance(member, Signature) else celery.signature(member, app=app) for member in found]


def _settings_in(members: Any) -> dict[str, Any] | None:
    """If they are those of a group of ours. A generator is left unread."""
    members = members["kwargs"].get("tasks") if isinstance(members, dict) and members.get("subtask_type") else members
    first = members[0] if isinstance(members, list | tuple) and members else {}
    return first.get("options", {}).get(SETTINGS) if isinstance(first, dict) else None


def _flattened(members: Iterable[Any], app: Any) -> Iterator[Any]:
    """A copy of each that is a branch. As in Celery, the members of a nested group take its place."""
    for member in _signatures(members, app):
        if member.subtask_type == "group":
            if _settings_in(member.tasks) not in (None, _PLAIN):
                raise DefinitionError(
                    "The members of a nested group become branches of the outer one, so it cannot have a mode or "
                    "options of its own. Give them to the outer one, or make it a chord."
                )
            yield from _flattened(member.tasks, app)
        elif member.subtask_type != "chain" or member.tasks:
            yield (copy := member.clone())
            copy.options.pop(SETTINGS, None)


class group(_CeleryGroup):  # type: ignore[misc]
    """Runs its members as the branches of a durable run. With a task after it, it is a durable chord."""

    tasks: Any
    start: Start = staticmethod(start_run)

    def __init__(self, *tasks: Any, **options: Any) -> None:
        is_plain = not options.keys() & set(_OWN_KEYWORDS)
        settings = _settings(options, "group()")
        if len(tasks) == 1 and not isinstance(tasks[0], dict | celery.Task):
            tasks = tasks[0]
        elif len(tasks) == 1 and isinstance(tasks[0], _CeleryGroup):
            tasks = tasks[0].tasks
        members = _signatures(tasks, options.get("app"))
        if members and not (is_plain and _settings_in(members)):
            members[0] = members[0].clone().set(**{SETTINGS: settings})
        if len(members) == 1 and not is_plain:  # in a chain, Celery would put the member in the group's place
            members.append(_CeleryGroup([], app=members[0].app))
        super().__init__(members, **options)

    @classmethod
    def from_dict(cls, d: Any, app: Any = None) -> Any:
        theirs = _EARLIER_TYPES["group"].from_dict(d, app=app)
        return as_durable(theirs) if _settings_in(d) else theirs

    def __or__(self, other: Any) -> Any:
        joined = super().__or__(other)
        return chord(self, other, app=joined.app) if isinstance(joined, _CeleryChord) else joined

    def clone(self, *args: Any, **kwargs: Any) -> Any:
        copy = super().clone(*args, **kwargs)
        if isinstance(copy, group):
            copy._unnest()  # a chain may make Celery's own chord of it, and freeze that
        return copy

    def _unnest(self) -> None:
        """Celery would reverse a nested group as it freezes this one."""
        if any(member.get("subtask_type") == "group" for member in self.tasks):
            settings, members = _settings_in(self.tasks), list(_flattened(self.tasks, self.app))
            if len(members) > 1:  # with fewer, a chain would no longer take it for a group
                members[0].options.update({SETTINGS: settings} if settings else {})
                self.tasks = members

    def freeze(self, _id: Any = None, group_id: Any = None, chord: Any = None, *more: Any, **named: Any) -> Any:
        self._unnest()
        result = group_result(self.app, *self._freeze_group_tasks(_id, group_id, chord, *more, **named))
        raise_only_what_counts(result, _settings_in(self.tasks) or _PLAIN)
        return result

    def apply_async(
        self, args: Any = None, kwargs: Any = None, add_to_parent: bool = True, producer: Any = None, **options: Any
    ) -> Any:
        """A `GroupResult`, which also has the `run_id`."""
        if options.get("link") or options.get("link_error"):
            return super().apply_async(args, kwargs, **options)  # which refuses them
        if self.app.conf.task_always_eager:
            return self.apply(args, kwargs, **options)
        options = self.options | {name: value for name, value in options.items() if value is not None}
        fan_out = self._fan_out(args, kwargs, options, group_id := options.pop("task_id", None) or str(uuid4()))
        results = [
            member.freeze(group_id=group_id, root_id=options.get("root_id"), group_index=index)
            for index, member in enumerate(fan_out.members)
        ]
        result = sent_group_result(self.app, group_id, results)
        result.run_id = self.start(fan_out)
        if add_to_parent and (parent := self.app.current_worker_task):
            parent.add_trail(result)
        return result

    def apply(self, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
        if _settings_in(self.tasks) in (None, _PLAIN):
            result = super().apply(args, kwargs, **options)
        else:
            values = self._fan_out(args, kwargs, {}, group_id := str(uuid4())).run_here()
            result = self.app.GroupResult(group_id, [EagerResult(str(uuid4()), value, SUCCESS) for value in values])
        result.run_id = None
        return result

    def _fan_out(self, args: Any, kwargs: Any, options: Mapping[str, Any], group_id: str) -> FanOut:
        settings, members = _settings_in(self.tasks) or _PLAIN, list(_flattened(self.tasks, self.app))
        return FanOut(self.app, members, args or (), kwargs or {}, {**options, "group_id": group_id}, settings)


class _Header(_CeleryGroup):  # type: ignore[misc]
    """Stands in for the header and the result backend in Celery's `chord.run`, and so is given the frozen parts."""

    def __init__(self, header: Any, app: Any) -> None:
        # With no member, Celery would send the body itself.
        super().__init__(list(_flattened(header.tasks, app)) or [_NO_MEMBER], app=app, **header.options)

    def apply_chord(self, header_result_args: Any, body: Any, **_: Any) -> None:
        (self.group_id, self.results), self.body = header_result_args, body

    def apply_async(self, args: Any = None, kwargs: Any = None, **options: Any) -> None:
        self.call = args or (), kwargs or {}, options


_NO_MEMBER = Signature("queuety.nothing")


class _Redirected:
    """An object with some of its attributes replaced."""

    def __init__(self, target: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _target=target)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_target"], name)


def _without_chord(member: Any) -> Any:
    """Freezing has told the member's last tasks to count themselves in the result backend."""
    member.options.pop("chord", None)
    for part in parts_of(member) if member.subtask_type else ():
        _without_chord(part)
    return member


class chord(_CeleryChord):  # type: ignore[misc]
    """Runs the header's members as the branches of a durable run, and then the body with their results."""

    tasks: Any
    start: Start = staticmethod(start_run)

    def __init__(
        self,
        header: Any,
        body: Any = None,
        task: str = "celery.chord",
        args: Any = None,
        kwargs: Any = None,
        app: Any = None,
        **options: Any,
    ) -> None:
        is_plain = not options.keys() & set(_OWN_KEYWORDS)
        settings = _settings(options, "chord()")
        if isinstance(header, _CeleryGroup):
            shared = {name: value for name, value in header.options.items() if name in ("queue", "priority")}
            header = [member.clone(**shared) if shared else member for member in _signatures(header.tasks, app)]
        elif not isinstance(header, dict):
            header = _signatures([header] if isinstance(header, celery.Task) else header, app)
        kwargs = {"kwargs": {}, **(kwargs or {})}
        if not (is_plain and kwargs.get(SETTINGS)):
            kwargs[SETTINGS] = (is_plain and _settings_in(header)) or settings
        super().__init__(
            header, body.s() if isinstance(body, celery.Task) else body, task, args, kwargs, app, **options
        )

    @classmethod
    def from_dict(cls, d: Any, app: Any = None) -> Any:
        theirs = _EARLIER_TYPES["chord"].from_dict(d, app=app)
        return as_durable(theirs) if _is_durable_chord(d) else theirs

    def freeze(self, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self.tasks, group):
            self.tasks = as_durable(
                self.tasks if isinstance(self.tasks, _CeleryGroup) else _CeleryGroup(self.tasks, app=self.app)
            )
        result = node = super().freeze(*args, **kwargs)
        while node and node.id != self.tasks.id:
            node = node.parent
        if node:
            raise_only_what_counts(node, self.kwargs[SETTINGS])
        return result

    def apply_async(self, args: Any = None, kwargs: Any = None, *more: Any, **options: Any) -> Any:
        """The body's result, which also has the `run_id`."""
        if not isinstance((kwargs or {}).get("body") or self.body, Signature | celery.Task):
            raise UsageError("A chord needs a signature as its body: chord(header)(task.s()).")
        # Celery 5.5 would give these to the body, and not to the members.
        given = self.options | options
        delay = {name: given[name] for name in ("countdown", "eta") if given.get(name) is not None}
        options = {name: value for name, value in options.items() if name not in delay}
        before = _header_delay.set(delay)
        try:
            return super().apply_async(args, kwargs, *more, **options)
        finally:
            _header_delay.reset(before)

    def run(self, header: Any, body: Any, partial_args: Any, app: Any = None, **options: Any) -> Any:
        app, delay = app or self.app, _header_delay.get() or {}
        frozen = _Header(header, app)
        result = super().run(frozen, body, partial_args, _Redirected(app, backend=frozen), **options)
        args, kwargs, shared = frozen.call
        members = [_without_chord(member) for member in frozen.tasks if member.task != _NO_MEMBER.task]
        shared = {name: value for name, value in shared.items() if name not in ("task_id", "link", "link_error")}
        shared |= {"group_id": frozen.group_id, **delay}
        result.parent = sent_group_result(app, frozen.group_id, list(frozen.results)[: len(members)])
        raise_only_what_counts(result.parent, self.kwargs[SETTINGS])
        result.run_id = self.start(FanOut(app, members, args, kwargs, shared, self.kwargs[SETTINGS], frozen.body))
        return result

    def apply(self, args: Any = None, kwargs: Any = None, propagate: bool = True, body: Any = None, **_: Any) -> Any:
        members = list(_flattened(getattr(self.tasks, "tasks", self.tasks), self.app))
        results = FanOut(self.app, members, args or (), kwargs or {}, {}, self.kwargs[SETTINGS]).run_here()
        with allow_join_result():
            result = (body or self.body).apply((results,))
        result.run_id = None
        return result


def _is_durable_chord(signature: Any) -> bool:
    parts = signature["kwargs"]
    return SETTINGS in parts or _settings_in(parts.get("header")) is not None


def as_durable(signature: Any) -> Any:
    """Make a chord or a group of Celery's, which the caller must own, into ours."""
    if signature.subtask_type == "chord" and SETTINGS not in signature.kwargs:
        signature.kwargs[SETTINGS] = _settings_in(signature.tasks) or _PLAIN
    signature.__class__ = chord if signature.subtask_type == "chord" else group
    return signature


def _claiming_ours(check: Callable[[Any], None]) -> Callable[[Any], None]:
    """A chain asks the result backend about each chord in it, and does not say which. Ours need nothing of it.

    It is also our only sight of a chord that the chain has just made of a group of ours, with Celery's class.
    """

    @wraps(check)
    def ensure_chords_allowed(backend: Any) -> None:
        asked_about: Any = sys._getframe(1).f_locals.get("task")
        is_chord = isinstance(asked_about, _CeleryChord)
        if is_chord and _is_durable_chord(asked_about):
            as_durable(asked_about)
        elif not is_chord or asked_about.tasks.tasks:  # an empty group has no member to say whose it is, and no count
            check(backend)

    return ensure_chords_allowed


for _backend in (Backend, DisabledBackend, RPCBackend):
    _backend.ensure_chords_allowed = _claiming_ours(_backend.ensure_chords_allowed)  # type: ignore


# Not as decorators, which would hide the classes' own keywords from a type checker.
Signature.register_type(name="group")(group)
Signature.register_type(name="chord")(chord)
