"""An idle server must notice SIGTERM and Ctrl-C, whichever of its threads the system gives the signal to."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from recipes.serving.workers import Batcher, Forwarder


@pytest.mark.parametrize("make_worker", [Batcher, partial(Forwarder, 1)], ids=["local", "forwarding"])
def test_an_idle_worker_lets_the_handler_run_for_a_signal_to_another_thread(make_worker):
    worker = make_worker()
    handled = threading.Event()

    def is_handled_before_the_worker_stops():
        time.sleep(0.3)  # By then, the main thread waits for jobs.
        signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)
        is_handled = handled.wait(10)
        worker.stop()
        return is_handled

    previous_handler = signal.signal(signal.SIGUSR1, lambda *_: handled.set())
    try:
        with ThreadPoolExecutor(1) as pool:
            outcome = pool.submit(is_handled_before_the_worker_stops)
            worker.run()
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
    assert outcome.result()
