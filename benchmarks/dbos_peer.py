"""The same jobs on a DBOS queue, which runs them in threads of the calling process."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from dbos import DBOS
from django.db import connection

from .contenders import Result

_QUEUE = "bench"


@DBOS.workflow()
def _noop(item):
    return item


@DBOS.workflow()
def _fan_out(items):
    handles = [DBOS.enqueue_workflow(_QUEUE, _noop, item) for item in items]
    return sum(handle.get_result(polling_interval_sec=0.01) for handle in handles)


@DBOS.step()
def _increment(count):
    return count + 1


@DBOS.workflow()
def _steps(steps):
    count = 0
    for _ in range(steps):
        count = _increment(count)
    return count


class Dbos:
    def start_fan_out(self, items: Sequence) -> Result:
        return DBOS.start_workflow(_fan_out, list(items)).get_result

    def start_steps(self, steps: int) -> Result:
        return DBOS.start_workflow(_steps, steps).get_result


@contextmanager
def running() -> Iterator[Dbos]:
    db = connection.settings_dict
    url = f"postgresql://{db['USER'] or connection.connection.info.user}:{db['PASSWORD']}@{db['HOST']}:{db['PORT']}"
    DBOS(config={"name": "bench", "system_database_url": f"{url}/{db['NAME']}", "log_level": "ERROR"})
    DBOS.launch()
    try:
        # Its default of one second between polls would be all that the small jobs measured.
        DBOS.register_queue(_QUEUE, polling_interval_sec=0.02)
        yield Dbos()
    finally:
        DBOS.destroy()
