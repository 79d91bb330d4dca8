import _thread
import signal
import threading
from functools import partial

import pytest

from fault_injection import import_then_sleep, wait_for_stop_request
from slutune.core.errors import SweepInterruptedError
from slutune.orchestration.driver_client import run_in_driver


@pytest.fixture(autouse=True)
def default_interrupt_handler():
    """A shell starts a background job with SIGINT ignored."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def test_an_interrupt_that_another_thread_receives_stops_the_job_gracefully():
    events = []

    def record_event(event):
        events.append(event if isinstance(event, str) else type(event).__name__)
        if event == "started":  # Unlike a signal to the main thread, this does not end its wait.
            threading.Timer(0.05, _thread.interrupt_main).start()

    with pytest.raises(SweepInterruptedError):
        run_in_driver(wait_for_stop_request, [record_event])
    assert events == ["started", "StopRequested", "saved"]


def test_an_interrupt_during_an_import_is_raised_after_it(tmp_path, monkeypatch):
    (tmp_path / "interrupted.py").write_text(
        "import os, signal\n"
        "try:\n"
        "    signal.raise_signal(signal.SIGINT)\n"
        "except KeyboardInterrupt:\n"
        "    os._exit(1)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(SweepInterruptedError):
        run_in_driver(partial(import_then_sleep, "interrupted"))
