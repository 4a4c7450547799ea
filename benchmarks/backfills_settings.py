"""The test site with the peers' apps. Django's default backend runs a task at once, so the peer waits in no queue."""

from testproject.settings import *  # noqa: F403

INSTALLED_APPS += ["maintenance_tasks"]  # noqa: F405
