"""Nightly invoicing: charge every unpaid invoice within the provider's rate limit, and report the declines."""

from django.conf import settings

from queuety_celery import ForEachMode, PermanentError, RetryAfter, current, workflow

from .. import web
from .models import Invoice, Report


def find_unpaid(state):
    unpaid = Invoice.objects.filter(region=state["region"], charge_id="")
    return {"invoice_ids": unpaid.order_by("pk").values_list("pk", flat=True)}


class ChargeInvoice:
    def config(self):
        return {"rate_limit": "20/s", "rate_key": "payments", "timeout": 30}

    def handle_item(self, state, invoice_id, index):
        invoice = Invoice.objects.get(pk=invoice_id)
        if invoice.charge_id:  # another run has charged it since this one began
            return invoice.charge_id
        response = web.request(
            "POST",
            f"{settings.PAYMENT_API_URL}/charges",
            {"card": invoice.card, "cents": invoice.cents},
            headers={"Idempotency-Key": f"invoice-{invoice.pk}"},
        )
        if response.status == 429:
            raise RetryAfter(response.headers.get("Retry-After"))
        if response.status == 402:
            raise PermanentError("The card was declined.", details=response.json())
        if response.status != 200:
            raise ConnectionError(f"The payment API answered {response.status}.")
        invoice.charge_id = response.json()["id"]
        invoice.save(update_fields=["charge_id"])
        return invoice.charge_id


def write_report(state, for_each):
    declines = [
        {"invoice": failure["item"], "reason": (failure["details"] or {}).get("code", failure["error_type"])}
        for failure in for_each["failures"]
    ]
    report, _ = Report.objects.update_or_create(
        run_id=current().run_id, defaults={"charged": for_each["succeeded"], "declines": declines}
    )
    return {"report_id": report.pk}


nightly_invoicing = (
    workflow("nightly_invoicing")
    .then(find_unpaid)
    .for_each("invoice_ids", ChargeInvoice, mode=ForEachMode.ALL_SETTLED, reducer=write_report, name="charge")
    .register()
)
