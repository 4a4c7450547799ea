"""A handler in a module that takes longer to import than a slice lasts, as one that uses a large SDK does."""

import time

from queuety_celery.worker.slot import slices

from .controlled import act_async

time.sleep(slices.LONGEST)


async def act(state, script, index):
    return await act_async(state, script, index)
