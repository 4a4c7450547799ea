"""Runs a random workflow on the workers, and does what a person who watches it would."""

import re
import time

from django.db import transaction

import queuety_celery as queuety

from .bank import Bank, key_of
from .workflow_cases import generate
from .workflow_handlers import build

PATIENCE = 200


class AttendedRun:
    """Owns a case's runs, and the record of what the person had to do."""

    def __init__(self, recipe):
        self.recipe, self.case = recipe, generate(**recipe)
        self.bank = Bank(self.case, "default")
        self.stopped_by, self.trial = set(), None

    def run(self):
        case = self.case
        self.bank.open_accounts()
        flow, state = build(case)
        run_id = flow.dispatch(state, context=self.recipe, dry_run=case.dry_run, pause_after=case.pause_after)
        runs = [self.finish(run_id, case.steps)]
        with_failures = [step for step in case.steps if runs[0][step.name]["failures"]]
        if with_failures and case.retries_failed:
            step = with_failures[-1]
            for branch in queuety.workflow_branches(run_id, step.name, "failed"):
                self.mend(step, branch)
            runs.append(self.finish(queuety.retry_failed(run_id), case.steps[step.number :]))
        return {"runs": runs, "rows": self.bank.rows(), "stopped_by": self.stopped_by, "trial": self.trial}

    def finish(self, run_id, steps):
        deadline = time.monotonic() + PATIENCE
        while (status := queuety.workflow_status(run_id)).status != "completed":
            assert time.monotonic() < deadline, f"stuck: {status.as_dict()}"
            self.attend(status, next((step for step in steps if step.name == status.current_step), None))
            time.sleep(0.15)
        summaries = {step.name: _summary(status.state[f"{step.name}_results"]) for step in steps}
        return {**summaries, "total": status.state["total"], "audit": status.state["audit"]}

    def attend(self, status, step):
        reason = status.blocked and status.blocked.reason
        if status.status == "paused":
            assert self.trial is None, "it has paused twice"
            self.trial = self.bank.end_trial()
            queuety.resume_workflow(status.id)
        elif status.status == "failed":
            assert step and step.on_failure != "tolerate", status.error
            self.retry(status, step)
        elif reason == "outage":
            self.bank.note(step, "recovered")
        elif reason == "held" and not self.bank.has(step, "released"):
            with transaction.atomic():  # or an item might fail in between, and get fresh attempts
                queuety.retry_branches(status.id)
                self.bank.note(step, "released")

    def retry(self, status, step):
        failed = list(queuety.workflow_branches(status.id, status="failed"))
        assert failed, status.error
        for branch in failed:
            assert not self.bank.has(step, f"mended-{_key(branch)}"), status.error
            self.stopped_by.add((step.name, branch.index))
            if step.on_failure == "mend":
                self.mend(step, branch)
        if step.on_failure == "skip":
            queuety.skip_branches(status.id, [branch.index for branch in failed])
        queuety.retry_workflow(status.id)

    def mend(self, step, branch):
        self.bank.mend(step, _key(branch))


def _key(branch):
    return branch.item if isinstance(branch.item, int) else key_of(branch.item)


def _summary(aggregate):
    return {
        "outputs": {result["index"]: result["output"] for result in aggregate["results"]},
        "failures": {failure["index"]: _wording(failure) for failure in aggregate["failures"]},
        "counts": tuple(aggregate[count] for count in ("total", "succeeded", "failed", "skipped")),
    }


def _wording(failure):
    """The bank's own words, which a child or a row that no longer matches has among others."""
    if failure["error_type"] in ("RetryAfter", "Retry"):
        return "deferred"
    found = re.search(r"Żółć \w+ \d+", failure["error_message"])
    return found[0] if found else f"{failure['error_type']}: {failure['error_message']}"
