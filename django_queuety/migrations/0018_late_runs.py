from django.db import migrations, models

from django_queuety.fields import InstantField


class Migration(migrations.Migration):
    dependencies = [("django_queuety", "0017_holds")]

    operations = [
        migrations.AddField("workflowrun", "late_at", InstantField(null=True)),
        migrations.AddField("workflowrun", "is_late", models.BooleanField(db_default=False)),
    ]
