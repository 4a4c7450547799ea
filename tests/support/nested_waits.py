"""Handlers that ask for the result of the run state["other"], and give its state or what was raised."""

import asyncio

from asgiref.sync import sync_to_async

from queuety_celery import QueuetyError, workflow_result


def plain(state, item, index):
    try:
        return workflow_result(state["other"], state.get("timeout"))
    except QueuetyError as error:
        return f"{type(error).__name__}: {error}"


async def through_asgiref(state, item, index):
    return await sync_to_async(plain)(state, item, index)


async def in_a_thread(state, item, index):
    return await asyncio.to_thread(plain, state, item, index)


def is_refusal(output):
    return output.startswith("UsageError: ") and "then(child)" in output
