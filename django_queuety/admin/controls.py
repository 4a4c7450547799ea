"""The views that steer a run in flight: Change limits, Skip and Run now."""

from dataclasses import replace
from functools import partial
from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect, QueryDict

from queuety_celery.caller_engine import caller_engine
from queuety_celery.definition import overrides
from queuety_celery.definition.options import Options
from queuety_celery.definition.steps import StepSpec
from queuety_celery.definition.workflow import Definition
from queuety_celery.engine.branch_actions import RETRY, SKIP, BranchAction
from queuety_celery.engine.steering import branches, updates
from queuety_celery.engine.steering.branches import Selection
from queuety_celery.engine.transaction import RunTransaction
from queuety_celery.errors import InvalidTransition, QueuetyError, UsageError
from queuety_celery.records.branches import BranchStatus
from queuety_celery.records.runs import RunStatus, StepRun
from queuety_celery.status.lookup import read
from queuety_celery.status.passed_steps import Prospect, prospect_of
from queuety_celery.status.skips import forecast_skip
from queuety_celery.status.wording import counted
from queuety_celery.transport.broker import celery_app
from queuety_celery.transport.routing import queue_name

from ..models import WorkflowRun
from ..typed import option_text, option_value
from .base import ReadOnlyAdmin
from .chosen_branches import as_shown, count_in, selection_in, troubled
from .history import sentence
from .subject import Subject

_HELP = {
    "queue": "Empty for Celery's own routing.",
    "max_concurrency": "The most branches that run at once.",
    "concurrency_key": "Runs with the same key share that cap.",
    "rate_limit": "Such as 20/s, 100/m or 5/h.",
    "rate_key": "Runs with the same key share that rate.",
    "timeout": "Seconds for each attempt.",
    "backoff": "fixed, linear, exponential, or seconds such as 1, 30, 300.",
    "outage_timeout": "The most seconds for which to wait out an outage. 0 never waits.",
    "hold_while": "Empty this to stop asking the function. You cannot name another here.",
    "cost_limit": "Such as 90000/m.",
}
_NEVER_NONE = ("max_attempts", "backoff", "outage_timeout", "chunk_size")
_NONE_LEFT = "None of those branches is failed or waiting any longer."
_NAMED_IN_A_QUESTION = 50


def applicable_controls(subject: Subject, step_run: StepRun, permissions: set[str]) -> dict[str, bool]:
    """Which of Skip and Run now this user can use on the step run now."""

    def applies(action: BranchAction) -> bool:
        try:
            return action.step_for(subject.run, known).number == step_run.number
        except InvalidTransition:
            return False

    def known(number: int) -> StepRun:
        return replace(step_run, number=number)  # if that is another step run, the answer is no in any case

    return {"skip": "skip" in permissions and applies(SKIP), "run_now": "retry" in permissions and applies(RETRY)}


class LimitsForm(forms.Form):
    """Only the fields that were edited are changed, so it undoes nothing that a colleague has done meanwhile."""

    def __init__(self, values: dict[str, Any], defined: dict[str, Any], data: Any = None) -> None:
        """`defined` has the workflow's own values. An option that cannot be lifted goes back to its own if emptied."""
        super().__init__(data, label_suffix="")
        self._if_empty = {name: defined[name] for name in _NEVER_NONE if name in defined}
        for name, value in values.items():
            own = f" Empty for the workflow's own, {option_text(defined[name])}." if name in self._if_empty else ""
            self.fields[name] = forms.CharField(
                label=name,
                initial=option_text(value),
                required=False,
                show_hidden_initial=True,
                help_text=f"{_HELP.get(name, '')}{own}".strip(),
            )

    def changes(self) -> dict[str, Any]:
        typed = {name: option_value(name, self.cleaned_data[name]) for name in self.changed_data}
        return {name: self._if_empty.get(name) if value is None else value for name, value in typed.items()}


def _changeable_steps(definition: Definition) -> dict[str, StepSpec]:
    steps: dict[str, StepSpec] = {}
    for name, target in overrides.steps_by_name(definition):
        if overrides.changeable(target.spec):
            steps.setdefault(name, target.spec)
    return steps


def _defined_options(subject: Subject, name: str) -> dict[str, Any]:
    dispatched = read(partial(overrides.definition_of, replace(subject.run, overrides=None)))
    return overrides.changeable(_changeable_steps(dispatched)[name])


def _update(txn: RunTransaction, name: str, changes: dict[str, Any], insists: bool) -> None:
    """Under the run's lock, since the run may have moved on while the form was open."""
    if txn.run.status in (RunStatus.COMPLETED, RunStatus.CANCELLED):
        raise InvalidTransition(f"Run {txn.run.id} is {txn.run.status}, so its limits can no longer be changed here.")
    prospect = prospect_of(txn.run, txn.definition, txn.step_numbered, name, changes)
    if prospect is Prospect.PASSED or (prospect is Prospect.MAY_RETURN and not insists):
        raise InvalidTransition(f"The run is already past step {name}.")
    updates.update(txn, name, changes)


def _unserved_queue(spec: StepSpec, changes: dict[str, Any]) -> str | None:
    """The queue to which the step has been moved, if no worker consumes it."""
    app = celery_app()
    # A Celery task with no queue goes wherever its own name is routed.
    if "queue" not in changes or app.conf.task_always_eager or (spec.sends_tasks and not changes["queue"]):
        return None
    queue = queue_name(app, Options(queue=changes["queue"]).route)
    return None if read(lambda reader: reader.has_worker(queue)) else queue


def _selection(action: BranchAction, subject: Subject, number: int, given: QueryDict) -> Selection:
    """It raises if the action does not apply to this step run."""
    selection = selection_in(given, number)
    action.check(action.step_for(subject.run, subject.step), selection)
    return selection


def _to_skip(subject: Subject, number: int, given: QueryDict) -> tuple[Selection, list[int]]:
    selection = _selection(SKIP, subject, number, given)
    if not (chosen := troubled(subject, subject.step(number), selection)):
        raise UsageError(_NONE_LEFT)
    return selection, chosen


class ControlsAdmin(ReadOnlyAdmin):
    def change_limits(self, request: HttpRequest, run: WorkflowRun) -> HttpResponse:
        subject = Subject(run.pk)
        steps = _changeable_steps(subject.definition)
        context = {"title": "Change limits", "subject": subject, "run": subject.run, "steps": list(steps)}
        if not steps:
            return self.render(request, "limits", **context)
        prospect = partial(prospect_of, subject.run, subject.definition, subject.step)
        if (name := request.GET.get("step", "")) not in steps:
            ahead = (name for name in (run.current_step, *steps) if name in steps and prospect(name) is Prospect.AHEAD)
            name = next(ahead, next(iter(steps)))
        given = request.POST if request.method == "POST" else None
        form = LimitsForm(overrides.changeable(steps[name]), _defined_options(subject, name), given)
        if form.is_valid():
            if not (changes := form.changes()):
                return self.reply(request, run.pk, "Nothing was changed, since no field was edited.", messages.INFO)
            try:
                caller_engine().steer(run.pk, lambda txn: _update(txn, name, changes, "all_the_same" in request.POST))
            except QueuetyError as error:
                form.add_error(None, f"Nothing was changed. {str(error).removeprefix('update_workflow(): ')}")
            else:
                said, level = sentence("update", name, changes), messages.SUCCESS
                if queue := _unserved_queue(steps[name], changes):
                    said += f" No running worker consumes the queue {queue!r}: start one, or change the queue again."
                    level = messages.WARNING
                return self.reply(request, run.pk, said, level)
        shown = prospect(name, form.changed_data) if form.is_bound else prospect(name)
        context |= {"is_passed": shown is Prospect.PASSED, "may_return": shown is Prospect.MAY_RETURN}
        return self.render(request, "limits", step=name, form=form, **context)

    def run_now(self, request: HttpRequest, run: WorkflowRun, number: int) -> HttpResponse:
        subject = Subject(run.pk)
        step_run, selection = subject.step(number), _selection(RETRY, subject, number, request.POST)
        indexes = as_shown(subject, step_run, selection, request.POST)
        if not (indexes and (count := RETRY.apply(caller_engine(), run.pk, replace(selection, indexes=indexes)))):
            raise UsageError("Those branches are already due, or have moved on since the page showed them.")
        return self.reply(request, run.pk, sentence(RETRY.name, step_run.name, {"count": count}), number=number)

    def look_again(self, request: HttpRequest, run: WorkflowRun, number: int) -> HttpResponse:
        """Run now, for a step that is held."""
        step_run = Subject(run.pk).step(number)
        if not caller_engine().steer(run.pk, partial(branches.look_again, step_number=number)):
            raise UsageError("The step is no longer held.")
        return self.reply(request, run.pk, sentence("look_again", step_run.name, {}), number=number)

    def skip(self, request: HttpRequest, run: WorkflowRun, number: int) -> HttpResponse:
        """It asks first, and then skips no more branches than the question has said."""
        subject = Subject(run.pk)
        step_run, (selection, chosen) = subject.step(number), _to_skip(subject, number, request.POST)
        said, last = count_in(request.POST, "count"), count_in(request.POST, "last")
        if said is not None and last is not None:
            agreed = [index for index in chosen if index <= last]
            if len(agreed) <= said:
                if not (count := SKIP.apply(caller_engine(), run.pk, replace(selection, indexes=agreed))):
                    raise UsageError(_NONE_LEFT)
                done = sentence(SKIP.name, step_run.name, {"count": count, "reason": selection.reason})
                return self.reply(request, run.pk, done, number=number)
            self.message_user(request, "Nothing was skipped yet: more branches have failed.", messages.WARNING)
        # The question has an address of its own, so that the browser's Back button posts nothing again.
        query = QueryDict(mutable=True)
        for name in ("index", "error_type", "status", "reason", "step_query"):
            query.setlist(name, request.POST.getlist(name))
        return HttpResponseRedirect(f"{self.run_url('skip_question', run.pk, number)}?{query.urlencode()}")

    def skip_question(self, request: HttpRequest, run: WorkflowRun, number: int) -> HttpResponse:
        subject = Subject(run.pk)
        step_run, back = subject.step(number), self.way_back(request.GET, run.pk, number)
        context = {"subject": subject, "run": subject.run, "step_run": step_run, "back": back}
        try:
            selection, chosen = _to_skip(subject, number, request.GET)
        except QueuetyError as error:
            return self.render(request, "confirm_skip", title="Nothing to skip", obstacle=str(error), **context)
        failed = len(troubled(subject, step_run, replace(selection, indexes=chosen, status=BranchStatus.FAILED)))
        counts = {"failed": failed, "waiting": len(chosen) - failed}
        named = chosen[:_NAMED_IN_A_QUESTION]
        return self.render(
            request,
            "confirm_skip",
            title=f"Skip {counted(len(chosen), 'branch')}?",
            selection=replace(selection, indexes=chosen) if named == chosen else selection,
            kinds=" and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count),
            named=[(index, subject.item(step_run, index)) for index in named],
            unnamed=len(chosen) - len(named),
            forecast=forecast_skip(subject.run, step_run, subject.spec(step_run), **counts),
            count=len(chosen),
            last=chosen[-1],
            **context,
        )
