"""The contacts app of the test site, through its views."""

import csv
import io
from pathlib import Path

import pytest
from django.contrib.auth.models import User
from django.core.files.uploadedfile import SimpleUploadedFile
from django.test import Client
from django.urls import reverse

from django_queuety.pruning import delete_runs
from django_queuety.testing import drain
from queuety_celery import retry_workflow, workflow_branches, workflow_status
from testproject.contacts import views
from testproject.contacts.models import Contact, Upload
from testproject.contacts.workflows import import_contacts

from ..support.admin import text, words

START = "/contacts/"
PEOPLE = [("Zoë Ñandú", "zoe@example.com"), ("Müller, René", "rene@example.com"), ("Ada", "ada@example.com")]
CLEAN = 'name,email\nZoë Ñandú,zoe@example.com\n"Müller, René",rene@example.com\nAda,ada@example.com\n'
TAKEN = "email: Another contact has this address."


@pytest.fixture(autouse=True)
def _logged_in(db, client, settings, tmp_path):
    settings.MEDIA_ROOT = tmp_path
    client.force_login(User.objects.create_user("owner"))


def post(client, data, encoding="utf-8"):
    return client.post(START, {"file": SimpleUploadedFile("people.csv", data.encode(encoding))})


def imported(client, data, encoding="utf-8"):
    address = post(client, data, encoding).url
    drain()
    return address


def saved():
    return list(Contact.objects.order_by("upload", "line").values_list("name", "email"))


def bad_rows(client, address):
    return list(csv.DictReader(io.StringIO(client.get(f"{address}bad-rows/").getvalue().decode("utf-8-sig"))))


def reasons(client, address):
    return {int(row["line"]): row["reason"] for row in bad_rows(client, address)}


@pytest.mark.parametrize(("encoding", "delimiter"), [("utf-8-sig", ","), ("cp1252", ";"), ("utf-16", "\t")])
def test_a_file_imports_alike_however_excel_saved_it(client, encoding, delimiter):
    csv.writer(out := io.StringIO(), delimiter=delimiter).writerows([("Name", "Email"), *PEOPLE])
    assert "completed Imported: 3. Bad rows: 0." in text(client, imported(client, out.getvalue(), encoding))
    assert saved() == PEOPLE


BAD_ROWS = {
    "a duplicate": ("Bo,ada@example.com", TAKEN),
    "a duplicate in capitals": ("Bo, ADA@example.com ", TAKEN),
    "the same row twice": ("Ada,ada@example.com", TAKEN),
    "a long name": ("x" * 101 + ",bo@example.com", "name: Ensure this value has at most 100 characters"),
    "a long address": ("Bo," + "x" * 250 + "@example.com", "email: Ensure this value has at most 254 characters"),
    "no address": ("Bo,nowhere", "email: Enter a valid email address"),
    "too few cells": ("Bo", "email: This field cannot be blank"),
    "too many cells": ("Lee,Bo,bo@example.com", "has 3 cells, and the header has 2"),
    "a wrong quote": ('"Bo" Lee,bo@example.com', "has text right after a closing quote"),
}


@pytest.mark.parametrize(("bad", "reason"), BAD_ROWS.values(), ids=BAD_ROWS)
def test_a_bad_row_fails_alone_and_at_its_first_attempt(client, bad, reason):
    address = imported(client, f"{CLEAN}\n{bad}\nCy,cy@example.com\n")
    assert saved() == [*PEOPLE, ("Cy", "cy@example.com")]
    assert [branch.attempts for branch in workflow_branches(Upload.objects.get().run_id, status="failed")] == [1]
    assert [(line, reason in found) for line, found in reasons(client, address).items()] == [(6, True)]
    page = text(client, address)
    assert "Imported: 4. Bad rows: 1." in page and reason in page


def test_a_nul_fails_its_row_on_every_database(client):
    # One near the start would show the file to be no CSV.
    people = "".join(f"Zoë,{number}@example.com\n" for number in range(4000))
    address = imported(client, f"name,email\n{people}B\0o,bo@example.com\n")
    assert reasons(client, address) == {4002: "name: Null characters are not allowed."}
    assert Contact.objects.count() == 4000


def test_an_address_of_another_chunk_or_another_import_is_a_duplicate(client):
    imported(client, CLEAN)
    people = "".join(f"Someone,{number}@example.com\n" for number in range(600))
    address = imported(client, f"name,email\nOther,zoe@example.com\n{people}Again,0@example.com\n")
    assert reasons(client, address) == {2: TAKEN, 603: TAKEN}
    assert saved() == PEOPLE + [("Someone", f"{number}@example.com") for number in range(600)]


def test_the_download_has_the_rows_own_columns_and_can_be_mended_and_imported(client):
    address = imported(client, "Email;Town;Name\nada@example.com;Bath;Ada\nbo.example.com;Köln;Bö\n")
    response = client.get(f"{address}bad-rows/")
    assert response["Content-Disposition"] == 'attachment; filename="bad-rows.csv"'
    download = response.getvalue().decode()
    assert list(csv.reader(download.removeprefix("\ufeff").splitlines())) == [
        ["line", "email", "Town", "name", "reason"],
        ["3", "bo.example.com", "Köln", "Bö", "email: Enter a valid email address."],
    ]
    imported(client, download.replace("bo.example", "bo@example"))
    assert saved() == [("Ada", "ada@example.com"), ("Bö", "bo@example.com")]


def test_the_page_has_the_first_bad_rows_and_the_download_has_all(client, monkeypatch):
    monkeypatch.setattr(views, "ROWS_ON_THE_PAGE", 2)
    address = imported(client, "name,email\none\ntwo\nthree\n")
    assert "The first 2 bad rows" in text(client, address)
    assert "three" not in text(client, address)
    assert [row["name"] for row in bad_rows(client, address)] == ["one", "two", "three"]


def test_cells_stay_text(client):
    address = imported(client, "name,email\n</td><b>{{ run }}</b>,=1+1\n")
    assert "&lt;/td&gt;&lt;b&gt;{{ run }}&lt;/b&gt;" in client.get(address).content.decode()
    assert [(row["name"], row["email"]) for row in bad_rows(client, address)] == [("</td><b>{{ run }}</b>", "'=1+1")]
    assert "&lt;b&gt;" in client.get(imported(client, "name,email,<b>,<b>\n")).content.decode()


def test_a_file_without_the_columns_says_so(client):
    address = imported(client, "name,phone\nAda,1\n")
    assert "failed The import stopped. The file's header lacks the column email. Imported: 0." in text(client, address)


def test_the_form_refuses_an_empty_file(client):
    assert "empty" in words(post(client, "").content.decode())
    assert not Upload.objects.exists()


def test_the_status_follows_the_import_and_has_none_of_its_text(client):
    address = post(client, CLEAN + "private,private\n").url
    waiting = client.get(f"{address}status/").json()
    assert (waiting["finished"], waiting["progress"]["done"]) == (False, 0)
    assert "Cancel" in text(client, address)
    drain()
    response = client.get(f"{address}status/")
    ended = response.json()
    assert (ended["finished"], ended["progress"]["succeeded"], ended["progress"]["failed"]) == (True, 3, 1)
    assert b"private" not in response.content
    assert "Cancel" not in text(client, address)


def test_cancel_keeps_what_was_imported_and_the_file_can_be_imported_again(client):
    upload = Upload.objects.create(owner=User.objects.get(), file=SimpleUploadedFile("people.csv", CLEAN.encode()))
    upload.run_id = import_contacts.dispatch({"upload_id": upload.pk}, pause_after=2)
    upload.save()
    drain()
    address = f"{START}{upload.pk}/"
    assert client.get(f"{address}cancel/").status_code == 405
    assert client.post(f"{address}cancel/").url == address
    drain()
    assert "cancelled The import stopped before the end of the file. Imported: 2." in text(client, address)
    assert saved() == PEOPLE[:2]
    assert reasons(client, imported(client, CLEAN)) == {2: TAKEN, 3: TAKEN}
    assert saved() == PEOPLE


def test_only_its_owner_sees_or_cancels_an_import(client, admin_client):
    address = post(client, CLEAN).url
    for method, page in [("get", ""), ("get", "status/"), ("get", "bad-rows/"), ("post", "cancel/")]:
        assert getattr(admin_client, method)(address + page).status_code == 404
        assert getattr(Client(), method)(address + page).url.startswith(reverse("admin:login"))
    assert post(Client(), CLEAN).url.startswith(reverse("admin:login"))
    drain()
    assert workflow_status(Upload.objects.get().run_id).status == "completed"


def test_an_unforeseen_error_fails_one_row_and_its_message_is_not_shown(client, monkeypatch):
    def clean_fields(contact, exclude):
        if contact.name == "Ada":
            raise RuntimeError("an internal detail")

    monkeypatch.setattr(Contact, "clean_fields", clean_fields)
    address = imported(client, CLEAN)
    assert saved() == PEOPLE[:2]
    assert reasons(client, address) == {4: "The row could not be saved."}
    assert "internal" not in text(client, address)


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


def test_a_pruned_import_is_not_found(client):
    address = imported(client, CLEAN)
    delete_runs([Upload.objects.get().run_id])
    assert client.get(address).status_code == 404
