import json
import math
import re
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from functools import partial
from io import TextIOWrapper
from itertools import chain, islice
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.db import connections

from queuety_celery import (
    Action,
    InvalidTransition,
    QueuetyError,
    RunStatus,
    UnreadableRun,
    UsageError,
    WorkflowStatus,
    api,
    find_workflows,
    workflow_stats,
    workflow_status,
)
from queuety_celery.definition import registry
from queuety_celery.engine.dispatch import stored_key
from queuety_celery.records.actors import Via, acting
from queuety_celery.status.history import workflow_history
from queuety_celery.status.lookup import checked_id
from queuety_celery.status.runs import status_snapshot

from ... import pruning
from ...managers import database_alias
from ...models import WorkflowRun
from ...start_forms import state_from_params
from ...store.errors import translated_errors
from ...typed import assignments, number_in
from .. import display
from ..arguments import add_actions, changed_options, json_value, tags_in
from ..waiting import wait_for

_MAX_LISTED = 100_000
_ACTIONS = {"retry_workflow": "retry", "retry_failed": "retry-failed", "retry_branches": "retry-branches"}


def _in_command_terms(error: QueuetyError) -> str:
    """The engine's advice names Python functions."""
    if not isinstance(error, InvalidTransition):
        return str(error)
    return re.sub("|".join(_ACTIONS), lambda name: f"`queuety {_ACTIONS[name[0]]}`", str(error))


class Command(BaseCommand):
    help = "Start, watch, steer and prune workflow runs."
    # A problem elsewhere in the project must not keep an operator from cancelling a run.
    requires_system_checks = []

    def add_arguments(self, parser: CommandParser) -> None:
        add_actions(parser)

    def run_from_argv(self, argv: list[str]) -> None:
        if isinstance(sys.stdout, TextIOWrapper):  # a pipe on Windows, say, cannot take every character
            sys.stdout.reconfigure(errors="backslashreplace")
        super().run_from_argv(argv)

    def handle(self, *args: Any, **options: Any) -> None:
        self._options = options
        try:
            self._deadline = self._end_of_waiting()
            with translated_errors(connections[database_alias()]), acting(Via.COMMAND):
                getattr(self, f"_{options['action'].replace('-', '_')}")()
        except QueuetyError as error:
            raise CommandError(display.printable(_in_command_terms(error))) from error

    def _start(self) -> None:
        options, name = self._options, self._options["name"]
        key = None if options["dry_run"] else options["idempotency_key"]
        is_repeat = key and WorkflowRun.objects.filter(idempotency=stored_key(registry.lookup(name), key)).exists()
        with self._start_state() as state:
            run_id = api.start_workflow(
                name,
                state,
                context=json_value(options, "context", object_only=True),
                tags=tags_in(options["tag"]),
                idempotency_key=options["idempotency_key"],
                overlap=options["overlap"],
                pause_after=options["pause_after"],
                dry_run=options["dry_run"],
            )
        if run_id is None:
            self._print({"id": None, "skipped": True}, [f"Skipped: a run of {name} with this state has not finished."])
        elif is_repeat:
            self._conclude(run_id, f"Run {run_id} ({name}) already has this key, so nothing was started.")
        else:
            self._conclude(run_id, f"Started {'dry ' * options['dry_run']}run {run_id} ({name}).")

    def _start_state(self) -> AbstractContextManager[Any]:
        name, params = self._options["name"], self._options["param"] or []
        state, form = json_value(self._options, "state", object_only=True), registry.forms().get(name)
        if params and state is not None:
            raise UsageError("Give either --param or --state, and not both.")
        if params and form is None:
            raise UsageError(f"--param needs a form, and {registry.lookup(name).name!r} has none. Use --state.")
        return state_from_params(form, params) if form and state is None else nullcontext(state)

    def _status(self) -> None:
        run = self._latest(checked_id(self._options["id"]))
        failures, history = display.failures(run, in_full=self._options["failures"]), workflow_history(run.id)
        source = display.source_failure(status_snapshot(run.id).fan_out)
        below = display.failures_below(run, in_full=self._options["failures"])
        facts = display.facts(run) | {"failures": failures, "below": below, "source_failure": source}
        facts["history"] = list(map(asdict, history))
        lines = display.description(run, failures, below, source, history)
        if self._options["show_state"]:
            facts["state"], facts["context"] = run.state.copy(), run.context
            if run.context:
                lines = chain(lines, [f"  {'context':<10}{json.dumps(run.context, default=str)}"])
            lines = chain(lines, display.as_json(facts["state"]))
        self._print(facts, lines)
        self._fail_for(self._bad_endings([run]))

    def _list(self) -> None:
        options = self._options
        if not 0 < options["limit"] <= _MAX_LISTED:
            raise UsageError(f"--limit is a number from 1 to {_MAX_LISTED:,}.")
        found = find_workflows(
            options["name"], options["status"], tags_in(options["tag"]), children=options["children"]
        )
        runs = list(islice(found, options["limit"]))
        self._print(list(map(display.facts, runs)), display.table(runs) if runs else ["No runs."])

    def _retry(self) -> None:
        def retry(run_id: int) -> None:
            try:
                api.retry_workflow(run_id)
            except InvalidTransition as error:
                if Action.RETRY_FAILED in workflow_status(run_id).actions:
                    raise InvalidTransition(f"{error} Use `queuety retry-failed` for its failed items.") from None
                raise

        self._steer(retry, "Retrying")

    def _cancel(self) -> None:
        self._steer(api.cancel_workflow, "Cancelled")

    def _pause(self) -> None:
        self._steer(api.pause_workflow, "Paused")

    def _resume(self) -> None:
        self._steer(api.resume_workflow, "Resumed")

    def _retry_failed(self) -> None:
        source = checked_id(self._options["id"])
        run_id = api.retry_failed(source, self._options["step"])
        linked, done = workflow_status(run_id), f"Run {run_id} retries the failures of run {source}."
        if linked.status is RunStatus.FAILED:
            done += f" It has failed: use `queuety retry {run_id}`."
        elif Action.RETRY_FAILED in linked.actions:
            done += f" It has completed with failures of its own: use `queuety retry-failed {run_id}`."
        self._conclude(run_id, done)

    def _update(self) -> None:
        options = self._options
        run_id, changes = checked_id(options["id"]), changed_options(options)
        api.update_workflow(run_id, options["step"], **changes)
        blocked = workflow_status(run_id).blocked
        warning = f" {blocked.message}" if blocked and blocked.needs_person and "queue" in changes else ""
        self._conclude(run_id, f"Changed run {run_id}: {assignments(changes)}.{warning}")

    def _skip(self) -> None:
        self._change_branches(partial(api.skip_branches, reason=self._options["reason"]), "Skipped")

    def _retry_branches(self) -> None:
        self._change_branches(api.retry_branches, "Retrying")

    def _change_branches(self, act: Callable[..., int], done: str) -> None:
        options = self._options
        run_id, indexes = checked_id(options["id"]), [number_in(text) for text in options["indexes"]]
        count = act(run_id, indexes or None, error_type=options["error_type"])
        has_failed = count and workflow_status(run_id).status is RunStatus.FAILED
        advice = f" It continues after `queuety retry {run_id}`." if has_failed else ""
        self._conclude(run_id, f"{done} {count:,} branch(es) of run {run_id}.{advice}", count=count)

    def _stats(self) -> None:
        stats = workflow_stats()
        queues = {queue: backlog._asdict() for queue, backlog in stats.queues.items()}
        self._print(vars(stats) | {"queues": queues}, display.stats_tables(stats))

    def _signal(self) -> None:
        options = self._options
        run_id, signal = checked_id(options["id"]), options["signal"]
        if not api.signal_workflow(run_id, signal, json_value(options, "payload"), token=options["token"]):
            raise UsageError(f"Run {run_id} is not waiting for {signal!r} now, so the signal was dropped.")
        self._conclude(run_id, f"Sent {signal!r} to run {run_id}.")

    def _sweep(self) -> None:
        swept = api.sweep()
        line = f"Recovered {swept.reaped} step(s), processed {swept.due} due run(s), announced {swept.resent} again."
        self._print(asdict(swept), [line, *["More is waiting: sweep again."] * swept.more])

    def _prune(self) -> None:
        options = self._options
        dry_run = options["dry_run"]
        pruned = pruning.prune(options["older_than"], include_failed=options["include_failed"], dry_run=dry_run)
        lines = [f"{'Would delete' if dry_run else 'Deleted'} {pruned.runs:,} run(s)."]
        if pruned.spared:
            failed = "" if options["include_failed"] else "failed (see --include-failed), or "
            lines.append(f"Spared {pruned.spared:,} old run(s): {failed}tied to something that is recent or in use.")
        self._print(asdict(pruned) | {"dry_run": dry_run}, lines)

    def _steer(self, act: Callable[[int], bool | None], done: str) -> None:
        """One run that refuses must not keep the others from being steered."""
        changed: dict[int, bool] = {}
        refused: list[dict[str, Any]] = []
        for given in dict.fromkeys(self._options["ids"]):
            run_id = given
            try:
                run_id = checked_id(given)
                changed[run_id] = act(run_id) is not False
            except QueuetyError as error:
                refused.append({"id": run_id, "changed": False, "refused": str(error)})
                continue
            if changed[run_id]:
                self._say([f"{done} run {run_id}."])
            else:
                self._say([f"Run {run_id} is {self._standing(run_id)}: nothing to {self._options['action']}."])
        problems = [entry["refused"] for entry in refused]
        runs: dict[int, WorkflowStatus] = {}
        try:
            for run_id in changed:
                try:
                    runs[run_id] = self._latest(run_id)
                except UnreadableRun as error:  # it can still be cancelled
                    problems += [f"Run {run_id} cannot be followed. {error}"] * bool(self._options.get("wait"))
        except BaseException:  # a timeout or Ctrl-C must not hide the refusals
            for problem in problems:
                self.stderr.write(display.printable(problem))
            raise
        facts = {run_id: display.facts(runs[run_id]) if run_id in runs else {"id": run_id} for run_id in changed}
        results = [facts[run_id] | {"changed": changed[run_id], "refused": None} for run_id in changed]
        self._print(results + refused, self._good_endings([*runs.values()]))
        self._fail_for(problems + self._bad_endings([*runs.values()]))

    @staticmethod
    def _standing(run_id: int) -> str:
        try:
            run = workflow_status(run_id)
        except UnreadableRun:
            return "unreadable"
        return f"ending as {run.ending}" if run.ending else run.status

    def _conclude(self, run_id: int, done: str, **more_facts: object) -> None:
        self._say([done])
        run = self._latest(run_id)
        self._print(display.facts(run) | more_facts, self._good_endings([run]))
        self._fail_for(self._bad_endings([run]))

    def _end_of_waiting(self) -> float | None:
        timeout = self._options.get("timeout")
        if timeout is None:
            return math.inf if self._options.get("wait") else None
        if not (self._options["wait"] and timeout >= 0):
            raise UsageError("--timeout goes with --wait, and is a number of seconds, 0 or more.")
        return float(time.monotonic() + timeout)

    def _latest(self, run_id: int) -> WorkflowStatus:
        if self._deadline is None:
            return workflow_status(run_id)
        return wait_for(run_id, self.stderr, self._deadline, or_pause=bool(self._options.get("pause_after")))

    def _good_endings(self, runs: Sequence[WorkflowStatus]) -> list[str]:
        at_rest = (RunStatus.COMPLETED, RunStatus.PAUSED)
        return [display.ending(run) for run in runs if self._deadline is not None and run.status in at_rest]

    def _bad_endings(self, runs: Sequence[WorkflowStatus]) -> list[str]:
        return [
            f"Run {run.id} failed. {run.current_error}"
            if run.status is RunStatus.FAILED
            else f"Run {run.id} was cancelled."
            for run in runs
            if self._deadline is not None and run.status in (RunStatus.FAILED, RunStatus.CANCELLED)
        ]

    @staticmethod
    def _fail_for(problems: Sequence[str]) -> None:
        if problems:
            raise CommandError(display.printable(" ".join(problems)))

    def _print(self, data: object, lines: Iterable[str]) -> None:
        if self._options["json"]:
            for line in display.as_json(data):
                self.stdout.write(line)
        self._say(lines)

    def _say(self, lines: Iterable[str]) -> None:
        if not self._options["json"]:
            for line in lines:
                self.stdout.write(display.printable(line))
            self.stdout.flush()
