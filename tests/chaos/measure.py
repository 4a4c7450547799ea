"""Time to recovery, and a worker's connections and threads, with the default settings. It reads Linux's /proc."""

import os
import signal
import time
from pathlib import Path

from django.db import connection

from testproject.rig import Rig

from ..support.ledger import Ledger
from ..support.recovery import dispatch_unannounced, fan_out, outputs

_POOLS = [("prefork", 4), ("solo", 1), ("threads", 50), ("gevent", 50)]


def print_figures(broker, directory):
    ledger = Ledger(directory)
    for pool, slots in _POOLS:
        with Rig(broker.url, directory) as rig:
            worker = rig.worker(pool=pool, slots=slots)
            time.sleep(3)
            idle = _footprint(worker)
            run_id = fan_out([{"wait": pool}] * slots + [{"sleep": 0.01}] * 500 * min(slots, 8))
            ledger.wait_for("start", slots, run=run_id)
            ledger.open_gate(pool)
            samples = [_footprint(worker) for _ in range(50)]
            outputs(run_id)
            print(f"{pool} -c {slots}: (connections, threads) idle {idle}, most {_most(samples)}", flush=True)
    with Rig(broker.url, directory) as rig:
        workers = [rig.worker(), rig.worker()]
        _print_times("lost message", [_time_to_announce(ledger) for _ in range(5)])
        _print_times("killed pool child", [_time_to_restart(ledger, os.kill) for _ in range(5)])
        _print_times("killed worker", [_time_to_restart(ledger, lambda pid, _: _worker_of(pid, workers).kill())])


def _most(samples):
    return tuple(map(max, zip(*samples, strict=True)))


def _worker_of(pid, workers):
    return next(worker for worker in workers if worker.pid == os.getpgid(pid))


def _footprint(worker):
    time.sleep(0.05)
    with connection.cursor() as cursor:
        cursor.execute("SELECT count(*) - 1 FROM pg_stat_activity WHERE backend_type = 'client backend'")
        (to_database,) = cursor.fetchone()
    pids = [worker.pid, *Path(f"/proc/{worker.pid}/task/{worker.pid}/children").read_text().split()]
    return to_database, sum(len(os.listdir(f"/proc/{pid}/task")) for pid in pids)


def _time_to_announce(ledger):
    began = time.time()
    return ledger.wait_for("start", run=dispatch_unannounced([0]))[0].time - began


def _time_to_restart(ledger, kill):
    run_id = fan_out([{"wait": (gate := str(time.time_ns()))}])
    (first,) = ledger.wait_for("start", run=run_id)
    time.sleep(1)
    killed = time.time()
    kill(first.pid, signal.SIGKILL)
    (second,) = ledger.wait_for("start", timeout=180, run=run_id, attempt=2)
    ledger.open_gate(gate)
    outputs(run_id)
    return second.time - killed


def _print_times(what, times):
    print(f"{what}: {', '.join(f'{seconds:.1f}' for seconds in times)} s", flush=True)
