# ruff: noqa: DJ008
from enum import Enum

from django.db import models


class Row(models.Model):
    changes = models.IntegerField(default=0)

    class Meta:
        abstract = True


class Numbered(Row):
    id = models.BigIntegerField(primary_key=True)

    class Meta:
        ordering = ["changes", "-id"]


class ByUuid(Row):
    id = models.UUIDField(primary_key=True)


class ByText(Row):
    id = models.CharField(primary_key=True, max_length=20)


Letter = Enum("Letter", {letter: letter for letter in "abcdefg"})


class LetterField(models.CharField):
    def from_db_value(self, value, expression, connection):
        return Letter(value)

    def get_prep_value(self, value):
        return Letter(value).value


class ByEnum(Row):
    id = LetterField(primary_key=True, max_length=1)


class ByPair(Row):
    pk = models.CompositePrimaryKey("day", "number")
    day = models.DateField()
    number = models.IntegerField()


class ByRelation(Row):
    owner = models.OneToOneField(Numbered, primary_key=True, on_delete=models.CASCADE)


class Note(models.Model):
    about = models.ForeignKey(Numbered, on_delete=models.CASCADE, related_name="notes")


class ByMoment(Row):
    id = models.DateTimeField(primary_key=True)


class Inheriting(Numbered):
    """Its `changes` are in the parent's table."""


class NoteCount(models.Model):
    """A view that groups rows, which its test makes."""

    about_id = models.BigIntegerField(primary_key=True)
    notes = models.IntegerField()

    class Meta:
        managed = False


class Account(models.Model):
    """What the random workflows of tests/differential work on."""

    id = models.BigIntegerField(primary_key=True)
    stage = models.IntegerField(default=0)
    visits = models.IntegerField(default=0)
    balance = models.DecimalField(max_digits=12, decimal_places=2, default=0)
