from typing import Any

import django.db.models.deletion
from django.db import migrations, models

from django_queuety.fields import InstantField


def run_key(related_name: str, db_index: bool) -> Any:
    return models.ForeignKey(
        db_constraint=False,
        db_index=db_index,
        on_delete=django.db.models.deletion.DO_NOTHING,
        related_name=related_name,
        to="django_queuety.workflowrun",
    )


def composite_key(*names: str) -> tuple[str, Any]:
    return "pk", models.CompositePrimaryKey(*names, blank=True, editable=False, primary_key=True, serialize=False)


COUNT_RETRYING = (
    "UPDATE queuety_step SET retrying = (SELECT COUNT(*) FROM queuety_branch b WHERE b.run_id = queuety_step.run_id "
    "AND b.visit = queuety_step.number AND b.status = 'pending' AND b.due_at >= 0 "
    "AND (b.attempts > 0 OR b.deferrals > 0)) WHERE queued > 0"
)


class Migration(migrations.Migration):
    dependencies = [("django_queuety", "0004_sources_and_chunks")]

    operations = [
        migrations.CreateModel(
            name="Consumer",
            fields=[
                composite_key("queue", "worker"),
                ("queue", models.CharField(max_length=40)),
                ("worker", models.CharField(max_length=40)),
                ("expires_at", InstantField()),
            ],
            options={"db_table": "queuety_consumer", "default_permissions": ()},
        ),
        migrations.CreateModel(
            name="Intervention",
            fields=[
                ("id", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("run", run_key("interventions", db_index=True)),
                ("time", InstantField()),
                ("action", models.CharField(max_length=20)),
                ("step", models.TextField()),
                ("by", models.TextField()),
                ("details", models.TextField()),
            ],
            options={"db_table": "queuety_intervention", "default_permissions": ()},
        ),
        migrations.CreateModel(
            name="Share",
            fields=[
                composite_key("run", "step_number"),
                ("run", run_key("+", db_index=False)),
                ("step_number", models.IntegerField()),
                ("key", models.CharField(max_length=40)),
                ("cap", models.IntegerField()),
                ("held", models.IntegerField()),
                ("wanted", models.IntegerField()),
                ("queued_at", InstantField()),
                ("turn_began_at", InstantField(null=True)),
            ],
            options={
                "db_table": "queuety_share",
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["key", "queued_at", "run"], name="queuety_share_line"),
                    models.Index(fields=["key", "held"], name="queuety_share_held"),
                ],
            },
        ),
        migrations.CreateModel(
            name="Tag",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("run", run_key("tag_rows", db_index=True)),
                ("name", models.CharField(max_length=200)),
                ("value", models.CharField(max_length=200)),
            ],
            options={
                "db_table": "queuety_tag",
                "default_permissions": (),
                "indexes": [models.Index(fields=["value", "name", "run"], name="queuety_tag_value")],
            },
        ),
        migrations.AddField("branch", "duration", models.FloatField(null=True)),
        migrations.AddField("branch", "started_at", InstantField(null=True)),
        migrations.AddField("branch", "waits_for", models.CharField(max_length=20, null=True)),
        migrations.AddField("range", "leased_at", InstantField(null=True)),
        migrations.AddField("runevent", "overrides", models.TextField(null=True)),
        migrations.AddField("steprun", "checkpoints", models.TextField(null=True)),
        migrations.AddField("steprun", "due_since", InstantField(null=True)),
        migrations.AddField("steprun", "in_chunks", models.BooleanField(db_default=False)),
        migrations.AddField("steprun", "is_limited", models.BooleanField(db_default=False)),
        migrations.AddField("steprun", "last_error", models.TextField(null=True)),
        migrations.AddField("steprun", "progressed_at", InstantField(null=True)),
        migrations.AddField("steprun", "retrying", models.IntegerField(db_default=0)),
        migrations.AddField("steprun", "route", models.CharField(max_length=204, null=True)),
        migrations.AddField("steprun", "skipped_ahead", models.TextField(null=True)),
        migrations.AddField("workflowrun", "has_shares", models.BooleanField(db_default=False)),
        migrations.AddField("workflowrun", "overrides", models.TextField(null=True)),
        migrations.AddField("workflowrun", "tags", models.TextField(null=True)),
        migrations.AddField("workflowrun", "trace", models.TextField(null=True)),
        migrations.AddIndex("workflowrun", models.Index(fields=["status", "id"], name="queuety_run_status")),
        migrations.RunSQL([COUNT_RETRYING], migrations.RunSQL.noop, hints={"model_name": "steprun"}),
    ]
