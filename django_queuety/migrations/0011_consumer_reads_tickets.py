from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("django_queuety", "0010_range_messages")]

    operations = [migrations.AddField("consumer", "reads_tickets", models.BooleanField(db_default=False))]
