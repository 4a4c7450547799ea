"""Stand-ins for a payment provider and a carrier. Like the real ones, they act once for each idempotency key."""

from .models import OrderEvent


class CardDeclined(Exception):
    pass


def charge(order, idempotency_key):
    if order.card == "expired":
        raise CardDeclined("the card has expired")
    return _once(order.pk, "charged", idempotency_key)


def refund(payment_id):
    _once(OrderEvent.objects.get(pk=payment_id).order_id, "refunded", f"refund-{payment_id}")


def book_parcel(order, idempotency_key):
    return _once(order.pk, "shipped", idempotency_key)


def recall_parcel(parcel_id):
    _once(OrderEvent.objects.get(pk=parcel_id).order_id, "recalled", f"recall-{parcel_id}")


def _once(order_id, kind, key):
    event, _ = OrderEvent.objects.get_or_create(key=key, defaults={"order_id": order_id, "kind": kind})
    return event.pk
