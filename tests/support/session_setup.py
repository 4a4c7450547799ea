"""For a worker to include: a project that sets something on each new connection."""

from django.db.backends.signals import connection_created
from django.dispatch import receiver


@receiver(connection_created)
def set_region(connection, **_):
    with connection.cursor() as cursor:
        cursor.execute("SET @region = 'north'" if connection.vendor == "mysql" else "SET app.region = 'north'")
