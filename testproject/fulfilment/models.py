from django.db import models


class Product(models.Model):
    name = models.CharField(max_length=100)
    in_stock = models.PositiveIntegerField()

    def __str__(self):
        return self.name


class Order(models.Model):
    product = models.ForeignKey(Product, on_delete=models.PROTECT)
    quantity = models.PositiveIntegerField(default=1)
    amount = models.DecimalField(max_digits=10, decimal_places=2)
    card = models.CharField(max_length=40)
    on_hold = models.BooleanField(default=False)  # nothing ships until someone has checked the address

    def __str__(self):
        return f"Order {self.pk}"


class OrderEvent(models.Model):
    """What has happened to an order, oldest first."""

    order = models.ForeignKey(Order, on_delete=models.CASCADE, related_name="events")
    kind = models.CharField(max_length=20)
    key = models.CharField(max_length=100, unique=True)

    class Meta:
        ordering = ["pk"]

    def __str__(self):
        return self.kind
