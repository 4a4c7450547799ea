import django.db.models.deletion
from django.db import migrations, models
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.migrations.state import StateApps

import django_queuety.fields


def allow_any_character(apps: StateApps, editor: BaseDatabaseSchemaEditor) -> None:
    """An error message may hold any character, and an older MariaDB database defaults to latin1 or utf8mb3."""
    if editor.connection.vendor == "mysql":
        for model in apps.get_app_config("django_queuety").get_models():
            editor.execute(f"ALTER TABLE {model._meta.db_table} CONVERT TO CHARACTER SET utf8mb4")


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Budget",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("key", models.CharField(max_length=40)),
                ("next_start", django_queuety.fields.InstantField()),
                ("next_turn", django_queuety.fields.InstantField()),
            ],
            options={
                "db_table": "queuety_budget",
                "default_permissions": (),
                "constraints": [models.UniqueConstraint(fields=("key",), name="queuety_budget_key")],
            },
        ),
        migrations.CreateModel(
            name="WorkflowRun",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(max_length=200, verbose_name="workflow")),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("running", "running"),
                            ("waiting", "waiting"),
                            ("paused", "paused"),
                            ("completed", "completed"),
                            ("failed", "failed"),
                            ("cancelled", "cancelled"),
                        ],
                        max_length=10,
                    ),
                ),
                ("task_id", models.CharField(max_length=36)),
                ("key", models.CharField(max_length=64)),
                ("definition", models.CharField(max_length=40)),
                ("path", models.CharField(max_length=100)),
                ("state", models.TextField()),
                ("context", models.TextField()),
                ("journey", models.TextField()),
                ("error", models.TextField(null=True)),
                ("current_step", models.CharField(max_length=200)),
                ("visit", models.IntegerField()),
                ("visits", models.IntegerField()),
                ("transitions", models.IntegerField()),
                ("fan_out_visit", models.IntegerField(null=True)),
                ("fingerprint", models.CharField(max_length=80)),
                ("idempotency", models.CharField(max_length=40, null=True)),
                ("parent_visit", models.IntegerField(null=True)),
                ("parent_index", models.IntegerField(null=True)),
                ("created_at", django_queuety.fields.InstantField()),
                ("finished_at", django_queuety.fields.InstantField(null=True)),
                ("deadline", django_queuety.fields.InstantField(null=True)),
                ("due_at", django_queuety.fields.InstantField(db_index=True, null=True)),
                ("route", models.CharField(max_length=204, null=True)),
                ("stale_at", django_queuety.fields.InstantField(null=True)),
                ("report_due", models.BigIntegerField(db_index=True, null=True)),
                ("pruned", models.BooleanField()),
                (
                    "parent",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="children",
                        to="django_queuety.workflowrun",
                    ),
                ),
                (
                    "root",
                    models.ForeignKey(
                        db_constraint=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="descendants",
                        to="django_queuety.workflowrun",
                    ),
                ),
                (
                    "source",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="reruns",
                        to="django_queuety.workflowrun",
                    ),
                ),
            ],
            options={
                "db_table": "queuety_run",
                "permissions": [
                    ("retry_workflowrun", "Can retry workflow run"),
                    ("cancel_workflowrun", "Can cancel workflow run"),
                    ("pause_workflowrun", "Can pause workflow run"),
                    ("signal_workflowrun", "Can signal workflow run"),
                ],
                "default_permissions": ("view", "delete"),
            },
        ),
        migrations.CreateModel(
            name="Value",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("digest", models.CharField(max_length=40)),
                ("first", models.IntegerField()),
                ("last", models.IntegerField()),
                ("text", models.TextField()),
                (
                    "run",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="stored_values",
                        to="django_queuety.workflowrun",
                    ),
                ),
            ],
            options={
                "db_table": "queuety_value",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="StepRun",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("number", models.IntegerField()),
                ("track", models.CharField(max_length=10)),
                ("position", models.IntegerField()),
                ("name", models.CharField(max_length=200)),
                ("kind", models.CharField(max_length=20)),
                ("key", models.CharField(max_length=32)),
                ("status", models.CharField(max_length=10)),
                ("state", models.TextField()),
                ("writes", models.TextField(null=True)),
                ("items", models.TextField(null=True)),
                ("mode", models.CharField(max_length=20)),
                ("quorum", models.IntegerField(null=True)),
                ("opened", models.BooleanField()),
                ("undo_before", models.IntegerField(null=True)),
                ("total", models.IntegerField()),
                ("cursor", models.IntegerField()),
                ("end", models.IntegerField()),
                ("succeeded", models.IntegerField()),
                ("failed", models.IntegerField()),
                ("queued", models.IntegerField()),
                ("places", models.IntegerField()),
                ("winner", models.IntegerField(null=True)),
                ("next_due", django_queuety.fields.InstantField(null=True)),
                ("wake_at", django_queuety.fields.InstantField(null=True)),
                ("quiet_until", django_queuety.fields.InstantField(null=True)),
                ("missing_since", django_queuety.fields.InstantField(null=True)),
                ("reviving", models.BooleanField()),
                ("messages", models.TextField()),
                ("resends", models.IntegerField()),
                ("started_at", django_queuety.fields.InstantField()),
                ("finished_at", django_queuety.fields.InstantField(null=True)),
                (
                    "run",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="steps",
                        to="django_queuety.workflowrun",
                    ),
                ),
            ],
            options={
                "db_table": "queuety_step",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Letter",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("notice", models.CharField(max_length=10)),
                (
                    "run",
                    models.ForeignKey(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="letters",
                        to="django_queuety.workflowrun",
                    ),
                ),
                (
                    "sender",
                    models.ForeignKey(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="django_queuety.workflowrun",
                    ),
                ),
            ],
            options={
                "db_table": "queuety_letter",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="FailedAttempt",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("visit", models.IntegerField()),
                ("index", models.IntegerField()),
                ("number", models.IntegerField()),
                ("task_id", models.CharField(max_length=255, null=True)),
                ("error_type", models.CharField(max_length=255)),
                ("error_message", models.TextField()),
                ("traceback", models.TextField()),
                ("failed_at", django_queuety.fields.InstantField()),
                (
                    "run",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="failed_attempts",
                        to="django_queuety.workflowrun",
                    ),
                ),
            ],
            options={
                "db_table": "queuety_failed_attempt",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Claim",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("token", models.CharField(max_length=32)),
                ("visit", models.IntegerField()),
                ("held", models.TextField()),
                ("places", models.IntegerField()),
                ("task_id", models.CharField(max_length=255)),
                ("holder", models.CharField(max_length=255)),
                ("expires_at", django_queuety.fields.InstantField()),
                ("overdue", models.BooleanField()),
                (
                    "run",
                    models.ForeignKey(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="claims",
                        to="django_queuety.workflowrun",
                    ),
                ),
            ],
            options={
                "db_table": "queuety_claim",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Branch",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("visit", models.IntegerField()),
                ("index", models.IntegerField()),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("pending", "pending"),
                            ("running", "running"),
                            ("succeeded", "succeeded"),
                            ("failed", "failed"),
                            ("superseded", "superseded"),
                        ],
                        max_length=10,
                    ),
                ),
                ("attempts", models.IntegerField()),
                ("deferrals", models.IntegerField()),
                ("alone", models.BooleanField()),
                ("due_at", django_queuety.fields.InstantField()),
                ("task_id", models.CharField(max_length=255, null=True)),
                ("output", models.TextField(null=True)),
                ("error_type", models.CharField(max_length=255, null=True)),
                ("error_message", models.TextField(null=True)),
                ("details", models.TextField(null=True)),
                (
                    "child",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="django_queuety.workflowrun",
                    ),
                ),
                (
                    "run",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="branches",
                        to="django_queuety.workflowrun",
                    ),
                ),
            ],
            options={
                "verbose_name_plural": "branches",
                "db_table": "queuety_branch",
                "default_permissions": ("view",),
            },
        ),
        migrations.AddIndex(
            model_name="workflowrun",
            index=models.Index(fields=["route", "stale_at"], name="queuety_run_stale"),
        ),
        migrations.AddIndex(
            model_name="workflowrun",
            index=models.Index(fields=["name", "status", "pruned"], name="queuety_run_name"),
        ),
        migrations.AddIndex(
            model_name="workflowrun",
            index=models.Index(fields=["parent", "status"], name="queuety_run_children"),
        ),
        migrations.AddConstraint(
            model_name="workflowrun",
            constraint=models.UniqueConstraint(fields=("idempotency",), name="queuety_run_idempotency"),
        ),
        migrations.AddConstraint(
            model_name="value",
            constraint=models.UniqueConstraint(fields=("run", "digest", "last"), name="queuety_value_page"),
        ),
        migrations.AddConstraint(
            model_name="steprun",
            constraint=models.UniqueConstraint(fields=("run", "number"), name="queuety_step_number"),
        ),
        migrations.AddIndex(
            model_name="failedattempt",
            index=models.Index(fields=["run", "visit", "index"], name="queuety_attempt_branch"),
        ),
        migrations.AddConstraint(
            model_name="claim",
            constraint=models.UniqueConstraint(fields=("token",), name="queuety_claim_token"),
        ),
        migrations.AddIndex(
            model_name="branch",
            index=models.Index(fields=["run", "visit", "status", "due_at", "index"], name="queuety_branch_status"),
        ),
        migrations.AddConstraint(
            model_name="branch",
            constraint=models.UniqueConstraint(fields=("run", "visit", "index"), name="queuety_branch_index"),
        ),
        migrations.RunPython(allow_any_character, migrations.RunPython.noop, atomic=False),
    ]
