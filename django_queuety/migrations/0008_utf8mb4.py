from django.apps.registry import Apps
from django.db import migrations
from django.db.backends.base.schema import BaseDatabaseSchemaEditor

COLLATIONS = """
    SELECT table_name, table_collation FROM information_schema.tables WHERE table_schema = DATABASE()
    UNION SELECT table_name, collation_name FROM information_schema.columns
    WHERE table_schema = DATABASE() AND collation_name IS NOT NULL
"""
BINARY = "utf8mb4_bin"


def allow_any_character(apps: Apps, editor: BaseDatabaseSchemaEditor) -> None:
    """The tables that came after 0001 took the database's character set. They get what 0001 gave the others."""
    if editor.connection.vendor != "mysql":
        return
    with editor.connection.cursor() as cursor:
        cursor.execute(COLLATIONS)
        found = cursor.fetchall()
    # Columns of two collations cannot be compared, unless one is binary.
    of_runs = (collation for table, collation in found if table == "queuety_run" and collation.startswith("utf8mb4"))
    common = min(of_runs, default="utf8mb4_general_ci")
    for model in apps.get_app_config("django_queuety").get_models():
        name = model._meta.db_table
        if wrong := {collation for table, collation in found if table == name} - {common, BINARY}:
            # Tags that were told apart by their case still are.
            target = BINARY if all(collation.endswith("_bin") for collation in wrong) else common
            # This would widen a TEXT column, but ours are VARCHAR and LONGTEXT.
            editor.execute(f"ALTER TABLE {name} CONVERT TO CHARACTER SET utf8mb4 COLLATE {target}")


class Migration(migrations.Migration):
    dependencies = [("django_queuety", "0007_handoffs")]

    operations = [
        migrations.RunPython(
            allow_any_character, migrations.RunPython.noop, atomic=False, hints={"model_name": "workflowrun"}
        )
    ]
