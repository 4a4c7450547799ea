"""Included in a worker, this uses decimals before each task, as a project's own tasks and hooks do.

That gives the slot's thread a decimal context, which is mutable, so a copy of the context variables still shares it.
"""

import decimal

from celery.signals import task_prerun


@task_prerun.connect
def use_decimals(**_):
    decimal.getcontext()
