"""What a slot does for a Celery task that is a handler: it records the task's message, inside the run's middleware."""

import copy
import time
from collections.abc import Mapping
from typing import Any
from uuid import NAMESPACE_OID, uuid5

from ...definition.celery_tasks import HIDDEN_ARGUMENTS, MEMBER, is_routed_by_exchange, signature_of
from ...definition.options import celery_options
from ...definition.steps import Call
from ...records.branches import Continued
from ...transport.broker import celery_app
from ...transport.recording import Recorder
from ...transport.routing import queue_name
from ...values import codec
from .current import current


class TaskCalls:
    """Stands for a task as a plain handler, which gives a message in place of an output."""

    def __init__(self, call: Call, *, is_filled: bool) -> None:
        self._call = call
        self._is_filled = is_filled
        self._app = celery_app()

    def __call__(self, state: Mapping[str, Any], item: Any = None, index: int = 0) -> Continued:
        handler, route, attempt = self._call.handler, self._call.options.route, current()
        if handler.method == MEMBER:  # of a chord in format 2
            signature, first = signature_of(self._app, item), []
        else:
            signature = signature_of(self._app, codec.decode(handler.bound or ""))
            first = [item if handler.method == "handle_item" else None if signature.immutable else copy.deepcopy(state)]
        options = HIDDEN_ARGUMENTS | celery_options(route) | {"add_to_parent": False}
        if not is_routed_by_exchange(signature) and (queue := queue_name(self._app, route)):
            options["queue"] = queue
        options["task_id"] = options["root_id"] = signature.id or str(uuid5(NAMESPACE_OID, attempt.key))
        options["retries"] = min(attempt.deferrals, attempt.attempt - 1)  # as format 2 counted them
        recorder = Recorder(self._app, route)
        if self._is_filled:
            message = recorder.record_with_placeholder(signature, item, options, is_sent_later=False)
        else:
            message = recorder.record(signature, first, {}, options)
        return Continued(attempt.indexes[0], message.dumps(), message.seconds_until_due(time.time()))
