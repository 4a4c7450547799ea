"""The contacts app of the test site, through its views."""

import json
from codecs import BOM_UTF8
from pathlib import Path
from unittest import mock

import pytest
from django.contrib.auth.models import User
from django.core.files.uploadedfile import SimpleUploadedFile
from django.test import Client
from django.urls import reverse

from django_queuety.pruning import delete_runs
from django_queuety.testing import drain
from queuety_celery import retry_workflow, workflow_status
from testproject.contacts import lines, views, workflows
from testproject.contacts.models import Contact, Upload

from ..support.admin import text, words

START = "/contacts/"
PEOPLE = [("Zoë Ñandú", "zoe@example.com"), ("李\u2028明 🙂", "li@example.com"), ("Ada", "ada@example.com")]


def line_of(name, email="someone@example.com"):
    return json.dumps({"name": name, "email": email}, ensure_ascii=False).encode() + b"\n"


CLEAN = b"".join(line_of(*person) for person in PEOPLE)


@pytest.fixture(autouse=True)
def _logged_in_with_short_pages(db, client, settings, tmp_path, monkeypatch):
    settings.MEDIA_ROOT = tmp_path
    monkeypatch.setattr(lines, "LINES_PER_PAGE", 2)
    client.force_login(User.objects.create_user("owner"))


def post(client, data):
    return client.post(START, {"file": SimpleUploadedFile("people.jsonl", data)})


def imported(client, data):
    address = post(client, data).url
    drain()
    return address


def saved():
    return list(Contact.objects.order_by("pk").values_list("name", "email"))


def report(client, address):
    return list(map(json.loads, client.get(f"{address}report/").getvalue().splitlines()))


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(CLEAN, id="clean"),
        pytest.param(BOM_UTF8 + CLEAN, id="bom"),
        pytest.param(BOM_UTF8 + b"\n" + CLEAN, id="bom on a blank line"),
        pytest.param(CLEAN.replace(b"\n", b"\r\n"), id="crlf"),
        pytest.param(b"\n" + CLEAN.replace(b"\n", b"\n\n \t\n\r\n\n"), id="pages of blank lines"),
        pytest.param(CLEAN.rstrip(), id="no final newline"),
    ],
)
def test_a_file_imports_alike_however_it_was_saved(client, data):
    assert "completed Imported: 3. Bad lines: 0." in text(client, imported(client, data))
    assert saved() == PEOPLE


BAD_LINES = {
    "latin-1": ('{"name": "Zoë", "email": "z@example.com"}\n'.encode("latin-1"), "not UTF-8"),
    "huge": (line_of("x" * 3_000_000), "longer than 10,000 bytes"),
    "huge and blank at first": (b" " * 20_000 + line_of("x"), "longer than 10,000 bytes"),
    "one byte too long": (line_of("x").rjust(10_001), "longer than 10,000 bytes"),
    "cut short": (b'{"name": "Bo",\n', "not one JSON object"),
    "a list": (b"[1]\n", "not one JSON object"),
    "deep": (b"[" * 9998 + b"\n", "The line is n"),  # too deep or unfinished, by the version of Python
    "long number": (b"9" * 5000 + b"\n", "too many digits"),
    "repeated key": (b'{"name": "A", "name": "B", "email": "a@example.com"}\n', "same key twice"),
    "missing key": (b'{"name": "Bo"}\n', '"email" is missing'),
    "not text": (line_of(["Bo"]), "name: The value must be a string"),
    "nul": (line_of("B\0o"), "NUL"),
    "surrogate": (rb'{"name": "\ud800", "email": "a@example.com"}' + b"\n", "surrogate"),
    "long name": (line_of("x" * 101), "name: Ensure this value has at most 100 characters"),
    "address": (line_of("Bo", "nowhere"), "email: Enter a valid email address"),
}


@pytest.mark.parametrize(("bad", "problem"), BAD_LINES.values(), ids=BAD_LINES)
def test_a_bad_line_fails_alone_and_is_reported_with_its_number(client, bad, problem):
    address = imported(client, CLEAN + b"\n" + bad + CLEAN + bad)
    assert saved() == PEOPLE * 2
    found = report(client, address)
    assert [(one["line"], problem in one["problem"]) for one in found] == [(5, True), (9, True)]
    assert f"Imported: 6. Bad lines: 2. Line Problem Text 5 {found[0]['problem']}" in text(client, address)


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        *(pytest.param(CLEAN.decode().encode(name), "UTF-16", id=name) for name in ("utf-16", "utf-16-be", "utf-32")),
        pytest.param(CLEAN.replace(b"\n", b"\r"), "CR alone", id="cr"),
        pytest.param(b"", "empty", id="empty"),
    ],
)
def test_the_form_refuses_a_file_that_has_no_readable_line(client, data, problem):
    assert problem in words(post(client, data).content.decode())
    assert not Upload.objects.exists()


def test_a_users_text_stays_text(client):
    markup = "</code><b>=1+1</b> {{ run }}"
    address = imported(client, markup.encode())
    assert "&lt;/code&gt;&lt;b&gt;=1+1&lt;/b&gt; {{ run }}" in client.get(address).content.decode()
    assert report(client, address)[0]["text"] == markup
    assert client.get(f"{address}report/")["Content-Disposition"].startswith("attachment")


def test_only_its_owner_sees_an_import(client, admin_client):
    address = imported(client, b"private\n")
    for page in (address, f"{address}report/"):
        assert b"private" in client.get(page).getvalue()
        assert admin_client.get(page).status_code == 404
        assert Client().get(page).url.startswith(reverse("admin:login"))
    assert post(Client(), CLEAN).url.startswith(reverse("admin:login"))
    assert Upload.objects.count() == 1


def test_the_page_refreshes_until_the_import_ends(client):
    address = post(client, CLEAN).url
    assert b'http-equiv="refresh"' in client.get(address).content
    drain()
    assert b'http-equiv="refresh"' not in client.get(address).content
    assert workflow_status(Upload.objects.get().run_id).progress.estimated_total == 3


def test_the_page_has_the_first_bad_lines_and_the_download_has_all(client, monkeypatch):
    monkeypatch.setattr(views, "LINES_ON_THE_PAGE", 2)
    address = imported(client, b"one\ntwo\nthree\n")
    assert "The first 2 bad lines" in text(client, address)
    assert "three" not in text(client, address)
    assert [one["text"] for one in report(client, address)] == ["one", "two", "three"]


def test_an_unforeseen_error_fails_one_line_and_its_message_is_not_shown(client):
    def parse(data, upload_id):
        if b"Ada" in data:
            raise RuntimeError("an internal detail")
        return lines.parse_contact(data, upload_id)

    with mock.patch.object(workflows, "parse_contact", parse):
        address = imported(client, CLEAN)
    assert sorted(saved()) == sorted(PEOPLE[:2])
    assert [(one["line"], one["problem"]) for one in report(client, address)] == [(3, "The line could not be saved.")]


def test_an_import_whose_file_cannot_be_read_says_so_and_can_be_retried(client, tmp_path):
    address = post(client, CLEAN).url
    upload = Upload.objects.get()
    moved = Path(upload.file.path).rename(tmp_path / "elsewhere")
    drain()
    assert "stopped before the end" in text(client, address)
    assert str(tmp_path) not in text(client, address)
    moved.rename(upload.file.path)
    retry_workflow(upload.run_id)
    drain()
    assert saved() == PEOPLE


def test_a_file_of_another_format_stops_at_the_limit_of_bad_lines(client, monkeypatch):
    monkeypatch.setattr(lines, "LINES_PER_PAGE", 2000)
    assert "more than 10000 lines are bad" in text(client, imported(client, b"Ada,ada@example.com\n" * 30_000))
    assert workflow_status(Upload.objects.get().run_id).progress.total < 30_000


def test_a_pruned_import_is_not_found(client):
    address = imported(client, CLEAN)
    delete_runs([Upload.objects.get().run_id])
    assert client.get(address).status_code == 404
