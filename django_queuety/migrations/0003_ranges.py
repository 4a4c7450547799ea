"""Ranges take the place of claims. The renamed columns also keep a worker of 0.1.0 from changing any run."""

import json
from typing import Any

import django.db.models.deletion
from django.db import migrations, models

from django_queuety.fields import InstantField


def run_key(related_name: str, db_index: bool = False) -> Any:
    return models.ForeignKey(
        db_constraint=False,
        db_index=db_index,
        on_delete=django.db.models.deletion.DO_NOTHING,
        related_name=related_name,
        to="django_queuety.workflowrun",
    )


def auto_id() -> tuple[str, Any]:
    return "id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")


def carry_over(apps: Any, schema_editor: Any) -> None:
    def rows(name: str) -> Any:
        return apps.get_model("django_queuety", name)._base_manager.using(schema_editor.connection.alias)

    for claim in rows("Claim").order_by("pk"):
        step = rows("StepRun").get(run_id=claim.run_id, number=claim.visit)
        held = [[one, 1, 0, False, False] if isinstance(one, int) else one for one in json.loads(claim.held)]
        rows("Range").create(
            run_id=claim.run_id,
            step_number=claim.visit,
            number=step.next_range,
            state="leased",
            route=":",
            first=held[0][0] if held else 0,
            size=len(held),
            listed=json.dumps(held),
            token=claim.token,
            task_id=claim.task_id,
            holder=claim.holder,
            expires_at=claim.expires_at,
            overdue=claim.overdue,
            succeeded=0,
        )
        rows("StepRun").filter(pk=step.pk).update(
            next_range=step.next_range + 1, in_flight=step.in_flight - claim.places
        )
        retried = rows("Branch").filter(run_id=claim.run_id, visit=claim.visit, index__in=[one[0] for one in held])
        retried.filter(status="running").update(status="pending", due_at=-1)

    key = schema_editor.quote_name("key")
    with schema_editor.connection.cursor() as cursor:
        cursor.execute(
            "INSERT INTO queuety_run_event (run_id, sender_id, kind) "
            "SELECT run_id, sender_id, notice FROM queuety_letter ORDER BY id"
        )
        cursor.execute(
            f"INSERT INTO queuety_rate_limit ({key}, last_start, held_until) "
            f"SELECT {key}, 0, next_start FROM queuety_budget"
        )
    rows("StepRun").exclude(status="succeeded").update(group_id=models.F("key"))
    # The first sweep cuts their ranges.
    rows("WorkflowRun").filter(status="running").update(due_at=0, route=None, stale_at=None)


class Migration(migrations.Migration):
    dependencies = [("django_queuety", "0002_shared_tracebacks")]

    operations = [
        migrations.RenameField("workflowrun", "journey", "flow"),
        migrations.RenameField("workflowrun", "visit", "step_number"),
        migrations.RenameField("workflowrun", "visits", "step_count"),
        migrations.RenameField("workflowrun", "fan_out_visit", "fan_out_number"),
        migrations.RenameField("workflowrun", "parent_visit", "parent_step"),
        migrations.AddField("workflowrun", "problem", models.TextField(null=True)),
        migrations.AddField("workflowrun", "problem_since", InstantField(null=True)),
        migrations.AddField("workflowrun", "revision", models.BigIntegerField(db_default=0)),
        migrations.RenameField("branch", "alone", "isolated"),
        migrations.RenameField("steprun", "places", "in_flight"),
        migrations.RemoveField("steprun", "messages"),
        migrations.AddField("steprun", "original_total", models.IntegerField(null=True)),
        migrations.AddField("steprun", "rate_queue", models.CharField(max_length=40, null=True)),
        migrations.AddField("steprun", "range_size", models.IntegerField(null=True)),
        migrations.AddField("steprun", "take_from", models.BigIntegerField(null=True)),
        migrations.AddField("steprun", "refill_at", models.BigIntegerField(null=True)),
        migrations.AddField("steprun", "oldest_range", models.BigIntegerField(default=0), preserve_default=False),
        migrations.AddField("steprun", "next_range", models.BigIntegerField(default=0), preserve_default=False),
        migrations.AddField("steprun", "group_id", models.CharField(default="", max_length=32), preserve_default=False),
        migrations.AddIndex(
            "steprun", models.Index(fields=["rate_queue", "quiet_until"], name="queuety_step_rate_queue")
        ),
        migrations.CreateModel(
            name="Range",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "run", "step_number", "number", blank=True, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("run", run_key("ranges")),
                ("step_number", models.IntegerField()),
                ("number", models.BigIntegerField()),
                ("state", models.CharField(max_length=10)),
                ("route", models.CharField(max_length=204)),
                ("first", models.IntegerField()),
                ("size", models.IntegerField()),
                ("listed", models.TextField(null=True)),
                ("token", models.CharField(max_length=32, null=True)),
                ("task_id", models.CharField(max_length=255, null=True)),
                ("holder", models.CharField(max_length=255, null=True)),
                ("expires_at", InstantField(null=True)),
                ("overdue", models.BooleanField()),
                ("succeeded", models.IntegerField()),
                ("report", models.TextField(null=True)),
            ],
            options={
                "db_table": "queuety_range",
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["state", "run", "step_number", "number"], name="queuety_range_state"),
                    models.Index(fields=["expires_at"], name="queuety_range_expiry"),
                ],
            },
        ),
        migrations.CreateModel(
            name="Winner",
            fields=[
                auto_id(),
                ("run", run_key("+")),
                ("step_number", models.IntegerField()),
                ("place", models.IntegerField()),
            ],
            options={
                "db_table": "queuety_winner",
                "default_permissions": (),
                "constraints": [
                    models.UniqueConstraint(fields=("run", "step_number", "place"), name="queuety_winner_place")
                ],
            },
        ),
        migrations.CreateModel(
            name="RunEvent",
            fields=[
                auto_id(),
                ("run", run_key("events", db_index=True)),
                ("sender", run_key("+", db_index=True)),
                ("kind", models.CharField(max_length=10)),
                ("time", InstantField(null=True)),
            ],
            options={"db_table": "queuety_run_event", "default_permissions": ()},
        ),
        migrations.CreateModel(
            name="RateLimit",
            fields=[
                auto_id(),
                ("key", models.CharField(max_length=40)),
                ("last_start", InstantField()),
                ("held_until", InstantField()),
            ],
            options={
                "db_table": "queuety_rate_limit",
                "default_permissions": (),
                "constraints": [models.UniqueConstraint(fields=("key",), name="queuety_rate_limit_key")],
            },
        ),
        migrations.CreateModel(
            name="NamedLock",
            fields=[auto_id(), ("name", models.CharField(max_length=40)), ("stamp", InstantField())],
            options={
                "db_table": "queuety_named_lock",
                "default_permissions": (),
                "constraints": [models.UniqueConstraint(fields=("name",), name="queuety_named_lock_name")],
            },
        ),
        # On MariaDB nothing before this can be rolled back, but the data is carried over whole or not at all.
        migrations.RunPython(carry_over, atomic=True, hints={"model_name": "workflowrun"}),
        migrations.DeleteModel("Claim"),
        migrations.DeleteModel("Letter"),
        migrations.DeleteModel("Budget"),
    ]
