"""Stored values, read back from the database through a process's cache."""

import heapq
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from django_queuety.models import Value
from queuety_celery import workflow
from queuety_celery.backend import get_backend
from queuety_celery.values import codec
from queuety_celery.values.cache import Cache
from queuety_celery.values.frozen import SharedValue, freeze
from queuety_celery.values.loading import ValueLoader
from queuety_celery.values.packing import Packer

from ..support.handlers import step

pytestmark = pytest.mark.django_db(transaction=True)


class Family:
    """Stores values under a run, and counts the reads of them."""

    def __init__(self):
        self.id = workflow("w").then(step).dispatch()
        self.cache = Cache()
        self.reads = []

    def store(self, value, earlier=None):
        ref, pages = Packer(10**9, 10**9, "").value(value, "value", earlier)
        Value.objects.bulk_create([Value(run_id=self.id, **page._asdict()) for page in pages], ignore_conflicts=True)
        return ref

    def values(self):
        return ValueLoader(self._read, self.id, frozen=True, cache=self.cache)

    def _read(self, work):
        self.reads.append(work)
        return get_backend().shared_store.read(work)


def test_a_list_reads_back_right_after_any_series_of_edits():
    family, chance = Family(), random.Random(1)
    elements, ref, most_segments = [], None, 0
    for _ in range(150):
        edit = chance.random()
        if edit < 0.85 or not elements:
            width = chance.choice([1, 40, 40, 2000])
            elements += [f"{chance.randrange(10**6):0{width}}" for _ in range(chance.choice([0, 1, 60, 150]))]
        elif edit < 0.92:
            elements[chance.randrange(len(elements))] = "changed"
        else:
            del elements[chance.randrange(len(elements)) :]
        ref = family.store(elements, ref)
        most_segments = max(most_segments, len(getattr(ref, "segments", ())))
        assert family.values().load(ref) == elements
        assert codec.decode_all(map(family.values().item_texts(ref), range(len(elements)))) == elements
    assert 5 < most_segments < 30


def together(work, threads=32):
    barrier = threading.Barrier(threads)

    def start(number):
        barrier.wait()
        return work(number)

    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(start, range(threads)))


@pytest.mark.parametrize("width", [1, 700], ids=["full pages", "pages cut by size"])
def test_a_reader_reads_each_item_page_once_in_order_and_serves_any_thread(width):
    family = Family()
    items = [f"{n:0{width}}" for n in range(3500)]
    ref = family.store(items)
    item_text = family.values().item_texts(ref)
    assert codec.decode_all(map(item_text, range(len(items)))) == items
    assert len(family.reads) == Value.objects.filter(digest=ref.segments[0].digest).count()

    def read_some(number):
        indexes = random.Random(number).sample(range(len(items)), 10)
        return [codec.decode(item_text(index)) for index in indexes] == [items[index] for index in indexes]

    assert all(together(read_some))


def test_threads_that_want_one_value_load_it_once():
    family = Family()
    ref = family.store(range(20_000))
    loaded = together(lambda _: family.values().shared(ref).get())
    assert (len(family.reads), len(set(map(id, loaded))), loaded[0]) == (1, 1, list(range(20_000)))


def test_the_quick_look_between_attempts_finds_a_heap_made_of_a_long_list(monkeypatch):
    monkeypatch.setattr("queuety_celery.values.frozen._SECONDS_BETWEEN_PER_COST", 1)  # never a full comparison
    numbers = list(range(100_000))
    numbers[30_000] = 10**6
    shared = SharedValue(freeze({"rows": [[n] for n in range(50)], "deep": [[numbers]]}))
    heapq.heapify(shared.get()["deep"][0][0])
    assert shared.get()["deep"][0][0] == numbers
    heapq.heappush(shared.get()["deep"][0][0], 10**7)
    assert shared.get()["deep"][0][0] == numbers
