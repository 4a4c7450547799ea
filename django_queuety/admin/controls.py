"""The views that steer a run in flight: Change limits, Skip and Run now."""

from dataclasses import replace
from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect

from queuety_celery.backend import get_backend
from queuety_celery.caller_engine import caller_engine
from queuety_celery.definition import overrides
from queuety_celery.engine.branch_actions import RETRY, SKIP, BranchAction
from queuety_celery.engine.steering import updates
from queuety_celery.engine.steering.branches import Selection
from queuety_celery.errors import InvalidTransition, QueuetyError, UsageError
from queuety_celery.records.runs import StepRun

from ..models import WorkflowRun
from ..templatetags.queuety_admin import counted
from ..typed import number_in, option_text, option_value
from .base import ReadOnlyAdmin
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
    "hold_while": "Empty this to stop asking the function.",
    "cost_limit": "Such as 90000/m.",
}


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

    def __init__(self, values: dict[str, Any], data: Any = None) -> None:
        super().__init__(data, label_suffix="")
        for name, value in values.items():
            self.fields[name] = forms.CharField(
                label=name,
                initial=option_text(value),
                required=False,
                show_hidden_initial=True,
                help_text=_HELP.get(name, ""),
            )

    def changes(self) -> dict[str, Any]:
        return {name: option_value(name, self.cleaned_data[name]) for name in self.changed_data}


class ControlsAdmin(ReadOnlyAdmin):
    def change_limits(self, request: HttpRequest, run: WorkflowRun) -> HttpResponse:
        subject, back = Subject(run.pk), HttpResponseRedirect(self.run_url("change", run.pk))
        steps: dict[str, dict[str, Any]] = {}
        for name, target in overrides.steps_by_name(subject.definition):
            if values := overrides.changeable(target.spec):
                steps.setdefault(name, values)
        name = request.GET.get("step", "")
        if name not in steps:
            name = run.current_step if run.current_step in steps else next(iter(steps), "")
        form = LimitsForm(steps.get(name, {}), request.POST if request.method == "POST" else None)
        if form.is_valid():
            if not (changes := form.changes()):
                self.message_user(request, "Nothing was changed, since no field was edited.", messages.INFO)
                return back
            try:
                by = request.user.get_username()
                caller_engine().steer(run.pk, lambda txn: updates.update(txn, name, changes, by))
            except QueuetyError as error:
                form.add_error(None, f"Nothing was changed. {str(error).removeprefix('update_workflow(): ')}")
            else:
                self._record(request, run, sentence("update", name, changes))
                return back
        context = {"subject": subject, "run": subject.run, "steps": list(steps), "step": name, "form": form}
        return self.render(request, "limits", title="Change limits", **context)

    def run_now(self, request: HttpRequest, run: WorkflowRun, number: int) -> HttpResponse:
        try:
            count = RETRY.apply(caller_engine(), run.pk, self._selection(request, number))
        except QueuetyError as error:
            return self._refuse(request, run, number, str(error))
        if not count:
            return self._refuse(request, run, number, "None of those branches is failed or waiting any longer.")
        step = Subject(run.pk).step(number).name
        self._record(request, run, sentence(RETRY.name, step, {"count": count}))
        return self._back(request, run, number)

    def look_again(self, request: HttpRequest, run: WorkflowRun, number: int) -> HttpResponse:
        """Run now, for a step that is held."""
        try:
            RETRY.apply(caller_engine(), run.pk, Selection(indexes=[], error_type=None, step_number=number))
        except QueuetyError as error:
            return self._refuse(request, run, number, str(error))
        self._record(request, run, "Asked the step to look at once whether it can go on.")
        return self._back(request, run, number)

    def skip(self, request: HttpRequest, run: WorkflowRun, number: int) -> HttpResponse:
        """It asks first, and then skips no more branches than it has said."""
        subject = Subject(run.pk)
        step_run = subject.step(number)
        try:
            selection = self._selection(request, number)
            read = get_backend().shared_store.read
            troubled = read(lambda reader: reader.troubled_branches(step_run, selection.error_type))
            chosen = set(troubled) if selection.indexes is None else set(selection.indexes).intersection(troubled)
            if not chosen:
                raise UsageError("None of those branches is failed or waiting any longer.")
            said, last = (number_in(request.POST.get(name, "")) for name in ("count", "last"))
            if type(said) is int and type(last) is int:
                agreed = sorted(index for index in chosen if index <= last)
                if len(agreed) <= said:
                    count = SKIP.apply(caller_engine(), run.pk, replace(selection, indexes=agreed))
                    details = {"count": count, "reason": selection.reason}
                    self._record(request, run, sentence(SKIP.name, step_run.name, details))
                    return self._back(request, run, number)
                self.message_user(request, "Nothing was skipped yet: more branches have failed.", messages.WARNING)
        except QueuetyError as error:
            return self._refuse(request, run, number, str(error))
        return self.render(
            request,
            "confirm_skip",
            title=f"Skip {counted(len(chosen), 'branch')}?",
            subject=subject,
            run=subject.run,
            step_run=step_run,
            selection=selection,
            count=len(chosen),
            last=max(chosen),
            back=self._back(request, run, number).url,
        )

    @staticmethod
    def _selection(request: HttpRequest, number: int) -> Selection:
        given = request.POST
        indexes, error_type = list(map(number_in, given.getlist("index"))), given.get("error_type") or None
        if not (indexes or error_type):
            raise UsageError("Tick the branches first.")
        selection = Selection.checked(indexes or None, error_type, given.get("reason", "").replace("\0", ""))
        return replace(selection, by=request.user.get_username(), step_number=number)

    def _record(self, request: HttpRequest, run: WorkflowRun, message: str) -> None:
        self.log_change(request, run, message)
        self.message_user(request, message, messages.SUCCESS)

    def _refuse(self, request: HttpRequest, run: WorkflowRun, number: int, reason: str) -> HttpResponse:
        self.message_user(request, f"Nothing was done. {reason}", messages.WARNING)
        return self._back(request, run, number)

    def _back(self, request: HttpRequest, run: WorkflowRun, number: int) -> HttpResponseRedirect:
        """To the step's page with its filters, if the button was there."""
        if (query := request.POST.get("step_query")) is None:
            return HttpResponseRedirect(self.run_url("change", run.pk))
        return HttpResponseRedirect(f"{self.run_url('step', run.pk, number)}?{query}".removesuffix("?"))
