"""A link checker. Its handler is async, so one slot waits on a hundred requests at once."""

from queuety_celery import ForEachMode, workflow

from .. import web


async def check_link(state, url, index):
    response = await web.arequest("HEAD", url)
    return response.status


def list_broken(state, for_each):
    broken = {result["item"]: f"HTTP {result['output']}" for result in for_each["results"] if result["output"] >= 400}
    unreachable = {failure["item"]: failure["error_type"] for failure in for_each["failures"]}
    return {"broken": broken | unreachable}


check_links = (
    workflow("check_links")
    .for_each(
        "urls",
        check_link,
        mode=ForEachMode.ALL_SETTLED,
        reducer=list_broken,
        per_slot=100,
        timeout=30,
        max_attempts=2,
        backoff=[1],
    )
    .register()
)
