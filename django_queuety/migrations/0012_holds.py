from django.db import migrations, models

from django_queuety.fields import InstantField


class Migration(migrations.Migration):
    dependencies = [("django_queuety", "0011_consumer_reads_tickets")]

    operations = [
        migrations.AddField("steprun", "hold_reason", models.CharField(max_length=20, null=True)),
        migrations.AddField("steprun", "hands_off", models.BooleanField(db_default=False)),
        migrations.AddField("steprun", "streak", models.TextField(null=True)),
        migrations.AddField("steprun", "outage_seconds", models.FloatField(null=True)),
        migrations.AddField("steprun", "checked_at", InstantField(null=True)),
        migrations.AddField("steprun", "hold_message", models.TextField(null=True)),
    ]
