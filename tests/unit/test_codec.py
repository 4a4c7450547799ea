import copy
import enum
import io
import itertools
import json
import math
import pickle
from collections import OrderedDict, namedtuple
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from django.contrib.auth.models import User
from django.utils.safestring import mark_safe
from django.utils.translation import gettext_lazy
from hypothesis import given
from hypothesis import strategies as st

from queuety_celery import LimitExceeded, ReadOnlyState, UnstorableValue
from queuety_celery.values import codec
from queuety_celery.values.frozen import freeze
from queuety_celery.values.packing import Packer, fingerprint

LIMIT = 10**6
packer = Packer(LIMIT, 10**9, "")
any_text = st.text(st.characters(codec=None, exclude_categories=())) | st.sampled_from(
    ["$:date", "$#1", "$$", "$~", "1"]
)
scalars = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | any_text
    | st.binary()
    | st.datetimes(timezones=st.none() | st.timezones())
    | st.dates()
    | st.times()
    | st.timedeltas()
    | st.decimals(allow_nan=False)
    | st.uuids()
)
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(any_text | st.integers(), inner))


def round_trip(value):
    return codec.decode(codec.encode(value, "value", LIMIT))


@given(values)
def test_values_come_back_the_same_as_one_line_of_ascii(value):
    text = codec.encode(value, "value", LIMIT)
    assert text.isascii() and text.isprintable()
    assert repr(codec.decode(text)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        "\ud83d\ude00",
        {"\ud83d\ude00": 1, "😀": 2},
        {"$:date": "2030-01-01"},
        {"__type__": "datetime", "__value__": "x"},
        {1: "int", "1": "str"},
        -0.0,
        math.nan,
        Decimal("1.10"),
        datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Oslo")),
        time(1, 2, tzinfo=timezone(timedelta(hours=5, minutes=45))),
    ],
    ids=ascii,
)
def test_look_alikes_stay_apart(value):
    assert ascii(round_trip(value)) == ascii(value)


def test_an_int_may_be_longer_than_python_will_print():
    huge = 7**20_000
    assert round_trip([huge, -huge, {huge: 1}]) == [huge, -huge, {huge: 1}]


class Colour(enum.Enum):
    RED = "red"


class Level(enum.IntEnum):
    HIGH = 3


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ((1, (2,)), [1, [2]]),
        (namedtuple("Point", "x y")(1, 2), [1, 2]),
        ({3, 1, 2}, [1, 2, 3]),
        (frozenset({1, "a"}), ["a", 1]),
        (range(3), [0, 1, 2]),
        ((n for n in "ab"), ["a", "b"]),
        ({"a": 1}.keys(), ["a"]),
        ({"a": 1}.values(), [1]),
        ({"a": 1}.items(), [["a", 1]]),
        (OrderedDict(b=1, a=2), {"b": 1, "a": 2}),
        (Colour.RED, "red"),
        (enum.Enum("Rate", {"LOW": "0.5"}, type=Decimal).LOW, Decimal("0.5")),
        (type("Money", (Decimal,), {"__str__": lambda self: "€1"})("1.0"), Decimal("1.0")),
        ({Colour.RED: Level.HIGH, Level.HIGH: 1}, {"red": 3, 3: 1}),
        (gettext_lazy("Yes"), "Yes"),
        (mark_safe("<b>"), "<b>"),
        (memoryview(b"x"), b"x"),
        (freeze({"a": [1]}), {"a": [1]}),
    ],
)
def test_near_relatives_become_plain_values(value, expected):
    assert repr(round_trip(value)) == repr(expected)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([0, 1, 2, {"owner": User(pk=1)}], "pages[3].owner is a User: pass its primary key"),
        ({"a b": [object()]}, "pages['a b'][0] is an object: convert it"),
        ([0] * 2500 + [1j], "pages[2500] is a complex"),
        (io.StringIO("a\n"), "pages is a StringIO"),
        ({(1, 2): 0}, "pages has a key of type tuple"),
        ({True: 0}, "pages has a key of type bool"),
    ],
)
def test_anything_else_is_refused_with_its_path_and_type(value, message):
    with pytest.raises(UnstorableValue) as raised:
        packer.value(value, "pages")
    assert str(raised.value).startswith(message)


@pytest.mark.parametrize(
    "make",
    [
        itertools.count,
        lambda: itertools.repeat("x" * 400_000),
        lambda: {"a": itertools.repeat({})},
        lambda: "x" * LIMIT,
    ],
)
def test_a_large_or_endless_value_is_stopped_by_the_limit(make):
    with pytest.raises(LimitExceeded, match="MAX_VALUE_BYTES"):
        packer.value(make(), "pages")


def test_nesting_stops_at_one_hundred():
    nested = 0
    for _ in range(100):
        nested = [nested]
    assert round_trip(nested) == nested
    cycle = {}
    cycle["self"] = cycle
    for value in ([nested], cycle):
        with pytest.raises(LimitExceeded, match="100 deep"):
            packer.value(value, "pages")


def test_fingerprints_follow_equality_and_not_key_order():
    def of(state):
        return fingerprint(*packer.mapping(state))

    long = [{"x": n, "y": date(2030, 1, 1)} for n in range(3000)]
    reordered = [dict(reversed(row.items())) for row in long]
    assert of({"a": long, "b": {"p": 1, 2: 2}}) == of({"b": {2: 2, "p": 1}, "a": reordered})
    different = [{"a": 1}, {"a": "1"}, {"b": 1}, {"a": [1]}, {"a": long}, {"a": long[::-1]}, {"a": UUID(int=1)}]
    assert len({of(state) for state in different}) == len(different)


@pytest.mark.parametrize(
    "change",
    [
        lambda v: v.update(x=1),
        lambda v: v.pop("list"),
        lambda v: v["list"].append(1),
        lambda v: v["list"].sort(),
        lambda v: v["list"].__iadd__([1]),
        lambda v: v["list"][0].__setitem__("when", None),
        lambda v: v["list"][0].setdefault("x"),
    ],
)
def test_frozen_values_refuse_changes_at_any_depth(change):
    with pytest.raises(ReadOnlyState, match="return the new value"):
        change(freeze({"list": [{"when": datetime.now(UTC)}]}))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_frozen_values_behave_as_plain_ones_and_copy_to_them(clone):
    frozen = freeze({"list": [{"n": 1}]})
    assert isinstance(frozen, dict) and isinstance(frozen["list"], list)
    assert json.dumps(frozen) == '{"list": [{"n": 1}]}'
    plain = clone(frozen)
    plain["list"][0]["n"] = 2
    plain["list"].append(3)
    assert (frozen, plain) == ({"list": [{"n": 1}]}, {"list": [{"n": 2}, 3]})
