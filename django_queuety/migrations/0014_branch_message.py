from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("django_queuety", "0013_step_hands_off")]

    operations = [migrations.AddField("branch", "message", models.TextField(null=True))]
