from django.db import migrations, models

from django_queuety.fields import InstantField

_ACTIONS = ("retry", "cancel", "pause", "signal", "update", "skip", "start")


class Migration(migrations.Migration):
    dependencies = [("django_queuety", "0012_holds")]

    operations = [
        migrations.AddField("workflowrun", "late_at", InstantField(null=True)),
        migrations.AddField("workflowrun", "is_late", models.BooleanField(db_default=False)),
        migrations.AlterModelOptions(
            "workflowrun",
            {
                "default_permissions": ("view", "delete"),
                "permissions": [(f"{action}_workflowrun", f"Can {action} workflow run") for action in _ACTIONS],
            },
        ),
    ]
