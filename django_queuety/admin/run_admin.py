"""The admin of runs: its addresses, and the views behind them."""

from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.db import connections, transaction
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.http.response import HttpResponseBase
from django.urls import URLPattern, path
from django.views.decorators.debug import sensitive_post_parameters
from django.views.decorators.http import require_safe

from queuety_celery import api
from queuety_celery.errors import QueuetyError, RunNotFound, UnreadableRun
from queuety_celery.records.actors import Via, acting
from queuety_celery.status.actions import Action

from ..models import WorkflowRun
from ..typed import strict_json
from . import downloads
from .base import id_in
from .chosen_branches import newest_attempt
from .controls import ControlsAdmin
from .history import history
from .operations import OPERATIONS
from .run_list import RunListAdmin
from .run_page import run_page, task_result_url
from .starting import StartAdmin
from .step_pages import branch_page, step_page
from .subject import Subject

View = Callable[..., HttpResponseBase]
_PERMISSIONS = ("retry", "cancel", "pause", "signal", "update", "skip", "start", "delete")


def _download(make: View) -> View:
    return lambda request, run, **arguments: make(Subject(run.pk), request.GET, **arguments)


def _as_the_user(view: View) -> View:
    """Whatever the view does to a run goes into its history under the user's name."""

    @wraps(view)
    def named(request: HttpRequest, *arguments: Any, **keywords: Any) -> HttpResponseBase:
        with acting(Via.ADMIN, request.user.get_username()):
            return view(request, *arguments, **keywords)

    return named


class WorkflowRunAdmin(StartAdmin, ControlsAdmin, RunListAdmin):
    def get_urls(self) -> list[URLPattern]:
        step, branch = "steps/<int:number>", "steps/<int:number>/branches/<int:index>"
        pages: list[tuple[str, str, View]] = [
            ("live", "live", partial(self._run_page, template="run_regions")),
            (step, "step", self._step),
            (f"{step}/live", "live_step", partial(self._step, template="step_regions")),
            (branch, "branch", self._branch),
            ("state/download", "download_state", _download(downloads.state)),
            ("state/<slug:handle>/download", "download_value", _download(downloads.state_value)),
            ("context/download", "download_context", _download(downloads.context)),
            (f"{step}/download", "download_step", _download(downloads.step)),
            (f"{step}/failures", "download_failures", _download(downloads.failures)),
            (f"{branch}/download", "download_branch", _download(downloads.branch)),
        ]
        buttons: list[tuple[str, str, View]] = [
            *((name, each.permission, partial(self.apply_to_one, action=name)) for name, each in OPERATIONS.items()),
            ("retry_failed", "retry", self._retry_failed),
            ("signal", "signal", self._signal),
            ("start_for_real", "start", self.start_for_real),
            (f"{step}/skip", "skip", self.skip),
            (f"{step}/run_now", "retry", self.run_now),
            (f"{step}/look_again", "retry", self.look_again),
        ]
        routes = [(route, name, require_safe(self._of_run(view, "view"))) for route, name, view in pages]
        for route, permission, view in buttons:
            routes.append((route, route.removeprefix(f"{step}/"), self._of_run(self._button(view), permission)))
        routes.append((f"{step}/skip/ask", "skip_question", require_safe(self._of_run(self.skip_question, "skip"))))
        routes.append(("limits", "limits", self._of_run(self.change_limits, "update")))
        views = [(f"<int:run_id>/{route}/", name, view) for route, name, view in routes]
        views += [
            ("start/", "start", self.start),
            ("failures/", "failures", require_safe(self.all_failures)),
            ("failures/download/", "download_all_failures", require_safe(partial(self.all_failures, as_csv=True))),
        ]
        prefix, admin_view = f"{self.opts.app_label}_{self.opts.model_name}", self.admin_site.admin_view
        urls = [
            path(at, admin_view(sensitive_post_parameters()(view)), name=f"{prefix}_{name}") for at, name, view in views
        ]
        urls += super().get_urls()
        # Under ATOMIC_REQUESTS, a bulk action would hold the locks of all its runs at once, and deleting could
        # not commit in chunks. Each change is a transaction of its own instead.
        for url in urls:
            url.callback = _as_the_user(url.callback)
            for alias in connections:
                url.callback = transaction.non_atomic_requests(alias)(url.callback)
        return urls

    def _of_run(self, view: View, permission: str) -> View:
        """Gives `view` the run in place of its id, if this user may see it and has the permission."""

        @wraps(view)
        def checked(request: HttpRequest, run_id: int | str, **arguments: Any) -> HttpResponseBase:
            try:
                run = self.visible_object(request, run_id)
            except Http404 as error:
                return self.not_found(request, error)
            if not self.may(request, permission, run):
                raise PermissionDenied
            try:
                return view(request, run, **arguments)
            except RunNotFound as error:
                return self.not_found(request, error)
            except Http404 as error:
                return self.not_found(request, error, run.pk)
            except UnreadableRun as problem:
                return self._unreadable_page(request, run, problem)

        return checked

    def _button(self, view: View) -> View:
        """It says so if `view` refuses. After a login in between, the browser comes back to its address with GET."""

        @wraps(view)
        def on_post(request: HttpRequest, run: WorkflowRun, **arguments: Any) -> HttpResponseBase:
            message = "Nothing was done, perhaps because you had to log in again. Press the button once more."
            try:
                if request.method == "POST":
                    return view(request, run, **arguments)
            except QueuetyError as error:
                message = f"Nothing was done. {error}"
            return self.reply(request, run.pk, message, messages.WARNING, **arguments)

        return on_post

    def render(self, request: HttpRequest, template: str, **context: Any) -> HttpResponse:
        # It is read only if the page has a button for a group of branches.
        return super().render(request, template, newest_attempt=cache(newest_attempt), **context)

    def _permissions(self, request: HttpRequest, run: WorkflowRun) -> set[str]:
        return {permission for permission in _PERMISSIONS if self.may(request, permission, run)}

    def _unreadable_page(self, request: HttpRequest, run: WorkflowRun, problem: UnreadableRun) -> HttpResponse:
        """What the run's own row says, and the way to be rid of it."""
        permissions = self._permissions(request, run)
        may_cancel = "cancel" in permissions and run.status in Action.CANCEL.statuses
        context = {"run": run, "problem": problem, "permissions": permissions, "may_cancel": may_cancel}
        return self.render(request, "unreadable", title=str(run), **context)

    def change_view(self, request: HttpRequest, object_id: str, form_url: str = "", extra_context: Any = None) -> Any:
        if request.method == "POST":
            raise PermissionDenied
        return self._of_run(partial(self._run_page, **extra_context or {}), "view")(request, object_id)

    def delete_view(self, request: HttpRequest, object_id: str, extra_context: Any = None) -> Any:
        # Django's own view would load every related row.
        return self._of_run(self.delete_one, "delete")(request, object_id)

    def history_view(self, request: HttpRequest, object_id: str, extra_context: Any = None) -> Any:
        return self._of_run(self._history, "view")(request, object_id)

    def _history(self, request: HttpRequest, run: WorkflowRun) -> HttpResponse:
        return self.render(request, "history", title="History", subject=run, run=run, lines=history(run))

    def _run_page(self, request: HttpRequest, run: WorkflowRun, template: str = "run", **extra: Any) -> HttpResponse:
        context = run_page(run.pk, self._permissions(request, run), until=id_in(request.GET.get("until", "")))
        result_url = task_result_url(self.admin_site, request, run.task_id)
        return self.render(request, template, **{"title": str(run), "task_result_url": result_url, **context, **extra})

    def _step(self, request: HttpRequest, run: WorkflowRun, number: int, template: str = "step") -> HttpResponse:
        context = step_page(Subject(run.pk), number, request.GET, self._permissions(request, run))
        return self.render(request, template, **context)

    def _branch(self, request: HttpRequest, run: WorkflowRun, number: int, index: int) -> HttpResponse:
        context = branch_page(Subject(run.pk), number, index, self._permissions(request, run))
        return self.render(request, "branch", **context)

    def _retry_failed(self, request: HttpRequest, run: WorkflowRun) -> HttpResponse:
        linked_id = api.retry_failed(run.pk, request.POST.get("step") or None)
        return self.reply(request, linked_id, f"This run retries the failed items of run #{run.pk}.")

    def _signal(self, request: HttpRequest, run: WorkflowRun) -> HttpResponse:
        # A missing token is an empty one, which matches no wait: a form only ever answers the wait that it was for.
        signal, token, text = (request.POST.get(name, "") for name in ("signal", "token", "payload"))
        try:
            payload = strict_json(text.strip() or "null")
        except (ValueError, RecursionError) as error:
            return self._give_back(request, run, f"Nothing was sent: the payload is not JSON. {error}.")
        try:
            api.signal_workflow(run.pk, signal, payload, token=token)
        except QueuetyError as error:
            return self._give_back(request, run, f"Nothing was sent. {error}")
        # The tag tells admin.js to forget the payload that it has kept.
        self.message_user(request, f"Sent the signal {signal}.", messages.SUCCESS, extra_tags="q-sent")
        return HttpResponseRedirect(self.run_url("change", run.pk))

    def _give_back(self, request: HttpRequest, run: WorkflowRun, message: str) -> HttpResponse:
        self.message_user(request, message, messages.ERROR)
        return self._run_page(request, run, unsent={name: request.POST.get(name, "") for name in ("token", "payload")})
