"""A project's router functions."""


def by_task_and_arguments(name, args, kwargs, options, task=None, **_):
    """Reads all that `apply_async` gives a router."""
    if isinstance(args[0], int) and not kwargs.get("urgent") and task.name == name:
        return {"queue": task.app.conf.task_default_queue.replace("default", "flows"), "headers": {"routed": True}}
    return None


def broken(name, args, kwargs, options, task=None, **_):
    return {"queue": kwargs["tenant"]}
