"""The runs of the mix that read a source or work in chunks, with their handlers."""

import asyncio
import csv
import io
from functools import partial

from django.contrib.auth.models import User
from django.core.files.base import ContentFile
from django.db import connection, transaction
from django.db.models import F

from django_queuety.sources import csv_rows, rows
from queuety_celery import PermanentError, RunStatus, current, paged, resume_workflow, workflow_result, workflow_status
from testproject.backfill.models import Account
from testproject.contacts.models import Contact, Upload
from testproject.contacts.workflows import save_contacts, uploaded_file

from ..support.handlers import follow
from ..support.ledger import Ledger
from . import handlers
from .scenarios import Scenario


def numbers(state, cursor):
    """Slow enough for faults to strike it. Its second page is empty, and fails at first."""
    page, done = cursor or (0, 0)
    follow({"sleep": 0.05, "fail": page == 1})
    stop = done if page == 1 else min(done + state["page"], state["count"])
    return range(done, stop), [page + 1, stop] if stop < state["count"] else None


def own_accounts(state):
    return Account.objects.filter(pk__range=state["accounts"])


def credit(state, accounts):
    """Raises for some accounts, once it has written, and returns an exception for others."""
    keys = [account.pk for account in accounts]
    Account.objects.filter(pk__in=keys).exclude(pk__in=state["returned"]).update(points=F("points") + 1)
    follow({"sleep": 0.04})
    if not set(keys).isdisjoint(state["raised"]):
        raise PermanentError("raised")
    return [PermanentError("returned") if key in state["returned"] else key for key in keys]


def credit_one(state, account, index):
    (outcome,) = credit(state, [account])
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def credit_on_commit(state):
    Account.objects.filter(pk=state["accounts"][0]).update(points=F("points") + 1)
    transaction.on_commit(partial(own_accounts(state).update, points=-1))
    follow({"sleep": 0.04})


def import_rows(state, records):
    outcomes = save_contacts(state, records)
    follow({"sleep": 0.04})
    return outcomes


def write_number(state, item, index):
    return handlers.write_row(state, {"sleep": 0.005}, item)


async def fetch_all(state, items):
    ledger = Ledger()
    ledger.note("start")
    await asyncio.sleep(0.1)
    if state["flaky"] in items and current().attempt == 1:
        raise ValueError("not this time")
    ledger.note("end")
    return items


class Backfill(Scenario):
    """Rows in atomic chunks, which are split around the bad ones."""

    def define(self, flow):
        self.keys = [account.pk for account in Account.objects.bulk_create(self.several(60, 300, Account))]
        bad, self.keeps = self.rng.sample(self.keys, 5), self.rng.random() < 0.5
        options = {**self.step(), "atomic": True, "keep_results": self.keeps}
        flow = flow.for_each(rows(own_accounts), result_key="items_results", mode="all_settled", **options)
        return flow, {"accounts": [self.keys[0], self.keys[-1]], "raised": bad[:2], "returned": bad[2:]}

    def step(self):
        return {"handler": credit, "chunk_size": self.rng.choice([7, 32])}

    def points(self):
        return dict(own_accounts(self.state).values_list("pk", "points"))

    def points_after(self, count):
        """What the accounts have once the first `count` of them have been credited."""
        credited = set(self.keys[:count]).difference(self.state["raised"], self.state["returned"])
        return {key: int(key in credited) for key in self.keys}

    def check(self, noted):
        assert self.points() == self.points_after(len(self.keys))
        self.check_outcomes()

    def check_outcomes(self):
        bad = sorted(self.state["raised"] + self.state["returned"])
        assert list(self.outputs(part="failures", field="item").values()) == bad
        assert list(self.outputs().values()) == [key for key in self.keys if key not in bad] * self.keeps


class Trial(Backfill):
    """It pauses with exactly its first rows written, and Resume writes each of the others once."""

    dry_run = False
    at_pause = None

    def step(self):
        return self.rng.choice([super().step(), {"handler": credit_one}])

    def start(self, flow):
        self.size = self.rng.choice([1, self.rng.randint(2, 59), self.rng.randint(2, 59), len(self.keys)])
        return flow.dispatch(self.state, pause_after=self.size, dry_run=self.dry_run)

    def steer(self, status):
        if status.status is RunStatus.PAUSED:
            self.at_pause = self.points(), status.progress
            assert self.act(resume_workflow)
        return status.status.finished

    def check(self, noted):
        assert self.actions["resume_workflow"] == 1, "it pauses once"
        points, progress = self.at_pause
        # An item whose worker was lost may be waiting for its next attempt.
        assert progress.done + progress.retrying == self.size, progress
        written = {key for key in self.keys if points[key]}
        assert all(points[key] <= most for key, most in self.points_after(self.size).items()), "only the trial's rows"
        assert len(written) == (0 if self.dry_run else progress.succeeded)
        super().check(noted)


class DryRun(Trial):
    """It records the outcomes of a real run and writes nothing, in its handlers or on commit. It may be a trial too."""

    dry_run = True

    def define(self, flow):
        self.is_trial = self.rng.random() < 0.5
        flow, state = super().define(flow)
        return flow.then(credit_on_commit, atomic=True), state

    def start(self, flow):
        return super().start(flow) if self.is_trial else flow.dispatch(self.state, dry_run=True)

    def points_after(self, count):
        return dict.fromkeys(self.keys, 0)

    def check(self, noted):
        assert workflow_status(self.run_id).dry_run
        (Trial if self.is_trial else Backfill).check(self, noted)


class Import(Scenario):
    """The contacts example, on a file of several pages with bad rows, duplicates and records of two lines."""

    def define(self, flow):
        encoding, delimiter = self.rng.choice([("utf-8-sig", ","), ("cp1252", ";"), ("utf-16", "\t")])
        writer = csv.writer(text := io.StringIO(), delimiter=delimiter)
        writer.writerow(["Name", "Email", "Notes"])
        self.good, self.bad, line = {}, [], 2
        for number in range(self.rng.randint(100, 400)):
            name, flaw = f"Zoë Müller {number}", self.rng.choice([*[None] * 20, "long", "cells", "twin"])
            email = f"{self.rng.randrange(number + 1) if flaw == 'twin' else number}@{self.gate}.example.com"
            notes = "x" * 10_000 + self.rng.choice(["", "\r\nmore"])  # a page ends at a million characters
            writer.writerow([name * 10 if flaw == "long" else name, email, notes, *["extra"] * (flaw == "cells")])
            if flaw in ("long", "cells"):
                self.bad.append(line)
            else:
                self.good[line] = name, email
            line += 1 + notes.count("\n")
        file = ContentFile(text.getvalue().encode(encoding), f"{self.gate}.csv")
        upload = Upload.objects.create(owner=User.objects.get_or_create(username="owner")[0], file=file)
        options = {"chunk_size": self.rng.choice([7, 32]), "atomic": True, "keep_results": self.rng.random() < 0.5}
        source = csv_rows(uploaded_file, columns=["name", "email"])
        return flow.for_each(source, import_rows, "items_results", mode="all_settled", **options), {
            "upload_id": upload.pk
        }

    def check(self, noted):
        contacts = Contact.objects.filter(upload=self.state["upload_id"])
        saved = {contact.line: (contact.name, contact.email) for contact in contacts}
        # Of the rows that share an address, any one may be the first to be saved.
        assert saved.items() <= self.good.items()
        assert sorted(email for _, email in saved.values()) == sorted({email for _, email in self.good.values()})
        assert workflow_result(self.run_id)["items_results"]["succeeded"] == len(saved)
        failed = [row.line for row in self.outputs(part="failures", field="item").values()]
        assert failed == sorted([*self.bad, *self.good.keys() - saved.keys()])
        assert set(self.failures().values()) <= {"BadRow", "InvalidItem"}


class Paged(Scenario):
    """Each item of a source is written once."""

    def define(self, flow):
        self.keeps = self.rng.random() < 0.5
        flow = flow.for_each(paged(numbers), write_number, "items_results", atomic=True, keep_results=self.keeps)
        return flow, {"count": self.rng.randint(30, 150), "page": self.rng.randint(5, 25)}

    def check(self, noted):
        with connection.cursor() as cursor:
            cursor.execute(f"SELECT item FROM {handlers.WRITES_TABLE} WHERE run_id = %s ORDER BY 1", [self.run_id])
            written = [item for (item,) in cursor.fetchall()]
        assert written == list(range(self.state["count"]))
        assert workflow_result(self.run_id)["items_results"]["succeeded"] == len(written)
        assert list(self.outputs().values()) == written * self.keeps


class AsyncChunks(Scenario):
    def define(self, flow):
        count = self.rng.randint(50, 400)
        flow = flow.for_each(paged(numbers), fetch_all, "items_results", chunk_size=16, per_slot=4)
        return flow, {"count": count, "page": self.rng.randint(20, 70), "flaky": self.rng.randrange(count)}

    def check(self, noted):
        assert list(self.outputs().items()) == [(index, index) for index in range(self.state["count"])]


MIX = [*[Backfill, Paged, Trial, DryRun, Import] * 2, AsyncChunks]
