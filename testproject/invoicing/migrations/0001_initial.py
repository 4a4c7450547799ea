from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Invoice",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("region", models.CharField(max_length=10)),
                ("card", models.CharField(max_length=50)),
                ("cents", models.PositiveIntegerField()),
                ("charge_id", models.CharField(blank=True, max_length=50)),
            ],
        ),
        migrations.CreateModel(
            name="Report",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("run_id", models.BigIntegerField(unique=True)),
                ("charged", models.PositiveIntegerField()),
                ("declines", models.JSONField()),
            ],
        ),
    ]
