from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("django_queuety", "0007_utf8mb4")]

    operations = [migrations.AddField("branch", "call_error", models.TextField(null=True))]
