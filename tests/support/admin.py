"""Reading the admin's pages in tests."""

import html
import json
import re
from collections import defaultdict
from html.parser import HTMLParser

from django.contrib.auth.models import Permission, User
from django.contrib.messages import get_messages
from django.test import Client
from django.urls import reverse
from django.utils.html import strip_tags

from django_queuety.testing import drain
from queuety_celery import workflow

from . import handlers

BROKEN = {"broken_until": "fixed"}


def url(view, *arguments):
    return reverse(f"admin:django_queuety_workflowrun_{view}", args=arguments)


def words(markup):
    return " ".join(html.unescape(strip_tags(markup.replace("><", "> <"))).split())


def text(client, address, **query):
    response = client.get(address, query)
    assert response.status_code == 200
    return words(response.content.decode())


def links(client, address, **query):
    return [html.unescape(link) for link in re.findall(r'href="([^"]*)"', client.get(address, query).content.decode())]


def field(client, address, name):
    return html.unescape(re.search(rf'name="{name}" value="([^"]*)"', client.get(address).content.decode())[1])


def listed(client, **query):
    return [run.pk for run in client.get(url("changelist"), query).context["cl"].result_list]


def download(client, address, **query):
    return json.loads(b"".join(client.get(address, query).streaming_content))


def press(client, address, **data):
    """Post, and give the messages that the user is then shown."""
    response = client.post(address, data, follow=True)
    assert response.status_code == 200
    return [words(str(message)) for message in get_messages(response.wsgi_request)]


def bulk(client, action, run_ids, **data):
    return press(client, url("changelist"), action=action, _selected_action=run_ids, **data)


class _HiddenFields(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.values = defaultdict(list)
        self.feed(markup[markup.index('id="content"') :])

    def handle_starttag(self, tag, attributes):
        given = dict(attributes)
        if tag == "input" and given.get("type") == "hidden":
            self.values[given["name"]].append(given.get("value", ""))


def hidden_fields(page):
    """What a browser would send back from a page that has one form."""
    return dict(_HiddenFields(page.text).values)


def staff_client(*codenames):
    user = User.objects.create_user(f"staff{User.objects.count()}", is_staff=True)
    user.user_permissions.set(Permission.objects.filter(codename__in=codenames))
    client = Client()
    client.force_login(user)
    return client


def fan_out(items, *, name="flow", run=True, state=None, **options):
    """A run of one for_each, named "work", between the steps "plan" and "publish"."""
    flow = (
        workflow(name, max_attempts=1)
        .then(handlers.step, name="plan")
        .for_each("items", handlers.scripted, name="work", **options)
        .then(handlers.step, name="publish")
    )
    run_id = flow.dispatch({"items": items, **(state or {})})
    if run:
        drain()
    return run_id
