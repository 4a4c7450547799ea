"""No-op jobs on pgqueuer, a queue on PostgreSQL. Run as a module, this is one of its workers."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import asyncpg
import uvloop
from django.db import connection
from pgqueuer import AsyncpgDriver, Queries, QueueManager

from testproject.rig import Rig

from .contenders import TIMEOUT, Result
from .stage import check, wait_for

WORKERS = 2
BATCH_SIZE = 500
_ENTRYPOINT = "noop"
_READY = "pgqueuer worker ready"


async def _connect() -> asyncpg.Connection:
    db = connection.settings_dict
    login = {"host": db["HOST"], "port": db["PORT"], "user": db["USER"], "password": db["PASSWORD"]}
    return await asyncpg.connect(database=db["NAME"], **{key: value for key, value in login.items() if value})


class Pgqueuer:
    """Its jobs have no outputs and no join, so the result is the sum of the items whose jobs it logged as done."""

    def __init__(self, runner: asyncio.Runner, session: asyncpg.Connection) -> None:
        self._runner = runner
        self._session = session
        self.queries = Queries(AsyncpgDriver(session))

    def start_fan_out(self, items: Sequence) -> Result:
        payloads = [str(item).encode() for item in items]
        job_ids = self._runner.run(self.queries.enqueue([_ENTRYPOINT] * len(items), payloads, [0] * len(items)))
        return lambda: self._runner.run(self._join(dict(zip(job_ids, items, strict=True))))

    async def _join(self, items: dict[int, int]) -> int:
        bounds, started = (min(items), max(items)), time.monotonic()
        # From the newest down, which finds a waiting job at once and so takes least from the workers.
        while await self._session.fetchval("SELECT max(id) FROM pgqueuer WHERE id BETWEEN $1 AND $2", *bounds):
            check(time.monotonic() - started < TIMEOUT, True)
            await asyncio.sleep(0.002)
        done = "SELECT array_agg(job_id) FROM pgqueuer_log WHERE status = 'successful' AND job_id BETWEEN $1 AND $2"
        return sum(items[job_id] for job_id in await self._session.fetchval(done, *bounds) or ())


@contextmanager
def running(rig: Rig) -> Iterator[Pgqueuer]:
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        session = runner.run(_connect())
        peer = Pgqueuer(runner, session)
        runner.run(peer.queries.install())
        workers = [rig.start(__name__) for _ in range(WORKERS)]
        try:
            wait_for(lambda: all(_READY in worker.log or worker.popen.poll() is not None for worker in workers))
            check([worker.log for worker in workers if worker.popen.poll() is not None], [])
            yield peer
        finally:
            for worker in workers:
                worker.kill()
            runner.run(session.close())


async def _work() -> None:
    manager = QueueManager(Queries(AsyncpgDriver(await _connect())))

    @manager.entrypoint(_ENTRYPOINT)
    async def noop(job) -> None:
        pass

    print(_READY, flush=True)
    await manager.run(batch_size=BATCH_SIZE)


if __name__ == "__main__":
    uvloop.run(_work())
