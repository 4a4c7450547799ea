"""A value of another type is stored as a plain one only if that loses nothing."""

from collections import Counter, defaultdict
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest
from django.http import QueryDict
from django.utils.datastructures import CaseInsensitiveMapping, MultiValueDict

from queuety_celery import UnstorableValue, workflow, workflow_status

from ..support.handlers import step

pytestmark = pytest.mark.django_db
OSLO = ZoneInfo("Europe/Oslo")
BASES = [
    (str, ("a",)),
    (bytes, (b"a",)),
    (int, (1,)),
    (float, (1.5,)),
    (Decimal, ("1.10",)),
    (datetime, (2030, 1, 2, 3, 4, 5, 6, OSLO)),
    (date, (2030, 1, 2)),
    (time, (1, 2, 3, 4, UTC)),
    (timedelta, (-1, 2, 3)),
    (UUID, ("1" * 32,)),
    (dict, ({"a": 1},)),
    (list, ([1],)),
]


def stored(value):
    return workflow_status(workflow("w").then(step).dispatch({"value": value})).state["value"]


class AttributeDict(dict):
    def __init__(self, **members):
        super().__init__(members)
        self.__dict__ = self


class SerializerResult(dict):
    def __init__(self, **members):
        super().__init__(members)
        self.serializer = object()

    def __reduce__(self):
        return dict, (dict(self),)


class RepeatedHeaders(CaseInsensitiveMapping):
    def items(self):
        return [("Set-Cookie", "a"), ("Set-Cookie", "b")]


@pytest.mark.parametrize(("base", "arguments"), BASES)
def test_a_subclass_that_adds_only_behaviour_is_stored_as_its_base(base, arguments):
    value = type("Fancy", (base,), {"__str__": lambda self: "fancy"})(*arguments)
    assert repr(stored(value)) == repr(base(*arguments))


@pytest.mark.parametrize(("base", "arguments"), BASES)
def test_a_subclass_with_data_of_its_own_is_refused(base, arguments):
    value = type("Measured", (base,), {})(*arguments)
    object.__setattr__(value, "unit", "kg")
    with pytest.raises(UnstorableValue, match=rf"value\[0\] is a Measured, .* {base.__name__} would lose .* 'unit'"):
        stored([value])


def test_data_in_slots_counts_too():
    value = type("Precise", (datetime,), {"__slots__": ("_nanosecond",)})(2030, 1, 2)
    value._nanosecond = 5
    with pytest.raises(UnstorableValue, match="_nanosecond"):
        stored(value)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (pd.NaT, None),
        (pd.Timestamp("2030-01-02 03:04:05.000006", tz=OSLO), datetime(2030, 1, 2, 3, 4, 5, 6, OSLO)),
        (
            pd.Timestamp(datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=OSLO)),
            datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=OSLO),
        ),
        (pd.Timedelta("-1500us"), timedelta(microseconds=-1500)),
        (
            pd.DataFrame({"at": pd.to_datetime(["2030-01-02", None])}).to_dict("records"),
            [{"at": datetime(2030, 1, 2)}, {"at": None}],
        ),
        (np.True_, True),
        (np.int8(-3), -3),
        (np.uint64(2**64 - 1), 2**64 - 1),
        (np.float32(0.1), 0.10000000149011612),
        (np.float64(0.1), 0.1),
        (np.float32("nan"), float("nan")),
        (np.longdouble(0.5), 0.5),
        (np.str_("a"), "a"),
        (np.bytes_(b"a"), b"a"),
        (np.datetime64("2030-01-02"), date(2030, 1, 2)),
        (np.datetime64("2030-01-02T03:04:05.000006000"), datetime(2030, 1, 2, 3, 4, 5, 6)),
        (np.datetime64("NaT", "ns"), None),
        (np.timedelta64(2000, "ns"), timedelta(microseconds=2)),
        (np.timedelta64("NaT", "ns"), None),
        ({np.int64(1): np.int64(2), np.str_("a"): 3}, {1: 2, "a": 3}),
        (set(np.arange(3)), [0, 1, 2]),
        (QueryDict("a=1&b=2"), {"a": "1", "b": "2"}),
        (Counter("aa"), {"a": 2}),
        (defaultdict(list, a=[1]), {"a": [1]}),
        (CaseInsensitiveMapping({"A": 1}), {"A": 1}),
        (AttributeDict(a=1), {"a": 1}),
        (SerializerResult(a=1), {"a": 1}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_is_stored_as_the_plain_one_that_it_equals(value, expected):
    assert repr(stored(value)) == repr(expected)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (pd.Timestamp("2030-01-02 03:04:05.000000001"), "is a Timestamp that a plain datetime cannot hold exactly"),
        (pd.Timedelta(1, "ns"), "is a Timedelta that a plain timedelta cannot hold exactly"),
        (np.datetime64("2030-01-02T03:04:05.000000001"), "is a datetime64 that .* cannot hold exactly"),
        (np.datetime64("12030-01-02"), "is a datetime64 that .* cannot hold exactly"),
        (np.timedelta64(1, "M"), "is a timedelta64 that .* cannot hold exactly"),
        (np.complex64(1j), "is a complex64"),
        ({np.True_: 1}, "has a key of type bool"),
        ({np.float32(1): 1}, "has a key of type float"),
        (QueryDict("a=1&a=2"), "is a QueryDict with several values for one key"),
        (MultiValueDict({"a": [1, 1]}), "is a MultiValueDict with several values for one key"),
        (RepeatedHeaders({}), "is a RepeatedHeaders with several values for one key"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_that_would_lose_something_is_refused(value, message):
    with pytest.raises(UnstorableValue, match=f"^value {message}"):
        stored(value)


@pytest.mark.parametrize("argument", ["state", "context"])
def test_repeated_values_are_refused_in_the_state_or_context_itself(argument):
    with pytest.raises(UnstorableValue, match=f"{argument} is a QueryDict with several values"):
        workflow("w").then(step).dispatch(**{argument: QueryDict("a=1&a=2")})
