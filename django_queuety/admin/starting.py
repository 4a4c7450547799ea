"""Start: the page with a workflow's form, and starting the real run after a dry one."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any
from uuid import uuid4

from django import forms
from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpRequest, HttpResponse

from queuety_celery import api
from queuety_celery.definition import registry
from queuety_celery.definition.careful_starts import allows_trial, dry_run_obstacle
from queuety_celery.definition.workflow import Definition
from queuety_celery.engine.dispatch import stored_key
from queuety_celery.errors import IdempotencyConflict, QueuetyError, UsageError
from queuety_celery.records.refs import digest
from queuety_celery.records.runs import Run
from queuety_celery.status.lookup import values_of

from ..models import WorkflowRun
from ..start_forms import content_digest, start_state
from .bulk import BulkActionsAdmin
from .history import sentence
from .subject import Subject


class CareForm(forms.Form):
    """The ways to try a workflow first that apply to it."""

    prefix = "queuety"

    press = forms.CharField(widget=forms.HiddenInput, initial=lambda: uuid4().hex)
    dry_run = forms.BooleanField(required=False, help_text="Roll back whatever the handlers write to the database.")
    pause_after = forms.IntegerField(
        label="Trial", required=False, min_value=1, help_text="Run only this many items, and then pause."
    )

    def __init__(self, definition: Definition, data: Any = None) -> None:
        super().__init__(data, label_suffix="")
        if not allows_trial(definition):
            del self.fields["pause_after"]
        # A tick that a deploy has made impossible must be refused, and not dropped.
        if dry_run_obstacle(definition) and not self["dry_run"].data:
            del self.fields["dry_run"]


def can_be_started_for_real(run: Run) -> bool:
    return run.flow.dry_run and run.status.finished and run.root_id is None and run.name in registry.forms()


def _request_key(request: HttpRequest) -> str:
    """The same for each press on one page with the same values. The page's own `press` is among them."""
    values = sorted((name, texts) for name, texts in request.POST.lists() if name != "csrfmiddlewaretoken")
    files = sorted((name, file.name, content_digest(file)) for name, own in request.FILES.lists() for file in own)
    return f"admin:{digest(ascii([request.user.pk, values, files]))}"


def _key_after(dry_run: WorkflowRun, definition: Definition) -> str:
    """A dry run has one real run, and another only if that is cancelled."""
    key, cancelled = f"after:{dry_run.task_id}", WorkflowRun.objects.filter(status="cancelled")
    while earlier := cancelled.filter(idempotency=stored_key(definition, key)).first():
        key = f"after:{earlier.task_id}"
    return key


class StartAdmin(BulkActionsAdmin):
    def changelist_view(self, request: HttpRequest, extra_context: dict[str, Any] | None = None) -> Any:
        may_start = bool(registry.forms()) and self.has_start_permission(request)
        return super().changelist_view(request, {"may_start": may_start, **(extra_context or {})})

    def start(self, request: HttpRequest) -> HttpResponse:
        if not (self.has_start_permission(request) and self.has_view_permission(request)):
            raise PermissionDenied
        known = registry.forms()
        context = {"title": "Start a workflow", "names": list(known), "name": (name := request.GET.get("workflow"))}
        if name is None:
            return self.render(request, "start", **context)
        if name not in known:
            return self.not_found(request, Http404("No workflow of that name is registered with a form."))
        definition, given = registry.lookup(name), (request.POST, request.FILES) if request.method == "POST" else ()
        form, care = known[name](*given), CareForm(definition, *given[:1])
        if all([form.is_valid(), care.is_valid()]):
            options = {key: value for key, value in care.cleaned_data.items() if key != "press"}
            try:
                return self._start_once(request, definition, start_state(form), _request_key(request), **options)
            except QueuetyError as error:
                form.add_error(None, f"Nothing was started. {error}")
        return self.render(request, "start", **context, form=form, care=care, media=self.media + form.media)

    def start_for_real(self, request: HttpRequest, run: WorkflowRun) -> HttpResponse:
        subject = Subject(run.pk)
        if not can_be_started_for_real(subject.run):
            raise UsageError("This is no finished dry run.")
        definition = registry.lookup(run.name)
        if not (care := CareForm(definition, request.POST)).is_valid():
            raise UsageError("A trial has 1 item or more.")
        values = values_of(subject.run, frozen=False)
        state = nullcontext({key: values.load(ref) for key, ref in subject.step(1).state.items()})
        context, size = values.load(subject.run.context), care.cleaned_data.get("pause_after")
        return self._start_once(
            request, definition, state, _key_after(run, definition), context, subject.run.tags, pause_after=size
        )

    def _start_once(
        self,
        request: HttpRequest,
        definition: Definition,
        prepared_state: AbstractContextManager[Mapping[str, Any]],
        key: str,
        context: Mapping[str, Any] | None = None,
        tags: Mapping[str, str] | None = None,
        **care: Any,
    ) -> HttpResponse:
        started = WorkflowRun.objects.filter(idempotency=stored_key(definition, key))
        said = "This run had already been started."
        if not started.exists():
            # A press at the same moment has saved its files under other names.
            with suppress(IdempotencyConflict), prepared_state as state:
                api.dispatch_definition(definition, state, None, context, tags, request_key=key, **care)
                said = sentence("start", definition.steps[0].name, care)
        return self.reply(request, started.get().pk, said)
