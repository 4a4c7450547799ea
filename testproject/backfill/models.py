from django.db import models


class Account(models.Model):
    MAX_POINTS = 1000

    points = models.IntegerField(default=0)

    def __str__(self):
        return f"Account {self.pk}"
