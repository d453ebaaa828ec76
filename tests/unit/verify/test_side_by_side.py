import signal
import threading
import time
from types import SimpleNamespace

import pytest

from cudamatrix.errors import FailedError
from cudamatrix.verify.run import verify_side_by_side


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_that_lands_on_a_jobs_thread_stops_the_job(number):
    """The kernel may give it to any thread, and Python handles it only on the main one."""
    stopped = []

    def finish(stop):
        time.sleep(0.1)  # The main thread is waiting by then.
        signal.pthread_kill(threading.get_ident(), number)
        stopped.append(stop.wait(10))
        raise FailedError("stopped")

    def prepare(row):
        return SimpleNamespace(row=row, finish=finish)

    with pytest.raises(KeyboardInterrupt):
        verify_side_by_side([SimpleNamespace(id="cu117-sm61")], prepare)
    assert stopped == [True]
