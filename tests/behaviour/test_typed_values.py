"""Dataclasses, named tuples and pydantic models as values and as items."""

import sys
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from enum import Enum
from typing import NamedTuple

import pydantic
import pytest
from celery import shared_task

from django_queuety.models import WorkflowRun
from django_queuety.testing import drain
from queuety_celery import DefinitionError, UnstorableValue, current, workflow, workflow_branches, workflow_result
from queuety_celery.definition.item_types import rebuilder

from ..support.recovery import outputs

pytestmark = pytest.mark.django_db


class Size(Enum):
    LARGE = "l"


class Point(NamedTuple):
    x: int
    y: int


@dataclass(frozen=True, slots=True)
class Parcel:
    size: Size
    at: Point
    sent: date


class Order(pydantic.BaseModel, strict=True):
    number: int = pydantic.Field(alias="orderNumber")
    price: Decimal
    link: pydantic.HttpUrl
    parcels: tuple[Parcel, ...]


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


PARCEL = Parcel(Size.LARGE, Point(1, 2), date(2030, 1, 31))
ORDER = Order(orderNumber=7, price=Decimal("1.10"), link="https://example.com/7", parcels=(PARCEL,))
PLAIN_PARCEL = {"size": "l", "at": [1, 2], "sent": date(2030, 1, 31)}
PLAIN_ORDER = {"number": 7, "price": Decimal("1.10"), "link": "https://example.com/7", "parcels": [PLAIN_PARCEL]}


def takes_order(state, order: Order, index):
    return order == ORDER


async def takes_either(state, order: "Order | Point", index):
    return order == ORDER


class TakesOrder:
    def handle_item(self, state: "OnlyForTheTypeChecker", order: Order, index):  # noqa: F821
        return order == ORDER


@shared_task(name="tests.takes_order")
def task_takes_order(order: Order):
    return order == ORDER


def takes_point(state, point: Point, index):
    return point.y


def takes_points(state, points: list[Point]):
    return [[point.y, index] for point, index in zip(points, current().indexes, strict=True)]


def takes_anything(state, item: dict, index):
    return Point(len(item), index)


def run(handler, items, **options):
    run_id = workflow("w").for_each("items", handler, mode="all_settled", **options).dispatch({"items": items})
    drain()
    return run_id


@pytest.mark.parametrize("handler", [takes_order, takes_either, TakesOrder, task_takes_order])
def test_an_annotated_item_is_rebuilt(handler):
    by_alias = {"orderNumber": 7, **{key: value for key, value in PLAIN_ORDER.items() if key != "number"}}
    assert outputs(run(handler, [ORDER, by_alias])) == [True, True]


def test_they_are_stored_as_plain_data_that_names_no_class():
    run_id = run(takes_anything, [ORDER, PARCEL])
    assert workflow_result(run_id)["items"] == [PLAIN_ORDER, PLAIN_PARCEL]
    assert outputs(run_id) == [[4, 0], [3, 1]]
    assert not any(name in WorkflowRun.objects.get().state for name in ("Order", "Parcel", __name__))


def test_an_invalid_item_fails_at_once_and_names_the_field_but_not_its_value(caplog):
    (branch,) = workflow_branches(run(takes_order, [PLAIN_ORDER | {"parcels": [PLAIN_PARCEL | {"sent": "private"}]}]))
    assert (branch.error_type, branch.attempts) == ("InvalidItem", 1)
    assert branch.error_message.startswith("item.parcels.0.sent: ")
    assert "private" not in branch.error_message + caplog.text


@pytest.mark.parametrize("atomic", [False, True])
def test_in_a_chunk_an_invalid_item_fails_alone(atomic):
    run_id = run(takes_points, [Point(1, 2), [1], ["3", "4"], "no", "no"], chunk_size=3, atomic=atomic)
    endings = [branch.error_type or branch.output for branch in workflow_branches(run_id)]
    assert endings == [[2, 0], "InvalidItem", [4, 2], "InvalidItem", "InvalidItem"]


def test_a_secret_is_refused_rather_than_stored_as_stars():
    with pytest.raises(UnstorableValue, match=r"items\[0\].password is a SecretStr"):
        run(takes_anything, [Login(password="hunter2")])


def test_without_pydantic_a_typed_handler_is_refused_where_it_is_written(monkeypatch):
    rebuilder.cache_clear()
    monkeypatch.setitem(sys.modules, "pydantic", None)
    with pytest.raises(DefinitionError, match=r"Point.*queuety-celery\[pydantic\]"):
        workflow("w").for_each("items", takes_point)
