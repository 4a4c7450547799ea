from django.db import migrations, models

import django_queuety.fields


class Migration(migrations.Migration):
    dependencies = [("django_queuety", "0006_admin_search")]

    operations = [
        migrations.CreateModel(
            name="Handoff",
            fields=[
                ("pk", models.CompositePrimaryKey("run", "step_number", "index", primary_key=True, serialize=False)),
                (
                    "run",
                    models.ForeignKey(
                        "django_queuety.workflowrun",
                        db_constraint=False,
                        db_index=False,
                        on_delete=models.DO_NOTHING,
                        related_name="+",
                    ),
                ),
                ("step_number", models.IntegerField()),
                ("index", models.IntegerField()),
                ("expires_at", django_queuety.fields.InstantField(null=True)),
                ("output", models.TextField(null=True)),
                ("failure", models.TextField(null=True)),
            ],
            options={
                "db_table": "queuety_handoff",
                "default_permissions": (),
                "indexes": [models.Index(fields=["run", "step_number", "expires_at"], name="queuety_handoff_timeout")],
            },
        ),
    ]
