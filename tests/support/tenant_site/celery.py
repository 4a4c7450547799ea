"""A site on tenant-schemas-celery, whose tasks write to their tenant's schema."""

from django.apps import apps
from django.db import connection
from tenant_schemas_celery.app import CeleryApp

app = CeleryApp("tenants")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.autodiscover_tasks()
app.set_default()


@app.task(name="tenants.insert")
def insert(*_, points):
    apps.get_model("backfill", "Account").objects.create(points=points)
    return connection.schema_name


def dispatch():
    from django_tenants.utils import schema_context

    from queuety_celery import chord, workflow

    customers = apps.get_model("tenant_site", "Customer")
    with connection.schema_editor() as editor:
        editor.create_model(customers)
    customers.objects.bulk_create(customers(schema_name=name) for name in ("acme", "globex"))
    with schema_context("acme"):
        nested = chord([insert.s(points=3)], insert.s(points=4))
        chord([insert.s(points=1) | insert.s(points=2), nested])(insert.s(points=5))
    workflow("tenants").for_each("items", insert.s(points=6)).dispatch({"items": [0]}, context={"tenant": "globex"})
