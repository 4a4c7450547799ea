from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("django_queuety", "0014_branch_message")]

    operations = [migrations.AddField("range", "is_message", models.BooleanField(db_default=False))]
