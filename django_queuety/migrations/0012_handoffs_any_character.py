from importlib import import_module

from django.db import migrations


class Migration(migrations.Migration):
    """On MariaDB, the new table has taken the database's character set."""

    dependencies = [("django_queuety", "0011_handoffs")]

    operations = import_module("django_queuety.migrations.0007_utf8mb4").Migration.operations
