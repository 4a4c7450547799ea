import pytest

from queuety_celery import WorkflowCancelled, WorkflowFailed, cancel_workflow, retry_workflow, workflow_result
from testproject.fulfilment.models import Order, OrderEvent, Product
from testproject.fulfilment.workflows import fulfil_orders

from ..support.invariants import check_invariants
from ..support.ledger import wait_until
from ..support.sagas import children_of

pytestmark = pytest.mark.every_database

SHIPPED = ["reserved", "charged", "shipped"]


@pytest.fixture
def orders(rig):
    rig.worker()
    product = Product.objects.create(name="Kettle", in_stock=20)
    return [Order.objects.create(product=product, quantity=2, amount=30, card="valid").pk for _ in range(7)]


def events(order_id):
    return list(OrderEvent.objects.filter(order=order_id).values_list("kind", flat=True))


def test_a_retry_resumes_a_declined_order_at_its_charge_without_reserving_again(orders):
    declined = Order.objects.filter(pk=orders[3])
    declined.update(card="expired")
    run_id = fulfil_orders.dispatch({"orders": orders})
    with pytest.raises(WorkflowFailed, match=r"Step 'charge' failed: .* the card has expired"):
        workflow_result(run_id, timeout=60)
    assert events(orders[3]) == ["reserved"]
    child = children_of(run_id)[3]

    declined.update(card="valid")
    retry_workflow(run_id)
    assert workflow_result(run_id, timeout=60)["parcels"] == 7
    assert children_of(run_id)[3] == child
    assert [events(order) for order in orders] == [SHIPPED] * 7
    assert Product.objects.get().in_stock == 6
    check_invariants()


def test_cancelling_mid_run_undoes_exactly_what_was_done_newest_first(orders):
    # Three held orders fill max_concurrency, so the last two never start.
    Order.objects.filter(pk__in=orders[2:5]).update(on_hold=True)
    run_id = fulfil_orders.dispatch({"orders": orders})
    expected = [SHIPPED] * 2 + [SHIPPED[:2]] * 3 + [[]] * 2
    wait_until(lambda: [events(order) for order in orders] == expected, what="the held orders")

    cancel_workflow(run_id)
    with pytest.raises(WorkflowCancelled):
        workflow_result(run_id, timeout=60)
    assert [events(order) for order in orders] == (
        [[*SHIPPED, "recalled", "refunded", "released"]] * 2
        + [["reserved", "charged", "refunded", "released"]] * 3
        + [[]] * 2
    )
    assert Product.objects.get().in_stock == 20
    check_invariants()
