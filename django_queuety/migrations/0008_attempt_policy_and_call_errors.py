from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("django_queuety", "0006_admin_search")]

    operations = [
        migrations.AddField("branch", "call_error", models.TextField(null=True)),
        migrations.AddField("range", "max_attempts", models.IntegerField(null=True)),
    ]
