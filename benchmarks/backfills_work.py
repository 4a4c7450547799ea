"""The table and the handlers of the backfill and import benchmarks. Workers import this module."""

import os
import time

from django.db import models


class Person(models.Model):
    name = models.CharField(max_length=100)
    email = models.CharField(max_length=254)
    city = models.CharField(max_length=100)
    saves = models.IntegerField(default=0)

    class Meta:
        app_label = "bench"

    def __str__(self):
        return self.name


def people(state):
    return Person.objects.all()


def save(state, person, index):
    person.saves += 1
    person.save(update_fields=["saves"])


def upload(state):
    return state["file"]


def create(state, rows):
    if not os.path.exists(state["first_call"]):
        with open(state["first_call"], "a") as note:
            print(time.time(), file=note)
    Person.objects.bulk_create(Person(name=row["name"], email=row["email"], city=row["city"]) for row in rows)
