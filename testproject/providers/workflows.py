"""Ask several slow providers for a quote, and take the cheaper of the first two good answers."""

from queuety_celery import ForEachMode, PermanentError, current, workflow

from .. import web


def price_in(response):
    if response.status != 200:
        raise PermanentError(f"The provider answered {response.status}.")
    return response.json()["cents"]


def ask(state, provider_url, index):
    enquiry = f"{provider_url}/enquiries/{current().key}"
    try:
        return price_in(web.request("PUT", enquiry))
    finally:
        web.request("DELETE", enquiry)  # an open enquiry counts against our quota


async def ask_async(state, provider_url, index):
    enquiry = f"{provider_url}/enquiries/{current().key}"
    try:
        return price_in(await web.arequest("PUT", enquiry))
    finally:
        await web.arequest("DELETE", enquiry)


def choose_cheaper(state, for_each):
    best = min(for_each["results"], key=lambda result: result["output"])
    return {"provider": best["item"], "cents": best["output"]}


best_quote = (
    workflow("best_quote")
    .for_each("providers", ask, mode=ForEachMode.QUORUM, quorum=2, reducer=choose_cheaper, interrupt=True, timeout=90)
    .register()
)

best_quote_async = (
    workflow("best_quote_async")
    .for_each("providers", ask_async, mode=ForEachMode.QUORUM, quorum=2, reducer=choose_cheaper, per_slot=5, timeout=90)
    .register()
)
