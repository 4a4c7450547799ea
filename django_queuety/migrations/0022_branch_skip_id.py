from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("django_queuety", "0021_history_via")]

    operations = [migrations.AddField("branch", "skip_id", models.CharField(max_length=32, null=True))]
