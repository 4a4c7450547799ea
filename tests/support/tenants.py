"""The tenant middleware of the manual, and a project around it that keeps each tenant's groups in its own database."""

from contextlib import contextmanager
from contextvars import ContextVar

from django.contrib.auth.models import Group

tenant = ContextVar("tenant", default="default")


@contextmanager
def as_tenant(attempt):
    token = tenant.set(attempt.context.get("tenant", "default"))
    try:
        yield
    finally:
        tenant.reset(token)


class TenantRouter:
    def db_for_read(self, model, **hints):
        return tenant.get() if model is Group else None


SETTINGS = {"QUEUETY": {"MIDDLEWARE": [f"{__name__}.as_tenant"]}, "DATABASE_ROUTERS": [f"{__name__}.TenantRouter"]}


def create_groups():
    for alias in ("default", "second"):
        Group.objects.using(alias).create(name=f"staff of {alias}")


def lazy_groups(state, item, index):
    return {"groups": Group.objects.values_list("name", flat=True)}


async def lazy_groups_async(state, item, index):
    return lazy_groups(state, item, index)
