import signal
import threading
import time

from queuety_celery.worker.attempt.event_loop import LoopBridge


def test_a_wait_ends_though_a_signal_is_handled_as_its_time_runs_out():
    bridge = LoopBridge()
    before = signal.signal(signal.SIGURG, lambda *_: time.sleep(0.3))
    sender = threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGURG))
    rescue = threading.Timer(10, bridge.submit, [(rescued := threading.Event()).set])
    try:
        sender.start()
        rescue.start()
        assert bridge.wait(0.2) == [] and not rescued.is_set()
    finally:
        rescue.cancel()
        sender.join()
        signal.signal(signal.SIGURG, before)
