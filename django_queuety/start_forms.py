"""Turning a workflow's form into a start state, for the admin and the command line."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

from django import forms
from django.core.files import File
from django.core.files.storage import default_storage
from django.db.models import Model, QuerySet
from django.http import QueryDict
from django.utils.datastructures import MultiValueDict

from queuety_celery.errors import UsageError

_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), "true") | dict.fromkeys(("false", "no", "off", "0"), "false")


def content_digest(file: "File[bytes]") -> str:
    digest = hashlib.sha256()
    for chunk in file.chunks():
        digest.update(chunk)
    file.seek(0)
    return digest.hexdigest()[:32]


@contextmanager
def start_state(form: forms.Form, *, shares_files: bool = False) -> Iterator[dict[str, Any]]:
    """For a valid form. Its files are saved to the default storage, and deleted again if the block raises.

    With `shares_files` the same file gives the same state, as an idempotency key and `overlap` need.
    """
    saved: list[str] = []

    def storable(value: Any) -> Any:
        if isinstance(value, Model):
            return value.pk
        if isinstance(value, File):
            folder = content_digest(value) if shares_files else uuid4().hex
            name = default_storage.generate_filename(f"queuety/{folder}/{Path(value.name or 'file').name}")
            # A save that was cut short has left a smaller one.
            if shares_files and default_storage.exists(name) and default_storage.size(name) == value.size:
                return name
            saved.append(default_storage.save(name, value))
            return saved[-1]
        return list(map(storable, value)) if isinstance(value, QuerySet | list | tuple) else value

    try:
        yield {name: storable(value) for name, value in form.cleaned_data.items()}
    except Exception:
        for name in saved:
            default_storage.delete(name)
        raise


@contextmanager
def state_from_params(form_class: type[forms.Form], params: Iterable[str]) -> Iterator[dict[str, Any]]:
    """For texts of the form NAME=VALUE. A field that is left out has the value with which the admin shows it."""
    blank, data, files = form_class(), QueryDict(mutable=True), MultiValueDict[str, Any]()
    inputs = {f"{name}{end}": field for name, field in blank.fields.items() for end in _input_endings(field)}
    inputs = {name: field for name, field in inputs.items() if not field.disabled}
    with ExitStack() as stack:
        for param in params:
            name, equals, text = param.partition("=")
            if not equals or name not in inputs:
                known = ", ".join(inputs) or "none"
                raise UsageError(f"--param takes NAME=VALUE, and {name!r:.80} is no name of the form. It has: {known}.")
            field, key = inputs[name], blank.add_prefix(name)
            if (key in data or key in files) and not getattr(field.widget, "allow_multiple_selected", False):
                raise UsageError(f"--param {name} is given twice, and takes one value.")
            if isinstance(field, forms.FileField):
                files.appendlist(key, stack.enter_context(_opened(name, text)))
            else:
                data.appendlist(key, _as_flag(name, text) if isinstance(field, forms.BooleanField) else text)
        for key, initial in _initial_inputs(blank):
            if initial is not None and key not in data and key not in files:
                data.setlist(key, list(initial) if isinstance(initial, list | tuple) else [initial])
        if not (form := form_class(data, files)).is_valid():
            problems = (f"{name}: {' '.join(map(str, errors))}" for name, errors in form.errors.items())
            raise UsageError(f"Nothing was started. {' '.join(problems).replace('__all__: ', '')}")
        yield stack.enter_context(start_state(form, shares_files=True))


def _input_endings(field: forms.Field) -> list[str]:
    """A field such as `SplitDateTimeField` reads several inputs, and would ignore one of its own name."""
    return list(getattr(field.widget, "widgets_names", [""]))


def _initial_inputs(blank: forms.Form) -> Iterator[tuple[str, Any]]:
    for bound in blank:
        value, widget = bound.value(), bound.field.widget
        if not isinstance(widget, forms.MultiWidget):
            yield bound.html_name, value
        elif value is not None:
            parts = value if isinstance(value, list | tuple) else widget.decompress(value)
            yield from zip((bound.html_name + end for end in _input_endings(bound.field)), parts or (), strict=False)


def _as_flag(name: str, text: str) -> str:
    """A checkbox would take "no" and "0" for ticked."""
    if text.lower() not in _TRUTH:
        raise UsageError(f"--param {name} is true or false, not {text!r:.80}.")
    return _TRUTH[text.lower()]


def _opened(name: str, path: str) -> "File[bytes]":
    try:
        return File(Path(path).open("rb"), Path(path).name)
    except OSError as error:
        raise UsageError(f"--param {name}: {path} cannot be read: {error.strerror}.") from error
