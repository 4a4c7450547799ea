"""What the deliveries for one step run share in a process: its definition, its values and its first arguments."""

from collections.abc import Mapping
from contextlib import nullcontext, suppress
from functools import cached_property
from typing import Any

from kombu.exceptions import EncodeError

from ... import telemetry
from ...backend import Rows, packer_for
from ...definition.celery_tasks import BODY, MEMBER
from ...definition.overrides import definition_of, steering_of
from ...definition.pending import Pending
from ...engine.engine import Assignment
from ...errors import InvalidOutput, RunNotFound
from ...records.branches import Outcome
from ...records.runs import Run, StepId
from ...transport.broker import celery_app
from ...values import codec
from ...values.loading import ValueLoader
from ...values.state import State
from ..attempt.current import CurrentFactory
from ..attempt.handler_loading import load_middleware, rows_of
from ..context import WorkerContext
from . import results


class RowGone(Exception):
    """The item is the key of a row that has been deleted, or no longer matches."""

    def __init__(self, rows: Rows, key: Any) -> None:
        self.rows, self.key = rows, key


class TaskStep:
    """Owns a step run as it was when its first task came. Any thread may use it."""

    def __init__(self, context: WorkerContext, step_id: StepId) -> None:
        if (found := context.read(lambda reader: reader.run_and_step(step_id))) is None:
            raise RunNotFound(step_id.run_id)
        run, step = found
        self.assignment = Assignment(run, step, context.read(lambda reader: definition_of(run, reader)))
        self.packer = context.patiently(lambda: packer_for(context.engine.store, step.state))
        self._context = context
        self._values = ValueLoader(context.read, run.family, frozen=True, cache=context.cache)
        self.currents = CurrentFactory(self.assignment, context.read, self._values)
        is_observed = telemetry.has_tracing() or telemetry.has_metrics()
        self.observer = telemetry.AttemptObserver(run.name, step.name, run.trace) if is_observed else None

    def middleware(self) -> list[Any]:
        """A chord's tasks have none: its run has no context, and their messages carry the caller's."""
        return [] if self.assignment.spec.is_recorded else load_middleware()

    def state_of(self, run: Run) -> Mapping[str, Any]:
        """The caller's own copy. It may be that of a child."""
        values = ValueLoader(self._context.read, run.family, may_read_later=False)
        return {key: values.load(ref) for key, ref in run.state.items() if key != results.HEADER}

    @cached_property
    def _item_text(self) -> Any:
        return self._values.item_texts(self.assignment.step.items)

    def first_argument(self, index: int) -> Any:
        """For a message that has only a placeholder: the results of a chord's members, a row, or a typed item."""
        spec, handler = self.assignment.spec, self.assignment.spec.call(index).handler
        if handler.method == BODY:
            return results.results_in(celery_app(), self.state_of(self.assignment.run))
        text = self._item_text(index)
        if not (spec.source and spec.source.of_rows):
            return (handler.item_rebuilder() or codec.decode)(text)
        rows = rows_of(spec.source.read, False)(State(self.assignment.step.state, self._values.shared))
        if (instance := rows.load([key := codec.decode(text)])[0]) is None:
            raise RowGone(rows, key)
        return instance

    def success(self, index: int, returned: Any) -> Outcome:
        run, spec, app = self.assignment.run, self.assignment.spec, celery_app()
        handler = spec.call(index).handler
        if type(returned) is Pending:
            raise InvalidOutput("A Celery task cannot return Pending. Make the handler a plain function.")
        if not handler.is_recorded:
            output = (
                returned if handler.method in (MEMBER, "handle_item") else {results.state_key(spec, index): returned}
            )
        elif handler.method == MEMBER:
            is_needed = run.parent_id or self.assignment.definition.is_in_canvas
            output = None
            with nullcontext() if is_needed else suppress(EncodeError):  # a group's member may ignore its result
                output = results.as_stored(app, returned)
        else:  # only the branch that waits for a nested chord reads its body's result here
            output = {results.RESULT: results.as_stored(app, returned)} if run.parent_id else None
        return spec.pack(index, output, self.packer, steering_of(self.assignment.definition))
