"""Reading a CSV file as people save it: finding its header, and then a page of its records at a time."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice, zip_longest
from typing import IO, NamedTuple

import chardet

from queuety_celery.errors import PermanentError
from queuety_celery.values.csv_row import CsvRow

MAX_RECORD_LENGTH = 100_000  # in characters; the csv module takes no cell of over 131,072
MAX_COLUMNS = 1000
_MAX_TITLE_ROWS = 100
_ROWS_TO_MEASURE = 100
_ROWS_PER_PAGE = 5000
_PAGE_LENGTH = 1_000_000
_SAMPLE_BYTES = 64 * 1024
_DELIMITERS = ",;\t"
# Unicode, and the code pages in which Excel saves "CSV".
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *(f"cp{number}" for number in (874, 932, 949, 950, *range(1250, 1258))),
    "gb18030",
    "mac-roman",
)
# A few accented letters fit several code pages, of which this is by far the commonest.
_ODDS = {"Windows-1252": 3}
_BETWEEN_CELLS = re.compile(rb"[,;\t\r\n]")
_HINT = re.compile(r"sep=[,;\t]+\s*", re.IGNORECASE)  # a first line that tells Excel the delimiter
_NO_CSV = "The file is no CSV. Save it as CSV UTF-8, and not as a workbook, an archive or any other format."


class InvalidCsv(PermanentError):
    """The file cannot be read on. The message is for the person who made it, and quotes none of its records."""


class Cursor(NamedTuple):
    """All that it takes to read on in a file."""

    encoding: str
    delimiter: str
    has_padding: bool  # a space after each delimiter, as people type it
    columns: Sequence[str]
    position: int  # from `TextIOWrapper.tell`
    line: int  # the last that has been read
    width: int = 0  # the most cells that a record may have, with the empty ones that pad it


class _Records:
    """Owns the place in one text, and the record that is being read."""

    def __init__(self, text: IO[str], cursor: Cursor) -> None:
        text.seek(cursor.position)
        self.line = cursor.line
        self.length = 0  # of all that it has read
        self.record = ""  # as the file has it
        self._text = text
        self._first_line = 0
        self._is_at_end = False
        self._reader = csv.reader(
            self._lines(), delimiter=cursor.delimiter, skipinitialspace=cursor.has_padding, strict=True
        )

    def _lines(self) -> Iterator[str]:
        while line := self._text.readline(MAX_RECORD_LENGTH + 1):
            self.line, self.length, self.record = self.line + 1, self.length + len(line), self.record + line
            if len(self.record) > MAX_RECORD_LENGTH:
                raise InvalidCsv(
                    f"The record at line {self._first_line:,} is longer than {MAX_RECORD_LENGTH:,} characters. "
                    "It may have a quote that is never closed."
                )
            yield line.removeprefix("\ufeff") if self.line == 1 else line
        self._is_at_end = True

    def __iter__(self) -> Iterator[tuple[int, list[str] | None]]:
        """Each that is not empty, with its first line. One line whose quotes are wrong has no cells."""
        while True:
            self._first_line, self.record = self.line + 1, ""
            try:
                cells = next(self._reader, None)
            except csv.Error:
                # Nothing tells where the next record begins, if this one has run past its line.
                if self.line > self._first_line or self._is_at_end:
                    raise InvalidCsv(
                        f"The record at line {self._first_line:,} has a quote that is not closed."
                    ) from None
                yield self._first_line, None
                continue
            if cells is None:
                return
            if any(map(str.strip, cells)):
                yield self._first_line, cells


@contextmanager
def _as_text(file: IO[bytes], encoding: str) -> Iterator[IO[str]]:
    text = io.TextIOWrapper(file, encoding, newline="")
    try:
        yield text
    except UnicodeError:
        raise InvalidCsv(f"Some of the file is not in the encoding {encoding}. Save it as CSV UTF-8.") from None
    finally:
        text.detach()


def _sample(file: IO[bytes]) -> bytes:
    """The cells that are not ASCII in the first block that has any, which may come late. Only they show an encoding."""
    file.seek(0)
    while block := file.read(_SAMPLE_BYTES) + file.readline(_SAMPLE_BYTES):
        if b"\0" in block:
            return block
        if not block.isascii():
            return b" ".join(dict.fromkeys(cell for cell in _BETWEEN_CELLS.split(block) if not cell.isascii()))
    return b""


def _likeliest_encoding(sample: bytes) -> str | None:
    guesses = chardet.detect_all(sample, include_encodings=_ENCODINGS, prefer_superset=True, ignore_threshold=True)
    return max(guesses, key=lambda guess: guess["confidence"] * _ODDS.get(guess["encoding"] or "", 1))["encoding"]


def find_header(file: IO[bytes], required: Sequence[str], encoding: str | None) -> Cursor:
    """The header is the first row that has all the required columns, with the delimiter that gives it the most."""
    if not (encoding := encoding or _likeliest_encoding(_sample(file))):
        raise InvalidCsv(_NO_CSV)
    wanted, found = {_plain(name): name for name in required}, list[Cursor]()
    with _as_text(file, encoding) as text:
        text.seek(0)
        if "\0" in text.read(_SAMPLE_BYTES // 16):
            raise InvalidCsv(_NO_CSV)
        text.seek(0)
        hint = _HINT.fullmatch(text.readline(_SAMPLE_BYTES).removeprefix("\ufeff"))
        position, line = (text.tell(), 1) if hint else (0, 0)
        for delimiter in _DELIMITERS:
            found += _candidates(text, Cursor(encoding, delimiter, True, (), position, line), set(wanted))
    if not found:
        raise InvalidCsv("The file is empty, or the quotes in its first row are wrong.")
    best = min(found, key=lambda own: (len(wanted.keys() - map(_plain, own.columns)), own.line, -len(own.columns)))
    if missing := [name for plain, name in wanted.items() if plain not in map(_plain, best.columns)]:
        raise InvalidCsv(f"The file's header lacks the column{'s' * (len(missing) > 1)} {', '.join(missing)}.")
    names = _column_names(best.columns, wanted)
    with _as_text(file, encoding) as text:
        return best._replace(columns=names, width=max(len(best.columns), _padded_width(text, best)))


def _padded_width(text: IO[str], header: Cursor) -> int:
    """Some programs end each record with a delimiter, but not the header. One record alone does not show that."""
    widths = []
    with suppress(InvalidCsv):  # the page that has the fault reports it
        for _, cells in islice(_Records(text, header), _ROWS_TO_MEASURE):
            widths += [len(cells)] if cells else []
    return min(widths) if len(widths) > 1 else 0


def _plain(name: str) -> str:
    return name.strip().casefold()


def _candidates(text: IO[str], start: Cursor, wanted: set[str]) -> Iterator[Cursor]:
    """The first rows, up to one that has all the wanted columns."""
    records = _Records(text, start)
    with suppress(InvalidCsv):  # with another delimiter the quotes may be right
        for _, cells in islice(records, _MAX_TITLE_ROWS + 1):
            if cells is not None:
                has_padding = len(cells) > 1 and not re.search(f"{start.delimiter}(?! )", records.record)
                yield start._replace(has_padding=has_padding, columns=cells, position=text.tell(), line=records.line)
            if wanted <= set(map(_plain, cells or ())):  # with none wanted, only the first row can be the header
                return


def _column_names(cells: Sequence[str], wanted: dict[str, str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    while not names[-1]:
        names.pop()
    if len(names) > MAX_COLUMNS:
        raise InvalidCsv(f"The file has more than {MAX_COLUMNS:,} columns.")
    names = [wanted.get(_plain(name), name or f"column {number}") for number, name in enumerate(names, 1)]
    repeated, count = Counter(map(_plain, names)).most_common(1)[0]
    if count > 1:
        raise InvalidCsv(f"The file's header has the column {repeated!r:.80} more than once.")
    return names


def read_page(file: IO[bytes], cursor: Cursor) -> tuple[list[CsvRow], Cursor | None]:
    rows = []
    with _as_text(file, cursor.encoding) as text:
        records = _Records(text, cursor)
        for line, cells in records:
            rows.append(_row(cursor, cells, line))
            if len(rows) >= _ROWS_PER_PAGE or records.length >= _PAGE_LENGTH:
                return rows, cursor._replace(position=text.tell(), line=records.line)
    return rows, None


def _row(header: Cursor, cells: list[str] | None, line: int) -> CsvRow:
    columns, problem = header.columns, None
    if cells is None:
        cells, problem = [], f"Line {line:,} has text right after a closing quote. Double each quote inside a cell."
    # A stray delimiter shifts the cells after it, and the one that it pushes out may well be empty.
    elif len(cells) > header.width or any(map(str.strip, cells[len(columns) :])):
        problem = (
            f"Line {line:,} has {len(cells):,} cells, and the header has {len(columns):,}. "
            "Put quotes around any cell that holds the delimiter."
        )
    return CsvRow(zip_longest(columns, cells[: len(columns)], fillvalue=""), line, problem)
