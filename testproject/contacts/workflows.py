"""Importing an uploaded file of any size: each good line exactly once, and each bad one with its own error."""

from queuety_celery import ForEachMode, paged, workflow

from .lines import BadLine, estimate_lines, parse_contact, read_lines
from .models import Contact

MAX_BAD_LINES = 10_000


def save_contacts(state, lines):
    contacts, errors = [], []
    for line in lines:
        try:
            contacts.append(parse_contact(line["data"], state["upload_id"]))
            errors.append(None)
        except BadLine as error:
            errors.append(error)
    Contact.objects.bulk_create(contacts)
    return errors


import_contacts = workflow("import_contacts").for_each(
    paged(read_lines, total=estimate_lines),
    save_contacts,
    chunk_size=500,
    atomic=True,
    keep_results=False,
    mode=ForEachMode.ALL_SETTLED,
    max_failures=MAX_BAD_LINES,
)
