from django.db import migrations, models


def _key():
    return models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")


class Migration(migrations.Migration):
    initial = True

    operations = [
        migrations.CreateModel(
            "Budget",
            [("id", _key()), ("allowed_cents", models.FloatField()), ("spent_cents", models.FloatField(default=0))],
        ),
        migrations.CreateModel(
            "Document", [("id", _key()), ("text", models.TextField()), ("summary", models.TextField(default=""))]
        ),
    ]
