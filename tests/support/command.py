"""Calling `manage.py queuety` in this process."""

import io
import json
from types import SimpleNamespace

from django.core.management import CommandError, call_command


def queuety(*arguments, stderr=None):
    out, err = io.StringIO(), stderr or io.StringIO()
    result = SimpleNamespace(code=0, error=None)
    try:
        call_command("queuety", *arguments, stdout=out, stderr=err)
    except CommandError as error:
        result.code, result.error = error.returncode, str(error)
    result.out, result.err = out.getvalue(), err.getvalue()
    return result


def as_json(*arguments):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(queuety(*arguments, "--json").out, parse_constant=refuse)
