"""Making stored runs unreadable, as a newer release or a damaged database would."""

import json
from uuid import uuid4

from django.db import connection, transaction


def _with_unknown_option(text):
    assert '"max_attempts":' in text, "give the workflow a max_attempts that is not the default"
    return text.replace('"max_attempts":', '"from_a_later_release":true,"max_attempts":')


def _with_later_version(text):
    stored = json.loads(text)
    return json.dumps({**stored, "version": stored["version"] + 100})


_GARBAGE = '{"cut off'
_EDITS = {
    "unknown option": _with_unknown_option,
    "later version": _with_later_version,
    "broken definition": lambda text: _GARBAGE,
}
NEWER = ["unknown option", "later version"]
DEFINITIONS = list(_EDITS)
BROKEN = ["broken definition", "broken state"]


def _execute(sql, *parameters):
    with connection.cursor() as cursor:
        cursor.execute(sql, parameters)
        return cursor.fetchone()[0] if cursor.description else None


def stored_definition(run_id):
    digest = _execute("SELECT definition FROM queuety_run WHERE id = %s", run_id)
    return _execute("SELECT text FROM queuety_value WHERE run_id = %s AND digest = %s", run_id, digest)


@transaction.atomic
def spoil(run_id, how):
    """Make a root run unreadable in one of the ways of NEWER and BROKEN. Returns a function that mends it."""
    if how == "broken state":
        state = _execute("SELECT state FROM queuety_run WHERE id = %s", run_id)
        _execute("UPDATE queuety_run SET state = %s WHERE id = %s", _GARBAGE, run_id)
        return lambda: _execute("UPDATE queuety_run SET state = %s WHERE id = %s", state, run_id)
    text, old = stored_definition(run_id), _execute("SELECT definition FROM queuety_run WHERE id = %s", run_id)
    new = uuid4().hex  # or a process that has read the old text would go on using it
    page = "WHERE run_id = %s AND digest = %s"
    _execute(f"UPDATE queuety_value SET digest = %s, text = %s {page}", new, _EDITS[how](text), run_id, old)
    _execute("UPDATE queuety_run SET definition = %s WHERE id = %s OR root_id = %s", new, run_id, run_id)
    return lambda: _execute(f"UPDATE queuety_value SET text = %s {page}", text, run_id, new)


def says_why(notice, how):
    return ("newer" if how in NEWER else "read") in (notice or "")
