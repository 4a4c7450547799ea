"""An instance reaches an annotated handler with the values that it had, or the error names the field."""

import dataclasses
import json
import re
from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from decimal import Decimal
from enum import Enum, StrEnum
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID, uuid4

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import AfterValidator, BaseModel, Field, PlainSerializer
from pydantic_core import PydanticCustomError

from django_queuety.models import WorkflowRun
from queuety_celery import InvalidItem, paged, workflow, workflow_branches, workflow_result
from queuety_celery.definition.item_types import rebuilder
from queuety_celery.values import codec, packing
from queuety_celery.values.shapes import tag_of

from ..support.runs import run

Hundredfold = Annotated[int, AfterValidator(lambda number: number * 100)]


class Colour(Enum):
    RED = (255, 0, 0)


class Word(StrEnum):
    YES = "yes"


@dataclass
class Cents:
    amount: int
    serial: str = field(init=False, default_factory=lambda: uuid4().hex)

    def __post_init__(self):
        self.amount *= 100


@dataclass(slots=True)
class Tip(Cents):
    colour: Colour = Colour.RED


@pydantic.dataclasses.dataclass(frozen=True)
class Fee:
    amount: Hundredfold


class Span(NamedTuple):
    start: Hundredfold
    stop: int


class Size(NamedTuple):
    width: int
    height: int


class Charge(BaseModel):
    amount: Hundredfold
    memo: str | None = None
    _tries: list[int] = []


class Refund(BaseModel):
    amount: Hundredfold
    memo: str | None = None


class Card(BaseModel, extra="allow"):
    number: Annotated[str, PlainSerializer(lambda _: "****")]
    code: str = Field("", exclude=True)
    left: int = Field(0, alias="right")
    right: int = Field(0, alias="left")
    id: UUID = Field(default_factory=uuid4)

    @pydantic.model_validator(mode="after")
    def count(self):
        self.left += 1
        return self


class Fees(pydantic.RootModel[list[Hundredfold]]):
    pass


class Basket(BaseModel):
    entries: list[Charge | Refund] = []
    by_word: dict[Word, Cents] = {}
    fees: frozenset[Hundredfold] = frozenset()
    pair: tuple[Card, Size] | None = None
    anything: Any = None


class Upload(BaseModel):
    path: Annotated[PurePosixPath, PlainSerializer(str)]
    size: int = 0


@dataclass
class Pattern:
    text: str
    counts: OrderedDict[str, int] = field(default_factory=OrderedDict)

    def __post_init__(self):
        self.compiled = re.compile(self.text)


Record = Cents | Fee | Span | Size | Charge | Refund | Card | Fees | Basket | Upload | Pattern
Item = Record | frozenset[Fee] | list[Record] | dict[str, Record]


def instances():
    card = Card(number="4242", code="123", right=1, left=5, nickname="work")
    return [
        *(Cents(5), Tip(2), Fee(5), Span(1, 2), Size(1, 2), Charge(amount=5), Refund(amount=5, memo=None), card),
        *(Fees([1]), Upload(path="/a/b"), Pattern("a+", OrderedDict(a=1))),
        Basket(entries=[Refund(amount=1), Charge(amount=1)], by_word={Word.YES: Tip(1)}, fees=[1]),
        Basket(pair=(card, Size(3, 4)), anything=(Decimal("1.10"), {1}, Span(1, 2))),
        [Refund(amount=1), Span(1, 2), card],
        frozenset({Fee(1)}),
        {"$first": card, "second": Size(1, 2)},
    ]


INSTANCES = instances()


def exactly(value):
    """A text that tells apart all that a handler could."""
    if isinstance(value, BaseModel):
        parts = [dict(value), sorted(value.model_fields_set), value.__pydantic_private__]
    elif dataclasses.is_dataclass(value):
        parts = [getattr(value, held.name) for held in dataclasses.fields(value)] + [getattr(value, "compiled", None)]
    elif isinstance(value, dict | list | tuple):
        parts = value.items() if isinstance(value, dict) else value
    else:
        return repr((sorted(map(exactly, value)), type(value)) if isinstance(value, set | frozenset) else value)
    return f"{type(value).__name__}({', '.join(map(exactly, parts))})"


def takes_item(state, item: Item, index):
    return exactly(item)


def takes_chunk(state, items: list[Item]):
    return list(map(exactly, items))


def takes_plain(state, item, index):
    return item


def list_them(state):
    return {"items": iter(INSTANCES)}


def read_them(state, cursor):
    return (INSTANCES[:4], 1) if cursor is None else (INSTANCES[4:], None)


def read_payments(state, cursor):
    return [Refund(amount=1), Charge(amount=2)], None


def outputs(status):
    assert status.status == "completed", status.error
    return [branch.output for branch in workflow_branches(status.id)]


def received(annotation, item):
    def handler(item): ...

    handler.__annotations__["item"] = annotation
    (text,) = codec.encode_elements([item], "items", 10**9)
    return rebuilder(handler, 0, of_chunk=False)(text)


@pytest.mark.django_db
@pytest.mark.parametrize(("handler", "options"), [(takes_item, {}), (takes_chunk, {"chunk_size": 4})])
@pytest.mark.parametrize("origin", ["dispatch", "step", "source"])
def test_instances_arrive_as_they_were(origin, handler, options):
    flow = workflow("w").then(list_them) if origin == "step" else workflow("w")
    flow = flow.for_each(paged(read_them) if origin == "source" else "items", handler, "out", **options)
    assert outputs(run(flow, {"items": INSTANCES} if origin == "dispatch" else {})) == list(map(exactly, INSTANCES))


@pytest.mark.django_db
def test_a_child_that_fans_out_over_its_item_gets_them_too():
    flow = workflow("w").for_each("groups", workflow("child").for_each("item", takes_item, "out"))
    (output,) = outputs(run(flow, {"groups": [tuple(INSTANCES)]}))
    assert [result["output"] for result in output["out"]["results"]] == list(map(exactly, INSTANCES))


@pytest.mark.django_db
def test_every_other_reader_gets_the_plain_form():
    card = Card(number="4242", code="123", id=UUID(int=1))
    status = run(workflow("w").for_each("items", takes_plain, "out"), {"items": [card, Size(1, 2)]})
    expected = [{"number": "****", "left": 1, "right": 0, "id": UUID(int=1)}, [1, 2]]
    state = workflow_result(status.id)
    assert outputs(status) == state["items"] == [result["item"] for result in state["out"]["results"]] == expected
    assert [branch.item for branch in workflow_branches(status.id)] == expected


@pytest.mark.django_db
def test_a_state_has_the_fingerprint_that_0_2_0_gave_it():
    card = Card(number="4242", code="123", id=UUID(int=1))
    state = {"short": [Size(1, 2)], "some": [Size(1, 2)] * 9, "long": [card] * 2000, "one": card}
    run_id = workflow("w").for_each("short", takes_plain).dispatch(state)
    assert WorkflowRun.objects.get(pk=run_id).fingerprint[:40] == "d501ad1cf58df9697e474e62561b3356e5f8238d"


def test_a_note_that_has_been_stored_stays_readable():
    digits = "1003230010303031203010301103003030311030210220312110210033100210022230113112130211120003022102233003"
    digits += "11220000"
    text = '{"a":"*"}\t' + "".join(" \t\r\n"[int(digit)] for digit in digits)
    assert codec.decode_shaped(text) == ({"class": tag_of(Decimal), "unset": ["a"]}, {"a": 1})


numbers, texts = st.integers(), st.text(max_size=5)
payments = st.builds(Charge, amount=numbers) | st.builds(Refund, amount=numbers, memo=st.none() | texts)
cards = st.builds(Card, number=texts, code=texts, left=numbers)
cents, sizes = st.builds(Cents, numbers) | st.builds(Tip, numbers), st.builds(Size, numbers, numbers)
simple = payments | cards | cents | sizes | st.builds(Span, numbers, numbers) | st.builds(Fee, numbers)
anything = st.recursive(
    simple | st.none() | st.floats() | st.decimals() | st.datetimes() | st.binary() | texts | st.sets(numbers),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(texts | numbers, inner),
    max_leaves=6,
)
baskets = st.builds(Basket, entries=st.lists(payments), pair=st.none() | st.tuples(cards, sizes), anything=anything)
records = simple | baskets


@pytest.mark.on_databases("sqlite")
@given(records | st.lists(records, min_size=1, max_size=3) | st.dictionaries(texts, records, min_size=1, max_size=3))
def test_any_instance_arrives_as_it_was_and_is_stored_as_the_same_json_as_its_plain_form(item):
    assert exactly(received(Item, item)) == exactly(item)
    packer = packing.Packer(10**9, 10**9, "")
    (text,), plain = codec.encode_elements([item], "items", 10**9), codec.encode(item, "item", 10**9)
    assert json.dumps(json.loads(text)) == json.dumps(json.loads(plain)) and ",\n" not in text
    stored = [packer.mapping({"items": [form, form]}) for form in (item, codec.decode(plain))]
    assert packing.fingerprint(*stored[0]) == packing.fingerprint(*stored[1])


def test_plain_data_is_still_validated_also_around_an_instance():
    assert received(Charge, {"amount": "5"}).amount == 500
    assert received(Span, ["1", 2]) == (100, 2)
    entries = received(Basket, {"entries": ({"amount": 1}, Refund(amount=2))}).entries
    assert exactly(entries) == exactly([Charge(amount=1), Refund(amount=2)])


def test_an_equal_plain_value_stands_for_a_class_that_the_annotation_lacks():
    assert received(Size, Size(Word.YES, range(2))) == ("yes", [0, 1])
    assert received(Size, Size(1, 2)._replace(width=True)).width is True


@dataclass
class Outsider:
    amount: int
    memo: str | None = None


class Note(BaseModel):
    amount: int
    memo: str | None = None


class Token(BaseModel):
    secret: Annotated[pydantic.SecretStr, PlainSerializer(str)] | None = None
    client: Any = Field(None, exclude=True)


@dataclass
class Doubled:
    amount: int

    def __post_init__(self):
        self.amount *= 2
        self.label = str(self.amount)


def test_an_instance_of_another_class_is_converted_if_no_value_changes():
    assert received(Note, Outsider(5)) == Note(amount=5, memo=None)
    assert received(Note, Refund(amount=5)).model_dump(exclude_unset=True) == {"amount": 500}


def test_a_deploy_may_add_a_field_with_a_default_and_remove_another():
    def version(*fields):
        return dataclasses.make_dataclass("Line", [("sku", str), *fields])

    line = received(version(("count", int, 1)), version(("colour", str))("a", "red"))
    assert vars(line) == {"sku": "a", "count": 1}


TWINS = [pydantic.create_model("Twin", amount=int) for _ in range(2)]


@pytest.mark.parametrize(
    ("annotation", "item", "place"),
    [
        (TWINS[0] | TWINS[1], TWINS[1](amount=1), "item"),
        (Charge, Outsider(5), "item.amount"),
        (Fee | Size, Outsider(0), "item.memo"),
        (Charge | Refund, Outsider(0), "item"),
        (Doubled, Doubled(5), "item.amount"),
        (Token, Token(secret="private"), "item.secret"),
        (list[Token], [Token(client=object())], "item.0.client"),
        (Basket, Basket(anything={"private": Outsider(1)}), "item.anything.*"),
        (Basket, Basket(anything=Upload(path="/a")), "item.anything"),
        (Basket, {"anything": [Pattern("a")]}, "item.anything.0"),
        (Note, Note.model_construct(amount=Colour.RED), "item.amount"),
        (tuple[Span, int], [Span(1, 2), "3"], "item.0.start"),
        (list[Card], [Card(number="1"), {"number": "2"}], "item.0.left"),
    ],
)
@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
def test_a_value_that_cannot_be_delivered_is_an_error_that_names_its_field(annotation, item, place):
    with pytest.raises(InvalidItem, match=f"^{re.escape(place)}: "):
        received(annotation, item)


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


def refuse(value):
    raise ValueError(value) if value.endswith("!") else PydanticCustomError(value, value)


class Form(BaseModel, extra="forbid"):
    scores: dict[str | int, list[int]] = {}
    by_id: dict[int, int] = {}
    pet: Cat | Dog | None = Field(None, discriminator="kind")
    text: Annotated[str, AfterValidator(refuse)] = Field("", alias="freeText")
    id: UUID | None = None
    age: int = Field(1, gt=0)


def takes_form(state, form: Form, index): ...


@pytest.mark.django_db
def test_an_invalid_item_is_described_by_declared_names_alone(caplog):
    expected = [
        ({"scores": {"private": [1, None]}}, "item.scores.*.1: Input should be a valid integer"),
        ({"by_id": {987654: None}}, "item.by_id.*: Input should be a valid integer"),
        ({"private": 1}, "item.*: Extra inputs are not permitted"),
        ({"pet": {"kind": "private"}}, "item.pet: union_tag_invalid"),
        ({"freeText": "private!"}, "item.freeText: value_error"),
        ({"text": "private"}, "item.text: a validator refused it"),
        ({"id": "private"}, "item.id: uuid_parsing"),
        ({"age": -987654}, "item.age: Input should be greater than 0"),
    ]
    flow = workflow("w").for_each("items", takes_form, mode="all_settled")
    status = run(flow, {"items": [item for item, _ in expected]})
    assert [branch.error_message for branch in workflow_branches(status.id)] == [message for _, message in expected]
    assert "private" not in caplog.text and "987654" not in caplog.text


@dataclass
class Pantry:
    counts: Counter[str]
    shelves: OrderedDict[str, Cents]


def takes_pantry(state, pantry: Pantry, index):
    return [pantry.counts["pear"], pantry.counts.total(), pantry.shelves.popitem(last=False)[1].amount]


@pytest.mark.django_db
def test_a_counter_and_an_ordered_dict_keep_their_classes():
    pantry = Pantry(Counter(apple=2), OrderedDict(b=Cents(5), a=Cents(6)))
    status = run(workflow("w").for_each("items", takes_pantry), {"items": [pantry]})
    assert [branch.output for branch in workflow_branches(status.id)] == [[0, 2, 500]]
