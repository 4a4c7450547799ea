from django.db import models


class Document(models.Model):
    text = models.TextField()
    summary = models.TextField(default="")

    def __str__(self) -> str:
        return self.text[:40]


class Budget(models.Model):
    """What may be spent on the language model, and what has been."""

    allowed_cents = models.FloatField()
    spent_cents = models.FloatField(default=0)

    def __str__(self) -> str:
        return f"{self.spent_cents:g} of {self.allowed_cents:g} cents"
