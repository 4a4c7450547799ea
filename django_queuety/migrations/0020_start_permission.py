from django.db import migrations

_ACTIONS = ("retry", "cancel", "pause", "signal", "update", "skip", "start")


class Migration(migrations.Migration):
    dependencies = [("django_queuety", "0019_cost_limits")]

    operations = [
        migrations.AlterModelOptions(
            "workflowrun",
            {
                "default_permissions": ("view", "delete"),
                "permissions": [(f"{action}_workflowrun", f"Can {action} workflow run") for action in _ACTIONS],
            },
        )
    ]
