"""A range that a frozen worker has locked, as an atomic handler's transaction does, holds up no other range."""

import pytest
from django.db import connection

from queuety_celery import cancel_workflow, workflow

from ..support.handlers import echo
from ..support.runs import Slots

pytestmark = [pytest.mark.on_databases("mariadb"), pytest.mark.django_db(transaction=True)]


@pytest.mark.parametrize("is_of_the_same_run", [True, False])
@pytest.mark.parametrize("count", [4, 8, 16])
def test_a_cancel_does_not_wait_for_it(count, is_of_the_same_run):
    flow = workflow("w").for_each("items", echo)
    cancelled = Slots(flow.dispatch({"items": range(count)}))
    leased = cancelled.claim()
    if not is_of_the_same_run:
        leased = Slots(flow.dispatch({"items": [0]})).claim()
    frozen = connection.copy()
    try:
        with frozen.cursor() as cursor, connection.cursor() as own:
            cursor.execute("BEGIN")
            cursor.execute(
                "SELECT 1 FROM queuety_range WHERE run_id = %s AND step_number = %s AND number = %s LOCK IN SHARE MODE",
                [*leased.step_id, leased.number],
            )
            own.execute("SET SESSION innodb_lock_wait_timeout = 0")
        assert cancel_workflow(cancelled.run_id)
    finally:
        frozen.close()
        connection.close()
