from typing import Any

import django.db.models.deletion
from django.db import migrations, models

from django_queuety.fields import InstantField
from django_queuety.store.error_texts import searchable


def run_key(related_name: str, **options: Any) -> Any:
    return models.ForeignKey(
        db_constraint=False,
        on_delete=django.db.models.deletion.DO_NOTHING,
        related_name=related_name,
        to="django_queuety.workflowrun",
        **options,
    )


def collect_error_texts(apps: Any, schema_editor: Any) -> None:
    alias, model = schema_editor.connection.alias, apps.get_model("django_queuety", "ErrorText")
    attempts = apps.get_model("django_queuety", "FailedAttempt")._base_manager.using(alias).order_by("pk")
    after = 0
    while rows := list(attempts.filter(pk__gt=after).values_list("pk", "run_id", "error_type", "error_message")[:5000]):
        texts = {(run_id, *searchable(*error)) for _, run_id, *error in rows}
        new = [model(run_id=run_id, digest=digest, text=text) for run_id, digest, text in texts]
        model._base_manager.using(alias).bulk_create(new, batch_size=1000, ignore_conflicts=True)
        after = rows[-1][0]


def index_branch_statuses(apps: Any, schema_editor: Any) -> None:
    """For the admin's list of all branches. PostgreSQL is quick enough without it, and might prefer it to a run's."""
    if schema_editor.connection.vendor == "mysql":
        index = models.Index(fields=["status"], name="queuety_branch_by_status")
        schema_editor.add_index(apps.get_model("django_queuety", "Branch"), index)


class Migration(migrations.Migration):
    dependencies = [("django_queuety", "0005_steering")]

    operations = [
        migrations.AlterModelOptions(
            name="workflowrun",
            options={
                "default_permissions": ("view", "delete"),
                "permissions": [
                    (f"{action}_workflowrun", f"Can {action} workflow run")
                    for action in ("retry", "cancel", "pause", "signal", "update", "skip")
                ],
            },
        ),
        migrations.AlterField("workflowrun", "source", run_key("reruns", null=True)),
        migrations.AddField("workflowrun", "retried_at", InstantField(null=True)),
        migrations.AddField("steprun", "deciding_error", models.TextField(null=True)),
        migrations.AddField("steprun", "seconds_failed", models.FloatField(db_default=0)),
        migrations.AddIndex("steprun", models.Index(fields=["failed", "mode", "run"], name="queuety_step_failed")),
        migrations.AddIndex(
            "workflowrun", models.Index(fields=["parent", "status", "pruned", "name"], name="queuety_run_parent")
        ),
        migrations.RemoveIndex("workflowrun", "queuety_run_children"),
        migrations.RunPython(index_branch_statuses, atomic=False, hints={"model_name": "branch"}),
        migrations.CreateModel(
            name="ErrorText",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("run", run_key("+", db_index=False)),
                ("digest", models.CharField(max_length=40)),
                ("text", models.CharField(max_length=500)),
            ],
            options={
                "db_table": "queuety_error_text",
                "default_permissions": (),
                "constraints": [models.UniqueConstraint(fields=("run", "digest"), name="queuety_error_text_digest")],
            },
        ),
        migrations.RunPython(collect_error_texts, migrations.RunPython.noop, hints={"model_name": "errortext"}),
    ]
