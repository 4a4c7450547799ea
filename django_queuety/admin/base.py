"""What the admins of runs and of branches have in common."""

from typing import Any

from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.db import connections
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect, QueryDict
from django.template.response import TemplateResponse
from django.urls import reverse
from django.utils.html import format_html
from django.utils.safestring import SafeString

from queuety_celery.errors import RunNotFound
from queuety_celery.status.lookup import checked_id

from ..managers import database_alias
from ..store.errors import translated_errors


def id_in(term: str) -> int | None:
    try:
        return checked_id(term.strip().removeprefix("#"))
    except RunNotFound:
        return None


class ReadOnlyAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    ordering = ("-id",)
    list_per_page = 50
    show_full_result_count = False
    show_facets = admin.ShowFacets.NEVER
    change_list_template = "django_queuety/list.html"
    text_lookups: tuple[str, ...] = ()
    id_lookups: tuple[str, ...] = ()

    class Media:
        css = {"all": ["django_queuety/admin.css"]}

    def changelist_view(self, request: HttpRequest, extra_context: dict[str, Any] | None = None) -> Any:
        with translated_errors(connections[database_alias()]):  # so that missing tables say to migrate
            return super().changelist_view(request, extra_context)

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest | None = None) -> bool:
        # Django allows any column, and `?state__contains=` would spell out a masked value letter by letter.
        if lookup in self.id_lookups:
            return id_in(value) is not None
        return lookup in self.text_lookups and "\0" not in value

    def visible_object(self, request: HttpRequest, object_id: str | int) -> Any:
        found = self.get_object(request, str(object_id))
        if not self.has_view_permission(request, found):
            raise PermissionDenied
        if found is None:
            raise Http404(f"There is no such {self.opts.verbose_name}. It may have been deleted or pruned.")
        return found

    def not_found(self, request: HttpRequest, error: Exception, run_id: int | None = None) -> HttpResponse:
        """`run_id` is that of a run which does exist, and leads back to it."""
        page = self.render(request, "not_found", title="Not found", explanation=str(error), run_id=run_id)
        page.status_code = 404
        return page

    def render(self, request: HttpRequest, template: str, **context: Any) -> HttpResponse:
        request.current_app = self.admin_site.name
        context = {**self.admin_site.each_context(request), "opts": self.opts, **context}
        return TemplateResponse(request, f"django_queuety/{template}.html", context)

    def reply(
        self, request: HttpRequest, run_id: int, message: str, level: int = messages.SUCCESS, number: int = 0
    ) -> HttpResponse:
        self.message_user(request, message, level)
        return HttpResponseRedirect(self.way_back(request.POST, run_id, number))

    def way_back(self, given: QueryDict, run_id: int, number: int) -> str:
        """To the run's page, or to that of the step with its filters if the button was there."""
        if not number or (query := given.get("step_query")) is None:
            return self.run_url("change", run_id)
        return f"{self.run_url('step', run_id, number)}?{query}".removesuffix("?")

    def run_url(self, view: str, *arguments: object) -> str:
        return reverse(f"admin:django_queuety_workflowrun_{view}", args=arguments, current_app=self.admin_site.name)

    def run_link(self, run_id: int) -> SafeString:
        return format_html('<a href="{}">#{}</a>', self.run_url("change", run_id), run_id)
