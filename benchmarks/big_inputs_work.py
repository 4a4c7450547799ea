"""The table and the bodies that both the workflows and the hand-written loop use. Workers import this module."""

import time

from django.db import models

from queuety_celery import PermanentError


class Member(models.Model):
    name = models.TextField()
    points = models.IntegerField()

    class Meta:
        app_label = "bench"
        managed = False

    def __str__(self):
        return self.name


def members(state):
    return Member.objects.all()


def _note_call(state) -> None:
    with open(state["calls"], "a") as calls:
        calls.write(f"{time.time()}\n")


def _judge(state, chunk) -> tuple[list, list]:
    """The good members, and the entry to return for each member."""
    bad = set(state["bad"])
    entries = [PermanentError("bad on purpose") if member.pk in bad else None for member in chunk]
    return [member for member in chunk if member.pk not in bad], entries


def bulk_update(state, chunk):
    _note_call(state)
    for member in chunk:
        member.points += 1
    Member.objects.bulk_update(chunk, ["points"])


def one_update(state, chunk):
    _note_call(state)
    Member.objects.filter(pk__in=[member.pk for member in chunk]).update(points=models.F("points") + 1)


def bulk_update_of_good(state, chunk):
    good, entries = _judge(state, chunk)
    bulk_update(state, good)
    return entries


def one_update_of_good(state, chunk):
    good, entries = _judge(state, chunk)
    one_update(state, good)
    return entries


def raise_if_bad(state, chunk):
    one_update(state, chunk)  # first, so that a call that is not rolled back shows in the table
    if any(member.pk in state["bad"] for member in chunk):
        raise ValueError("bad on purpose")


def raise_if_down(state, chunk):
    one_update(state, chunk)
    if state["down"]:
        raise ConnectionError("down on purpose")


def return_keys(state, chunk):
    _note_call(state)
    return [member.pk for member in chunk]
