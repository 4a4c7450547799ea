"""`chord`, in place of Celery's."""

from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from celery import group
from celery.canvas import Signature
from celery.utils.functional import maybe_list

from ..definition.celery_tasks import HIDDEN_ARGUMENTS, RUN_TASK, task_of
from ..definition.completion import ForEachMode, checked_rule
from ..definition.options import MAX_NAME_LENGTH, StepOptions, checked, is_name
from ..definition.tags import checked_tags
from ..errors import DefinitionError, UsageError
from .continuation import Continuation
from .members import plan_chord
from .starting import dispatch

_OF_THE_BODY = {"task_id", "link", "link_error"}
_OF_ALL_TASKS = {"queue", "priority"}


def _members(header: Any) -> list[Any]:
    if isinstance(header, group):
        members = [member.clone(**header.options) if header.options else member for member in header.tasks]
    else:
        members = [header] if isinstance(header, Signature) else list(header)
    for member in members:
        if not isinstance(member, Signature):
            raise DefinitionError(f"A chord's members are signatures such as task.s(1), not {type(member).__name__}.")
        task_of(member)
    return members


def _routed(keywords: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """A chord's queue and priority are those of its members and its body. It gives a copy of the body."""
    routing = {name: options[name] for name in _OF_ALL_TASKS if options.get(name) is not None}
    body = keywords["body"].clone().set(**routing) if isinstance(keywords["body"], Signature) else keywords["body"]
    return {**keywords, "options": keywords["options"] | checked(routing, "chord()"), "body": body}


class chord(Signature):
    """Runs the header's tasks as the branches of a durable run, and then sends the body their results.

    Called by itself it dispatches the run at once. Inside a canvas, it is a signature of a task that does.
    """

    def __init__(
        self,
        header: Iterable[Any],
        body: Any = None,
        *,
        mode: ForEachMode | str = ForEachMode.ALL,
        quorum: int | None = None,
        name: str | None = None,
        tags: Mapping[str, object] | None = None,
        app: Any = None,
        **options: Unpack[StepOptions],
    ) -> None:
        given = checked(options, "chord()", "mode", "quorum", "name", "tags")
        if "per_slot" in given:
            raise DefinitionError("per_slot needs an `async def` handler, and a chord's members are tasks.")
        if not (name is None or is_name(name)):
            raise DefinitionError(f"A chord's name must be a str of 1 to {MAX_NAME_LENGTH} printable characters.")
        rule = checked_rule(mode, quorum)
        settings = {"mode": rule.mode, "quorum": quorum, "name": name, "tags": checked_tags(tags), "options": given}
        keywords = {"header": _members(header), "body": body, **settings}
        super().__init__(RUN_TASK, (), keywords, dict(HIDDEN_ARGUMENTS), app=app)

    def set(self, immutable: bool | None = None, **options: Any) -> Any:
        # Now, since a chain keeps only a plain copy of this signature.
        self["kwargs"] = _routed(self.kwargs, options)
        return super().set(immutable, **options)

    def __call__(self, body: Any = None, **options: Any) -> Any:
        return self.apply_async(kwargs=None if body is None else {"body": body}, **options)

    def apply_async(self, args: Any = None, kwargs: Any = None, **options: Any) -> Any:  # type: ignore[override]
        """The body's result. Its `run_id` is None if a worker will dispatch the run, as after a countdown."""
        if unknown := set(kwargs or ()) - {"body"}:
            raise UsageError(f"A chord passes no keyword arguments on to its members, and got {min(unknown)!r}.")
        keywords = self.kwargs | (kwargs or {})
        if not isinstance(keywords["body"], Signature):
            raise UsageError("A chord needs a signature as its body: chord(header)(task.s()).")
        options = {name: value for name, value in (self.options | options).items() if value is not None}
        keywords = _routed(keywords, options)
        body = keywords["body"]
        if self.app.conf.task_always_eager or set(options) - _OF_THE_BODY - _OF_ALL_TASKS - set(HIDDEN_ARGUMENTS):
            result: Any = super().apply_async(args, keywords, **options)
            result.run_id = None
            return result
        for callback in maybe_list(options.get("link")) or ():
            body.link(callback)
        for errback in maybe_list(options.get("link_error")) or ():
            body.link_error(errback)
        plan = plan_chord(keywords["header"], () if self.immutable else (*(args or ()), *self.args), keywords)
        result = body.freeze(options.get("task_id"))
        result.run_id = dispatch(
            plan, Continuation({"id": result.id}, body, is_body_ready=True), None, keywords["tags"]
        )
        return result
