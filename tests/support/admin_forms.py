"""Pressing a button as a browser would: with what its own form holds."""

import html
import re
from collections import defaultdict

from .admin import hidden_fields, url, words


def button(client, address, label, **query):
    """The address and the fields that the page's one button with this label would post."""
    found = []
    for form in re.findall(r"<form.*?</form>", client.get(address, query).text, re.DOTALL):
        fields = defaultdict(list)
        for name, value in re.findall(r'type="hidden" name="([^"]*)" value="([^"]*)"', form):
            fields[name].append(html.unescape(value))
        for markup in re.findall(r"<button.*?</button>", form, re.DOTALL):
            if words(markup) == label:
                action = re.search(r'formaction="([^"]*)"', markup) or re.search(r' action="([^"]*)"', form)
                found.append((action[1], dict(fields)))
    (only,) = found
    return only


def change_limits(client, run_id, step, **edits):
    """The page that the user is then shown."""
    page = client.get(url("limits", run_id), {"step": step})
    form = hidden_fields(page) | {field.name: field.value() for field in page.context["form"]}
    return client.post(f"{url('limits', run_id)}?step={step}", form | edits, follow=True)
