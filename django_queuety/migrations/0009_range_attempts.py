from django.db import migrations, models


# One table to a transaction, or it could deadlock with the workers that keep running.
class Migration(migrations.Migration):
    dependencies = [("django_queuety", "0008_call_errors")]

    operations = [migrations.AddField("range", "max_attempts", models.IntegerField(null=True))]
