from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("django_queuety", "0013_late_runs")]

    operations = [migrations.AddField("ratelimit", "spending", models.TextField(null=True))]
