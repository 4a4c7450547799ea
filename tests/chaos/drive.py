"""Dispatching the mix while the faults strike, and then judging what came of it."""

import random
import time
import traceback
from collections import Counter, defaultdict

from django.contrib.auth.models import User
from django.db import connection
from django.test import Client

from benchmarks.distant import relayed
from django_queuety.models import Branch, FailedAttempt, Range, RunEvent, Share, WorkflowRun
from queuety_celery import workflow_status
from testproject.rig import Rig

from ..formats.restore import RELEASE_0_2_0
from ..support.agreement import check_agreement
from ..support.faults import Fault, Switches
from ..support.invariants import check_invariants
from ..support.ledger import Ledger
from ..support.servers import LOOPBACK
from . import big_inputs, celery_work, handlers, holds, scenarios, steering
from .storm import LEASE, Storm, deck

_SECONDS_BETWEEN_FAULTS = 0.6
# With more runs than this under way, the faults wait for the workers.
_MOST_UNDER_WAY = 50


class Chaos:
    def __init__(self, options, directory):
        self._options = options
        self._ledger = Ledger(directory)
        self._scenarios = []
        self._under_way = []
        self._states_compared = 0

    def run(self, broker, database):
        """Print the figures, and give the problems found."""
        options, directory = self._options, self._ledger.directory
        with connection.cursor() as cursor:
            cursor.execute(f"CREATE TABLE {handlers.WRITES_TABLE} (run_id bigint, item integer)")
        if options.without_token_check:
            Switches(directory).turn_on(Fault.NO_TOKEN_CHECK)
        began = time.monotonic()
        settings = {"LEASE_SECONDS": LEASE, "SWEEP_SECONDS": 0.25}
        with relayed(f"{LOOPBACK}:{database.port}") as relay, Rig(broker.url, directory, QUEUETY=settings) as rig:
            old_code = RELEASE_0_2_0.check_out(directory / "released") if options.old_worker else None
            storm = Storm(random.Random(f"faults {options.seed}"), rig, broker, database, relay, old_code)
            problems = self._drive(storm, began + options.time_limit)
        seconds = time.monotonic() - began
        problems += self._judge(storm.terminated)
        if old_code:
            print(f"tasks that the old worker ran: {storm.tasks_run_by(old_code)}")
            problems += [] if storm.tasks_run_by(old_code) else ["The old worker ran nothing."]
        self._print_figures(storm.struck, seconds, problems)
        return problems

    def _drive(self, storm, deadline):
        options = self._options
        rng = random.Random(f"runs {options.seed}")
        mix = Counter(scenarios.MIX + big_inputs.MIX + steering.MIX + celery_work.MIX + holds.MIX)
        if options.old_worker:  # the changelog says to restart every process before relying on a new feature
            del mix[scenarios.Answered]
            mix[holds.OutageInAnUpgrade] = mix.pop(holds.Outage)
        kinds = deck(rng, mix)
        next_fault = next_word = 0
        while (now := time.monotonic()) < deadline:
            faults = storm.struck.total()
            storm.mend()
            self._under_way = [one for one in self._under_way if not one.is_over()]
            if faults >= options.faults:
                storm.mend(everything=True)
                if storm.struck.total() == faults and len(self._scenarios) >= options.runs and self._is_at_rest():
                    return []
            # Runs are spread over the faults, and there is always one for a fault to strike.
            share = min(options.runs * (faults + 3) / max(options.faults, 1), options.runs)
            is_crowded = len(self._under_way) >= _MOST_UNDER_WAY
            if not is_crowded and (len(self._scenarios) < share or (faults < options.faults and not self._under_way)):
                self._scenarios.append(next(kinds)(random.Random(rng.random()), self._ledger, storm.forking_queue))
                self._under_way.append(self._scenarios[-1])
            elif not is_crowded and faults < options.faults and now >= next_fault:
                storm.strike()
                next_fault = now + _SECONDS_BETWEEN_FAULTS * (storm.struck.total() > faults or 0.25)
            if now >= next_word:
                print(f"{faults} faults, {len(self._scenarios)} runs, {len(self._under_way)} under way", flush=True)
                next_word = now + 30
            time.sleep(0.1)
        return [f"Out of time after {options.time_limit} s, with {len(self._under_way)} runs under way."]

    def _is_at_rest(self):
        unfinished = WorkflowRun.objects.filter(finished_at=None)
        left = (unfinished, Range.objects, RunEvent.objects, Share.objects)
        return not (self._under_way or any(rows.exists() for rows in left))

    def _judge(self, terminated):
        noted = defaultdict(list)
        for entry in self._ledger.entries():
            noted[entry.run].append(entry)
        problems = []
        try:
            check_invariants(
                self._ledger,
                strict=True,
                terminated=terminated,
                retries={one.run_id: one.actions["retry_workflow"] for one in self._scenarios},
                earlier_successes={key: row for one in self._scenarios for key, row in one.earlier_successes.items()},
            )
        except AssertionError as broken:
            problems.append(f"Invariant broken: {broken}")
        for scenario in self._scenarios:
            if scenario.run_id is None:
                problems.append(f"A {type(scenario).__name__} never got its run.")
                continue
            status = workflow_status(scenario.run_id)
            try:
                assert status.status is scenario.ending, f"{status.status} at {status.current_step}: {status.error}"
                scenario.check(noted)
            except Exception:
                problems.append(f"Wrong result of run {status.id} ({status.name}):\n{traceback.format_exc(-1)}")
        try:
            client = Client(headers={"host": "localhost"})
            client.force_login(User.objects.create_superuser("judge"))
            self._states_compared = check_agreement(client)
        except AssertionError:
            problems.append(f"The status, the command and the admin disagree:\n{traceback.format_exc(-1)}")
        return problems

    def _print_figures(self, struck, seconds, problems):
        def listed(counts):
            return ", ".join(f"{name.replace('_', ' ')} {count}" for name, count in counts.most_common())

        kinds = Counter(type(one).__name__ for one in self._scenarios)
        actions = sum((one.actions for one in self._scenarios), Counter())
        ends = Counter((entry.run, entry.key) for entry in self._ledger.entries("end"))
        for label, figure in {
            "seed": self._options.seed,
            "servers": f"{self._options.database}, {self._options.broker}",
            "seconds": round(seconds),
            "faults": f"{struck.total()} ({listed(struck)})",
            "runs": f"{kinds.total()} ({listed(kinds)})",
            "child and linked runs": WorkflowRun.objects.count() - kinds.total(),
            "operator actions": f"{actions.total()} ({listed(actions)})",
            "states in which the status, the command and the admin agree": self._states_compared,
            "branches succeeded": Branch.objects.filter(status="succeeded").count(),
            "handler starts": len(self._ledger.entries("start")),
            "attempts lost with a worker": FailedAttempt.objects.filter(error_type="WorkerLost").count(),
            "finished attempts repeated": ends.total() - len(ends),
            "problems": len(problems),
        }.items():
            print(f"{label}: {figure}")
