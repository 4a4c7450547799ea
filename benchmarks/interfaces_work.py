"""The workflows of the part `interfaces`. Each has a form, so that the admin can start it. Workers import this."""

import os

from django import forms
from django.db.models import F

from django_queuety.sources import csv_rows, rows
from queuety_celery import PermanentError, paged, workflow
from testproject.backfill.models import Account

from . import work


class CountForm(forms.Form):
    count = forms.IntegerField()


class FileForm(forms.Form):
    file = forms.FileField()


def first_accounts(state):
    return Account.objects.filter(pk__lte=state["count"])


def add_point(state, account, index):
    account.points += 1
    account.save()


def add_points(state, accounts):
    Account.objects.filter(pk__in=[account.pk for account in accounts]).update(points=F("points") + 1)


def upload(state):
    return state["file"]


def read_points(state, records):
    return [int(record["points"]) for record in records]


def never(state):
    return None


def one(state, item):
    return 1


def fail_until_repaired(state, item, index):
    if not os.path.exists(state["repaired"]):
        raise PermanentError("broken on purpose")


def _registered(name, *arguments, form=CountForm, **options):
    return workflow(f"bench_{name}").for_each(*arguments, **options).register(form=form)


_numbers = paged(work.numbers)
_chunks = {"chunk_size": 500, "atomic": True, "keep_results": False}
each_row = _registered("each_row", rows(first_accounts), add_point, atomic=True)
row_chunks = _registered("row_chunks", rows(first_accounts), add_points, **_chunks)
csv_import = _registered("csv", csv_rows(upload, columns=["points"]), read_points, form=FileForm, **_chunks)
no_ops = _registered("no_ops", _numbers, work.noop)
held = _registered("held", _numbers, work.noop, hold_while=never)
costed = _registered("costed", _numbers, work.noop, cost=one, cost_limit="10000000/s")
tasks = _registered("tasks", _numbers, work.noop_task)
failing = workflow("bench_failing").for_each(_numbers, fail_until_repaired, mode="all_settled")
