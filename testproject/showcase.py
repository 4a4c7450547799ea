"""Example runs for the admin demo: one for each thing that its pages can show. The work is pretended."""

import random
import time
from collections import Counter
from datetime import date
from decimal import Decimal

from django.apps import apps

from queuety_celery import ForEachMode, PermanentError, current, workflow

_calls: Counter[str] = Counter()


def _outage() -> bool:
    """True the first time that a branch asks. Its key outlasts a retry, which therefore succeeds."""
    _calls[current().key] += 1
    return _calls[current().key] == 1


def _has_been_retried() -> bool:
    """The first failure may stop the run before the others have ended, and they must not fail the retry."""
    return apps.get_model("django_queuety.WorkflowRun").objects.get(pk=current().run_id).retried_at is not None


def find_pages(state):
    time.sleep(0.2)
    return {"pages": [f"https://{state['site']}/articles/{number}" for number in range(1000)]}


def index_page(state, item, index):
    time.sleep(1 if index in (411, 412, 413) else 0.002)
    if index in (411, 412, 413) and not _has_been_retried():
        raise TimeoutError("no answer in time") if index == 411 else ConnectionError("the search cluster hung up")
    return {"title": f"Article {index}", "words": 300 + index * 7 % 900}


def count_words(state, for_each):
    return {"words": sum(result["output"]["words"] for result in for_each["results"])}


def publish(state):
    time.sleep(0.1)
    return {"published_on": date.today()}


def resize_photo(state, item, index):
    time.sleep(random.uniform(0.5, 1.5))
    if index % 40 == 3 and _outage():
        raise OSError("the storage service answered 503")
    return {"thumbnail": item.replace("photos/", "thumbnails/")}


def charge_customer(state, item, index):
    if index % 17 == 5 and _outage():
        raise PermanentError("card declined", details={"code": "insufficient_funds"})
    return {"receipt": f"R-{1000 + index}"}


def ask_carrier(state, item, index):
    time.sleep(0.1 + 0.2 * (index * 3 % 5))
    return {"price": Decimal("7.90") + index}


def reserve(state):
    return {"reservation": f"stock-{state['index']}"}


def release(state):
    return {"released": state["reservation"]}


def ship(state):
    if state["index"] == 4 and _outage():
        raise PermanentError("the address has no postcode")
    return {"parcel": f"P-{state['item']['order']}"}


def close_account(state, item, index):
    if index == 6:
        raise PermanentError("the bank no longer exists")


def push_contact(state, item, index):
    if index % 9 == 4 and _outage():
        raise ConnectionError("the CRM is down for maintenance")


def remind(state, item, index):
    return f"reminded {item}"


def write_draft(state):
    return {"draft": "Our spring collection arrives on Monday."}


def tell_support(state):
    return {"support_was_told": True}


index_site = (
    workflow("index_site")
    .then(find_pages)
    .for_each("pages", index_page, reducer=count_words, name="index_pages", max_attempts=1, max_concurrency=6)
    .then(publish)
)
resize_photos = (
    workflow("resize_photos").for_each("photos", resize_photo, max_concurrency=3, backoff=[45]).then(publish)
)
nightly_invoices = workflow("nightly_invoices").for_each(
    "customers", charge_customer, mode=ForEachMode.ALL_SETTLED, max_failure_percent=10, rate_limit="100/s"
)
shipping_quotes = workflow("shipping_quotes").for_each("carriers", ask_carrier, mode=ForEachMode.QUORUM, quorum=2)
fulfil_order = workflow("fulfil_order").then(reserve).compensate_with(release).then(ship).on_failure(tell_support)
fulfil_orders = workflow("fulfil_orders").for_each("orders", fulfil_order, max_concurrency=4)
newsletter = workflow("newsletter").then(write_draft).wait_for_signal("approval", timeout=2 * 86400).then(publish)
monthly_report = workflow("monthly_report", queue="reports").then(write_draft)
close_accounts = workflow("close_accounts").for_each("accounts", close_account).then(tell_support)
sync_contacts = workflow("sync_contacts").for_each("contacts", push_contact, backoff=[3600])
send_reminders = workflow("send_reminders").for_each("contacts", remind, rate_limit="5/h")


def start_examples() -> None:
    shipping_quotes.dispatch({"carriers": ["Albatross", "Beeline", "Camel", "Dart", "Eel"]})
    customers = [{"id": 100 + n, "amount": Decimal("19.00") + n, "card_token": f"tok_{n}"} for n in range(120)]
    nightly_invoices.dispatch({"customers": customers})
    fulfil_orders.dispatch({"orders": [{"order": 7000 + number} for number in range(8)]})
    monthly_report.dispatch()  # for Change limits, as is the next
    contacts = [f"person{number}@example.com" for number in range(30)]
    send_reminders.dispatch({"contacts": contacts})
    sync_contacts.dispatch({"contacts": contacts}, tags={"tenant": "acme"})  # for Run now
    close_accounts.dispatch({"accounts": [f"{number:06}" for number in range(12)]}, tags={"ticket": 1234})  # for Skip
    newsletter.dispatch()
    index_site.dispatch({"site": "example.com", "api_key": "never shown"}, context={"tenant": "acme"})


def start_long_example() -> int:
    return resize_photos.dispatch({"photos": [f"photos/{number:04}.jpg" for number in range(600)]})
