"""A chord or a group as a workflow: a for_each over its members' messages, and then a step for the body's."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar
from uuid import uuid4

from celery import Celery
from celery.exceptions import ChordError

from ..backend import get_backend, packer_for
from ..caller_engine import caller_engine
from ..definition.celery_tasks import (
    BODY,
    MEMBER,
    NOTICE,
    RESULT_IDS,
    check_attempts,
    check_task_options,
    first_task,
    last_tasks,
    options_of,
    task_of,
)
from ..definition.completion import ForEachMode, Rule
from ..definition.handlers import Handler
from ..definition.options import MAX_NAME_LENGTH, Options, celery_options, check_concurrency_key, with_tuples
from ..definition.steps import Call, ForEach, Then
from ..definition.workflow import Definition
from ..engine.dispatch import NewRun, dispatch, new_run
from ..engine.engine import Engine
from ..errors import DatabaseUnavailable, LimitExceeded, PermanentError, WorkflowFailed
from ..records.values import Page
from ..status.runs import workflow_result, workflow_status
from ..transport.recording import Recorder, check_followable
from ..values import codec
from ..values.packing import Packer, item_pages
from ..values.state import State
from ..worker.delivery.results import HEADER, RESULTS, results_in
from ..worker.inline import Inline
from .continuation import PATIENT

T = TypeVar("T")

_PLACEHOLDER = ["(the results of the chord's members)"]
_MAX_SHOWN_BYTES = 4096
_OUTAGE_SECONDS = 1800


@dataclass(frozen=True, repr=False)
class FanOut:
    """One call of a chord or a group. It owns its members, and `args`, `kwargs` and `options` go to each of them."""

    app: Celery
    members: Sequence[Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    options: Mapping[str, Any]
    settings: Mapping[str, Any]  # the keywords that are ours, already checked
    body: Any = None

    def new_run(self, packer: Packer) -> NewRun:
        """Records the messages, so the project's publish hooks are called now."""
        if len(self.members) > (limit := get_backend().settings.max_items):
            raise LimitExceeded(f"It has {len(self.members):,} members, more than QUEUETY['MAX_ITEMS'], {limit:,}.")
        header, pages = self._header()
        definition = Definition(name=self._name(), steps=(header,))
        if self.body is not None:
            definition, pages = self._with_body(definition, pages)
        state = {HEADER: list(map(self._shown, self.members))}
        return new_run(packer, definition, state, {}, self.settings["tags"], pages)

    def _name(self) -> str:
        kind = "group" if self.body is None and not self.app.conf.task_always_eager else "chord"
        default = f"{kind} of {first_task(self.members[0]).task}" if self.members else f"empty {kind}"
        return str(self.settings["name"] or default[:MAX_NAME_LENGTH])

    def _step_options(self) -> Options:
        """Members that are all one task share its rate limit. Each one's `acks_late` is read when it is delivered."""
        given, tasks = with_tuples(self.settings["options"]), {member.task: task_of(member) for member in self.members}
        own = {name: options_of(None if name.startswith("celery.") else task) for name, task in tasks.items()}
        for name, options in own.items():
            check_attempts(name, options, given)
            check_task_options(name, given)
        merged = Options(**(own.popitem()[1] if len(own) == 1 else options_of(None)) | given)
        check_concurrency_key(given, merged)
        return merged

    def _header(self) -> tuple[ForEach, list[Page]]:
        options, digest, mode = self._step_options(), uuid4().hex, self.settings["mode"]
        recorder = Recorder(self.app, options.route)
        for member in self.members:
            check_followable(member)
        shared = {**self.options, **celery_options(options.route), "add_to_parent": False}
        shared.pop("group_index", None)  # that is the place of the whole in an outer group, and each member has its own
        texts = (recorder.record(member, self.args, self.kwargs, shared).dumps() for member in self.members)
        path = first_task(self.members[0]).task if self.members else HEADER
        rule = Rule(mode=mode, quorum=self.settings["quorum"], runs_all=mode == ForEachMode.ALL)
        work = Call(handler=_recorded(path, MEMBER, digest), options=options)
        step = ForEach(name=HEADER, works=(work,), rule=rule, items_key=HEADER, result_key=RESULTS)
        return step, item_pages(digest, 0, texts)

    def _with_body(self, definition: Definition, pages: list[Page]) -> tuple[Definition, list[Page]]:
        path, digest, recorder = first_task(self.body).task, uuid4().hex, Recorder(self.app, Options().route)
        message = recorder.record_with_placeholder(
            self.body, _PLACEHOLDER, {"add_to_parent": False}, is_sent_later=True
        )
        body = Then(name=BODY, works=(Call(handler=_recorded(path, BODY, digest), options=Options(retry_on=())),))
        notice = Then(name="fail_body", works=(Call(handler=_recorded(path, NOTICE, digest), options=PATIENT),))
        parts: dict[str, Any] = {"steps": (*definition.steps, body), "on_failure": (notice,), "on_cancel": (notice,)}
        return replace(definition, **parts, is_in_canvas=True), [*pages, *item_pages(digest, 0, [message.dumps()])]

    def _shown(self, member: Any) -> dict[str, Any]:
        """The branch's item, which is mostly for people. It leaves out arguments that are long or unstorable."""
        task = first_task(member)
        shown = {"task": task.task, RESULT_IDS: [last.id for last in last_tasks(member) if last.id]}
        arguments = {"args": [*(() if task.immutable else self.args), *task.args]}
        arguments |= {"kwargs": task.kwargs} if task.kwargs else {}
        # These options are how Celery keeps secret arguments out of sight.
        options = {**task.options, **member.options, **self.options}
        arguments |= {name: text for name in arguments if (text := options.get(f"{name}repr")) is not None}
        if not task.subtask_type:
            with suppress(PermanentError):
                codec.encode(arguments, "", _MAX_SHOWN_BYTES)
                shown |= arguments
        return shown

    def run_here(self) -> list[Any]:
        """The members' results, for an eager canvas."""
        try:
            state = run_here(lambda engine: dispatch(engine, self.new_run(packer_for(engine.store))))
        except WorkflowFailed as error:
            raise ChordError(str(error)) from error
        return results_in(self.app, state)


Start = Callable[[FanOut], int | None]


def run_here(start: Callable[[Engine], int]) -> State:
    """For an eager canvas: the final state of the run that this starts. It raises if the run fails."""
    inline = Inline(raises_assertions=False)
    with inline.activated():
        inline.work([run_id := start(inline.engine)])
    workflow_result(run_id, timeout=0)
    return workflow_status(run_id).state


def _recorded(path: str, method: str, digest: str) -> Handler:
    return Handler(
        path=path, method=method, is_class=False, is_async=False, is_task=True, bound=digest, is_recorded=True
    )


def start_run(fan_out: FanOut) -> int:
    """Where a worker goes on with a canvas, nobody is there to try again, so it waits for the database."""
    engine, options = caller_engine(), fan_out.options
    is_unattended = fan_out.app.current_worker_task and (
        options.get("parent_id") or options.get("replaced_task_nesting")
    )
    if not is_unattended or engine.store.in_transaction():
        return dispatch(engine, fan_out.new_run(packer_for(engine.store)))
    new = fan_out.new_run(_patiently(lambda: packer_for(engine.store)))
    key = uuid4()  # in case it is only the reply that is lost
    return _patiently(lambda: dispatch(engine, new, key))


def _patiently(work: Callable[[], T]) -> T:
    give_up_at = time.monotonic() + _OUTAGE_SECONDS
    while time.monotonic() < give_up_at:
        with suppress(DatabaseUnavailable):
            return work()
        get_backend().close_thread()
        time.sleep(1)
    return work()
