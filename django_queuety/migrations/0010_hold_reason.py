from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("django_queuety", "0009_range_attempts")]

    operations = [migrations.AddField("steprun", "hold_reason", models.CharField(max_length=20, null=True))]
