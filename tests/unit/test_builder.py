import functools

import pytest
from celery import shared_task

from django_queuety.sources import rows
from queuety_celery import DefinitionError, ForEachMode, Step, paged, workflow
from queuety_celery.definition.options import Options
from queuety_celery.definition.workflow import Definition
from queuety_celery.errors import UnreadableRun
from queuety_celery.records.ranges import RangeKind

from ..support.big_inputs import read_page, tenfold
from ..support.handlers import echo, step, summarise

flow = workflow("w")


class Configured:
    def handle(self, state):
        pass

    def config(self):
        return {"max_attempts": 5, "backoff": [1, 2], "queue": "from-config"}


class OldConfig(Configured):
    def config(self):
        return {"handler_class": "X"}


class ListConfig(Configured):
    def config(self):
        return ["max_attempts"]


class NeedsArguments(Configured):
    def __init__(self, client):
        pass


class ForgotSelf:
    def handle(state):
        pass


class Unimplemented(Step):
    pass


class Static:
    @staticmethod
    def handle(state):
        pass


def passes_on(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


@passes_on
def decorated(state):
    pass


@shared_task
def celery_task(state):
    pass


async def counts_later(state):
    pass


def make_nested():
    def nested(state):
        pass

    return nested


def in_main(state):
    pass


in_main.__module__ = "__main__"

MISTAKES = {
    "module level": lambda: flow.then(lambda state: None),
    "nested in a function": lambda: flow.then(make_nested()),
    "retry_on must be a tuple of exception classes": lambda: flow.then(step, retry_on=("OSError",)),
    "Celery task, which cannot be a reducer": lambda: flow.for_each(
        "items", workflow("c").then(step), reducer=celery_task
    ),
    "wrapper around step.*where it is defined": lambda: flow.then(passes_on(step)),
    r"backoff must be.*e\+": lambda: flow.then(step, backoff=[1e18]),
    "__main__.*workflows.py": lambda: flow.then(in_main),
    "not a value of type Configured": lambda: flow.then(Configured()),
    "not a value of type method": lambda: flow.then(Configured().handle),
    "not a value of type partial": lambda: flow.then(functools.partial(echo, 1, 2)),
    "not a value of type str": lambda: flow.then("app.handler"),
    r"echo must take \(state\)": lambda: flow.then(echo),
    r"step must take \(state, item, index\)": lambda: flow.for_each("items", step),
    r"decorated must take \(state, item, index\)": lambda: flow.for_each("items", decorated),
    r"must take \(state, for_each\)": lambda: flow.for_each("items", echo, reducer=step),
    r"must take \(self, state\)": lambda: flow.then(ForgotSelf),
    r"needs a method handle_item\(self, state, item, index\)": lambda: flow.for_each("items", Configured),
    "Unimplemented needs a method handle": lambda: flow.then(Unimplemented),
    "__init__ must need no arguments": lambda: flow.then(NeedsArguments),
    "'a' is taken": lambda: flow.then(step, name="a").then(step, name="a"),
    "Did you mean 'max_attempts'": lambda: flow.then(step, max_atempts=2),
    r"workflow\('w'\): unknown option 'colour'": lambda: workflow("w", colour=1),
    r"config\(\): unknown option 'handler_class'.*handler=": lambda: flow.then(OldConfig),
    "returns a dict": lambda: flow.then(ListConfig),
    "'handler_class'.*handler=": lambda: flow.for_each("items", handler_class=echo),
    "'reducer_class'.*reducer=": lambda: flow.for_each("items", echo, reducer_class=summarise),
    "needs quorum=.*not None": lambda: flow.for_each("items", echo, mode=ForEachMode.QUORUM),
    "needs quorum=.*not 0": lambda: flow.for_each("items", echo, mode=ForEachMode.QUORUM, quorum=0),
    "quorum applies only": lambda: flow.for_each("items", echo, quorum=2),
    "Did you mean 'reducer'": lambda: flow.for_each("items", echo, reduser=summarise),
    "mode must be": lambda: flow.for_each("items", echo, mode="any"),
    "items_key, the state key": lambda: flow.for_each([1, 2], echo),
    "max_attempts must be": lambda: flow.then(step, max_attempts=0),
    "max_batch must be": lambda: flow.then(step, max_batch=True),
    "backoff must be.*'quadratic'": lambda: flow.then(step, backoff="quadratic"),
    r"backoff must be.*\[\]": lambda: flow.then(step, backoff=[]),
    "takes a list": lambda: flow.parallel(step),
    "at least one": lambda: flow.parallel([]),
    "name must be": lambda: workflow("line\nbreak"),
    r"step must take \(state, cursor\)": lambda: paged(step),
    r"read_page must take \(state\)": lambda: paged(read_page, total=read_page),
    r"tenfold must take \(state\)": lambda: rows(tenfold),
    "lambda.*module level": lambda: rows(lambda state: None),
    "counts_later must be a plain def": lambda: paged(read_page, total=counts_later),
    "plain def, not an async one": lambda: rows(counts_later),
    r"echo must take \(state, items\).*has a chunk_size": lambda: flow.for_each("items", echo, chunk_size=2),
    r"needs a method handle_items\(self, state, items\)": lambda: flow.for_each("items", Configured, chunk_size=2),
    "chunk_size must be.*not 0": lambda: flow.for_each("items", tenfold, chunk_size=0),
    "chunk_size must be.*not True": lambda: flow.for_each("items", tenfold, chunk_size=True),
    "from 1 to 100,000, not 100001": lambda: flow.for_each("items", tenfold, chunk_size=100_001),
    "chunk_size does not apply to a child": lambda: flow.for_each("items", flow.then(step), chunk_size=2),
    "max_batch does not apply": lambda: flow.for_each("items", tenfold, chunk_size=2, max_batch=2),
    "Leave out chunk_size or atomic": lambda: workflow("w", atomic=True).for_each(
        "items", tenfold, chunk_size=2, mode="first_success"
    ),
    "unknown option 'chunk_size'": lambda: workflow("w", chunk_size=2),
    "unknown option 'keep_results'": lambda: flow.then(step, keep_results=False),
    "keep_results must be True or False": lambda: flow.for_each("items", echo, keep_results=0),
    "winners of mode first_success": lambda: flow.for_each("items", echo, mode="first_success", keep_results=False),
    "winners of mode quorum": lambda: flow.for_each("items", echo, mode="quorum", quorum=2, keep_results=False),
    "has no steps": lambda: flow.dispatch(),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_refused_where_it_is_made_and_names_the_fix(message):
    with pytest.raises(DefinitionError, match=message):
        MISTAKES[message]()


def test_each_method_returns_a_new_workflow():
    base = flow.then(step)
    longer = base.then(Static)
    assert repr(base) == "<Workflow w: step>"
    assert repr(longer) == "<Workflow w: step, Static>"
    assert base == flow.then(step)


def test_default_names_are_the_handlers_own_and_numbered_when_they_repeat():
    built = flow.then(step).then(step).then(decorated).for_each("items", echo, reducer=summarise).then(step)
    assert repr(built) == "<Workflow w: step, step_2, decorated, echo, step_3>"


def test_options_come_from_the_step_then_config_then_the_workflow():
    built = workflow("w", max_attempts=9, queue="from-workflow", priority=4).then(Configured, queue="from-step")
    options = built._definition.steps[0].works[0].options
    assert options == Options(max_attempts=5, backoff=(1, 2), queue="from-step", priority=4)


@pytest.mark.parametrize(
    ("backoff", "expected"),
    [("fixed", [60, 60, 60, 60]), ("linear", [60, 120, 420, 60_000]), ("exponential", [60, 120, 3600, 3600])],
)
def test_named_backoffs_have_up_to_ten_percent_of_jitter(backoff, expected):
    for failures, base in zip([1, 2, 7, 1000], expected, strict=True):
        delays = {Options(backoff=backoff).delay_after(failures) for _ in range(50)}
        assert len(delays) > 1
        assert base <= min(delays) <= max(delays) <= base * 1.1


def test_a_list_of_delays_is_exact_and_its_last_repeats():
    assert [Options(backoff=(1, 5)).delay_after(failures) for failures in (1, 2, 3)] == [1, 5, 5]


def test_a_definition_survives_storage_and_a_newer_format_is_refused():
    child = flow.then(Configured).compensate_with(step).delay(1).wait_for_signal("go")
    built = flow.for_each("items", child, mode="quorum", quorum=2, reducer=summarise).parallel([step]).on_cancel(step)
    built = built.for_each(paged(read_page, total=step), tenfold, chunk_size=100_000, keep_results=False)
    definition = built.for_each(rows(step), echo)._definition
    assert Definition.parse(definition.text) == definition
    with pytest.raises(UnreadableRun, match="format 2"):
        Definition.parse(definition.text.replace('"version":1', '"version":2'))


@pytest.mark.parametrize(("source", "timeout"), [(paged(read_page), 9), (rows(step), None)])
def test_a_read_is_retried_and_routed_like_the_branches_but_is_neither_atomic_nor_rate_limited(source, timeout):
    shared = {"max_attempts": 5, "backoff": (1, 2), "queue": "bulk", "priority": 4}
    built = flow.for_each(source, echo, timeout=9, atomic=True, rate_limit="1/s", **shared)
    assert built._definition.steps[0].call_for(RangeKind.READ, 0).options == Options(timeout=timeout, **shared)
