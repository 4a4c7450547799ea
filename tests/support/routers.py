"""A project's routers, for tasks and for databases."""


def by_task_and_arguments(name, args, kwargs, options, task=None, **_):
    """Reads all that `apply_async` gives a router."""
    if isinstance(args[0], int) and not kwargs.get("urgent") and task.name == name:
        return {"queue": task.app.conf.task_default_queue.replace("default", "flows"), "headers": {"routed": True}}
    return None


def broken(name, args, kwargs, options, task=None, **_):
    return {"queue": kwargs["tenant"]}


class StaleReplica:
    """Reads from "second", which has the tables and never gets the rows. Celery's own results need the primary."""

    def db_for_read(self, model, **hints):
        return "default" if model._meta.app_label == "django_celery_results" else "second"

    def db_for_write(self, model, **hints):
        return "default"
