from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("django_queuety", "0012_handoffs_any_character")]

    operations = [migrations.AddField("steprun", "hands_off", models.BooleanField(db_default=False))]
