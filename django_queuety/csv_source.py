"""`csv_rows`: a source over a CSV file in a storage. Stored definitions name `read_page` and `estimate`."""

import json
import pkgutil
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from django.core.files.storage import FileSystemStorage, Storage, default_storage
from django.db.models.fields.files import FieldFile

from queuety_celery import current, threads
from queuety_celery.definition.handlers import Source, function_at, plain_function
from queuety_celery.errors import DefinitionError, InvalidOutput
from queuety_celery.values.csv_row import CsvRow

from . import csv_reading

_SAMPLE_BYTES = 64 * 1024
# Opening may download the whole file, so a process keeps a few open from one page to the next.
_KEPT_OPEN = 4
_kept: OrderedDict[tuple[str, str], Any] = OrderedDict()
_lock = threads.new_lock()


def csv_rows(
    fn: Callable[[Any], "str | FieldFile"], *, columns: Sequence[str] = (), encoding: str | None = None
) -> Source:
    """A source over the file that `fn(state)` names in the default storage. `columns` are those that it must have."""
    is_list = isinstance(columns, list | tuple) and all(isinstance(name, str) and name.strip() for name in columns)
    if not is_list or len({name.strip().casefold() for name in columns}) < len(columns):
        raise DefinitionError(f'columns is a list of different names, such as ["email", "name"], not {columns!r:.80}.')
    try:
        "".encode("utf-8" if encoding is None else encoding)
    except (LookupError, TypeError):
        raise DefinitionError(f'encoding is a name such as "utf-8" or "cp1251", not {encoding!r:.80}.') from None
    bound = json.dumps([plain_function(fn).path, columns, encoding])
    read, total = (replace(function_at(f"{__name__}:{own.__name__}"), bound=bound) for own in (read_page, estimate))
    return Source(read=read, total=total, of_csv=True)


def _location(path: str, state: Any) -> tuple[Storage, str]:
    returned = pkgutil.resolve_name(path)(state)
    storage, name = (
        (returned.storage, returned.name) if isinstance(returned, FieldFile) else (default_storage, returned)
    )
    if not (name and isinstance(name, str)):
        raise InvalidOutput(f"{path.rpartition(':')[2]} must return the name of a file in the storage, or a FieldFile.")
    return storage, name


@contextmanager
def _opened(reading: str, storage: Storage, name: str, is_needed_again: Callable[[], bool]) -> Iterator[Any]:
    """`reading` is the key of the first page's read. Another pass, or another tenant, may have a file of this name."""
    key = reading, name
    with _lock:
        file = _kept.pop(key, None)
    spare = [file := storage.open(name, "rb") if file is None else file]
    try:
        yield file
        if is_needed_again() and not isinstance(storage, FileSystemStorage):
            with _lock:
                spare = [_kept.pop(key)] if key in _kept else []
                _kept[key] = file
                spare += [_kept.popitem(last=False)[1]] if len(_kept) > _KEPT_OPEN else []
    finally:
        for unwanted in spare:
            with suppress(OSError):
                unwanted.close()


def read_page(bound: str, state: Any, cursor: list[Any] | None) -> tuple[list[CsvRow], list[Any] | None]:
    """A cursor is the key of the first read, the file's size, and then a `csv_reading.Cursor`."""
    path, columns, encoding = json.loads(bound)
    reading, following = cursor[0] if cursor else current().key, None
    with _opened(reading, *_location(path, state), lambda: following is not None) as file:
        if cursor and cursor[1] != file.size:
            raise csv_reading.InvalidCsv("The file has changed while it was being read. Start a new run.")
        place = csv_reading.Cursor(*cursor[2:]) if cursor else csv_reading.find_header(file, columns, encoding)
        rows, following = csv_reading.read_page(file, place)
        return rows, following and [reading, file.size, *following]


def estimate(bound: str, state: Any) -> int:
    with _opened(current().key, *_location(json.loads(bound)[0], state), lambda: True) as file:
        file.seek(0)
        sample = file.read(_SAMPLE_BYTES)
        lines = max(sample.count(b"\n"), sample.count(b"\r"))
        return int(max(lines * file.size // max(len(sample), 1) - 1, 0))
