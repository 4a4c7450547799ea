from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("django_queuety", "0003_ranges"),
    ]

    operations = [
        migrations.AddField(
            model_name="branch",
            name="chunk_limit",
            field=models.IntegerField(null=True),
        ),
        migrations.AddField(
            model_name="steprun",
            name="failed_calls",
            field=models.IntegerField(db_default=0),
        ),
        migrations.AddField(
            model_name="steprun",
            name="failed_probes",
            field=models.IntegerField(db_default=0),
        ),
        migrations.AddField(
            model_name="steprun",
            name="keeps_results",
            field=models.BooleanField(db_default=True),
        ),
        migrations.AddField(
            model_name="steprun",
            name="skipped",
            field=models.IntegerField(db_default=0),
        ),
        migrations.AddField(
            model_name="steprun",
            name="source",
            field=models.TextField(null=True),
        ),
        migrations.AlterField(
            model_name="branch",
            name="status",
            field=models.CharField(
                choices=[
                    ("pending", "pending"),
                    ("running", "running"),
                    ("succeeded", "succeeded"),
                    ("failed", "failed"),
                    ("superseded", "superseded"),
                    ("skipped", "skipped"),
                ],
                max_length=10,
            ),
        ),
    ]
