"""Order fulfilment: a child workflow for each order, undone if the batch is cancelled."""

from django.db.models import F

from queuety_celery import PermanentError, RetryAfter, current, workflow

from . import providers
from .models import Order, Product


def reserve(state):
    order = Order.objects.get(pk=state["item"])
    enough = Product.objects.filter(pk=order.product_id, in_stock__gte=order.quantity)
    if not enough.update(in_stock=F("in_stock") - order.quantity):
        raise PermanentError(f"{order.product} is out of stock")
    return {"reservation": order.events.create(kind="reserved", key=current().key).pk}


def release(state):
    order = Order.objects.get(events=state["reservation"])
    Product.objects.filter(pk=order.product_id).update(in_stock=F("in_stock") + order.quantity)
    order.events.create(kind="released", key=f"release-{state['reservation']}")


def charge(state):
    order = Order.objects.get(pk=state["item"])
    try:
        return {"payment": providers.charge(order, idempotency_key=current().key)}
    except providers.CardDeclined as declined:
        raise PermanentError(f"{order}: {declined}") from declined


def refund(state):
    providers.refund(state["payment"])


def ship(state):
    order = Order.objects.get(pk=state["item"])
    if order.on_hold:
        raise RetryAfter(15 * 60)
    return {"parcel": providers.book_parcel(order, idempotency_key=current().key)}


def recall(state):
    providers.recall_parcel(state["parcel"])


fulfil_order = (
    workflow("fulfil_order")
    .then(reserve, atomic=True)
    .compensate_with(release, atomic=True)
    .then(charge)
    .compensate_with(refund)
    .then(ship)
    .compensate_with(recall)
)


def count_parcels(state, for_each):
    return {"parcels": for_each["succeeded"]}


def take_back_shipped(state):
    for shipped in reversed(state["shipped"]["results"]):
        recall(shipped["output"])
        refund(shipped["output"])
        release(shipped["output"])


fulfil_orders = (
    workflow("fulfil_orders")
    .for_each("orders", fulfil_order, result_key="shipped", reducer=count_parcels, max_concurrency=3)
    .compensate_with(take_back_shipped, atomic=True)
    .register()
)
