from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("django_queuety", "0009_branch_messages")]

    operations = [
        migrations.AddField("range", "max_attempts", models.IntegerField(null=True)),
        migrations.AddField("range", "is_message", models.BooleanField(db_default=False)),
    ]
