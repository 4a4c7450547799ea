from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("django_queuety", "0014_cost_limits")]

    operations = [migrations.AddField("intervention", "via", models.CharField(max_length=10, null=True))]
