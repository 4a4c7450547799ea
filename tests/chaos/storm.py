"""The faults of the chaos run, and the workers and servers that they strike."""

import contextlib
import os
import re
import signal
import subprocess
import time
from collections import Counter, defaultdict
from operator import attrgetter

from django.db import connection

from ..support.faults import SABOTAGED, Fault, Switches
from ..support.runs import leases

LEASE = 2
_POOLS = (("prefork", 3), ("prefork", 3), ("threads", 3))
_WEIGHTS = {
    "kill_pool_child": 22,
    "kill_worker": 7,
    "shut_down_worker": 2,
    "terminate_process_group": 4,
    "freeze_pool_child": 9,
    "freeze_worker": 9,
    "freeze_worker_holding_lock": 3,
    "kill_publisher": 4,
    "restart_broker": 4,
    "empty_broker": 7,
    "drop_messages": 6,
    "double_messages": 6,
    "restart_database": 5,
    "fail_over_to_read_only": 3,
    "move_database_away": 5,
    "drop_database_connections": 8,
    "lose_commit_acknowledgements": 8,
}


def deck(rng, weights):
    """An endless shuffle that begins with one of each, so that even a short run meets every kind."""
    yield from rng.sample(list(weights), len(weights))
    while True:
        yield from rng.choices(list(weights), list(weights.values()))


class _NoTarget(Exception):
    pass


class Storm:
    """Faults overlap: most are mended by a later `mend`, while the next ones strike."""

    def __init__(self, rng, rig, broker, database, relay, old_code=None):
        """If `old_code` is given, the second worker runs what is in that folder."""
        self._rng, self._rig, self._broker, self._database, self._relay = rng, rig, broker, database, relay
        self._code = [rig.checkout, old_code or rig.checkout, rig.checkout]
        relay.set_delay(0)
        self._switches = Switches(rig.directory)
        self._deck = deck(rng, _WEIGHTS)
        self._missed = []
        self._started = defaultdict(list)  # every worker, by its code
        self._repairs = {}  # by what is broken: when to mend it, and how
        self.struck = Counter()
        self.terminated = set()  # the processes that were sent SIGTERM
        self.forking_queue = rig.queue("forking")
        self._workers = [self._start_worker(number, wait=True) for number in range(len(_POOLS))]

    def _start_worker(self, number, wait=False):
        pool, slots = _POOLS[number]
        queues = [self._rig.queue(), *[self.forking_queue] * (pool == "prefork")]
        # The first worker is always near the database, so that near and distant ones work on the same runs.
        database = connection.settings_dict | ({"PORT": self._relay.ports[0]} if number else {})
        arguments = "--include", f"{SABOTAGED[1]},{__package__}.celery_work", "-Q", ",".join(queues)
        self._rig.checkout = self._code[number]
        worker = self._rig.worker(*arguments, pool=pool, slots=slots, wait=wait, DATABASES={"default": database})
        self._started[self._code[number]].append(worker)
        return worker

    def tasks_run_by(self, code):
        """How many of our tasks the workers with that folder's code have finished."""
        return sum(len(re.findall(r"queuety\.branch\S* succeeded", worker.log)) for worker in self._started[code])

    def strike(self):
        """Deal the next fault. One that finds no target is not counted, and goes back to be tried again."""
        name = self._missed.pop(0) if self._missed and self._rng.random() < 0.5 else next(self._deck)
        try:
            getattr(self, name)()
        except _NoTarget:
            self._missed.append(name)
        else:
            self.struck[name] += 1

    def mend(self, *, everything=False):
        for broken, (due, repair) in list(self._repairs.items()):
            if everything or due <= time.monotonic():
                del self._repairs[broken]
                repair()
        for number, worker in enumerate(self._workers):
            if worker.popen.poll() is not None:
                self._workers[number] = self._start_worker(number)

    def _mend_later(self, broken, longest, repair):
        self._repairs[broken] = (time.monotonic() + self._rng.uniform(longest / 4, longest), repair)

    def _pick(self, targets, key=lambda target: target):
        whole = [target for target in targets if key(target) not in self._repairs]
        if not whole:
            raise _NoTarget
        return self._rng.choice(whole)

    def _worker(self):
        ready = [worker for worker in self._workers if worker.popen.poll() is None and " ready." in worker.log]
        return self._pick(ready, attrgetter("pid"))

    @staticmethod
    def _children_of(workers):
        listed = subprocess.run(["ps", "-A", "-o", "pid=,ppid="], capture_output=True, text=True, check=True).stdout
        parents = {worker.pid for worker in workers}
        return {int(child) for child, parent in map(str.split, listed.splitlines()) if int(parent) in parents}

    def _busy_child(self):
        own = self._children_of(self._workers)
        busy = {int(holder.rpartition(":")[2]) for holder in leases().values_list("holder", flat=True)}
        return self._pick(sorted(own & busy))

    def _signal_child(self, pid, number):
        if pid in self._children_of(self._workers):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def kill_pool_child(self):
        self._signal_child(self._busy_child(), signal.SIGKILL)

    def freeze_pool_child(self):
        pid = self._busy_child()
        self._signal_child(pid, signal.SIGSTOP)
        self._mend_later(pid, 3 * LEASE, lambda: self._signal_child(pid, signal.SIGCONT))

    def kill_worker(self):
        self._worker().kill()

    def shut_down_worker(self):
        worker = self._worker()
        worker.popen.terminate()
        # As a process manager would. Celery's own shutdown can hang when a child or the broker has gone.
        self._repairs[worker.pid] = (time.monotonic() + 10, worker.kill)

    def terminate_process_group(self):
        """As systemd and Heroku stop a service."""
        worker = self._worker()
        self.terminated |= self._children_of([worker])
        worker.signal_all(signal.SIGTERM)
        self._repairs[worker.pid] = (time.monotonic() + 10, worker.kill)

    def freeze_worker(self):
        worker = self._worker()
        worker.signal_all(signal.SIGSTOP)
        self._mend_later(worker.pid, 3 * LEASE, lambda: worker.signal_all(signal.SIGCONT))

    def _switch_on(self, name, fault, longest, afterwards=lambda: None):
        before = self._switches.strikes(self._pick([fault]))

        def switch_off():
            self._switches.turn_off(fault)
            afterwards()
            if self._switches.strikes(fault) == before:  # no worker met it
                self.struck[name] -= 1
                self._missed.append(name)

        self._switches.turn_on(fault)
        self._mend_later(fault, longest, switch_off)

    def freeze_worker_holding_lock(self):
        def thaw():
            for worker in self._workers:
                worker.signal_all(signal.SIGCONT)

        self._switch_on("freeze_worker_holding_lock", Fault.FREEZE_HOLDING_LOCK, 3 * LEASE, thaw)

    def kill_publisher(self):
        self._switch_on("kill_publisher", Fault.DIE_BEFORE_PUBLISHING, 2)

    def drop_messages(self):
        self._switch_on("drop_messages", Fault.DROP_MESSAGES, 1.5)

    def double_messages(self):
        self._switch_on("double_messages", Fault.DOUBLE_MESSAGES, 3)

    def lose_commit_acknowledgements(self):
        self._switch_on("lose_commit_acknowledgements", Fault.LOSE_ACKNOWLEDGEMENTS, 1.5)

    def restart_broker(self):
        self._pick([self._broker]).stop()
        self._mend_later(self._broker, 1.5, self._broker.start)

    def empty_broker(self):
        self._pick([self._broker]).empty([self._rig.queue(), self.forking_queue])

    def restart_database(self):
        # The driver needs the database too, so it sits this one out.
        self._database.stop()
        time.sleep(self._rng.choice([0, 0, 0.5, 1.5 * LEASE]))
        self._database.start()
        connection.close()

    def fail_over_to_read_only(self):
        """Every connection is lost, and for a time the new ones reach a server that refuses writes."""
        self.drop_database_connections()  # a frozen worker's open transaction could hold up the switch
        self._database.set_read_only(True)
        self.drop_database_connections()
        time.sleep(self._rng.choice([0.5, 1, 1.5 * LEASE]))
        self._database.set_read_only(False)

    def move_database_away(self):
        self._pick([self._database])
        self._relay.set_delay(self._rng.choice([0.001, 0.005, 0.03]))
        self._mend_later(self._database, 4 * LEASE, lambda: self._relay.set_delay(0))

    def drop_database_connections(self):
        connection.close()
        self._database.drop_connections()
