"""Turning a workflow's form into a start state, for the admin and the command line."""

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


@contextmanager
def start_state(form: forms.Form) -> Iterator[dict[str, Any]]:
    """For a valid form. Its files are saved to the default storage, and deleted again if the block raises."""
    saved: list[str] = []

    def storable(value: Any) -> Any:
        if isinstance(value, Model):
            return value.pk
        if isinstance(value, File):
            name = default_storage.generate_filename(f"queuety/{uuid4().hex}/{Path(value.name or 'file').name}")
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
    with ExitStack() as stack:
        for param in params:
            name, equals, text = param.partition("=")
            if not equals or name not in blank.fields:
                known = ", ".join(blank.fields) or "none"
                raise UsageError(f"--param takes NAME=VALUE, and {name!r:.80} is no name of the form. It has: {known}.")
            field = blank.fields[name]
            if (name in data or name in files) and not getattr(field.widget, "allow_multiple_selected", False):
                raise UsageError(f"--param {name} is given twice, and takes one value.")
            if isinstance(field, forms.FileField):
                files.appendlist(name, stack.enter_context(_opened(name, text)))
            else:
                data.appendlist(name, _as_flag(name, text) if isinstance(field, forms.BooleanField) else text)
        for name in blank.fields.keys() - data.keys() - files.keys():
            if (initial := blank[name].value()) is not None:
                data.setlist(name, initial if isinstance(initial, list) else [initial])
        if not (form := form_class(data, files)).is_valid():
            problems = (f"{name}: {' '.join(map(str, errors))}" for name, errors in form.errors.items())
            raise UsageError(f"Nothing was started. {' '.join(problems).replace('__all__: ', '')}")
        yield stack.enter_context(start_state(form))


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
