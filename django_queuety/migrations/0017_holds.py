from django.db import migrations, models

from django_queuety.fields import InstantField


class Migration(migrations.Migration):
    dependencies = [("django_queuety", "0016_consumer_reads_tickets")]

    operations = [
        migrations.AddField("steprun", "streak", models.TextField(null=True)),
        migrations.AddField("steprun", "outage_seconds", models.FloatField(null=True)),
        migrations.AddField("steprun", "checked_at", InstantField(null=True)),
        migrations.AddField("steprun", "hold_message", models.TextField(null=True)),
    ]
