"""A workflow that staff can start, with a form that has each kind of field."""

from django import forms
from django.contrib.auth.models import Group
from django.db.models import F

from django_queuety.sources import rows
from queuety_celery import PermanentError, workflow
from testproject.backfill.models import Account

from .big_inputs import SETTLED


class BonusForm(forms.Form):
    points = forms.IntegerField(min_value=1)
    note = forms.CharField(required=False, initial="none")
    notify = forms.BooleanField(required=False)
    day = forms.DateField(required=False)
    group = forms.ModelChoiceField(Group.objects.all(), required=False)
    others = forms.ModelMultipleChoiceField(Group.objects.all(), required=False)
    file = forms.FileField(required=False)


def accounts(state):
    return Account.objects.all()


def grant(state, account, index):
    if account.points >= Account.MAX_POINTS:
        raise PermanentError("The account is full.")
    Account.objects.filter(pk=account.pk).update(points=F("points") + state["points"])
    return f"{state['note']} {index}"


BONUS = workflow("bonus with a form").for_each(rows(accounts), grant, atomic=True, **SETTLED)
