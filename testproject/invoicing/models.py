from django.db import models


class Invoice(models.Model):
    region = models.CharField(max_length=10)
    card = models.CharField(max_length=50)
    cents = models.PositiveIntegerField()
    charge_id = models.CharField(max_length=50, blank=True)  # empty until it is paid

    def __str__(self):
        return f"Invoice {self.pk}"


class Report(models.Model):
    run_id = models.BigIntegerField(unique=True)
    charged = models.PositiveIntegerField()
    declines = models.JSONField()

    def __str__(self):
        return f"Report of run {self.run_id}"
