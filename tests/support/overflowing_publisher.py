"""Makes a worker's publisher overflow once, just after it is given its first job. Import it only in workers."""

from queuety_celery.transport.publisher import publisher

from .ledger import Ledger, wait_until

submit = publisher.submit


def submit_then_overflow(work):
    publisher.submit, ledger = submit, Ledger()

    def hang(broker):
        ledger.open_gate("hanging")
        wait_until(lambda: ledger.is_open("overflowed"))

    submit(hang)
    wait_until(lambda: ledger.is_open("hanging"))
    done = submit(work)
    for _ in range(publisher._jobs.maxlen):
        submit(lambda broker: None)
    ledger.open_gate("overflowed")
    return done


publisher.submit = submit_then_overflow
