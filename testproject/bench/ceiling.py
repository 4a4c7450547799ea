"""How one run's rate grows with bare database clients in place of workers. Linux only.

A client is a process that works on the run as a slot does, without Celery's worker and without a broker. The items
are no-ops with `max_batch=1`, so all that is measured is what the engine and the database do for each item.
"""

import argparse
import multiprocessing
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from uuid import uuid4

from celery import Celery
from django.db import connections

from queuety_celery import ResultTimeout, workflow, workflow_result

from ..rig import Rig
from . import work
from .database import scratch_database
from .distant import distant_servers
from .revision import CHECKOUT, run_module
from .stage import check, print_heading, print_row, seconds

SETTINGS = ("local", "distant")
_IDLE_SECONDS = 0.02


def work_one_slice(app: Celery, run_id: int) -> bool:
    """What a branch task does; False if it found no work. This is the benchmarks' only use of internal names."""
    from queuety_celery.worker import slot
    from queuety_celery.worker.process import this_process

    return slot.work(this_process(app).station, run_id, None, str(uuid4()))


def _serve(app: Celery, orders: Connection) -> None:
    """Work on the run that the last order named, or rest if it was None."""
    while True:
        run_id = orders.recv()
        while run_id and not orders.poll(0 if work_one_slice(app, run_id) else _IDLE_SECONDS):
            pass


class Client:
    """A forked process, and the pipe that tells it which run to work on."""

    def __init__(self, app: Celery) -> None:
        theirs, self.orders = multiprocessing.Pipe(duplex=False)
        self.process = multiprocessing.get_context("fork").Process(target=_serve, args=(app, theirs), daemon=True)
        self.process.start()


@contextmanager
def _clients(app: Celery, count: int) -> Iterator[list[Client]]:
    connections.close_all()  # they are all forked now, while this process has no connection and no thread
    clients = [Client(app) for _ in range(count)]
    try:
        yield clients
    finally:
        for client in clients:
            client.process.kill()
            client.process.join()


def _rate(clients: list[Client], items: int) -> float:
    flow = workflow("ceiling").for_each("items", work.noop, reducer=work.add_up, max_batch=1)

    def job() -> None:
        run_id = flow.dispatch({"items": range(items)})
        for client in clients:
            client.orders.send(run_id)
        while all(client.process.is_alive() for client in clients):
            try:
                return check(workflow_result(run_id, 15)["sum"], sum(range(items)))
            except ResultTimeout:
                pass
        raise SystemExit("A client died.")

    duration = seconds(job)
    for client in clients:
        client.orders.send(None)
    return items / duration


def _machine_ticks() -> tuple[int, int]:
    """The time that the cores have been idle, and all their time."""
    ticks = [int(field) for field in Path("/proc/stat").read_text().split()[1:9]]
    return ticks[3] + ticks[4], sum(ticks)


def measure(setting: str, counts: list[int], duration: float) -> None:
    with ExitStack() as stack:
        stack.enter_context(scratch_database())
        distance = stack.enter_context(distant_servers()) if setting == "distant" else None
        # What the engine publishes stays in the memory of the process that sent it.
        rig = stack.enter_context(Rig("memory://", Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        clients = stack.enter_context(_clients(rig.app, max(counts)))
        print_heading(f"One run's ceiling, {setting}", "clients", "items", "rate", "against the first", "cores busy")
        first = None
        for count in counts:
            _rate(clients[:count], 10 * count)  # imports and connections
            items = max(round(_rate(clients[:count], 100 + 10 * count) * duration), 10 * count)
            idle_before, all_before = _machine_ticks()
            rate = _rate(clients[:count], items)
            idle_after, all_after = _machine_ticks()
            first = first or rate
            busy = 1 - (idle_after - idle_before) / (all_after - all_before)
            print_row(count, f"{items:,}", f"{rate:,.0f}/s", f"{rate / first:.2f}x", f"{busy:.0%}")
        if distance:
            print(f"\nDistant added, as measured: {distance.added}.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench ARGS=ceiling", description=__doc__)
    parser.add_argument("setting", nargs="?", choices=SETTINGS, help="by default, both")
    parser.add_argument("--clients", type=int, nargs="+", metavar="N", help="by default 1, 2, 4 and so on to 64")
    parser.add_argument("--small", action="store_true", help="a quick check, not a measurement")
    arguments = parser.parse_args()
    counts = arguments.clients or [2**power for power in range(3 if arguments.small else 7)]
    if min(counts) < 1:
        parser.error("--clients must be 1 or more")
    if arguments.setting:
        measure(arguments.setting, counts, 0.5 if arguments.small else 5)
    else:
        sys.exit(any([run_module(CHECKOUT, __spec__.name, one, *sys.argv[1:]).returncode for one in SETTINGS]))  # noqa: C419 (measure both)


if __name__ == "__main__":
    main()
