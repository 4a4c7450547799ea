from django.db import migrations, models


# One table to a transaction, or it could deadlock with the workers that keep running.
class Migration(migrations.Migration):
    dependencies = [("django_queuety", "0008_utf8mb4")]

    operations = [
        migrations.AddField("branch", "call_error", models.TextField(null=True)),
        migrations.AddField("branch", "message", models.TextField(null=True)),
        migrations.AddField("branch", "skip_id", models.CharField(max_length=32, null=True)),
    ]
