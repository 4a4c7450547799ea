from django.db import migrations

import django_queuety.fields


class Migration(migrations.Migration):
    dependencies = [("django_queuety", "0001_initial")]

    # The column stays as it is, and SQLite would copy the whole table.
    operations = [
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.AlterField(
                    model_name="failedattempt", name="traceback", field=django_queuety.fields.TracebackField()
                )
            ]
        )
    ]
