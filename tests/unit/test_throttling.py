from concurrent.futures import ThreadPoolExecutor

from queuety_celery.worker.failures.failure_log import PERIOD_SECONDS, Throttle


def test_a_flood_is_counted_each_period_until_it_has_died_down():
    now = 0
    throttle = Throttle(2, lambda: now)
    history = []
    for events in (10, 10, 1, 2, 2, 3):
        admitted = sum(throttle.admits("kind", number) for number in range(events))
        assert throttle.take_counts() == []
        now += PERIOD_SECONDS
        history.append((admitted, throttle.take_counts()))
    assert history == [(2, [(8, 9)]), (0, [(10, 9)]), (0, [(1, 0)]), (2, []), (2, []), (2, [(1, 2)])]


def test_every_event_is_admitted_or_counted_whichever_thread_flushes():
    throttle = Throttle(5)

    def work(_):
        total = 0
        for number in range(5000):
            total += throttle.admits(number % 3, number)
            if number % 50 == 0:
                total += sum(count for count, _ in throttle.take_counts(force=True))
        return total

    with ThreadPoolExecutor(4) as pool:
        total = sum(pool.map(work, range(4)))
    assert total + sum(count for count, _ in throttle.take_counts(force=True)) == 20_000
