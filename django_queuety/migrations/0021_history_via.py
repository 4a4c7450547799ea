from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("django_queuety", "0020_start_permission")]

    operations = [migrations.AddField("intervention", "via", models.CharField(max_length=10, null=True))]
