"""`csv_rows`: a file as people, Windows and spreadsheets save it gives the same rows, or says what is wrong."""

import copy
import csv
import io
import zipfile
from collections import Counter, OrderedDict
from contextlib import suppress

import pytest
from django.core.files.base import ContentFile
from django.core.files.storage import InMemoryStorage, default_storage
from hypothesis import given
from hypothesis import strategies as st

from django_queuety import csv_reading, csv_source
from django_queuety.csv_reading import InvalidCsv, find_header, read_page
from django_queuety.sources import csv_rows
from django_queuety.testing import drain
from queuety_celery import END, DefinitionError, ReadOnlyState, retry_failed, workflow, workflow_branches
from testproject.contacts.models import Upload

from ..support.admin import text, url
from ..support.big_inputs import SETTLED, counts
from ..support.invariants import check_invariants
from ..support.runs import run

PEOPLE = [
    {"name": "José García", "email": "jose@example.com", "zip": "01234"},
    {"name": 'Müller, Zoë "Z"; Köln', "email": "zoe@example.com", "zip": ""},
    {"name": "Hélène\nCôté", "email": "helene@example.com", "zip": "1e5"},
]
COLUMNS = ["email", "name"]


def written(rows=PEOPLE, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows([list(rows[0]), *(row.values() for row in rows)])
    return out.getvalue()


CLEAN = written()


def read(data, columns=COLUMNS, encoding=None):
    file = io.BytesIO(data.encode() if isinstance(data, str) else data)
    cursor, rows = find_header(file, columns, encoding), []
    while cursor:
        page, cursor = read_page(file, cursor)
        rows += page
    return rows


@pytest.fixture(autouse=True)
def _short_pages(monkeypatch, settings, tmp_path):
    monkeypatch.setattr(csv_reading, "_ROWS_PER_PAGE", 2)
    settings.MEDIA_ROOT = tmp_path


VARIANTS = {
    "clean": CLEAN,
    "CSV": CLEAN.encode("cp1252"),
    "CSV UTF-8": CLEAN.encode("utf-8-sig"),
    "Unicode Text": written(delimiter="\t").encode("utf-16"),
    "big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "semicolons": written(delimiter=";"),
    "a hint for Excel": "sep=;\r\n" + written(delimiter=";"),
    "all quoted": written(quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "LF": CLEAN.replace("\r\n", "\n"),
    "CR": CLEAN.replace("\r\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "titles": 'Contacts, "2030"\r\n,,\r\nname list;\r\n\r\n' + CLEAN,
    "empty rows": CLEAN.replace("\r\n", "\r\n\r\n,,\r\n , \r\n"),
    "empty columns": CLEAN.replace("\r\n", ",,\r\n"),
    "a delimiter after each record": CLEAN.replace("\r\n", ",\r\n").replace("zip,", "zip"),
    "a loud header": CLEAN.replace("name,email", " NAME ,Email ", 1),
}


@pytest.mark.parametrize("data", VARIANTS.values(), ids=VARIANTS)
def test_it_gives_the_same_rows_however_it_was_saved(data):
    assert read(data) == PEOPLE


@pytest.mark.parametrize(
    ("name", "code_page"),
    [
        ("Ольга Смирнова", "cp1251"),
        ("Γιώργος Παπαδόπουλος", "cp1253"),
        ("佐藤花子", "cp932"),
        ("김민준 이서연 박지훈", "cp949"),
    ],
)
@pytest.mark.parametrize("encoding", [None, "utf-8", "utf-16"])
def test_other_scripts_are_read_as_excel_saves_them(name, code_page, encoding):
    rows = [{"name": name, "email": f"user{number}@example.com"} for number in range(20)]
    assert read(written(rows).encode(encoding or code_page)) == rows


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_the_first_character_that_is_not_ascii_may_come_late(monkeypatch, encoding):
    monkeypatch.setattr(csv_reading, "_ROWS_PER_PAGE", 5000)
    rows = [*[{"name": "Ann", "email": "ann@example.com", "zip": ""}] * 20_000, *PEOPLE]
    assert read(written(rows).encode(encoding)) == rows


NAMES_BY_CODE_PAGE = [
    ("cp1252", "Hélène"),
    ("mac-roman", "José Müller,François Lefèvre,Søren Åberg,Käthe Weiß"),
    ("cp1252", "Niccolò Rossi,Luca Calì,Noè Fabbri"),
    ("cp1252", "Søren Ås,Bjørn Næss,£5,Zoë O’Brien"),  # noqa: RUF001
    ("cp1250", "Łukasz Wiśniewski,Małgorzata Dąbrowska,Paweł Wójcik"),
    ("cp1250", "Jiří Dvořák,Zdeněk Černý,Tomáš Kučera"),
    ("cp1250", "Győző Szűcs,László Nagy,Erzsébet Kővári"),
    ("cp1254", "Ayşe Yılmaz,İstanbul,Gökhan Çelik,Eskişehir,Şükrü Aydın,Muğla"),  # noqa: RUF001
    ("cp1257", "Jonas Žukauskas,Rūta Kazlauskienė,Eglė Petrauskaitė"),
    ("cp1251", "Иван Петров"),
    ("cp932", "山田 太郎,佐藤 花子"),
    ("cp950", "陳怡君,臺北市,張家豪,高雄縣"),
    ("cp874", "สมชาย ใจดี,กรุงเทพมหานคร"),
]


@pytest.mark.parametrize(("code_page", "names"), NAMES_BY_CODE_PAGE, ids=[own[0] for own in NAMES_BY_CODE_PAGE])
def test_a_code_page_is_told_from_a_few_names_among_many_plain_rows(code_page, names):
    rows = [{"name": name, "email": "someone@example.com"} for name in ["John Smith"] * 300 + names.split(",")]
    assert read(written(rows).encode(code_page)) == rows


def test_an_encoding_can_be_named():
    assert read("name,email\nAyşe Yılmaz,a".encode("cp1254"), encoding="cp1254")[0]["name"] == "Ayşe Yılmaz"  # noqa: RUF001
    assert read(CLEAN.encode("utf-8-sig"), encoding="utf-8") == PEOPLE


def test_a_row_has_the_line_at_which_it_starts_and_one_that_is_wrong_is_marked_alone():
    rows = read('Title\n\nname,email,,note\n"a\nb",1\n\nSmith, J,2,,x\n"Jo "J" Doe",3\n x ,4,5,6\n')
    assert [(row.line, row.problem and row.problem[:20]) for row in rows] == [
        (4, None),
        (7, "Line 7 has 5 cells, "),
        (8, "Line 8 has text righ"),
        (9, None),
    ]
    assert rows[0] == {"name": "a\nb", "email": "1", "column 3": "", "note": ""} and rows[3]["name"] == " x "


@pytest.mark.parametrize(("header_end", "record_end"), [("", ""), (",,", ",,"), ("", ",")])
def test_a_stray_delimiter_fails_its_record_even_if_the_last_cell_is_empty(header_end, record_end):
    records = ["Lee, Ann,ann@example.com,", "Bo,bo@example.com,", "Cy,cy@example.com,123"]
    rows = read(f"name,email,phone{header_end}\n" + "".join(f"{record}{record_end}\n" for record in records))
    assert [row.problem and row.problem[:10] for row in rows] == ["Line 2 has", None, None]
    assert read("name,email,phone\n" + records[0])[0].problem


def test_with_no_columns_named_the_header_is_the_first_row_or_else_the_file_is_refused():
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        rows = read(VARIANTS["a hint for Excel"].encode(encoding), [])
        assert (rows, rows[0].line) == (PEOPLE, 3)
    with pytest.raises(InvalidCsv, match="the quotes in its first row are wrong"):
        read('"first" name,email\nAnn,a\nBo,b\n', [])


def test_spaces_that_were_typed_after_each_comma_are_left_out():
    assert read('name, email\n"Lee, Ann", "a,b"\nBo, c') == [
        {"name": "Lee, Ann", "email": "a,b"},
        {"name": "Bo", "email": "c"},
    ]


@pytest.mark.parametrize("columns", [COLUMNS, []])
def test_a_header_may_have_both_quotes_and_spaces(columns):
    assert read('"name", "email", "town, state"\n"Ann", "a", "b, c"', columns) == [
        {"name": "Ann", "email": "a", "town, state": "b, c"}
    ]
    assert read('name,email,"town, state"\nAnn, a,b', columns)[0]["email"] == " a"


def a_workbook():
    with zipfile.ZipFile(out := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sheet1.xml", CLEAN)
    return out.getvalue()


REFUSED = {
    "empty": (b"", "is empty"),
    "a workbook": (a_workbook(), "is no CSV"),
    "JSON": ('[{"name": "Ann", "email": "a"}]', "lacks the columns email, name"),
    "a missing column": ("Contacts\nname;mail\nAnn;a", "lacks the column email"),
    "a repeated column": ("name,email,Name\n", "the column 'name' more than once"),
    "too many columns": (",".join([*COLUMNS, *map(str, range(999))]), "more than 1,000 columns"),
    "a quote to the end": ('name,email\nAnn,a\n"Bo,b\nCy,c\n', "line 3 has a quote that is not closed"),
    "a quote in the last line": ('name,email\nAnn,"a', "line 2 has a quote that is not closed"),
    "a quote up to the next": ('name,email\n"Bo,b\n"Cy",c\n', "line 2 has a quote that is not closed"),
    "a quote in a long file": ('name,email\n"Bo,b\n' + "Cy,c\n" * 30_000, "line 2 is longer than 100,000"),
    "a long line": ("name,email\n" + "x" * 200_000, "line 2 is longer than 100,000"),
    "two encodings": (CLEAN.encode("utf-8-sig") + b"a,b\n" * 20_000 + b"\xe9,c", "Some of the file is not"),
}


@pytest.mark.parametrize(("data", "message"), REFUSED.values(), ids=REFUSED)
def test_what_cannot_be_read_names_its_cause(monkeypatch, data, message):
    monkeypatch.setattr(csv_reading, "_ROWS_PER_PAGE", 5000)
    with pytest.raises(InvalidCsv, match=message):
        read(data)


CELLS = st.text(st.sampled_from(list('ab ,;\t"\r\né李\u2028\x85')), max_size=6)


@given(
    st.lists(st.tuples(CELLS, CELLS), max_size=8),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8-sig", "utf-16"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_the_csv_module_writes_is_read_back(records, delimiter, encoding, quoting):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, quoting=quoting).writerows([COLUMNS, *records])
    rows = read(out.getvalue().encode(encoding))
    assert [tuple(row.values()) for row in rows] == [cells for cells in records if "".join(cells).strip()]


@given(st.binary(max_size=60) | CELLS.map(str.encode), st.booleans())
def test_any_bytes_give_rows_or_a_clear_error(data, has_header):
    with suppress(InvalidCsv):
        rows = read(b"email,name\n" * has_header + data, COLUMNS * has_header)
        assert all(isinstance(cell, str) for row in rows for cell in row.values())


def named_file(state):
    return state["file"]


def field_file(state):
    return Upload(file=state["file"]).file


def describe(state, row, index):
    return [row.line, row["name"]]


def describe_all(state, rows):
    return [describe(state, row, None) for row in rows]


def imported(data, handler=describe, fn=named_file, **options):
    flow = workflow("import").for_each(csv_rows(fn, columns=COLUMNS), handler, **SETTLED, **options)
    return run(flow, {"file": default_storage.save("people.csv", ContentFile(data.encode("utf-16")))})


@pytest.mark.django_db
@pytest.mark.parametrize("options", [{}, {"handler": describe_all, "chunk_size": 3, "atomic": True, "fn": field_file}])
def test_each_record_is_a_branch_and_a_wrong_one_fails_alone_and_at_once(admin_client, options):
    ended = imported("name,email,password\nAnn,a\nLee,Bo,b,<i>\n\nCy,c,hunter2\nDi,d\n", **options)
    assert (counts(ended), ended.progress.estimated_total) == (("completed", 4, 3, 1, 0), 5)
    assert [branch.output for branch in workflow_branches(ended.id)] == [[2, "Ann"], None, [5, "Cy"], [6, "Di"]]
    (failed,) = workflow_branches(ended.id, status="failed")
    assert (failed.item.line, failed.item["name"], failed.error_type, failed.attempts) == (3, "Lee", "InvalidItem", 1)
    page = text(admin_client, url("step", ended.id, 1))
    assert "Cy" in page and "hunter2" not in page
    linked = retry_failed(ended.id)
    drain()
    assert [branch.error_type for branch in workflow_branches(linked)] == ["InvalidItem"]
    check_invariants(strict=True)


@pytest.mark.django_db
def test_a_missing_column_fails_the_run_before_any_row():
    ended = imported("name,mail\nAnn,a\n")
    assert counts(ended)[:2] == ("failed", 0) and "InvalidCsv: The file's header lacks the column email." in ended.error


def unchanged(state, row, index):
    return row


def keep_rows(state, for_each):
    return {"rows": [result["output"] for result in for_each["results"]]}


def rename_the_first(state):
    copy.deepcopy(state["rows"][0])["name"] = "Bo"
    with pytest.raises(ReadOnlyState):
        state["rows"][0]["name"] = "Bo"
    return {"first": state["rows"][0], "copy": copy.deepcopy(state["rows"][0])}


@pytest.mark.django_db
def test_a_row_in_the_state_is_read_only_and_keeps_its_line():
    flow = workflow("import").for_each(csv_rows(named_file), unchanged, reducer=keep_rows).then(rename_the_first)
    state = run(flow, {"file": default_storage.save("people.csv", ContentFile(b"name\nAnn\n"))}).state
    assert [(state[key], state[key].line) for key in ("first", "copy")] == [({"name": "Ann"}, 2)] * 2


class CountingStorage(InMemoryStorage):
    opened = Counter()

    def _open(self, name, mode="rb"):
        self.opened[name] += 1
        return ContentFile(super()._open(name, mode).read())


@pytest.mark.django_db
def test_a_storage_that_downloads_a_file_to_open_it_does_so_once(settings):
    settings.STORAGES = settings.STORAGES | {"default": {"BACKEND": f"{__name__}.CountingStorage"}}
    CountingStorage.opened.clear()
    assert counts(imported("name,email\n" + "Ann,a\n" * 30)) == ("completed", 30, 30, 0, 0)
    assert CountingStorage.opened.total() == 1


def fetch_the_feed(state):
    names = state.get("names", [])
    if "out" in state:
        names = [*names, *(result["output"][1] for result in state["out"]["results"])]
    default_storage.delete("feed.csv")
    default_storage.save("feed.csv", ContentFile(b"name,email\n" + (b"New,a\n" if names else b"Old,a\n") * 3))
    return {"file": "feed.csv", "names": names, "_next_step": END if len(names) > 3 else None}


def go_round(state):
    return {"_next_step": "fetch_the_feed"}


@pytest.mark.django_db
def test_a_file_that_was_kept_open_is_not_taken_for_a_later_one_of_its_name(settings, monkeypatch):
    def read_in_two_processes(bound, state, cursor):
        monkeypatch.setattr(csv_source, "_kept", second if cursor else first)
        try:
            return read_next_page(bound, state, cursor)
        finally:
            monkeypatch.setattr(csv_source, "_kept", first)

    settings.STORAGES = settings.STORAGES | {"default": {"BACKEND": f"{__name__}.CountingStorage"}}
    source, read_next_page = csv_rows(named_file), csv_source.read_page
    first, second = OrderedDict(), OrderedDict()
    monkeypatch.setattr(csv_source, "_kept", first)
    monkeypatch.setattr(csv_source, "read_page", read_in_two_processes)
    ended = run(workflow("feed").then(fetch_the_feed).for_each(source, describe, "out").then(go_round))
    assert ended.state["names"] == ["Old"] * 3 + ["New"] * 3


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: csv_rows(named_file, columns="email"), "columns is a list"),
        (lambda: csv_rows(named_file, columns=["a", "A"]), "of different names"),
        (lambda: csv_rows(named_file, encoding="ansi-ish"), "encoding is a name"),
        (lambda: csv_rows(named_file, encoding="hex"), "encoding is a name"),
        (lambda: workflow("w").for_each(csv_rows(named_file), workflow("child").delay(1)), "a function or a class"),
    ],
)
def test_a_wrong_use_is_refused(build, message):
    with pytest.raises(DefinitionError, match=message):
        build()
