"""Importing an uploaded CSV file of any size: each good row exactly once, and each bad one with its own reason."""

from django.core.exceptions import ValidationError

from django_queuety.sources import csv_rows
from queuety_celery import ForEachMode, PermanentError, workflow

from .models import Contact, Upload


class BadRow(PermanentError):
    """Its message is written for the person who uploaded the file."""


def uploaded_file(state):
    return Upload.objects.get(pk=state["upload_id"]).file


def save_contacts(state, rows):
    upload_id, contacts, reasons = state["upload_id"], [], {}
    for row in rows:
        name, email = row["name"].strip(), row["email"].strip().lower()
        contact = Contact(upload_id=upload_id, line=row.line, name=name, email=email)
        try:
            contact.clean_fields(exclude=["upload"])
            contacts.append(contact)
        except ValidationError as error:
            reasons[row.line] = " ".join(f"{field}: {messages[0]}" for field, messages in error)

    contacts.sort(key=lambda contact: contact.email)  # so that chunks which share addresses do not deadlock
    Contact.objects.bulk_create(contacts, ignore_conflicts=True)
    holders = Contact.objects.filter(email__in=[contact.email for contact in contacts])
    saved = set(holders.values_list("upload_id", "line"))
    taken = "email: Another contact has this address."
    return [None if (upload_id, row.line) in saved else BadRow(reasons.get(row.line, taken)) for row in rows]


import_contacts = workflow("import_contacts").for_each(
    csv_rows(uploaded_file, columns=["name", "email"]),
    save_contacts,
    chunk_size=500,
    atomic=True,
    keep_results=False,
    mode=ForEachMode.ALL_SETTLED,
)
