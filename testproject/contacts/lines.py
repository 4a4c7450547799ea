"""Reading an uploaded JSON Lines file a page at a time, and making a contact of each line."""

import json
import re
from codecs import BOM_UTF8

from django.core.exceptions import ValidationError

from queuety_celery import PermanentError

from .models import Contact, Upload

LINES_PER_PAGE = 2000
MAX_LINE_BYTES = 10_000
_SAMPLE_BYTES = 64 * 1024
_FIELDS = ("name", "email")
# JSON can spell a NUL or half of a surrogate pair, and databases refuse them.
_UNSTORABLE = re.compile(r"[\x00\ud800-\udfff]")


class BadLine(PermanentError):
    """Its message is written for the person who uploaded the file."""


def open_upload(state):
    return Upload.objects.get(pk=state["upload_id"]).file.open("rb")


def read_lines(state, cursor):
    offset, first = cursor or (0, 1)
    lines = []
    with open_upload(state) as file:
        file.seek(offset)
        for number in range(first, first + LINES_PER_PAGE):
            if not (data := next_line(file)):
                return lines, None
            if len(data) > MAX_LINE_BYTES or data.removeprefix(BOM_UTF8).strip():
                lines.append({"number": number, "data": data})
        return lines, (file.tell(), first + LINES_PER_PAGE)


def next_line(file):
    """Of a line that is too long, only enough to show that it is."""
    data = rest = file.readline(MAX_LINE_BYTES + 1)
    while rest and not rest.endswith(b"\n"):
        rest = file.readline(MAX_LINE_BYTES)
    return data


def estimate_lines(state):
    with open_upload(state) as file:
        sample = file.read(_SAMPLE_BYTES)
        return sample.count(b"\n") * file.size // max(len(sample), 1)


def parse_contact(data, upload_id):
    record = _parse_object(data)
    for field in _FIELDS:
        if field not in record:
            raise BadLine(f'The key "{field}" is missing.')
        if not isinstance(record[field], str):
            raise BadLine(f"{field}: The value must be a string.")
        if _UNSTORABLE.search(record[field]):
            raise BadLine(f"{field}: The value has a NUL or an unpaired surrogate, which cannot be stored.")
    contact = Contact(upload_id=upload_id, **{field: record[field].strip() for field in _FIELDS})
    try:
        contact.clean_fields(exclude=["upload"])
    except ValidationError as error:
        raise BadLine(" ".join(f"{field}: {messages[0]}" for field, messages in error)) from None
    return contact


def _parse_object(data):
    if len(data) > MAX_LINE_BYTES:
        raise BadLine(f"The line is longer than {MAX_LINE_BYTES:,} bytes. Put each contact on a line of its own.")
    try:
        record = json.loads(data.decode("utf-8-sig").rstrip(), object_pairs_hook=_without_repeated_keys)
    except UnicodeDecodeError:
        raise BadLine("The line is not UTF-8. Save the file as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise BadLine(f"The line is not one JSON object. {error.msg}: column {error.colno}.") from None
    except (RecursionError, ValueError):
        raise BadLine("The line is nested too deeply, or has a number with too many digits.") from None
    if not isinstance(record, dict):
        raise BadLine('The line is not one JSON object, such as {"name": "Ada", "email": "ada@example.com"}.')
    return record


def _without_repeated_keys(pairs):
    if len(record := dict(pairs)) < len(pairs):
        raise BadLine("The line has the same key twice.")
    return record
